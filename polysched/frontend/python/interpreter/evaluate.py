"""The expressions of a traced function."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Error, Unsupported
from polysched.frontend.python.interpreter.assignments import ARITHMETIC
from polysched.frontend.python.interpreter.comprehensions import Comprehender
from polysched.frontend.python.interpreter.locations import FAULTS, located, quoted
from polysched.frontend.tracing.booleans import negated
from polysched.frontend.tracing.conversions import tensor
from polysched.frontend.tracing.facts import Scope
from polysched.frontend.tracing.optional import OrNone
from polysched.frontend.tracing.queries import is_array, is_traced
from polysched.frontend.tracing.refusals import way_round_syntax
from polysched.frontend.tracing.tracers import Tensor
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.frontend.python.control.conditions import Condition, condition_of, joined, merge
    from polysched.frontend.python.numbers.scalar_functions import logical_not, to_bool

_UNARY: dict[type, Callable[[Any], Any]] = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert}
_COMPARE: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}  # fmt: skip


class Raised(ArgumentError):
    """The function reaches a `raise`, or fails an `assert`, whatever its data."""


@dataclass(eq=False)
class Stopped(Exception):
    """A path that data chooses has met a `raise` in `scope`, whose check is recorded. It is the `side` of a branch."""

    scope: Scope
    side: bool = True


class Evaluator(Comprehender):
    depth = 0  # How many functions are running.

    def evaluate(self, node: ast.expr) -> Any:
        self.recorder.spend()
        try:
            return self.unwrap(self._evaluate(node))
        except (Unsupported, *FAULTS) as error:
            raise self.locate(error, node) from error.__cause__

    def locate(self, error: Exception, node: ast.expr | ast.stmt) -> Exception:
        return located(error, self.frame.function.__code__.co_filename, node.lineno, lambda: quoted(node))

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Name():
                return self.load(node.id)
            case ast.Constant():
                return node.value
            case ast.BinOp():
                return self._arithmetic(node)
            case ast.Subscript():
                return self.subscript(self.evaluate(node.value), self.evaluate(node.slice))
            case ast.Tuple():
                return tuple(self._items(node.elts))
            case ast.Attribute():
                return self.attribute(self.evaluate(node.value), node.attr)
            case ast.Call():
                return self._call(node)
            case ast.Slice():
                return slice(*(part and self.evaluate(part) for part in (node.lower, node.upper, node.step)))
            case ast.UnaryOp(op=ast.Not()):
                return logical_not(self.recorder, self._tested(self.evaluate(node.operand)))
            case ast.UnaryOp():
                return _UNARY[type(node.op)](self.wrap(self.evaluate(node.operand)))
            case ast.Compare():
                return self._compare(self.evaluate(node.left), node.ops, node.comparators)
            case ast.IfExp():
                sides = (lambda: self.evaluate(node.body)), (lambda: self.evaluate(node.orelse))
                return self._select(self.condition(node.test), *sides)
            case ast.BoolOp():
                return self._short_circuit(node.values, isinstance(node.op, ast.And))
            case ast.List():
                return self.own(self._items(node.elts))
            case ast.Dict():
                return self.own(self._entries(zip(node.keys, node.values, strict=True)))
            case ast.ListComp():
                return self.own(self._comprehend(node.generators, node.elt))
            case ast.DictComp():
                entries = self._comprehend(node.generators, node.key, node.value)
                return self.own({self.wrap(key): value for key, value in entries})
            case ast.Set() if not is_traced(members := self.wrap(self._items(node.elts))):
                return frozenset(members)
            case ast.JoinedStr():
                return "".join(map(self.evaluate, node.values))
            case ast.FormattedValue(conversion=-1) if type(value := self.evaluate(node.value)) in (str, int, float):
                return format(value, self.evaluate(node.format_spec) if node.format_spec else "")
            case ast.NamedExpr() if self.frame.scope is self.facts.scope:  # Not where a condition may skip it.
                self.assign(node.target, value := self.evaluate(node.value))
                return value
            case ast.Lambda():
                return self.close(node)
        raise Unsupported(quoted(node), hint=way_round_syntax(node))

    def _arithmetic(self, node: ast.BinOp) -> Any:
        # `a + b + c + ...` leans left, deeper than Python could recurse.
        chain = [node]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.evaluate(chain[-1].left)
        for link in reversed(chain):
            value, right = self.operands(link.op, value, self.evaluate(link.right))
            value = getattr(operator, f"__{ARITHMETIC[type(link.op)]}__")(self.wrap(value), self.wrap(right))
        return self.own(value) if isinstance(value, list) else value

    def _compare(self, left: Any, kinds: list[ast.cmpop], others: list[ast.expr]) -> Any:
        kind, right = kinds[0], self.evaluate(others[0])
        if isinstance(kind, ast.Is | ast.IsNot) and isinstance(left, OrNone) and right is None:
            found = to_bool(self.recorder, left.when if isinstance(kind, ast.IsNot) else negated(left.when))
        elif isinstance(kind, ast.Is | ast.IsNot):
            found = self.identical(left, right) == isinstance(kind, ast.Is)
        elif not isinstance(kind, ast.In | ast.NotIn):
            found = _COMPARE[type(kind)](self.wrap(left), self.wrap(right))
        else:
            found = self._contains(right if type(right) is dict else self.wrap(right), self.wrap(left))
            found = found if isinstance(kind, ast.In) else logical_not(self.recorder, found)
        if len(kinds) == 1:
            return found

        def rest() -> Any:
            return to_bool(self.recorder, self._compare(right, kinds[1:], others[1:]))

        return self._select(condition_of(self.recorder, found), rest, lambda: False)

    def _contains(self, items: Any, value: Any) -> Any:
        if is_array(items) or (type(items) is np.ndarray and is_traced(value)):
            return (tensor(self.recorder, items) == value).any().item()
        if isinstance(items, dict) and isinstance(value, Tensor):
            items = tuple(items)
        if is_traced(items) and not isinstance(items, tuple | list | dict):
            raise Unsupported("`in` on a symbolic range or an iterator", hint="Compare with its ends.")
        if isinstance(items, dict) or not (is_traced(value) or is_traced(items)):
            return value in (self.consume(items) if isinstance(items, Iterator) else items)
        members = sorted(items) if isinstance(items, frozenset) else self.iterate(items)
        return self.call(any, ([value == item for item in members],), {})

    def condition(self, node: ast.expr) -> Condition:
        """The truth of `node`. In `i > 0 and x[i - 1] > 0`, each part is evaluated only where it is reached."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return self.condition(node.operand).negated()
        if not isinstance(node, ast.BoolOp):
            return condition_of(self.recorder, self._tested(self.evaluate(node)))
        conjunction = isinstance(node.op, ast.And)
        found = self.condition(node.values[0])
        for part in node.values[1:]:
            if found.decided is None:
                try:
                    with self.on_side(found, conjunction):
                        second = self.condition(part)
                except Stopped:
                    return condition_of(self.recorder, not conjunction)
                found = joined(self.recorder, found, second, conjunction)
            elif found.decided == conjunction:
                found = self.condition(part)
        return found

    def _select(self, condition: Condition, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        def merged() -> Any:
            values = []
            for side, taken in (then, True), (otherwise, False):
                with self.on_side(condition, taken):
                    values.append(side())
            return merge(self.recorder, condition, *values)

        return self.fork(condition, merged, then, otherwise)

    @contextmanager
    def on_side(self, condition: Condition, taken: bool) -> Iterator[None]:
        """Trace what runs where `condition` is `taken`."""
        try:
            with self.facts.inside(condition.side(self.facts.scope, taken)):
                yield
        except Stopped as stopped:
            if stopped.scope.loops != self.facts.scope.loops:  # If the loop is empty, this side goes on.
                raise Unsupported("a loop that raises in every iteration") from None
            stopped.side = taken
            raise

    def fork(
        self, condition: Condition, both: Callable[[], Any], then: Callable[[], Any], otherwise: Callable[[], Any]
    ) -> Any:
        """Trace `both` sides. If that fails and sizes alone decide, require the side that large ones take.

        If one side raises, the other needs no condition on data: its results count only where it is taken.
        """
        if condition.decided is not None:
            return then() if condition.decided else otherwise()
        checkpoint, variables = self.recorder.checkpoint(), dict(self.frame.variables)
        try:
            return both()
        except Stopped as stopped:
            goes_on = not stopped.side
        except Error:
            if condition.data is not None or self.facts.varies(condition.holds):
                raise
            self.recorder.retry(checkpoint)
            self.frame.variables = variables
            return then() if self.facts.decide("a condition", condition.holds) else otherwise()
        if goes_on:  # It has been traced under its condition, and before the check.
            self.recorder.retry(checkpoint)
            self.frame.variables = dict(variables)
            with suppress(Stopped), self.on_side(condition, False):
                otherwise()
        self.frame.variables = variables
        with self.facts.inside(self.facts.scope.where(condition.holds if goes_on else condition.fails)):
            return then() if goes_on else otherwise()

    def _short_circuit(self, parts: list[ast.expr], conjunction: bool) -> Any:
        first = self.evaluate(parts[0])
        if len(parts) == 1:
            return first
        sides = (lambda: self._short_circuit(parts[1:], conjunction)), (lambda: first)
        return self._select(condition_of(self.recorder, self._tested(first)), *(sides if conjunction else sides[::-1]))
