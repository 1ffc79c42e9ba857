"""`for` and `while`: whether a loop is evaluated as a constant, traced as a loop, or unrolled."""

from __future__ import annotations

import ast
import operator
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from polysched.errors import Error, Unsupported
from polysched.frontend.limits import MAX_ITERATIONS, MAX_UNROLLED, OverLimit
from polysched.frontend.python.control.lists import ON_ARRAYS, ON_ITEMS, ListBuilder, ListUse, filling, is_worth_a_loop
from polysched.frontend.python.control.variables import Retrace
from polysched.frontend.python.interpreter.evaluate import Evaluator
from polysched.frontend.python.syntax.exits import Induction, Loop
from polysched.frontend.python.syntax.function_info import always_appends, appended
from polysched.frontend.tracing.iteration_spaces import IterationSpace, ProductSpace, space_of
from polysched.frontend.tracing.queries import is_integer, is_traced
from polysched.frontend.tracing.recorder import NotConstant
from polysched.frontend.tracing.tracers import exact_index
from polysched.model.index import ZERO, Index, index, negation, product
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.frontend.python.control.conditions import Condition
    from polysched.frontend.python.control.loop_tracing import trace_loop
    from polysched.frontend.python.control.overflows import predict_overflows
    from polysched.frontend.python.control.stopping import Stopping
    from polysched.frontend.tracing.from_data import prefer_unrolling

# A loop on constants alone is evaluated while tracing if it takes no more work than this.
_CONSTANT_WORK = 5_000
# A `while` on constants is unrolled by choice if it records operations in no more iterations than this.
_MOST_DOUBLINGS = 32


class _NotUnrolled(Unsupported):
    """Data decides whether a loop goes on, or it is too long."""


class _NotCounted(Exception):
    """An iteration changes the bound or the step of a `while`, say by assigning an attribute."""


