"""The statements of a traced function, and calls from one Python function to another."""

from __future__ import annotations

import ast
import importlib
import inspect
import os
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from polysched import frontend
from polysched.errors import Unsupported
from polysched.frontend.limits import OverLimit
from polysched.frontend.python.control.variables import UNASSIGNED, CallFrame, supersede
from polysched.frontend.python.interpreter.evaluate import Raised
from polysched.frontend.python.interpreter.locations import FAULTS, located, quoted
from polysched.frontend.python.interpreter.loop_statements import LoopRunner
from polysched.frontend.python.outside.purity import is_library, is_user_file, is_user_function
from polysched.frontend.python.syntax.function_info import ends_in_raise, function_info, jumps
from polysched.frontend.python.syntax.recursion import is_mirroring
from polysched.frontend.python.syntax.source import Definition, definition
from polysched.frontend.tracing.queries import is_number
from polysched.frontend.tracing.refusals import Outright, way_round_call, way_round_syntax
from polysched.frontend.tracing.tracers import Closure, Tensor
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.frontend.python.control.conditions import Condition, merge, merge_variable
    from polysched.frontend.python.interpreter import raises
    from polysched.frontend.python.interpreter.library_calls import at_line

# A branch takes this much more for each one around it.
_BRANCH_WORK = 10

_PACKAGE = os.path.dirname(frontend.__file__)
_LIBRARY = f"{frontend.__name__}.library."


class Returned(NamedTuple):
    value: Any


# Reaching the end of a block, and `continue`, have none.
Outcome = Returned | None


@dataclass(frozen=True, eq=False)
class _InterpretedFunction(Closure):
    interpreter: Interpreter
    node: Definition
    signature: inspect.Signature
    function: FunctionType
    parent: CallFrame | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if self.node.args.kwarg is not None:
            self.interpreter.own(bound.arguments[self.node.args.kwarg.arg])
        code = function_info(self.node)
        return self.interpreter.enter(CallFrame(self.function, code, code.locals, self.parent, dict(bound.arguments)))


def _signature(node: Definition, defaults: Sequence[Any], keyword_defaults: dict[str, Any]) -> inspect.Signature:
    """That of the definition itself, whatever a decorator has put in `__wrapped__` or `__signature__`."""
    given, parameter = node.args, inspect.Parameter
    groups: dict[Any, Sequence[ast.arg | None]] = {
        parameter.POSITIONAL_ONLY: given.posonlyargs,
        parameter.POSITIONAL_OR_KEYWORD: given.args,
        parameter.VAR_POSITIONAL: [given.vararg],
        parameter.KEYWORD_ONLY: given.kwonlyargs,
        parameter.VAR_KEYWORD: [given.kwarg],
    }
    kinds = {each.arg: kind for kind, group in groups.items() for each in group if each}
    positional = [each.arg for each in given.posonlyargs + given.args]
    values = dict(zip(reversed(positional), reversed(defaults), strict=False)) | keyword_defaults
    return inspect.Signature(
        [parameter(name, kinds[name], default=values.get(name, parameter.empty)) for name in kinds]
    )


