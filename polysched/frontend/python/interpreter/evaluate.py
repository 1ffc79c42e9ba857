"""The expressions of a traced function."""

from __future__ import annotations

import ast
import inspect
import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, DataError, Error, Unsupported
from polysched.frontend.limits import MAX_ITERATIONS, unrolled
from polysched.frontend.python.control.lists import ON_ARRAYS, is_worth_a_loop, tabulate
from polysched.frontend.python.control.variables import CallFrame, PartlyAssigned, resolved
from polysched.frontend.python.interpreter.call_dispatch import CallDispatcher, check_operands, refused_call
from polysched.frontend.python.outside.guards import MISSING
from polysched.frontend.python.syntax.ast_helpers import assigned
from polysched.frontend.python.syntax.generators import REDUCERS, STOPPING, Reducer, as_loops, as_search
from polysched.frontend.python.syntax.source import Definition
from polysched.frontend.tracing.booleans import negated
from polysched.frontend.tracing.conversions import read, tensor
from polysched.frontend.tracing.facts import Scope
from polysched.frontend.tracing.iteration_spaces import Elements, space_of
from polysched.frontend.tracing.optional import OrNone
from polysched.frontend.tracing.queries import is_array, is_traced
from polysched.frontend.tracing.refusals import Outright, way_round_keyword, way_round_syntax
from polysched.frontend.tracing.tracers import Closure, Masked, Tensor, Tracer
from polysched.model.dtypes import BOOL
from polysched.model.index import equal
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.frontend.python.control.conditions import Condition, condition_of, joined, merge
    from polysched.frontend.python.control.overflows import predict_overflows
    from polysched.frontend.python.numbers.scalar_functions import logical_not, to_bool
    from polysched.frontend.tracing.from_data import prefer_unrolling

_ARITHMETIC = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and",
    ast.BitOr: "or", ast.BitXor: "xor",
}  # fmt: skip
_UNARY: dict[type, Callable[[Any], Any]] = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert}
_COMPARE: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}  # fmt: skip

_PASS_IT = "Pass it as an argument."
# What Python and NumPy raise for code that is wrong.
FAULTS = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, NameError, MemoryError)


class Raised(ArgumentError):
    """The function reaches a `raise`, or fails an `assert`, whatever its data."""


@dataclass(eq=False)
class Stopped(Exception):
    """A path that data chooses has met a `raise` in `scope`, whose check is recorded. It is the `side` of a branch."""

    scope: Scope
    side: bool = True


def located(error: Exception, file: str, line: int, construct: Callable[[], str]) -> Exception:
    """`error` as one of ours, with the user's place in it."""
    if isinstance(error, Unsupported):
        return error if error.file else type(error)(error.construct, file=file, line=line, hint=error.hint)
    if isinstance(error, Error):
        return error
    if (hint := way_round_keyword(error)) is not None:
        return Outright(construct(), file=file, line=line, hint=hint)
    found = Unsupported(construct(), file=file, line=line, hint=f"{type(error).__name__}: {error}")
    found.__cause__ = error
    return found


