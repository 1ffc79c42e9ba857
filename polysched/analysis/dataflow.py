"""Which earlier accesses reach each access: isl's dataflow analysis, kept within bounds.

The search for the last write is parametric integer programming. It can take hours. Where a remainder comes into it,
isl 0.27 may also fail, or silently lose solutions: `lexmax` of a map that is not empty can be empty. So the search has
a budget of its own, its answer is checked without it, and memory dependences have coarser answers to fall back on:

    x[i, 3*a + 5*b + 7*c]    the last write of the element
                             every earlier write of x[i, anything]
                             every earlier write of x

Each holds all the pairs of the one before, so a coarser one can only refuse more steps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import islpy as isl

from polysched.analysis.accesses import Touch
from polysched.analysis.execution_order import Order
from polysched.errors import BudgetExceeded, InternalError
from polysched.model.index import Call, Index
from polysched.polyhedra.context import DEFAULT_BUDGET, if_possible, is_starved, with_rising_budget
from polysched.polyhedra.sets import OUT, are_tangled, is_unit, unite_maps

_WORK = "finding the dependences"
# The benchmarks need a fifth of this at most.
_BUDGET, _BUDGET_A_PAIR = 4_000_000, 2_000
# With tangled subscripts isl's numbers grow, and each of its operations comes to take fifty times as long.
_TANGLED_SHARE = 50
_CHECKING_BUDGET = 1_500_000
# isl counts little of what it does to put so many pairs of accesses in order.
_MOST_PAIRS = 250_000
# With more pairs than this it is their number that costs, and a coarser answer has no fewer.
_FEW_PAIRS = 1_000


def reaching(sinks: Sequence[Touch], sources: Sequence[Touch], kills: Sequence[Touch], order: Order) -> isl.UnionMap:
    """`{ source -> sink }`, for at least each source that no certain write, a source or a kill, parts from the sink."""
    try:
        return _flow(sinks, sources, kills, order).get_may_dependence()
    except (BudgetExceeded, InternalError):
        if is_starved() or len(sinks) * len(sources) > _FEW_PAIRS:
            raise
    axes = set(range(sinks[0].relation.dim(OUT)))
    with if_possible():
        tangled = {axis for found in (*sinks, *sources) for axis in _tangled_axes(found)}
        return _flow(_blurred(sinks, tangled), _blurred(sources, tangled), (), order).get_may_dependence()
    return _flow(_blurred(sinks, axes), _blurred(sources, axes), (), order).get_may_dependence()


def last_writes(read: Touch, writes: Sequence[Touch], order: Order) -> isl.UnionMap:
    """`{ write -> [read -> element] }`, for just those writes that no certain write parts from the read."""
    try:
        return _flow([read], writes, (), order).get_full_may_dependence()
    except InternalError:
        pass
    # The same by subtraction, which needs no search.
    uncertain, certain = _blurred(writes, set()), list(filter(_is_certain, writes))

    def subtracted() -> isl.UnionMap:
        earlier = _computed([read], uncertain, (), order).get_full_may_dependence()
        hiding = _computed([read], _blurred(certain, set()), (), order).get_full_may_dependence()
        overwritten = _computed(certain, uncertain, (), order).get_may_dependence()
        return earlier.subtract(overwritten.apply_range(hiding))

    return with_rising_budget(_WORK, _BUDGET // (_TANGLED_SHARE if order.is_tangled else 1), subtracted)


def check_pairs(accesses: int, writes: int) -> None:
    """Raise `BudgetExceeded` before any work is done on so many accesses to one array."""
    if accesses * writes > _MOST_PAIRS:
        raise BudgetExceeded(f"{_WORK} among {accesses} accesses to one array", DEFAULT_BUDGET)


def _flow(sinks: Sequence[Touch], sources: Sequence[Touch], kills: Sequence[Touch], order: Order) -> isl.UnionFlow:
    """A step that rewrites leaves most arrays as they were, so their answers are kept."""
    key = _spelled(sinks), _spelled(sources), _spelled(kills)
    if key not in order.flows:
        order.flows[key] = _searched(sinks, sources, kills, order)
    return order.flows[key]


def _spelled(touches: Sequence[Touch]) -> frozenset[tuple[str, bool, bool]]:
    return frozenset((str(found.relation), found.exact, found.access.writes) for found in touches)


def _searched(sinks: Sequence[Touch], sources: Sequence[Touch], kills: Sequence[Touch], order: Order) -> isl.UnionFlow:
    operations = _BUDGET + _BUDGET_A_PAIR * len(sinks) * (len(sources) + len(kills))
    if order.is_tangled or any(_tangled_axes(found) for found in (*sinks, *sources)):
        operations //= _TANGLED_SHARE
    operations = min(operations, DEFAULT_BUDGET)
    certain = [found for found in (*sources, *kills) if _is_certain(found)]
    if certain and not _can_search(sinks, certain, order, min(operations, _CHECKING_BUDGET)):
        raise InternalError("isl's search for the last write of an element cannot be confirmed")
    return with_rising_budget(_WORK, operations, lambda: _computed(sinks, sources, kills, order))


def _computed(sinks: Sequence[Touch], sources: Sequence[Touch], kills: Sequence[Touch], order: Order) -> isl.UnionFlow:
    """isl's own answer, unchecked. The check of a search asks for the same answers as the search does."""
    key = _spelled(sinks), _spelled(sources), _spelled(kills)
    if key not in order.unchecked:
        found = _access_info(sinks, sources, kills).set_schedule(order.tree).compute_flow()
        # Where the budget ends late in its work, isl returns an answer with parts missing. Reading one raises then.
        found.get_may_dependence()
        order.unchecked[key] = found
    return order.unchecked[key]


