"""The verifier, which every step passes.

Each instance runs once. A step that reorders leaves the statements as they are, and keeps every dependence of their
order. A step that rewrites statements is proved to compute the same values, in `proof/`. The new statements then have
dependences of their own, which their bound loops and vectors must keep.
"""

from collections.abc import Iterable
from dataclasses import replace

import islpy as isl

from polysched.analysis.accumulation import accumulation
from polysched.analysis.dependences import Edge, edges, occurs
from polysched.analysis.scatters.writes import check_atomic_marks
from polysched.analysis.witness import refusal
from polysched.errors import IllegalSchedule, InternalError
from polysched.isl_tree.export import tree_text
from polysched.lower.exits import check_ends
from polysched.lower.gpu.kernel import check_kernels
from polysched.model.marks import Reduce
from polysched.model.state import State
from polysched.model.statements import Statement
from polysched.model.tree import Loop, Mark, Node, Place, Sequence, children, parts_of
from polysched.passes.arguments import role
from polysched.polyhedra.sets import constant_bounds, differing, plus, union, unless_plainly_agreeing
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.passes.proof.orders import with_earlier_orders
    from polysched.passes.proof.prove import prove
    from polysched.passes.proof.repeats import check_calls, check_copies


def verify(before: State, after: State) -> State:
    """`after`, if it is as good as `before`, which has been verified. Only the part that differs is looked at."""
    if after.calls:
        check_calls(before, after)
        return after
    _check_names(after)
    if after.source.unproved is None or after.source is before.source:
        _check_statements(before, after)
    else:
        # One step may reorder and rewrite several times.
        if (earlier := after.source.unproved[0]) is not before:
            verify(before, earlier)
        rewritten = proved(after.source)
        after = replace(after, before=rewritten) if after.before else rewritten
        _check_statements(rewritten, after)
        if source := with_earlier_orders(before, rewritten).before:
            after = replace(after, before=source)

    changed = (*_changed(before, after), *_rewritten(before, after))
    places = list(dict.fromkeys(place for node in changed for place in after.places_under(node)))
    names = {place.leaf.statement for place in places}
    _check_once(after, names | {name for name, new in after.statements.items() if _is_new(before, after, new)})
    states = [before, after] if after.statements is before.statements else [after]
    ordered = [place for name in sorted(names) for place in after.places_of(name)]
    if after.statements is before.statements and after.source is before.source:
        # What has changed holds the instances that it did, so the loops around it still order them against all others.
        ordered = [place for place in ordered if place in places]
    check_atomic_marks(after, ordered)
    # A serial tree keeps the dependences that come from its own order.
    for edge in () if after.before is None and all(map(_is_serial, ordered)) else edges(after, ordered):
        if error := _violation(states, edge):
            raise error
    check_ends(after, places)
    check_kernels(after, places)
    return after


def proved(state: State) -> State:
    """A rewritten state, if it computes what the one that it was made from does."""
    assert state.unproved is not None
    (earlier, rewrite), state = state.unproved, replace(state, unproved=None)
    _check_once(state, [name for name, new in state.statements.items() if _is_new(earlier, state, new)])
    if rewrite.copies:
        check_copies(earlier, state, rewrite.copies)
    else:
        prove(earlier, rewrite, state)
    return state


def _check_names(state: State) -> None:
    """Steps, lowering and the proof all tell loops apart by their names."""
    for node in state.tree.contents.nodes:
        if isinstance(node, Loop) and state.loops[node.name] is not node:
            raise InternalError(f"two loops have the name {node.name}")


def _is_serial(place: Place) -> bool:
    in_order = all(node.ordered for node, _ in place.path if isinstance(node, Sequence))
    return in_order and not place.is_marked and all(loop.is_serial for loop in place.loops)


def _is_new(before: State, after: State, statement: Statement) -> bool:
    name = statement.name
    return statement is not before.statements.get(name) or after.leaves.get(name) != before.leaves.get(name)


def _check_statements(before: State, after: State) -> None:
    """Without a rewrite, statements change only as `flatten` renumbers them, or lose sizes that are now refused."""
    if after.source is not before.source or after.arrays != before.arrays:
        raise InternalError("a step has made another program, and does not say how it stands for the old one")
    if after.statements is before.statements:
        return
    bodies = dict(before.statements)
    domains = {name: old.domain for name, old in before.statements.items()}
    for flattening in after.flattenings[len(before.flattenings) :]:
        for name, image in flattening.images.items():
            bodies[name], domains[name] = bodies[name].substituted(flattening.points[name]), image.range()
    for name in before.statements.keys() | after.statements.keys():
        new = after.statements.get(name)
        if new is None or name not in bodies or new.body != bodies[name].body:
            raise InternalError(f"a step that only reorders has changed what {name} does")
        old = domains[name]
        if new.domain is not old and not after.sizes.given(old.subtract(new.domain)).is_empty():
            raise InternalError(f"a step that only reorders has lost instances of {name}")
        if old is before.statements[name].domain and new.domain is not old and not new.domain.is_subset(old):
            raise InternalError(f"a step that only reorders has added instances of {name}")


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
    if after.source is before.source:  # `flatten` only numbers the instances anew, and hands their dependences on.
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
        added = [part.subtract(domain) for part in parts]
        twice = [a.intersect(b) for n, a in enumerate(parts) for b in parts[:n]]
        for fault, found in ("never", [lost]), ("twice", twice), ("though the statement has none such", added):
            for instances in found:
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
            for early, late in unless_plainly_agreeing(edge.relation, edge.values(node)):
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