def located_in(function: Callable[..., Any], error: Exception) -> Exception:
    """The same, for an error that no line of `function` has claimed."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else ("", 0)
    if isinstance(error, RecursionError):
        hint = "Write recursion that data ends as a `while` loop."
        return Unsupported("nesting this deep", file=file, line=line, hint=hint)
    return located(error, file, line, lambda: "this call")


def quoted(node: ast.AST) -> str:
    try:
        text = ast.unparse(node).partition("\n")[0]
    except RecursionError:
        return "this expression"
    return f"`{text if len(text) <= 60 else text[:57] + '...'}`"


def _binds_a_name(root: ast.expr) -> bool:
    return any(isinstance(node, ast.NamedExpr) for node in ast.walk(root))


def _is_fold(function: Any, call: ast.Call) -> bool:
    """Whether it is `sum(term for ...)` or the like, with at most a start, and binds no name outside itself."""
    if function not in REDUCERS or _binds_a_name(call.args[0]):
        return False
    if not call.keywords:
        return len(call.args) <= (2 if function is sum else 1)
    only_a_start = list(map(type, call.args)) == [ast.GeneratorExp] and [k.arg for k in call.keywords] == ["start"]
    return only_a_start and function in (sum, math.prod)


class Evaluator(CallDispatcher):
    frame: CallFrame
    depth = 0  # How many functions are running.

    @abstractmethod
    def close(self, node: Definition) -> Closure: ...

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

    def load(self, name: str) -> Any:
        frame: CallFrame | None = self.frame
        while frame is not None:
            if name in frame.locals:
                if name not in frame.variables:
                    raise NameError(f"{name} is read before it is assigned.")
                if not isinstance(held := frame.variables[name], PartlyAssigned):
                    return value.narrowed() if isinstance(value := resolved(held), OrNone) else value
                self.recorder.assertion(read(self.recorder, held.when, BOOL), f"`{name}` is read before it is assigned")
                if frame is self.frame and frame.scope is self.facts.scope:  # From here on it has its value.
                    frame.variables[name] = held.value
                return held.value
            frame = frame.parent
        function = self.frame.function
        if name in function.__code__.co_freevars and function.__closure__:
            value = self.guards.cell(function.__closure__[function.__code__.co_freevars.index(name)], name)
        else:
            value = self.guards.global_name(function, name)
        if value is MISSING:
            raise NameError(f"{name} is not defined.")
        return value

    def _arithmetic(self, node: ast.BinOp) -> Any:
        # `a + b + c + ...` leans left, deeper than Python could recurse.
        chain = [node]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.evaluate(chain[-1].left)
        for link in reversed(chain):
            check_operands(value, right := self.evaluate(link.right))
            value = getattr(operator, f"__{_ARITHMETIC[type(link.op)]}__")(self.wrap(value), self.wrap(right))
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

    def _tested(self, value: Any) -> Any:
        """For Python to take its truth, which for these does not depend on what they hold."""
        return value if type(value) in (tuple, list, dict) else self.wrap(value)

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

    def iterate(self, values: Any) -> Iterator[Any]:
        """The items of something that is gone through while tracing."""
        items = values if type(values) in (tuple, list, dict) else self.wrap(values)
        self.consume(values)
        for count, value in enumerate(items, 1):
            unrolled(count)
            yield self.unwrap(value)

    def _items(self, nodes: list[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            items += self.iterate(self.evaluate(node.value)) if isinstance(node, ast.Starred) else [self.evaluate(node)]
        return items

    def _entries(self, pairs: Iterable[tuple[ast.expr | str | None, ast.expr]]) -> dict[Any, Any]:
        entries = {}
        for key, value in pairs:
            if key is None:
                entries.update(self._tested(self.evaluate(value)))
            else:
                name = key if isinstance(key, str) else self.wrap(self.evaluate(key))
                entries[name] = self.evaluate(value)
        return entries

    def _call(self, node: ast.Call) -> Any:
        function = self.evaluate(node.func)
        if function is print:  # Its arguments would go with it.
            raise refused_call(function, ())
        first = node.args[0] if node.args else None
        if not isinstance(first, ast.GeneratorExp | ast.ListComp) or not isinstance(function, Hashable):
            args = self._items(node.args)
        elif _is_fold(function, node):
            return self._fold(function, first, *node.args[1:], *(part.value for part in node.keywords))
        elif isinstance(first, ast.ListComp):
            rows = self._rows(first) if function in ON_ARRAYS else self.evaluate(first)
            args = [rows, *self._items(node.args[1:])]
        elif function in REDUCERS or function in (tuple, list, dict, sorted, math.fsum):
            # Nothing runs between the items of a generator that goes straight into one of these.
            args = [self._comprehend(first.generators, first.elt), *self._items(node.args[1:])]
        elif function is next and len(node.args) <= 2 and not node.keywords and not _binds_a_name(first):
            search = self.close(as_search(first, has_default=len(node.args) == 2))
            return search(self.evaluate(first.generators[0].iter), *self._items(node.args[1:]))
        elif function is np.fromiter and len(node.args) + len(node.keywords) == 2:
            function, listed = np.array, ast.copy_location(ast.ListComp(first.elt, first.generators), first)
            args = [self._rows(listed), *self._items(node.args[1:])]
        else:
            raise Unsupported("a generator expression here", hint="Use a list comprehension.")
        return self.call(function, tuple(args), self._entries((part.arg, part.value) for part in node.keywords))

    def _fold(self, function: Any, terms: ast.GeneratorExp | ast.ListComp, start: ast.expr | None = None) -> Any:
        def run(reducer: Reducer) -> Any:
            items, first = self.evaluate(terms.generators[0].iter), self.evaluate(start) if start else reducer.start
            return self.close(as_loops(terms, reducer))(items, first, reducer.function)

        checkpoint, written = self.recorder.checkpoint(), self._writes_from_here()
        if isinstance(terms, ast.GeneratorExp) and function in STOPPING:
            with suppress(DataError):  # Python may stop before the term that fails.
                total = run(REDUCERS[function])
                if not written():
                    return total
            self.recorder.retry(checkpoint)
            return run(STOPPING[function])
        total = run(REDUCERS[function])
        if isinstance(terms, ast.ListComp) and is_array(total) and written():
            # The list is complete before its first item is used, and that may be a view of what a later one writes.
            self.recorder.retry(checkpoint)
            return self.call(function, (self.evaluate(terms), *([self.evaluate(start)] if start else [])), {})
        if isinstance(total, OrNone):
            self.recorder.assertion(total.when.at(), f"a {function.__name__} is of no items")
            return total.value
        return function(()) if total is None else total

    def _rows(self, node: ast.expr) -> Any:
        """A list that is about to become an array. A long or symbolic comprehension becomes it at once, in a loop."""
        if not isinstance(node, ast.ListComp) or len(node.generators) > 1:
            return self.evaluate(node)
        (part,) = node.generators
        space = space_of(self.recorder, values := self.evaluate(part.iter))

        def row(item: Any) -> Any:
            with self._comprehension_frame(node.generators):
                self.assign(part.target, item)
                return self._rows(node.elt)

        def test(item: Any) -> Condition:
            with self._comprehension_frame(node.generators):
                self.assign(part.target, item)
                return self.condition(ast.BoolOp(ast.And(), part.ifs))

        def unrolled_rows(items: Iterable[Any]) -> list[Any]:
            return [row(item) for item in items if not part.ifs or test(item).value(self.recorder)]

        if space is None:
            return unrolled_rows(self.iterate(values))
        self.consume(values)
        place = f"{self.facts.place}:{node.col_offset}"
        is_unrolled = space.count.is_constant and place in self.recorder.unrolled_loops
        if (part.ifs or is_worth_a_loop(space)) and not is_unrolled:
            checkpoint = self.recorder.checkpoint()
            try:
                rows = tabulate(space, getattr(part.target, "id", "i"), row, test if part.ifs else None)
                prefer_unrolling(self.recorder, checkpoint[0], space.count)
                predict_overflows(self.recorder, checkpoint[0], place, space.count, MAX_ITERATIONS)
                return rows
            except Unsupported:
                self.recorder.retry(checkpoint)
        return unrolled_rows(space)

    def _comprehend(self, generators: list[ast.comprehension], *parts: ast.expr) -> list[Any]:
        """The items of a comprehension, which runs in a frame of its own: values, or pairs for a dict."""
        items: list[Any] = []

        def level(depth: int, values: Any) -> None:
            for value in self.iterate(values):
                self.assign(generators[depth].target, value)
                if not all(self._tested(self.evaluate(test)) for test in generators[depth].ifs):
                    continue
                if depth + 1 < len(generators):
                    level(depth + 1, self.evaluate(generators[depth + 1].iter))
                else:
                    items.append(self.evaluate(parts[0]) if len(parts) == 1 else tuple(map(self.evaluate, parts)))

        values = self.evaluate(generators[0].iter)
        with self._comprehension_frame(generators):
            level(0, values)
        return items

    @contextmanager
    def _comprehension_frame(self, generators: list[ast.comprehension]) -> Iterator[None]:
        outer = self.frame
        self.frame = CallFrame(outer.function, outer.info, assigned(part.target for part in generators), outer)
        try:
            yield
        finally:
            self.frame = outer

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name():
                self.frame.assign(target.id, value)
            case ast.Subscript():
                self._store(self.evaluate(target.value), self.evaluate(target.slice), value)
            case ast.Attribute():
                self.set_attribute(self.evaluate(target.value), target.attr, value)
            case ast.Tuple() | ast.List():
                self._unpack(target.elts, value)
            case _:
                raise Outright(f"assigning to {quoted(target)}", hint=way_round_syntax(target))

    def _store(self, owner: Any, key: Any, value: Any) -> None:
        if isinstance(owner, np.ndarray):
            self.recorder.ask_to_write(owner)
            raise Outright("writing to an array that the function neither made nor was given", hint=_PASS_IT)
        if not isinstance(owner, Tensor | Masked | Elements):
            is_there = type(owner) is list or (isinstance(owner, dict) and self.wrap(key) in owner)
            if is_array(value) and is_there and self.unwrap(self.subscript(owner, key)) is value:
                return  # `owner[key] += 1` has written in place.
            self.check_assignable(owner)
        owner[self.wrap(key)] = self.wrap(value)

    def _unpack(self, targets: list[ast.expr], value: Any) -> None:
        stars = [n for n, target in enumerate(targets) if isinstance(target, ast.Starred)]
        is_one_row_each = is_array(value) and value.ndim and not stars
        if is_one_row_each and self.facts.require("unpacking", equal(value.extents[0], len(targets))):
            items = [value[n] for n in range(len(targets))]
        else:
            items = list(self.iterate(value))
        if stars and (spare := len(items) - len(targets) + 1) >= 0:
            items[stars[0] : stars[0] + spare] = [self.own(items[stars[0] : stars[0] + spare])]
        if len(items) != len(targets):
            raise ValueError(f"{len(items)} values go to {len(targets)} targets.")
        for target, item in zip(targets, items, strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    def update(self, node: ast.AugAssign) -> None:
        def updated(old: Any) -> Any:
            check_operands(old, value := self.evaluate(node.value))
            if isinstance(old, np.ndarray):
                self.recorder.ask_to_write(old)
                raise Outright("writing to an array that the function neither made nor was given", hint=_PASS_IT)
            if hasattr(type(old), f"__i{_ARITHMETIC[type(node.op)]}__") and not isinstance(old, Tracer):
                self.check_mutable(old)
            else:
                old = self.wrap(old)
            return getattr(operator, f"__i{_ARITHMETIC[type(node.op)]}__")(old, self.wrap(value))

        if isinstance(node.target, ast.Attribute):
            owner = self.evaluate(node.target.value)
            self.set_attribute(owner, node.target.attr, updated(self.unwrap(self.attribute(owner, node.target.attr))))
            return
        if isinstance(node.target, ast.Name) and node.target.id in self.frame.info.outer:
            if not is_array(old := self.evaluate(node.target)) or updated(old) is not old:
                hint = "Pass the value in, and return the new one."
                raise Unsupported(f"assigning to `{node.target.id}`, which is global or nonlocal,", hint=hint)
            return
        if not isinstance(node.target, ast.Subscript):
            self.assign(node.target, updated(self.evaluate(node.target)))
            return
        owner, key = self.evaluate(node.target.value), self.evaluate(node.target.slice)
        self._store(owner, key, updated(self.unwrap(self.subscript(owner, key))))