class LoopRunner(Evaluator):
    @abstractmethod
    def run_block(self, block: Sequence[ast.stmt]) -> object: ...

    def set_location(self, file: str, line: int) -> None:
        self.recorder.file, self.recorder.line = file, line
        self.facts.place = f"{os.path.basename(file)}:{line}"

    def run_for(self, node: ast.For) -> None:
        values = self.evaluate(node.iter)
        space = space_of(self.recorder, values)
        spaces = values.spaces if isinstance(values, ProductSpace) else () if space is None else (space,)

        if not spaces:
            return self._unroll(node, self.iterate(values))
        self.consume(values)
        names = re.findall(r"\w+", ast.unparse(node.target)) or ["i"]
        stopping = self._stopping(node)
        if stopping and len(spaces) > 1:  # Each loop of the nest passes the flag on to the one around it.
            stopping = replace(stopping, carried=frozenset([self.frame.info.exits.flags[node]]))

        def nest(*items: Any) -> None:
            if (depth := len(items)) < len(spaces):
                inner = values.inside(items) if space is None else space
                trace_loop(self.frame, node, names[min(depth, len(names) - 1)], inner, partial(nest, *items), stopping)
            else:
                self.assign(node.target, values.item(items) if space is None else items[0])
                self._iteration(node)

        def collect(space: IterationSpace, lists: dict[str, ListUse]) -> None:
            firsts = {name: self.load(name) for name in lists}
            rows = {name: ListBuilder(space, filtered=not always_appends(node, name)) for name in lists}
            self.frame.variables = self.frame.variables | rows
            trace_loop(self.frame, node, names[0], filling(space, rows.values()), nest, stopping)
            for name, first in firsts.items():
                rows[name].check_for(lists[name], first)
                # `np.asarray` would give this very array, where it copies a list.
                self.frame.assign(name, replace(rows[name].finished(first, lists[name]), writeable=False))

        lists = {} if space is None or self.facts.proves(negation(space.is_entered)) else self._array_lists(node)
        if space is not None and not is_worth_a_loop(space) and all(always_appends(node, name) for name in lists):
            lists = {}
        trace = partial(collect, space, lists) if space is not None and lists else nest
        count = product(each.count for each in spaces)
        trace = trace if space is None else partial(self._trace_with_pairs, space, trace)
        self._run_loop(node, count, trace, partial(self._unroll, node, values if space is None else space))

    def _trace_with_pairs(self, space: IterationSpace, trace: Callable[[], None]) -> None:
        """Trace a loop, and again if it overwrites items that its iterator has read and keeps, as `pairwise` does."""
        checkpoint, variables = self.recorder.checkpoint(), dict(self.frame.variables)
        trace()
        if space.must_carry(checkpoint[0]):
            self.recorder.retry(checkpoint)
            self.frame.variables = variables
            trace()

    def _array_lists(self, node: ast.For) -> dict[str, ListUse]:
        """The lists that may as well be arrays once the loop has appended to them, and their uses."""

        def use_by(function: ast.expr) -> ListUse | None:
            owner = function.value if isinstance(function, ast.Attribute) else function
            with suppress(Unsupported):
                if isinstance(owner, ast.Name) and (taker := self.evaluate(function)) in (*ON_ARRAYS, *ON_ITEMS):
                    return ListUse.AS_ARRAY if taker in ON_ARRAYS else ListUse.AS_ITEMS
            return None

        found = {}
        for name, (takers, is_picked, is_returned) in appended(self.frame.info, node).items():
            uses = [*map(use_by, takers), *[ListUse.AS_ITEMS] * is_picked]
            if is_returned:  # A function's caller could do anything with it.
                uses.append(ListUse.AS_RESULT if self.depth == 1 else None)
            if None not in uses:
                found[name] = reduce(operator.or_, filter(None, uses))
        return found

    def run_while(self, node: ast.While) -> None:
        exits = self.frame.info.exits
        if (induction := exits.inductions.get(node)) is None or (space := self._counted(induction)) is None:
            return self._run_uncounted(node)
        bound = self._integer(induction.bound)
        counter = ast.copy_location(ast.Name(induction.name, ast.Load()), node)

        def body(_: Any) -> None:
            before = self._integer(counter)
            self._iteration(node)
            after = self._integer(counter)
            has_other_step = before is not None and (after is None or after - before != index(space.step))
            if has_other_step or self._integer(induction.bound) != bound:
                raise _NotCounted

        name = exits.names.get(node, induction.name)
        trace = partial(trace_loop, self.frame, node, name, space, body, self._stopping(node))
        checkpoint, variables = self.recorder.checkpoint(), dict(self.frame.variables)
        try:
            self._run_loop(node, space.count, trace, lambda: self._unroll(node, self._while_true(node.test, node.test)))
        except _NotCounted:
            self.recorder.retry(checkpoint)
            self.frame.variables = variables
            self._run_uncounted(node)

    def _integer(self, node: ast.expr) -> Index | None:
        """Its value now, if that is a Python int that no data goes into."""
        self.frame.scope = self.facts.scope
        return exact_index(value) if is_integer(value := self.evaluate(node)) else None

    def _stopping(self, node: Loop) -> Stopping | None:
        """What may end a loop before its range does."""
        test = self.frame.info.exits.goes_on(node, counted=True)
        return None if test is None else Stopping(partial(self._test, test))

    def _test(self, test: ast.expr) -> Condition:
        self.frame.scope = self.facts.scope
        return self.condition(test)

    def _while_true(self, first: ast.expr, later: ast.expr) -> Iterator[None]:
        """An item for as long as the tests are known to hold."""
        for done in range(MAX_ITERATIONS + 1):
            if (again := self._test(later if done else first).decided) is None:
                break
            if not again:
                return
            yield None
        raise _NotUnrolled("a `while` loop that is not known to end soon")

    def _unroll(self, node: Loop, items: Iterable[Any]) -> None:
        exits = self.frame.info.exits
        variable, block = exits.unrolled.get(node, (None, node.body))
        for item in items:
            if variable is not None:
                self.frame.assign(variable, item)
            elif isinstance(node, ast.For):
                self.assign(node.target, item)
            self._iteration(node, block)
            if self.frame.variables.get(exits.flags.get(node, "")) is True:
                break

    def _unroll_while(self, node: ast.While, most_traced: int = MAX_ITERATIONS) -> None:
        """Of the iterations, at most `most_traced` may record an operation."""
        for _ in self._while_true(node.test, self.frame.info.exits.goes_on(node, counted=False) or node.test):
            if most_traced < 0:
                raise _NotUnrolled("a long `while` loop")
            recorded = len(self.recorder.operations)
            self._iteration(node)
            most_traced -= len(self.recorder.operations) > recorded

    def _run_uncounted(self, node: ast.While) -> None:
        """Unroll a loop that ends soon, as one that doubles a stride does. Any other goes on until its test fails."""
        recorder, checkpoint, variables = self.recorder, self.recorder.checkpoint(), dict(self.frame.variables)
        if recorder.constant_work_limit is not None:
            return self._unroll_while(node)

        def undo() -> None:
            recorder.retry(checkpoint)
            self.frame.variables = dict(variables)

        # A new scope keeps lists from changing, which could not be undone.
        with suppress(Unsupported), self.facts.inside(replace(self.facts.scope)):
            return self._unroll_while(node, _MOST_DOUBLINGS)
        undo()
        test = self.frame.info.exits.goes_on(node, counted=False)
        assert test is not None
        try:
            entered = self._test(node.test).value(recorder)
            space = IterationSpace(recorder, ZERO, self.facts.unbounded(), 1)
            stopping = Stopping(partial(self._test, test), entered, is_counted=False)
            return trace_loop(self.frame, node, "while", space, lambda _: self._iteration(node), stopping)
        except Unsupported:
            with suppress(_NotUnrolled, OverLimit):  # Then the refusal says more.
                undo()
                return self._unroll_while(node)
            raise

    def _counted(self, induction: Induction) -> IterationSpace | None:
        """The values of a `while` loop's counter, if they are a range."""
        start, bound = self.load(induction.name), self.evaluate(induction.bound)
        if not (is_integer(start) and is_integer(bound)):
            return None
        try:
            step = self.evaluate(induction.step)
        except Unsupported:  # Python looks at it only if the body runs.
            return None
        if not is_integer(step) or operator.index(step) * induction.direction <= 0:
            return None
        return space_of(self.recorder, self.call(range, (start, bound + induction.past, step), {}))

    def _iteration(self, node: Loop, block: Sequence[ast.stmt] | None = None) -> None:
        self.run_block(node.body if block is None else block)
        self.set_location(self.frame.function.__code__.co_filename, node.lineno)
        variables, info = self.frame.variables, self.frame.info
        must_be_constant = self.recorder.constant_work_limit is not None
        if must_be_constant and any(is_traced(variables.get(name)) for name in info.assigned_in(node)):
            raise NotConstant

    def _run_loop(self, node: Loop, count: Index, trace: Callable[[], None], unroll: Callable[[], None]) -> None:
        """Run a loop in the first way that works: in plain Python, as a loop of the program, or unrolled."""
        recorder, checkpoint, variables = self.recorder, self.recorder.checkpoint(), dict(self.frame.variables)
        if recorder.constant_work_limit is not None:
            if not count.is_constant:
                raise NotConstant
            return unroll()
        if count.is_constant and not self.frame.info.stores_in(node):
            # So what it computes from constants stays one, and can be a size. A new scope keeps lists from changing.
            recorder.constant_work_limit = recorder.work + _CONSTANT_WORK
            try:
                with suppress(NotConstant, Error, Retrace), self.facts.inside(replace(self.facts.scope)):
                    return unroll()
            finally:
                recorder.constant_work_limit = None
            recorder.roll_back(checkpoint)
            self.frame.variables = dict(variables)
        place = f"{os.path.basename(self.frame.function.__code__.co_filename)}:{node.lineno}"
        unrolled_because = f"the loop at {place} is unrolled, because of"
        is_short = count.is_constant and count.constant <= MAX_ITERATIONS
        if is_short and place in recorder.unrolled_loops:
            recorder.notes.append(f"{unrolled_because} an integer that only Python can compute")
            return unroll()
        try:
            trace()
            prefer_unrolling(recorder, checkpoint[0], count)
            most = MAX_ITERATIONS if self.frame.info.stores_in(node) else MAX_UNROLLED
            predict_overflows(recorder, checkpoint[0], place, count, most)
            return None
        except Unsupported as refusal:
            if isinstance(refusal, OverLimit) or not is_short:
                raise
            with suppress(OverLimit):  # Then the refusal says more.
                recorder.retry(checkpoint)
                self.frame.variables = variables
                recorder.notes.append(f"{unrolled_because} {refusal.construct.rstrip(',')}")
                return unroll()
            raise