class Interpreter(LoopRunner):
    _open_branches = 0
    _mirrored: tuple[ast.Call, int] | None = None  # The innermost call that `is_mirroring`, and its caller's depth.

    def is_foreign(self, function: FunctionType) -> bool:
        """Whether the user's code is calling a function of an installed package."""
        return hasattr(self, "frame") and is_user_function(self.frame.function) and not is_user_function(function)

    def run_function(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._run_function(function, args, kwargs)
        except Unsupported as refusal:
            if isinstance(refusal, OverLimit) or not self.is_foreign(function) or is_user_file(refusal.file or ""):
                raise
            name = f"{function.__module__}.{function.__name__}"
            raise type(refusal)(f"a call of {name}", hint=way_round_call(name)) from refusal

    def _run_function(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        code = function.__code__
        if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            hint = "Return a list, or put its loop where its items are used."
            raise Outright("a generator or a coroutine", file=code.co_filename, line=code.co_firstlineno, hint=hint)
        if str(function.__globals__.get("__name__")).startswith(_LIBRARY):
            moved, source = at_line(function, self.recorder.file or "", self.recorder.line or 0)
            return _InterpretedFunction(self, source, inspect.signature(function), moved, None)(*args, **kwargs)
        if (node := definition(function)) is None:
            return self._run_natively(function, args, kwargs)
        self.guards.function(function)
        signature = _signature(node, function.__defaults__ or (), function.__kwdefaults__ or {})
        return _InterpretedFunction(self, node, signature, function, None)(*args, **kwargs)

    def _run_natively(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.set_location(function.__code__.co_filename, function.__code__.co_firstlineno)
        try:
            return self.sandbox.run(function, args, kwargs)
        except (Unsupported, *FAULTS) as error:
            places = [(frame.f_code.co_filename, line, frame) for frame, line in traceback.walk_tb(error.__traceback__)]
            file, line = function.__code__.co_filename, function.__code__.co_firstlineno
            for name, number, frame in places:
                if not name.startswith(_PACKAGE) and not is_library(frame.f_globals.get("__name__")):
                    file, line = name, number
            # NumPy turns whatever stops a conversion into an error of its own.
            cause = error.__cause__ if isinstance(error.__cause__, Unsupported) else error
            raise located(cause, file, line, lambda: "this line, in a function whose source cannot be read,") from error

    def enter(self, frame: CallFrame) -> Any:
        outer, file, line = getattr(self, "frame", frame), self.recorder.file, self.recorder.line
        self.frame, self.depth = frame, self.depth + 1
        try:
            outcome = self.run_block(frame.info.body)
        finally:
            self.frame, self.depth = outer, self.depth - 1
            if file is not None and line is not None:
                self.set_location(file, line)
        assert isinstance(outcome, Returned)
        return outcome.value

    def _call(self, node: ast.Call) -> Any:
        frame = self.frame
        if self.facts.scope.predicate is None or frame.parent or not is_mirroring(node, frame.function, frame.info):
            return super()._call(node)
        # An array may have changed since the last call.
        if self._mirrored == (node, self.depth - 1) and all(map(is_number, self._items(node.args))):
            raises.stop(self, raises.endless_recursion(node))
        outer, self._mirrored = self._mirrored, (node, self.depth)
        try:
            return super()._call(node)
        finally:
            self._mirrored = outer

    def close(self, node: Definition) -> Closure:
        defaults = [self.evaluate(default) for default in node.args.defaults]
        pairs = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        signature = _signature(node, defaults, {each.arg: self.evaluate(value) for each, value in pairs if value})
        return _InterpretedFunction(self, node, signature, self.frame.function, self.frame)

    def run_block(self, block: Sequence[ast.stmt]) -> Outcome:
        """Run statements. One that may jump takes the rest of the block with it, into each of its branches."""
        for position, node in enumerate(block):
            self.set_location(self.frame.function.__code__.co_filename, node.lineno)
            self.frame.scope = self.facts.scope
            try:
                if isinstance(node, ast.Return | ast.Continue | ast.If | ast.With):
                    if jumps(node):
                        return self._control(node, block[position + 1 :])
                    self._control(node, ())
                else:
                    self._simple(node)
            except (Unsupported, *FAULTS) as error:
                raise self.locate(error, node) from error.__cause__
        return None

    def _simple(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign():
                given, (first, *others) = node.value, node.targets
                if isinstance(given, ast.GeneratorExp) and isinstance(first, ast.Tuple) and not others:
                    given = ast.copy_location(ast.ListComp(given.elt, given.generators), given)
                is_text = isinstance(given, ast.JoinedStr) and isinstance(first, ast.Name) and not others
                value = (is_text and raises.message_of(self, given)) or self.evaluate(given)
                for target in node.targets:
                    self.assign(target, value)
            case ast.For():
                self.run_for(node)
            case ast.While():
                self.run_while(node)
            case ast.AugAssign():
                self.update(node)
            case ast.AnnAssign() if node.value is not None:
                self.assign(node.target, self.evaluate(node.value))
            case ast.Expr():
                self.evaluate(node.value)
            case ast.FunctionDef(decorator_list=[]):
                self.frame.assign(node.name, self.close(node))
            case ast.Assert():
                if __debug__:  # Under `python -O` the function has no assertions.
                    self._branch(self.condition(node.test), (), [raises.failure_of(node)])
            case ast.Raise():
                raises.stop(self, node)
            case ast.Import() if all(is_library(alias.name) and "." not in alias.name for alias in node.names):
                for alias in node.names:
                    self.frame.assign(alias.asname or alias.name, importlib.import_module(alias.name))
            case ast.ImportFrom(module=str(module), level=0) if is_library(module):
                for alias in node.names:
                    value = self.attribute(importlib.import_module(module), alias.name)
                    self.frame.assign(alias.asname or alias.name, value)
            case ast.Delete():
                for target in node.targets:
                    self.delete(target)
            case ast.Nonlocal() if self.frame.info.outer.issuperset(node.names):
                pass
            case ast.Global() if self.frame.info.outer.issuperset(node.names) and self.frame.parent is None:
                pass
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                raise Outright(quoted(node), hint=way_round_syntax(node))

    def _control(self, node: ast.stmt, rest: Sequence[ast.stmt]) -> Outcome:
        match node:
            case ast.Return():
                return Returned(node.value and self.evaluate(node.value))
            case ast.If():
                return self._branch(self.condition(node.test), [*node.body, *rest], [*node.orelse, *rest])
            case ast.With():
                for item in node.items:
                    if item.optional_vars or not isinstance(self.evaluate(item.context_expr), np.errstate):
                        raise Outright(quoted(node), hint=way_round_syntax(node))
                return self.run_block([*node.body, *rest])
        return None

    def _branch(self, condition: Condition, then: Sequence[ast.stmt], otherwise: Sequence[ast.stmt]) -> Outcome:
        if condition.data is not None and ends_in_raise(otherwise):
            # With the check first, the other side is traced once, and as if it were in no branch.
            condition, then, otherwise = condition.negated(), otherwise, then
        blocks = {True: then, False: otherwise}

        def both() -> Outcome:
            checkpoint, before = self.recorder.checkpoint(), self.frame.variables
            file, line = self.recorder.file, self.recorder.line
            ends = []
            self.recorder.spend(_BRANCH_WORK * self._open_branches)
            for taken, block in blocks.items():
                self.frame.variables = dict(before)
                self._open_branches += 1
                try:
                    with self.on_side(condition, taken):
                        ends.append((self.run_block(block), self.frame.variables))
                except Raised:
                    self.recorder.roll_back(checkpoint)
                    self.frame.variables = before
                    if not self.facts.require("a check", condition.fails if taken else condition.holds):
                        raise
                    return self.run_block(blocks[not taken])
                finally:
                    self._open_branches -= 1
            self.set_location(file or "", line or 0)
            return self._join(condition, *ends)

        outcome: Outcome = self.fork(condition, both, lambda: self.run_block(then), lambda: self.run_block(otherwise))
        return outcome

    def _join(self, condition: Condition, *ends: tuple[Outcome, dict[str, Any]]) -> Outcome:
        (first, ours), (second, theirs) = ends
        merged = {}
        for name in {**ours, **theirs}:
            sides = ours.get(name, UNASSIGNED), theirs.get(name, UNASSIGNED)
            merged[name] = value = merge_variable(self.recorder, condition, name, *sides)
            if isinstance(value, Tensor) and value is not sides[0]:
                supersede(name, *sides)
        self.frame.variables = merged
        if isinstance(first, Returned) and isinstance(second, Returned):
            return Returned(merge(self.recorder, condition, first.value, second.value))
        return None
