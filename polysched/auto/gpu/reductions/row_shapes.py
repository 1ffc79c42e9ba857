"""Give a nest the shape of a reduction's rows and columns, if it goes over the same elements through a reshape.

    for g in range(32): for j in range(8*P): s[g] += x[8*g + j // P, j % P]
    for c in range(256): for p in range(P): y[c, p] = x[c, p] / s[c // 8]

The second nest is cut where a row ends, which is after 8 values of `c`. The loops between two cuts then become one:

    for c.outer in range(32): for c.inner*p in range(8*P): y[...] = x[...] / s[c.outer]
"""

from collections.abc import Sequence
from itertools import pairwise, takewhile

from polysched.analysis.spans import Span
from polysched.auto.gpu.reductions.row_fusion import Group
from polysched.auto.gpu.reductions.row_nests import RowNest, span_of
from polysched.auto.plan import Declined, Plan
from polysched.model.index import ONE, Index, product
from polysched.model.state import State
from polysched.model.tree import Loop, chain


def reshape_like(plan: Plan, nest: RowNest, group: Group) -> None:
    """Raises `Declined` unless the nest has as many iterations as the group, or as the group's rows."""
    inner = list(dict.fromkeys(loops for loops in nest.inner.values() if loops))
    if inner:
        targets = [*((loops, group.columns) for loops in inner), (nest.spatial, group.rows)]
    elif _count(plan.state, _spans(plan.state, nest.spatial)) == _count(plan.state, group.rows):
        targets = [(nest.spatial, group.rows)]
    else:
        targets = [(nest.spatial, group.in_memory_order)]
    if any(_count(plan.state, _spans(plan.state, loops)) != _count(plan.state, spans) for loops, spans in targets):
        raise Declined(f"{nest.name} has another number of iterations")

    # A subscript that joined a part of a loop with a quotient by a size would hide from isl that the rows are apart.
    may_cut = all(span.extent.is_constant for span in _spans(plan.state, [*nest.spatial, *sum(inner, ())])[1:])
    why = f"In the shape of {group.name}, {nest.name} can share its rows."
    for loops, spans in [([loop.name for loop in loops], spans) for loops, spans in targets]:
        ends = [_count(plan.state, spans[n:]) for n in range(1, len(spans))]
        cuts = [_cut(plan, loops, end, may_cut, why) for end in ends]
        for first, end in pairwise([0, *cuts, len(loops)]):
            _flatten(plan, loops[first:end], why)


def _cut(plan: Plan, loops: list[str], inside: Index, may_cut: bool, why: str) -> int:
    """The position in `loops` from which on they have `inside` iterations. If that lies in a loop, it becomes two."""
    spans = _spans(plan.state, [plan.state.loop(name) for name in loops])
    for position in reversed(range(len(loops))):
        extent, factor = spans[position].extent, inside // _count(plan.state, spans[position + 1 :])
        if _count(plan.state, spans[position:]) == inside:
            return position
        is_whole = factor.is_constant and factor * _count(plan.state, spans[position + 1 :]) == inside
        if may_cut and is_whole and extent.is_constant and extent.constant % factor.constant == 0:
            made = plan.take("unflatten", loops[position], factor.constant, why=why)
            loops[position : position + 1] = *made["outer"], *made["inner"]
            return position + 1
    raise Declined("its loops do not end where the rows do")


def _flatten(plan: Plan, loops: Sequence[str], why: str) -> None:
    if len(loops) > 1:
        names = [loop.name for loop in chain(plan.state.loop(loops[0]))]  # With those of one iteration in between.
        plan.take("flatten", *takewhile(lambda name: name != loops[-1], names), loops[-1], why=why)


def _spans(state: State, loops: Sequence[Loop]) -> list[Span]:
    """The loops are found by name, since reshaping an earlier nest may have built them anew."""
    return [span_of(state, state.loop(loop.name)) for loop in loops]


def _count(state: State, spans: Sequence[Span]) -> Index:
    return product(state.sizes.expand(span.extent) for span in spans) if spans else ONE
