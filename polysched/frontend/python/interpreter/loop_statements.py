"""`for` and `while`: whether a loop is evaluated as a constant, traced as a loop, or unrolled."""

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
from polysched.frontend.limits import MAX_ITERATIONS, MAX_UNROLLED, OverLimit
from polysched.frontend.python.control.lists import ON_ARRAYS, ListBuilder, filling, is_worth_a_loop
from polysched.frontend.python.control.variables import Retrace
from polysched.frontend.python.interpreter.evaluate import Evaluator
from polysched.frontend.python.syntax.exits import Induction, Loop
from polysched.frontend.python.syntax.function_info import appended
from polysched.frontend.tracing.iteration_spaces import IterationSpace, ProductSpace, space_of
from polysched.frontend.tracing.queries import is_integer, is_traced
from polysched.frontend.tracing.recorder import NotConstant
from polysched.model.index import Index, product
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.frontend.python.control.loop_tracing import trace_loop
    from polysched.frontend.python.control.overflows import predict_overflows

# A loop on constants alone is evaluated while tracing if it takes no more work than this.
_CONSTANT_WORK = 5_000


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

        def unroll(items: Iterable[Any]) -> None:
            for item in items:
                self.assign(node.target, item)
                if not self._iteration(node):
                    break

        if not spaces:
            return unroll(self.iterate(values))
        self.consume(values)
        target = self.frame.info.exits.targets.get(node, node.target)
        names = re.findall(r"\w+", ast.unparse(target)) or ["i"]

        def nest(*items: Any) -> None:
            if (depth := len(items)) < len(spaces):
                inner = values.inside(items) if space is None else space
                trace_loop(self.frame, node, names[min(depth, len(names) - 1)], inner, partial(nest, *items))
            else:
                self.assign(node.target, values.item(items) if space is None else items[0])
                self._iteration(node)

        def collect(space: IterationSpace, lists: dict[str, list[Any]]) -> None:
            rows = {name: ListBuilder(space) for name in lists}
            self.frame.variables = self.frame.variables | rows
            trace_loop(self.frame, node, names[0], filling(space, rows.values()), nest)
            for name, first in lists.items():
                # `np.asarray` would give this very array, where it copies a list.
                self.frame.assign(name, replace(rows[name].finished(first), writeable=False))

        lists = self._array_lists(node) if space is not None and is_worth_a_loop(space) else {}
        trace = partial(collect, space, lists) if space is not None and lists else nest
        count = product(each.count for each in spaces)
        trace = trace if space is None else partial(self._trace_with_pairs, space, trace)
        self._run_loop(node, count, trace, partial(unroll, values if space is None else space))

    def _trace_with_pairs(self, space: IterationSpace, trace: Callable[[], None]) -> None:
        """Trace a loop, and again if it overwrites items that its iterator has read and keeps, as `pairwise` does."""
        checkpoint, variables = self.recorder.checkpoint(), dict(self.frame.variables)
        trace()
        if space.must_carry(checkpoint[0]):
            self.recorder.retry(checkpoint)
            self.frame.variables = variables
            trace()

    def _array_lists(self, node: ast.For) -> dict[str, list[Any]]:
        """The lists that may as well be arrays once the loop has appended to them."""

        def is_numpy(function: ast.expr) -> bool:
            if isinstance(function, ast.Attribute) and isinstance(function.value, ast.Name):
                with suppress(Unsupported):
                    return self.evaluate(function) in ON_ARRAYS
            return False

        found = appended(self.frame.info, node)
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

        exits = self.frame.info.exits
        if (induction := exits.inductions.get(node)) is None or (space := self._counted(induction)) is None:
            return unroll()
        name = getattr(exits.targets.get(node), "id", induction.name)
        trace = partial(trace_loop, self.frame, node, name, space, lambda _: self._iteration(node))
        self._run_loop(node, space.count, trace, unroll)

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

    def _iteration(self, node: Loop) -> bool:
        """Run the body. False if it has certainly stopped the loop."""
        self.run_block(node.body)
        self.set_location(self.frame.function.__code__.co_filename, node.lineno)
        variables, info = self.frame.variables, self.frame.info
        must_be_constant = self.recorder.constant_work_limit is not None
        if must_be_constant and any(is_traced(variables.get(name)) for name in info.assigned_in(node)):
            raise NotConstant
        return variables.get(info.exits.flags.get(node, "")) is not True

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
            most = MAX_ITERATIONS if self.frame.info.stores_in(node) else MAX_UNROLLED
            predict_overflows(recorder, checkpoint[0], place, count, most)
            if node in self.frame.info.exits.flags:
                recorder.notes.append(f"the loop at {place} idles through the iterations that are left when it stops")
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
