"""The verifier, which every step passes: each instance runs once, in an order that keeps every dependence."""

from collections.abc import Iterable

import islpy as isl

from polysched.analysis.accumulation import accumulation
from polysched.analysis.dependences import Edge, edges, occurs
from polysched.analysis.witness import refusal
from polysched.errors import IllegalSchedule, InternalError
from polysched.isl_tree.export import tree_text
from polysched.lower.gpu.kernel import check_kernels
from polysched.model.marks import Reduce
from polysched.model.state import State
from polysched.model.tree import Loop, Mark, Node, Sequence, children, parts_of
from polysched.passes.arguments import role
from polysched.polyhedra.sets import constant_bounds, differing, plus, union


def verify(before: State, after: State) -> None:
    """Raise unless `after` is as good as `before`, which has been verified. Only the part that differs is looked at."""
    changed = (*_changed(before, after), *_rewritten(before, after))
    places = list(dict.fromkeys(place for node in changed for place in after.places_under(node)))
    names = {place.leaf.statement for place in places}
    _check_once(after, names | (after.statements.keys() - after.leaves.keys()))
    states = [before, after] if after.statements is before.statements else [after]
    for edge in edges(after, [place for name in sorted(names) for place in after.places_of(name)]):
        if error := _violation(states, edge):
            raise error
    check_kernels(after, places)


def _changed(before: State, after: State) -> tuple[Node, ...]:
    """Siblings in the new tree, outside of which it is the old one."""
    old, new = before.tree, after.tree
    renewed = {(id(a), id(b)) for one in after.flattenings[len(before.flattenings) :] for a, b in one.renewed}
    while old is not new:
        if not _alike(old, new, renewed):
            return (new,)
        was, now = list(children(old)), list(children(new))
        for end in 0, -1:
            while was and now and was[end] is now[end]:
                del was[end], now[end]
        if len(was) != 1 or len(now) != 1:
            return tuple(now)
        old, new = was[0], now[0]
    return ()


def _rewritten(before: State, after: State) -> list[Node]:
    """The outermost nests in which a statement has other accesses now, and so other dependences, in the same loops."""
    if after.statements is before.statements:
        return []
    old = before.statements
    names = {name for name, new in after.statements.items() if name in old and new.body != old[name].body}
    return [nest for nest in parts_of(after.tree) if any(leaf.statement in names for leaf in nest.contents.leaves)]


def _alike(old: Node, new: Node, renewed: set[tuple[int, int]]) -> bool:
    match old, new:
        case Loop(), Loop():
            same = old.dims is new.dims or (id(old.dims), id(new.dims)) in renewed
            return same and (old.binding, old.vector) == (new.binding, new.vector)
        case Sequence(), Sequence():
            return old.ordered == new.ordered
        case Mark(), Mark():
            return old.label == new.label
    return False


def _check_once(state: State, names: Iterable[str]) -> None:
    for name in names:
        domain = state.statements[name].domain
        places = state.places_of(name)
        if len(places) == 1 and places[0].leaf.instances is domain:
            continue
        parts = [place.times(place.loops).domain() for place in places]
        lost = domain.subtract(union(parts)) if parts else domain
        twice = [a.intersect(b) for n, a in enumerate(parts) for b in parts[:n]]
        for instances, fault in (lost, "never"), *((common, "twice") for common in twice):
            if not state.sizes.given(instances).is_empty():
                raise InternalError(f"the instances {instances} would run {fault}", tree_text(state))


def _violation(states: list[State], edge: Edge) -> IllegalSchedule | None:
    """Follow the pairs down the tree, until a loop or a sequence has put each of them in order.

    Under the mark of a reduction its own pairs need no order, and under that of a scan they may cross threads.
    """
    state, pairs, scans = states[-1], edge.relation, False
    for node, first, second in edge.common_path():
        if isinstance(node, Mark) and node.label == Reduce(edge.dependence.storage):
            if not (scans := accumulation(state, node, edge.dependence.storage).keeps_order):
                return None
        elif isinstance(node, Loop):
            for early, late in edge.values(node):
                if occurs(state, backward := pairs.intersect(early.gt_map(late))):
                    worst = _furthest(state, backward, early, late)
                    return refusal(states, edge.dependence, worst, "reverses", "would now run first")
                if (node.binding or node.vector) and not scans:
                    for carried in differing(pairs, [(early, late)]):
                        if occurs(state, carried):
                            why = f"would not wait for it, since {node.name} is {role(node)}"
                            return refusal(states, edge.dependence, carried, "breaks", why)
                pairs = pairs.intersect(early.eq_map(late))
                if pairs.is_empty():
                    return None
        elif isinstance(node, Sequence) and first != second and occurs(state, pairs):
            if not node.ordered:
                return refusal(states, edge.dependence, pairs, "breaks", "a set node lets either run first")
            if first > second:
                return refusal(states, edge.dependence, pairs, "reverses", "would now run first")
    return None


def _furthest(state: State, pairs: isl.Map, early: isl.PwAff, late: isl.PwAff) -> isl.Map:
    """The pairs that go furthest backwards, if there is a limit: their distance is the shift that would mend all."""
    pairs = state.sizes.given(pairs)
    times = pairs.apply_domain(isl.Map.from_pw_aff(early)).apply_range(isl.Map.from_pw_aff(late))
    least = constant_bounds(times.deltas())[0]
    return pairs if least is None else pairs.intersect(plus(early, least).eq_map(late))
