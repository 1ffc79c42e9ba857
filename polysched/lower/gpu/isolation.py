"""Take virtual threads and vector lanes out of isl's hands, and tell full tiles from partial ones."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

import islpy as isl

from polysched.analysis.progressions import Lane
from polysched.analysis.spans import without
from polysched.lower.lowered import Item, Work, box
from polysched.model.affine import from_set
from polysched.model.index import FALSE, TRUE, Index
from polysched.model.statements import Barrier, elements


@dataclass(frozen=True)
class Isolation:
    """`context` holds throughout the kernel. `steady` are the variables that are the same in every block and turn."""

    context: isl.Set
    registers: Set[str]
    steady: Set[str]

    def isolated(self, items: Sequence[Item]) -> tuple[Item, ...]:
        """`items` with neighbours joined that run for the same values, and with no lane in any `where`.

        Lanes are independent, so they may run innermost. Each piece of work gets the guard of a single lane, and the
        condition under which no lane needs it.
        """
        joined: list[Item] = []
        for item in items:
            last = joined[-1] if joined else None
            if isinstance(item, Work) and isinstance(last, Work) and _together(last, item):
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
        guard, whole = from_set(work.where, known=known.intersect(_box(work.lanes))), None
        if not self.registers.isdisjoint(element.array for element in elements(work.bodies)):
            # If every block has threads on both sides, its warps would run both versions of the work.
            full = FALSE if full.variables <= self.steady else full
            if work.lanes[-1].vector:
                whole = _for_all(work.where, work.lanes[-1:], known.intersect(_box(work.lanes[:-1])))
        return replace(work, where=some, guard=guard, full=full, whole=whole)


def _together(first: Work, second: Work) -> bool:
    if isinstance(first.bodies[0], Barrier) or isinstance(second.bodies[0], Barrier):
        return False
    return (first.lanes, first.is_collective) == (second.lanes, second.is_collective) and first.where.is_equal(
        second.where
    )


def _box(lanes: Sequence[Lane]) -> isl.Set:
    return box((lane.variable, lane.extent) for lane in lanes)


def _for_all(where: isl.Set, lanes: Sequence[Lane], known: isl.Set) -> Index:
    """The condition that `where` holds for every value of `lanes`, given what is `known`."""
    short = without(known.intersect(_box(lanes)).subtract(where), [lane.variable for lane in lanes]).coalesce()
    if short.is_empty():
        return TRUE
    # Among pieces with different divisions, what isl coalesces to can depend on addresses in memory.
    rest = known.subtract(short).compute_divs().align_divs().coalesce()
    return FALSE if rest.is_empty() else from_set(rest, known=known)
