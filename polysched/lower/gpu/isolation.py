"""Move virtual threads and vector lanes from isl's sets into guards, and isolate full tiles from partial ones."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

import islpy as isl

from polysched.analysis.progressions import Lane
from polysched.analysis.spans import without
from polysched.lower.gpu.items import lane_box
from polysched.lower.lowered import Item, Work
from polysched.model.affine import from_set
from polysched.model.index import FALSE, TRUE, Index
from polysched.model.statements import Barrier, Leave, elements


@dataclass(frozen=True)
class Isolation:
    """`context` holds throughout the kernel. `invariant` variables are the same in all blocks and iterations."""

    context: isl.Set
    registers: Set[str]
    invariant: Set[str]

    def isolated(self, items: Sequence[Item]) -> tuple[Item, ...]:
        """`items` with neighbours joined that run for the same values, and with no lane in any `where`.

        Lanes are independent, so they may run innermost. Each piece of work gets the guard of a single lane, and the
        condition under which no lane needs it.
        """
        joined: list[Item] = []
        for item in items:
            last = joined[-1] if joined else None
            if isinstance(item, Work) and isinstance(last, Work) and _may_join(last, item):
                joined[-1] = replace(last, bodies=last.bodies + item.bodies)
            else:
                joined.append(item)
        return tuple(
            self._work(item) if isinstance(item, Work) else replace(item, body=self.isolated(item.body))
            for item in joined
        )

    def _work(self, work: Work) -> Work:
        if not work.lanes:
            return work
        some = without(work.where, [lane.variable for lane in work.lanes]).coalesce()
        known = some.intersect(self.context)
        if (full := _for_all(work.where, work.lanes, known)) == TRUE:
            return replace(work, where=some)
        guard, whole = from_set(work.where, known=known.intersect(lane_box(work.lanes))), None
        if not self.registers.isdisjoint(element.array for element in elements(work.bodies)):
            # If every block has threads on both sides, its warps would run both versions of the work.
            full = FALSE if full.variables <= self.invariant else full
            if work.lanes[-1].vector:
                whole = _for_all(work.where, work.lanes[-1:], known.intersect(lane_box(work.lanes[:-1])))
        return replace(work, where=some, guard=guard, full=full, whole=whole)


def _may_join(first: Work, second: Work) -> bool:
    if isinstance(first.bodies[0], Barrier | Leave) or isinstance(second.bodies[0], Barrier | Leave):
        return False
    if first.is_async or second.is_async:
        return False
    is_alike = first.lanes == second.lanes and first.is_collective == second.is_collective
    return is_alike and first.where.is_equal(second.where)


def _for_all(where: isl.Set, lanes: Sequence[Lane], known: isl.Set) -> Index:
    """The condition that `where` holds for every value of `lanes`, given what is `known`."""
    short = without(known.intersect(lane_box(lanes)).subtract(where), [lane.variable for lane in lanes]).coalesce()
    if short.is_empty():
        return TRUE
    # Among pieces with different divisions, what isl coalesces to can depend on addresses in memory.
    rest = known.subtract(short).compute_divs().align_divs().coalesce()
    return FALSE if rest.is_empty() else from_set(rest, known=known)
