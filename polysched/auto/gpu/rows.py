"""The strategy for reductions and scans: fuse each with what shares its rows, and share the rows out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from polysched.analysis.folds import update_of
from polysched.analysis.liveness import users
from polysched.auto.gpu.recurrences import expose_scans
from polysched.auto.plan import Plan
from polysched.auto.units import unit_at
from polysched.model.state import State
from polysched.model.tree import Loop, Node, parts_of, statement_names
from polysched.passes.mapping.map_elementwise import spatial_loops
from polysched.passes.rewrites.shared.producers import operations
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.auto.gpu.groups import Group, Grouper
    from polysched.auto.gpu.row_kernel import RowKernel


def gather_reductions(plan: Plan, stays_whole: Callable[[Loop], bool], taken: Iterable[str]) -> list[RowKernel]:
    """Fuse and cut each reduction. They are mapped later, so that all rewriting works on plain loops.

    A serial loop that `stays_whole` is left to another strategy, and so are the statements that are `taken`.
    """
    expose_scans(plan)
    kernels: list[RowKernel] = []
    done = set(taken)
    while groups := [group for home in _homes(plan, plan.state.tree, stays_whole, done) for group in home]:
        for group in groups:
            done.update(place.leaf.statement for member in group.members for place in member.loops)
            with plan.trying(f"The reduction in {group.name} stays serial") as trial:
                found = RowKernel(plan, _fuse(plan, group), group.fast).prepared()
            if trial.succeeded:
                kernels += found
                done.difference_update(place.leaf.statement for member in group.members for place in member.loops)
                done.update(name for kernel in found for name in kernel.statements)
    return kernels


def _homes(plan: Plan, node: Node, stays_whole: Callable[[Loop], bool], done: set[str]) -> Iterator[list[Group]]:
    """The groups of each sequence of kernels."""
    state = plan.state
    nodes = parts_of(node)
    reducing = [x for x in nodes if x.contents.loops and _has_update(state, set(statement_names(x)) - done)]
    if not reducing:
        return
    units = {
        child: unit
        for child in nodes
        if done.isdisjoint(statement_names(child)) and (unit := unit_at(state, child, plan.reassociate))
    }
    yield list(Grouper(plan, nodes, units).groups())
    for child in (x for x in reducing if x not in units):
        if isinstance(child, Loop) and not spatial_loops(state, child) and not stays_whole(child):
            yield from _homes(plan, child.child, stays_whole, done)


def _has_update(state: State, names: Iterable[str]) -> bool:
    return any(update_of(state.statements[name].body) for name in names)


def _fuse(plan: Plan, group: Group) -> str:
    """The name of the new loop over rows."""
    statements = {
        place.leaf.statement: [loop.name for loop in own] for m in group.members for place, own in m.loops.items()
    }
    first = next(iter(statements))
    why = f"The terms of {group.name} may be combined in any order, so threads can share them."
    if len(group.members) > 1:
        why = "These use the same rows. In one kernel a row is read once, and what passes between them stays on chip."
    plan.take("fuse_rows", statements, rows=len(group.rows), why=why)
    loops = plan.state.places_of(first)[0].loops
    return loops[-2 if len(statements[first]) > len(group.rows) else -1].name


def shared_with_reductions(state: State) -> set[str]:
    """The temporaries that a reduction and another statement both read, which a kernel may compute once and hold."""
    found = set()
    for name, array in state.arrays.items():
        if array.role == "temporary":
            using = [state.statements[place.leaf.statement].body for place in users(state, name)]
            if len(using) > 2 and len(state.writes.get(name, ())) == 1 and operations(using[0]) > 1:
                found |= {name} if any(map(update_of, using[1:])) else set()
    return found
