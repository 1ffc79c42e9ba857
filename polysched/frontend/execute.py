"""The statements of a traced function, and calls from one Python function to another."""

from __future__ import annotations

import ast
import importlib
import inspect
import os
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.calls import Closure
from polysched.frontend.conditions import Condition, merge, merge_variable
from polysched.frontend.evaluate import FAULTS, Evaluator, located, quoted
from polysched.frontend.iteration import Grid, Walk, walk_of
from polysched.frontend.loops import trace_loop
from polysched.frontend.source import Definition, definition, jumps, routine
from polysched.frontend.values import Tensor
from polysched.frontend.variables import Frame, Unreadable, supersede
from polysched.frontend.watch import is_library
from polysched.model.index import product
from polysched.model.limits import OverLimit

# A loop that cannot be traced as one is unrolled if it has no more iterations than this.
MAX_ITERATIONS = 256

_PACKAGE = os.path.dirname(__file__)
_KINDS = inspect.Parameter
_UNSET = Unreadable("reading a variable that is not assigned")


@dataclass(frozen=True)
class _Returned:
    value: Any


class _Broke:
    """The outcome of `break`. Reaching the end of a block, and `continue`, have none."""


_Outcome = _Returned | _Broke | None


class _Raised(ArgumentError):
    """The function reaches a `raise`, or fails an `assert`."""


@dataclass(frozen=True, eq=False)
class _Function(Closure):
    interpreter: Interpreter
    node: Definition
    signature: inspect.Signature
    function: FunctionType
    parent: Frame | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        code = routine(self.node)
        return self.interpreter.enter(Frame(self.function, code, code.locals, self.parent, dict(bound.arguments)))