def _access_info(sinks: Sequence[Touch], sources: Sequence[Touch], kills: Sequence[Touch]) -> isl.UnionAccessInfo:
    info = isl.UnionAccessInfo.from_sink(unite_maps(t.relation for t in sinks))
    info = info.set_must_source(unite_maps(t.relation for t in sources if _is_certain(t)))
    info = info.set_may_source(unite_maps(t.relation for t in sources if not _is_certain(t)))
    return info.set_kill(unite_maps(t.relation for t in kills if t.exact))


def _can_search(sinks: Sequence[Touch], writes: Sequence[Touch], order: Order, operations: int) -> bool:
    """Whether isl's search is right here. With unit coefficients alone it meets no remainder."""
    key = _spelled(sinks), _spelled(writes)
    if key not in order.trusted:
        is_right = order.is_unit and all(is_unit(found.relation) for found in (*sinks, *writes))
        if not is_right and not order.is_tangled:
            with if_possible():
                is_right = with_rising_budget(_WORK, operations, lambda: _finds_the_last(sinks, writes, order))
        order.trusted[key] = is_right
    return order.trusted[key]


def _finds_the_last(sinks: Sequence[Touch], writes: Sequence[Touch], order: Order) -> bool:
    """Whether isl finds a write for each element that has an earlier one, and no other write lies between."""
    uncertain = _blurred(writes, set())
    # [sink -> element] -> write
    last = _computed(sinks, writes, (), order).get_full_may_dependence().reverse()
    earlier = _computed(sinks, uncertain, (), order).get_full_may_dependence().reverse()
    overwritten = _computed(writes, uncertain, (), order).get_may_dependence()
    return earlier.domain().is_subset(last.domain()) and last.apply_range(overwritten).is_disjoint(earlier)


def _is_certain(found: Touch) -> bool:
    return found.exact and found.access.writes


def _blurred(touches: Sequence[Touch], axes: set[int]) -> list[Touch]:
    """The touches as uncertain ones, which may be anywhere along `axes`."""
    blurred = []
    for found in touches:
        relation = found.relation
        if axes:
            # Projecting alone would leave the subscript's own bounds behind, as an existential variable.
            for axis in sorted(axes, reverse=True):
                relation = relation.drop_constraints_involving_dims(OUT, axis, 1).project_out(OUT, axis, 1)
            relation = relation.intersect_domain(found.statement.domain)
        blurred.append(replace(found, relation=relation, exact=False))
    return blurred


def _tangled_axes(found: Touch) -> list[int]:
    subscripts = found.access.element.subscripts if found.access.element else ()
    if len(subscripts) != found.relation.dim(OUT):
        return []
    axes = []
    for axis, subscript in enumerate(subscripts):
        if isinstance(subscript, Index) and subscript.is_affine and are_tangled(_factors(subscript)):
            axes.append(axis)
    return axes


def _factors(value: Index) -> Iterator[int]:
    """The sizes of its coefficients, and of the divisors in it."""
    for atom, coefficient in value.terms:
        yield abs(coefficient)
        if isinstance(atom, Call):
            for operand in atom.operands:
                yield from _factors(operand)
            if atom.operator in ("div", "mod"):
                yield abs(atom.operands[1].constant) or 1
