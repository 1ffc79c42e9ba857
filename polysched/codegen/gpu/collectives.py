"""The IR of a kernel's body, in which all threads of a block reach each barrier and shuffle together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import islpy as isl

from polysched.analysis.spans import without
from polysched.codegen.gpu.lanes import expand_work
from polysched.lower.addresses import Memory
from polysched.lower.ir import Node, Run
from polysched.lower.lowered import Item, LoweredKernel, SerialLoop, Work
from polysched.lower.walk import walk
from polysched.model.index import Index
from polysched.model.ranges import Ranges
from polysched.model.statements import Barrier
from polysched.polyhedra.sets import one_piece


@dataclass(frozen=True)
class ThreadCode:
    """isl may put any code under a condition on a thread, so it is never shown a barrier beside the `threads`."""

    memory: Memory
    threads: Sequence[str]

    def of(self, items: Sequence[Item], context: isl.Set, ranges: Ranges, outer: Mapping[str, Index]) -> list[Node]:
        nodes: list[Node] = []
        for together, run in groupby(items, _is_together):
            if not together:
                nodes += walk(list(run), context, ranges, self._expand, outer)
                continue
            for item in run:
                if not isinstance(item, Work):
                    nodes += self._loop(item, context, ranges, outer)
                elif isinstance(item.bodies[0], Barrier):
                    nodes.append(Run(item.bodies))
                else:
                    nodes += walk([item], without(context, self.threads), ranges, self._expand, outer)
        return nodes

    def _loop(self, loop: Item, context: isl.Set, ranges: Ranges, outer: Mapping[str, Index]) -> Sequence[Node]:
        """The loop's bounds first, with no thread in sight, and then its body for one iteration."""
        assert isinstance(loop, SerialLoop) and loop.together is not None
        inside = context.intersect(one_piece(loop.together))

        def body(_: Work | LoweredKernel, values: Mapping[str, Index], known: Ranges) -> Sequence[Node]:
            return self.of(loop.body, inside, known, values)

        alone = replace(loop, body=(Work((), loop.together),))
        return walk([alone], without(context, self.threads), ranges, body, outer)

    def _expand(self, work: Work | LoweredKernel, values: Mapping[str, Index], ranges: Ranges) -> Sequence[Node]:
        assert isinstance(work, Work)
        return expand_work(work, values, ranges, self.memory)


def _is_together(item: Item) -> bool:
    if isinstance(item, Work):
        return item.is_collective
    return isinstance(item, SerialLoop) and item.together is not None
