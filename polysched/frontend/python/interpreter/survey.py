"""All that stands in a function's way. Once a trace has been refused, the function is traced again to list the rest.

What cannot be traced gives an `Unknown`, and the trace goes on. So does whatever uses that, but with no complaint,
unless it would be refused with any operand:

    y = np.unique(x)        an obstacle: y is unknown
    if y[0] > 0:            no obstacle, and both branches are looked through
        z = np.fft.fft(y)   an obstacle, whatever y is

A refusal inside a loop or a branch may only mean that it has to be traced another way, say unrolled. So that one is let
through, and counts only if it ends the trace, which then starts again and goes past it. The last pass gives the list.
"""

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from polysched.errors import Error, Unsupported
from polysched.frontend.limits import OverLimit
from polysched.frontend.numpy.stand_ins import stand_in
from polysched.frontend.python.control.conditions import Condition
from polysched.frontend.python.control.variables import CallFrame
from polysched.frontend.python.interpreter.execute import Interpreter, Outcome, Returned
from polysched.frontend.python.interpreter.locations import FAULTS, too_deep
from polysched.frontend.python.outside.guards import Guards
from polysched.frontend.python.outside.purity import is_user_function
from polysched.frontend.python.syntax.ast_helpers import COMPREHENSIONS, assigned, contains, own_nodes
from polysched.frontend.tracing.handlers import handler_of
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.refusals import Outright
from polysched.frontend.tracing.tracers import Tracer, missing_attribute

_Node = ast.expr | ast.stmt
# These are evaluated part by part, so that some of their operands may not have been reached.
_OPERATORS = (ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Starred, ast.keyword)
# After an obstacle, these say more of the values that are missing than of the function.
_CONSEQUENCES = (LookupError, NameError, ValueError, ArithmeticError)