class Interpreter(Evaluator):
    def run_function(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        code = function.__code__
        if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise Unsupported("a generator or a coroutine", file=code.co_filename, line=code.co_firstlineno)
        if (node := definition(function)) is None:
            return self._run_natively(function, args, kwargs)
        self.watch.function(function)
        return _Function(self, node, inspect.signature(function, follow_wrapped=False), function, None)(*args, **kwargs)

    def _run_natively(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.watch.native(function, args, kwargs)
        self._reach(function.__code__.co_filename, function.__code__.co_firstlineno)
        try:
            return function(*args, **kwargs)
        except (Unsupported, *FAULTS) as error:
            places = [(frame.f_code.co_filename, line, frame) for frame, line in traceback.walk_tb(error.__traceback__)]
            file, line = function.__code__.co_filename, function.__code__.co_firstlineno
            for name, number, frame in places:
                if not name.startswith(_PACKAGE) and not is_library(frame.f_globals.get("__name__")):
                    file, line = name, number
            # NumPy turns whatever stops a conversion into an error of its own.
            cause = error.__cause__ if isinstance(error.__cause__, Unsupported) else error
            raise located(cause, file, line, lambda: "this line, in a function whose source cannot be read,") from error

    def _reach(self, file: str, line: int) -> None:
        self.recorder.file, self.recorder.line = file, line
        self.facts.place = f"{os.path.basename(file)}:{line}"

    def enter(self, frame: Frame) -> Any:
        outer, file, line = getattr(self, "frame", frame), self.recorder.file, self.recorder.line
        self.frame = frame
        try:
            outcome = self._run(frame.routine.body)
        finally:
            self.frame = outer
            if file is not None and line is not None:
                self._reach(file, line)
        assert isinstance(outcome, _Returned)
        return outcome.value

    def close(self, node: Definition) -> Closure:
        given = node.args
        positional = [(a, _KINDS.POSITIONAL_ONLY) for a in given.posonlyargs]
        positional += [(a, _KINDS.POSITIONAL_OR_KEYWORD) for a in given.args]  # type: ignore[misc]
        defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
        rows: list[tuple[ast.arg | None, Any, ast.expr | None]] = [
            *((a, kind, default) for (a, kind), default in zip(positional, defaults, strict=True)),
            (given.vararg, _KINDS.VAR_POSITIONAL, None),
            *(
                (a, _KINDS.KEYWORD_ONLY, default)
                for a, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)
            ),
            (given.kwarg, _KINDS.VAR_KEYWORD, None),
        ]
        parameters = [
            inspect.Parameter(a.arg, kind, default=_KINDS.empty if default is None else self.evaluate(default))
            for a, kind, default in rows
            if a is not None
        ]
        return _Function(self, node, inspect.Signature(parameters), self.frame.function, self.frame)

    def _run(self, block: Sequence[ast.stmt]) -> _Outcome:
        """Run statements. One that may jump takes the rest of the block with it, into each of its branches."""
        for position, node in enumerate(block):
            self._reach(self.frame.function.__code__.co_filename, node.lineno)
            try:
                if isinstance(node, ast.Return | ast.Continue | ast.Break | ast.If | ast.For | ast.While | ast.With):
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
                value = self.evaluate(node.value)
                for target in node.targets:
                    self.assign(target, value)
            case ast.AugAssign():
                self.update(node)
            case ast.AnnAssign() if node.value is not None:
                self.assign(node.target, self.evaluate(node.value))
            case ast.Expr():
                self.evaluate(node.value)
            case ast.FunctionDef(decorator_list=[]):
                self.frame.assign(node.name, self.close(node))
            case ast.Assert():
                failure = ast.copy_location(ast.Raise(node.test), node)
                self._branch(self.condition(node.test), (), [failure])
            case ast.Raise():
                raise _Raised(f"the function stops at {self.facts.place}, with {quoted(node.exc or node)}")
            case ast.Import() if all(is_library(alias.name) and "." not in alias.name for alias in node.names):
                for alias in node.names:
                    self.frame.assign(alias.asname or alias.name, importlib.import_module(alias.name))
            case ast.ImportFrom(module=str(module), level=0) if is_library(module):
                for alias in node.names:
                    self.frame.assign(alias.asname or alias.name, getattr(importlib.import_module(module), alias.name))
            case ast.Delete() if all(isinstance(target, ast.Name) for target in node.targets):
                for target in node.targets:
                    self.assign(target, _UNSET)
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                raise Unsupported(quoted(node))

    def _control(self, node: ast.stmt, rest: Sequence[ast.stmt]) -> _Outcome:
        match node:
            case ast.Return():
                return _Returned(node.value and self.evaluate(node.value))
            case ast.Break():
                return _Broke()
            case ast.If():
                return self._branch(self.condition(node.test), [*node.body, *rest], [*node.orelse, *rest])
            case ast.With():
                for item in node.items:
                    if item.optional_vars or not isinstance(self.evaluate(item.context_expr), np.errstate):
                        raise Unsupported(quoted(node))
                return self._run([*node.body, *rest])
            case ast.For() | ast.While():
                outcome = self._for(node) if isinstance(node, ast.For) else self._while(node)
                if isinstance(outcome, _Returned):
                    return outcome
                return self._run([*(node.orelse if outcome is None else ()), *rest])
        return None

    def _branch(self, condition: Condition, then: Sequence[ast.stmt], otherwise: Sequence[ast.stmt]) -> _Outcome:
        blocks = {True: then, False: otherwise}

        def both() -> _Outcome:
            checkpoint, before = self.recorder.checkpoint(), self.frame.variables
            file, line = self.recorder.file, self.recorder.line
            ends = []
            for taken, block in blocks.items():
                self.frame.variables = dict(before)
                try:
                    with self.facts.inside(condition.side(self.facts.scope, taken)):
                        ends.append((self._run(block), self.frame.variables))
                except _Raised:
                    if condition.data is not None:
                        raise Unsupported("an assertion or a `raise` that depends on data") from None
                    self.recorder.roll_back(checkpoint)
                    self.frame.variables = before
                    if not self.facts.require("a check", condition.fails if taken else condition.holds):
                        raise
                    return self._run(blocks[not taken])
            self._reach(file or "", line or 0)
            return self._join(condition, *ends)

        outcome: _Outcome = self.fork(condition, both, lambda: self._run(then), lambda: self._run(otherwise))
        return outcome

    def _join(self, condition: Condition, *ends: tuple[_Outcome, dict[str, Any]]) -> _Outcome:
        (first, ours), (second, theirs) = ends
        merged = {}
        for name in {**ours, **theirs}:
            sides = ours.get(name, _UNSET), theirs.get(name, _UNSET)
            merged[name] = value = merge_variable(self.recorder, condition, name, *sides)
            if isinstance(value, Tensor) and value is not sides[0]:
                value.storage.name = name
                supersede(name, *sides)
        self.frame.variables = merged
        if isinstance(first, _Returned) and isinstance(second, _Returned):
            return _Returned(merge(self.recorder, condition, first.value, second.value))
        if first is not None or second is not None:
            raise Unsupported("leaving a loop under a condition that is not known while tracing", hint="Use a flag.")
        return None

    def _for(self, node: ast.For) -> _Outcome:
        values = self.evaluate(node.iter)
        walk = walk_of(self.recorder, values)
        walks = values.walks if isinstance(values, Grid) else () if walk is None else (walk,)
        if not walks:
            return self._unrolled(node, self.iterate(values))
        self.consume(values)
        names = [part.id for part in ast.walk(node.target) if isinstance(part, ast.Name)] or ["i"]

        def nest(*items: Any) -> None:
            if (depth := len(items)) < len(walks):
                trace_loop(self.frame, node, names[min(depth, len(names) - 1)], walks[depth], partial(nest, *items))
                return
            self.assign(node.target, items if walk is None else items[0])
            if self._run(node.body) is not None:
                raise Unsupported("`break` or `return` in a loop", hint="Use a flag, or tighter bounds.")
            self._reach(self.frame.function.__code__.co_filename, node.lineno)

        checkpoint, variables = self.recorder.checkpoint(), dict(self.frame.variables)
        try:
            nest()
            return None
        except Unsupported as refusal:
            count = product(each.count for each in walks)
            if isinstance(refusal, OverLimit) or not count.is_constant or count.constant > MAX_ITERATIONS:
                raise
            self.recorder.roll_back(checkpoint)
            self.frame.variables = variables
            place = f"{os.path.basename(self.frame.function.__code__.co_filename)}:{node.lineno}"
            self.recorder.notes.append(f"the loop at {place} is unrolled, because of {refusal.construct.rstrip(',')}")
        return self._unrolled(node, values if walk is None else walk)

    def _unrolled(self, node: ast.For, items: Iterable[Any] | Walk) -> _Outcome:
        for item in items:
            self.assign(node.target, item)
            if (outcome := self._run(node.body)) is not None:
                return outcome
        return None

    def _while(self, node: ast.While) -> _Outcome:
        for _ in range(MAX_ITERATIONS + 1):
            if (again := self.condition(node.test).decided) is None:
                raise Unsupported(
                    "a `while` loop whose condition is not known while tracing", hint="Use `for` and `range`."
                )
            if not again:
                return None
            if (outcome := self._run(node.body)) is not None:
                return outcome
        raise Unsupported(f"a `while` loop of more than {MAX_ITERATIONS} iterations", hint="Use `for` and `range`.")
