"""`for` and `while`: which way a loop is run, and over what."""

from __future__ import annotations

import ast
import operator
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from polysched.errors import Error, Unsupported
from polysched.frontend.limits import OverLimit
from polysched.frontend.python.control.cells import Retype
from polysched.frontend.python.control.evaluate import Evaluator
from polysched.frontend.python.control.foresight import foresee
from polysched.frontend.python.control.lists import ON_ARRAYS, Rows, appended, filling, is_long
from polysched.frontend.python.control.loops import Peel, is_integer, trace_loop
from polysched.frontend.python.syntax.exits import Counting, Loop
from polysched.frontend.tracing.iteration import Grid, Walk, walk_of
from polysched.frontend.tracing.record import NotConstant
from polysched.frontend.tracing.values import MAX_ITERATIONS, MAX_UNROLLED, is_traced
from polysched.model.index import Index, product

# A loop on constants alone is left to Python if it takes no more work than this.
_REHEARSED_WORK = 5_000


class Repeater(Evaluator):
    @abstractmethod
    def run_block(self, block: Sequence[ast.stmt]) -> object: ...

    def reach(self, file: str, line: int) -> None:
        self.recorder.file, self.recorder.line = file, line
        self.facts.place = f"{os.path.basename(file)}:{line}"

    def run_for(self, node: ast.For) -> None:
        values = self.evaluate(node.iter)
        walk = walk_of(self.recorder, values)
        walks = values.walks if isinstance(values, Grid) else () if walk is None else (walk,)

        def unroll(items: Iterable[Any]) -> None:
            for item in items:
                self.assign(node.target, item)
                if not self._iteration(node):
                    break

        if not walks:
            return unroll(self.iterate(values))
        self.consume(values)
        target = self.frame.routine.exits.targets.get(node, node.target)
        names = re.findall(r"\w+", ast.unparse(target)) or ["i"]

        def nest(*items: Any) -> None:
            if (depth := len(items)) < len(walks):
                inner = values.inside(items) if walk is None else walk
                trace_loop(self.frame, node, names[min(depth, len(names) - 1)], inner, partial(nest, *items))
            else:
                self.assign(node.target, values.item(items) if walk is None else items[0])
                self._iteration(node)

        def collect(walk: Walk, lists: dict[str, list[Any]]) -> None:
            rows = {name: Rows(walk) for name in lists}
            self.frame.variables = self.frame.variables | rows
            trace_loop(self.frame, node, names[0], filling(walk, rows.values()), nest)
            for name, first in lists.items():
                # `np.asarray` would give this very array, where it copies a list.
                self.frame.assign(name, replace(rows[name].behind(first), writeable=False))

        lists = self._collected(node) if walk is not None and is_long(walk) else {}
        trace = partial(collect, walk, lists) if walk is not None and lists else nest
        count = product(each.count for each in walks)
        trace = trace if walk is None else partial(self._carrying, walk, trace)
        self._loop(node, count, trace, partial(unroll, values if walk is None else walk))

    def _carrying(self, walk: Walk, trace: Callable[[], None]) -> None:
        """Trace a loop, and again if it overwrites items that its iterator has read and keeps, as `pairwise` does."""
        checkpoint, variables = self.recorder.checkpoint(), dict(self.frame.variables)
        trace()
        if walk.must_carry(checkpoint[0]):
            self.recorder.retry(checkpoint)
            self.frame.variables = variables
            trace()

    def _collected(self, node: ast.For) -> dict[str, list[Any]]:
        """The lists that may as well be arrays once the loop has appended to them."""

        def is_numpy(function: ast.expr) -> bool:
            with suppress(Unsupported):
                return (
                    isinstance(function, ast.Attribute)
                    and isinstance(function.value, ast.Name)
                    and self.evaluate(function) in ON_ARRAYS
                )
            return False

        found = appended(self.frame.routine, node)
        return {name: self.load(name) for name, takers in found.items() if all(map(is_numpy, takers))}

    def run_while(self, node: ast.While) -> None:
        def unroll() -> None:
            hint = "Count its iterations, as in `while n < limit and ...`, or use `for` with `break`."
            for _ in range(MAX_ITERATIONS + 1):
                if (again := self.condition(node.test).decided) is None:
                    raise Unsupported("a `while` loop whose condition is not known while tracing", hint=hint)
                if not again or not self._iteration(node):
                    return
            raise Unsupported(f"a `while` loop of more than {MAX_ITERATIONS} iterations", hint=hint)

        exits = self.frame.routine.exits
        if (counting := exits.countings.get(node)) is None or (walk := self._counted(counting)) is None:
            return unroll()
        name = getattr(exits.targets.get(node), "id", counting.name)
        trace = partial(trace_loop, self.frame, node, name, walk, lambda _: self._iteration(node))
        self._loop(node, walk.count, trace, unroll)

    def _counted(self, counting: Counting) -> Walk | None:
        """The values of a `while` loop's counter, if they are a range."""
        start, bound = self.load(counting.name), self.evaluate(counting.bound)
        if not (is_integer(start) and is_integer(bound)):
            return None
        try:
            step = self.evaluate(counting.step)
        except Unsupported:  # Python looks at it only if the body runs.
            return None
        if not is_integer(step) or operator.index(step) * counting.direction <= 0:
            return None
        return walk_of(self.recorder, self.call(range, (start, bound + counting.past, step), {}))

    def _iteration(self, node: Loop) -> bool:
        """Run the body. False if it has certainly stopped the loop."""
        self.run_block(node.body)
        self.reach(self.frame.function.__code__.co_filename, node.lineno)
        variables, routine = self.frame.variables, self.frame.routine
        if self.recorder.rehearsal is not None and is_traced([variables.get(n) for n in routine.assigned_in(node)]):
            raise NotConstant
        return variables.get(routine.exits.flags.get(node, "")) is not True

    def _loop(self, node: Loop, count: Index, trace: Callable[[], None], unroll: Callable[[], None]) -> None:
        """Run a loop in the first way that works: in plain Python, as a loop of the program, or unrolled."""
        recorder, checkpoint, variables = self.recorder, self.recorder.checkpoint(), dict(self.frame.variables)
        if recorder.rehearsal is not None:
            if not count.is_constant:
                raise NotConstant
            return unroll()
        if count.is_constant and not self.frame.routine.stores_in(node):
            # So what it computes from constants stays one, and can be a size. A new scope keeps lists from changing.
            recorder.rehearsal = recorder.work + _REHEARSED_WORK
            try:
                with suppress(NotConstant, Error, Retype, Peel), self.facts.inside(replace(self.facts.scope)):
                    return unroll()
            finally:
                recorder.rehearsal = None
            recorder.roll_back(checkpoint)
            self.frame.variables = dict(variables)
        place = f"{os.path.basename(self.frame.function.__code__.co_filename)}:{node.lineno}"
        is_short = count.is_constant and count.constant <= MAX_ITERATIONS
        if is_short and recorder.unrolling.includes(place):
            recorder.notes.append(
                f"the loop at {place} is unrolled, because of an integer that only Python can compute"
            )
            return unroll()
        try:
            trace()
            most = MAX_ITERATIONS if self.frame.routine.stores_in(node) else MAX_UNROLLED
            foresee(recorder, checkpoint[0], place, count, most)
            if node in self.frame.routine.exits.flags:
                recorder.notes.append(f"the loop at {place} idles through the iterations that are left when it stops")
            return None
        except Unsupported as refusal:
            if isinstance(refusal, OverLimit) or not is_short:
                raise
            with suppress(OverLimit):  # Then the refusal says more.
                recorder.retry(checkpoint)
                self.frame.variables = variables
                recorder.notes.append(f"the loop at {place} is unrolled, because of {refusal.construct.rstrip(',')}")
                return unroll()
            raise