class Unknown(Tracer):
    """The value of something that could not be traced."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder


@dataclass
class Findings:
    """What earlier passes have shown: the `refusals` that ended one, and for each loop what it leaves `unknown`."""

    refusals: dict[_Node, Exception] = field(default_factory=dict)
    unknown: dict[ast.stmt, frozenset[str]] = field(default_factory=dict)


class _Again(Exception):
    """A loop reads in one iteration what the one before has left unknown."""


def _mark(name: str) -> str:
    """A variable is unknown while its frame has this key. It keeps its value, which a loop may be carrying."""
    return f"{name}?"


class Survey(Interpreter):
    """One pass."""

    def __init__(self, recorder: Recorder, guards: Guards, traced: Callable[[Any], Any], findings: Findings) -> None:
        super().__init__(recorder, guards, traced)
        self.obstacles: dict[_Node, Unsupported] = {}
        self.unknown = Unknown(recorder)
        self._findings = findings
        self._trials = 0  # The loops and branches around, which may be traced in another way.
        self._guesses = 0  # The blocks around that Python may never run, for their condition is unknown.
        self._is_quiet = False  # Whether errors are left to an outer node, as to the caller of a package's function.
        self._origins: dict[Exception, _Node] = {}  # Of the errors that were let through.
        self._spoiled: dict[int, object] = {}  # The lists and dicts that have missed a change.
        # The parts that the present node has evaluated, with their values.
        self._parts: dict[ast.AST, Any] = {}

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bool, Any]:
        """Whether this pass has reached the end, and the result. If not, it has added to the findings."""
        try:
            return True, self.call(function, args, kwargs)
        except _Again:
            return False, None
        except (Error, *FAULTS) as error:
            if error not in self._origins:
                raise
            self._findings.refusals[self._origins[error]] = error
            return False, None

    def _attempt(self, node: _Node, trace: Callable[[], Any], instead: Callable[[], Any]) -> Any:
        outer, self._parts = self._parts, {}
        try:
            return trace()
        except (Error, *FAULTS) as error:
            if isinstance(error, OverLimit) or error in self._origins or self._is_quiet:
                raise
            self._judge(node, self.locate(error, node))
            return instead()
        finally:
            self._parts = outer

    def _judge(self, node: _Node, error: Exception) -> None:
        """Note an obstacle, pass over what follows from one, or let the error through."""
        if not isinstance(error, Outright):
            if self._uses_unknown() or (isinstance(node, ast.For | ast.While) and self._unknown_names(node)):
                return
            if self._trials and node not in self._findings.refusals:
                self._origins[error] = node
                raise error
            error = self._findings.refusals.get(node, error)
        is_fault = error.__cause__ is not None and not isinstance(error.__cause__, Error)
        may_follow = isinstance(error.__cause__, _CONSEQUENCES) or (is_fault and self._guesses > 0)
        if isinstance(error, Unsupported) and not may_follow:
            self.obstacles.setdefault(node, error)

    def _uses_unknown(self) -> bool:
        return any(value is self.unknown for value in self._parts.values())

    def _unknown_names(self, node: ast.stmt) -> frozenset[str]:
        return frozenset(name for name in assigned([node]) if _mark(name) in self.frame.variables)

    def _forget(self, *names: str) -> None:
        self.frame.variables.update(dict.fromkeys(map(_mark, names), True))

    def evaluate(self, node: ast.expr) -> Any:
        evaluate = super().evaluate

        def trace() -> Any:
            value = evaluate(node)
            return self.unknown if self._uses_unknown() or id(value) in self._spoiled else value

        value = self._parts[node] = self._attempt(node, trace, partial(self._past_expression, node))
        return value

    def _past_expression(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name) and node.id in self.frame.locals:
            self._forget(node.id)
        elif isinstance(node, COMPREHENSIONS):
            self._look_through_comprehension(node)
        elif isinstance(node, ast.BinOp | ast.BoolOp | ast.IfExp | ast.Compare):
            self._look_through_operands(node)
        elif isinstance(node, ast.Call) and node in self.obstacles:
            self._spoil(node.func)
            return self._stand_in(node)
        elif isinstance(node, ast.Call):
            self._look_through_operands(node)
        return self.unknown

    def _stand_in(self, node: ast.Call) -> Any:
        parts = [node.func, *node.args, *(keyword.value for keyword in node.keywords)]
        if self._uses_unknown() or not all(part in self._parts for part in parts):
            return self.unknown
        kwargs = {str(keyword.arg): self._parts[keyword.value] for keyword in node.keywords}
        found = stand_in(self.recorder, self._parts[node.func], [self._parts[arg] for arg in node.args], kwargs)
        return self.unknown if found is None else found

    def _look_through_operands(self, node: ast.AST) -> None:
        for part in ast.iter_child_nodes(node):
            if part in self._parts:
                continue
            if isinstance(part, _OPERATORS):
                self._look_through_operands(part)
            elif isinstance(part, COMPREHENSIONS):
                self._look_through_comprehension(part)
            elif isinstance(part, ast.expr):
                self.evaluate(part)

    def _look_through_comprehension(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> None:
        self.evaluate(node.generators[0].iter)
        with self._comprehension_frame(node.generators):
            self._forget(*self.frame.locals)
            later = [part.iter for part in node.generators[1:]]
            tests = [test for part in node.generators for test in part.ifs]
            for part in *later, *tests, *([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]):
                self.evaluate(part)

    def _spoil(self, *roots: ast.AST) -> None:
        """Make unknown the lists and dicts that this code may change."""
        for node in own_nodes(roots):
            is_stored = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
            owner = getattr(node, "value", None) if is_stored or isinstance(node, ast.Attribute) else None
            value = self.frame.variables.get(owner.id) if isinstance(owner, ast.Name) else None
            if isinstance(value, list | dict):
                self._spoiled[id(value)] = value

    def load(self, name: str) -> Any:
        frame: CallFrame | None = self.frame
        while frame is not None and name not in frame.locals:
            frame = frame.parent
        return self.unknown if frame is not None and _mark(name) in frame.variables else super().load(name)

    def assign(self, target: ast.expr, value: Any) -> None:
        if value is self.unknown and isinstance(target, ast.Name | ast.Tuple | ast.List):
            return self._forget(*assigned([target]))
        if value is self.unknown:
            self._spoil(target)
        elif isinstance(target, ast.Name):
            self.frame.variables.pop(_mark(target.id), None)
        return super().assign(target, value)

    def attribute(self, owner: Any, name: str) -> Any:
        if owner is not self.unknown:
            return super().attribute(owner, name)
        if callable(getattr(np.ndarray, name, None)) and handler_of(f".{name}") is None:
            raise missing_attribute(name)
        return owner

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is self.unknown:
            return function
        owner = getattr(function, "__self__", None) if type(function) is type([].append) else None
        if isinstance(owner, list | dict) and any(arg is self.unknown for arg in args):
            self._spoiled[id(owner)] = owner
        return super().call(function, args, kwargs)

    def run_function(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._quiet(self.is_foreign(function) or (self._is_quiet and not is_user_function(function))):
            return super().run_function(function, args, kwargs)

    @contextmanager
    def _quiet(self, is_quiet: bool) -> Iterator[None]:
        outer, self._is_quiet = self._is_quiet, is_quiet
        try:
            yield
        finally:
            self._is_quiet = outer

    def enter(self, frame: CallFrame) -> Any:
        for name, value in list(frame.variables.items()):
            items = value.values() if type(value) is dict else value if type(value) is tuple else [value]
            if any(item is self.unknown for item in items):
                frame.variables |= {name: None, _mark(name): True}
        try:
            result = super().enter(frame)
        except RecursionError:
            if self.depth != 1:
                raise
            raise too_deep() from None  # At the outermost call, from which the search goes on.
        return self.unknown if _mark("return") in frame.variables else result

    def _simple(self, node: ast.stmt) -> None:
        # What cannot be traced in a message is left as the source has it.
        is_message = isinstance(node, ast.Raise) or isinstance(getattr(node, "value", None), ast.JoinedStr)
        trace = self._quiet(self._is_quiet or is_message)(partial(super()._simple, node))
        self._attempt(node, trace, partial(self._past_statement, node))

    def _control(self, node: ast.stmt, rest: Sequence[ast.stmt]) -> Outcome:
        def instead() -> Outcome:
            self._past_statement(node)
            return self.run_block(rest) or (Returned(self.unknown) if contains([node], ast.Return) else None)

        outcome: Outcome = self._attempt(node, partial(super()._control, node, rest), instead)
        return outcome

    def _past_statement(self, node: ast.stmt) -> None:
        """Look through each block of a statement once. All that it assigns is unknown, in its loop and after it."""
        names = assigned([node]) | ({"return"} if contains([node], ast.Return) else set())
        if isinstance(node, ast.For | ast.While):
            self._forget(*names)
        elif isinstance(node, ast.With):
            self._forget(*assigned(node.items))
        if isinstance(node, ast.If | ast.While | ast.Assert):
            self._look_through_operands(ast.Expr(node.test))
        elif isinstance(node, ast.AugAssign):
            self._look_through_operands(ast.Expr(node.value))
        before = self.frame.variables
        self._guesses += 1
        try:
            for block in _blocks(node):
                self.frame.variables = dict(before)
                self.run_block([each for each in block if not isinstance(each, ast.Break | ast.Raise)])
        finally:
            self._guesses -= 1
        self.frame.variables = before
        self._forget(*names)
        self._spoil(node)

    def _join(self, condition: Condition, *ends: tuple[Outcome, dict[str, Any]]) -> Outcome:
        if any(outcome and outcome.value is self.unknown for outcome, _ in ends):
            ends = tuple((outcome and Returned(self.unknown), variables) for outcome, variables in ends)
        return super()._join(condition, *ends)

    @contextmanager
    def _on_trial(self) -> Iterator[None]:
        self._trials += 1
        try:
            yield
        finally:
            self._trials -= 1

    def fork(
        self, condition: Condition, both: Callable[[], Any], then: Callable[[], Any], otherwise: Callable[[], Any]
    ) -> Any:
        return super().fork(condition, self._on_trial()(both), then, otherwise)

    def _rows(self, node: ast.expr) -> Any:
        with self._on_trial():
            return super()._rows(node)

    def run_for(self, node: ast.For) -> None:
        self._loop(node, partial(super().run_for, node))

    def run_while(self, node: ast.While) -> None:
        self._loop(node, partial(super().run_while, node))

    def _loop(self, node: ast.For | ast.While, run: Callable[[], None]) -> None:
        known = self._findings.unknown.get(node, frozenset())
        self._forget(*known)
        before = self._unknown_names(node)
        variables = dict(self.frame.variables)
        try:
            with self._on_trial():
                run()
        except Error:
            # The loop's placeholders go, and what it has found unknown stays so.
            self.frame.variables = variables | dict.fromkeys(map(_mark, self._unknown_names(node)), True)
            raise
        if found := (self._unknown_names(node) - before) & self.frame.info.read_first[node]:
            self._findings.unknown[node] = known | found
            raise _Again


def _blocks(node: ast.stmt) -> list[list[ast.stmt]]:
    """Those that would be left once the statement was mended. The handlers of a `try` would go."""
    if isinstance(node, ast.Try):
        return [[*node.body, *node.orelse, *node.finalbody]]
    if isinstance(node, ast.Match):
        return [case.body for case in node.cases]
    is_compound = isinstance(node, ast.If | ast.For | ast.While | ast.With)
    return [getattr(node, field, []) for field in ("body", "orelse")] if is_compound else []
