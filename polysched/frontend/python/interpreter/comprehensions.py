"""Displays, comprehensions, and the arguments of calls, where a comprehension may become a loop."""

from __future__ import annotations

import ast
import math
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from polysched.errors import DataError, Unsupported
from polysched.frontend.limits import MAX_ITERATIONS, unrolled
from polysched.frontend.python.control.lists import ON_ARRAYS, is_worth_a_loop, tabulate
from polysched.frontend.python.control.variables import CallFrame
from polysched.frontend.python.interpreter.assignments import Assigner
from polysched.frontend.python.interpreter.call_dispatch import refused_call
from polysched.frontend.python.syntax.ast_helpers import assigned
from polysched.frontend.python.syntax.generators import REDUCERS, STOPPING, Reducer, as_loops, as_search
from polysched.frontend.python.syntax.source import Definition
from polysched.frontend.tracing.iteration_spaces import space_of
from polysched.frontend.tracing.optional import OrNone
from polysched.frontend.tracing.queries import is_array
from polysched.frontend.tracing.tracers import Closure
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.frontend.python.control.conditions import Condition
    from polysched.frontend.python.control.overflows import predict_overflows
    from polysched.frontend.tracing.from_data import prefer_unrolling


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


class Comprehender(Assigner):
    @abstractmethod
    def close(self, node: Definition) -> Closure: ...

    @abstractmethod
    def condition(self, node: ast.expr) -> Condition: ...

    def _tested(self, value: Any) -> Any:
        """For Python to take its truth, which for these does not depend on what they hold."""
        return value if type(value) in (tuple, list, dict) else self.wrap(value)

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
            if not isinstance(node, ast.Starred):
                items.append(self.evaluate(node))
            elif isinstance(node.value, ast.GeneratorExp):
                items += self._comprehend(node.value.generators, node.value.elt)
            else:
                items += self.iterate(self.evaluate(node.value))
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
