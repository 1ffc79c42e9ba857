"""The strategy for reductions and scans: fuse each with what shares its rows, and share the rows out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from polysched.analysis.folds import update_of
from polysched.analysis.liveness import users
from polysched.auto.gpu.reductions.row_nests import row_nest_at
from polysched.auto.nests import thread_loops
from polysched.auto.plan import Candidate, Candidates, Declined, Plan
from polysched.errors import IllegalSchedule
from polysched.model.state import State
from polysched.model.tree import BLOCKS, Loop, Node, parts_of, statement_names
from polysched.passes.rewrites.shared.producers import operations
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.auto.gpu.contractions.pair_kernel import map_pairs
    from polysched.auto.gpu.reductions.channels import write_out_channels
    from polysched.auto.gpu.reductions.row_fusion import Group, Grouper
    from polysched.auto.gpu.reductions.row_kernel import RowKernel
    from polysched.auto.gpu.reductions.row_shapes import reshape_like
    from polysched.auto.gpu.reductions.small_windows import fuse_with_windows, is_over_small_windows


def gather_reductions(plan: Plan, taken: Iterable[str]) -> list[RowKernel]:
    """Fuse and cut the reductions, other than the statements that are `taken`. Returns the kernels to map.

    Cutting one leaves another that folds its chunks, so this goes on until none is left.
    """
    kernels: list[RowKernel] = []
    done, reshaped, unchained = set(taken), set[str](), set[str]()

    def gather(plan: Plan, group: Group) -> None:
        found = RowKernel(plan, _fuse(plan, group), group.fast).prepared(group.needs_one_pass)
        kernels.extend(found)
        done.difference_update(group.statements)
        done.update(name for kernel in found for name in kernel.statements)

    def groups_of(plan: Plan) -> list[Group]:
        return list(_groups(plan, plan.state.tree, done, unchained))

    while groups := groups_of(plan):
        if _reshape_misfits(plan, groups, groups_of, reshaped):
            continue
        found_in = plan.state.statements
        for group in groups:
            if any(plan.state.statements.get(name) is not found_in[name] for name in group.statements):
                continue  # An earlier group has inlined something into it, so it is found again.
            if group.needs_one_pass and unchained.isdisjoint(group.statements):
                otherwise = f"The folds after {group.name} read its rows again"
                if not group.has_chain or not plan.take_first([Candidate(otherwise, gather, group)]):
                    unchained.update(group.statements)  # It is found again, in parts.
                continue
            done.update(group.statements)  # One that is refused is not found again.
            if is_over_small_windows(plan, group):
                plan.take_first(fuse_with_windows(plan, group))
                continue
            by_rows = Candidate(f"The reduction in {group.name} stays serial", gather, group)
            plan.take_first([*map_pairs(plan, group, done), *write_out_channels(plan, group), by_rows])
    return kernels


def _reshape_misfits(
    plan: Plan, groups: list[Group], groups_of: Callable[[Plan], list[Group]], tried: set[str]
) -> bool:
    """Give nests the shape of a group that they then join. Returns whether any has got one. Each is `tried` once."""
    wanted = {nest.name: (nest, group) for group in groups for nest in group.misfits if nest.name not in tried}
    tried.update(wanted)
    while wanted:
        trial = replace(plan.fork(), boundaries={})
        for name, (nest, group) in list(wanted.items()):
            attempt = trial.fork()
            try:
                reshape_like(attempt, nest, group)
            except (Declined, IllegalSchedule):
                del wanted[name]  # The group has said that it runs over another shape.
            else:
                trial.follow(attempt)
        together = [group.statements for group in groups_of(trial)] if wanted else []
        joined = {name: pair for name, pair in wanted.items() if any(name in x and pair[1].name in x for x in together)}
        for array in {array for nest, _ in wanted.values() for array in nest.arrays}:
            plan.boundaries.pop(array, None)
            plan.boundaries |= {array: trial.boundaries[array]} if array in trial.boundaries else {}
        if wanted and joined.keys() == wanted.keys():
            plan.follow(trial)
            return True
        wanted = joined
    return False


def map_rows(_: Plan, kernel: RowKernel) -> Candidates:
    yield Candidate(f"One thread takes each row of {kernel.statements[-1]}", lambda _: kernel.map())


def _groups(plan: Plan, node: Node, done: set[str], unchained: set[str]) -> Iterator[Group]:
    """Those of a sequence of kernels, and of the serial loops in it that launch kernels."""
    state, parts = plan.state, parts_of(node)
    reducing = [part for part in parts if part.contents.loops and _has_update(state, set(statement_names(part)) - done)]
    if not reducing:
        return
    nests = {}
    for part in parts:
        if done.isdisjoint(statement_names(part)) and (nest := row_nest_at(state, part)):
            nests[part] = nest
    yield from Grouper(plan, parts, nests, unchained).groups()
    for part in (part for part in reducing if part not in nests):
        if isinstance(part, Loop) and _launches_kernels(state, part):
            yield from _groups(plan, part.child, done, unchained)


def _launches_kernels(state: State, loop: Loop) -> bool:
    if loop.contents.bindings == {None}:
        return not thread_loops(state, loop)
    return loop.is_serial and not loop.contents.bindings.isdisjoint(BLOCKS)


def _has_update(state: State, names: Iterable[str]) -> bool:
    return any(update_of(state.statements[name].body) for name in names)


def _fuse(plan: Plan, group: Group) -> str:
    """The name of the new loop over rows."""
    why = f"The terms of {group.name} may be combined in any order, so threads can share them."
    if len(group.members) > 1:
        why = "These use the same rows. In one kernel a row is read once, and what passes between them stays on chip."
    return plan.take("fuse_rows", group.statements, rows=len(group.rows), why=why)["row"][0]


def shared_with_reductions(state: State) -> set[str]:
    """The temporaries that a reduction and another statement both read, which a kernel may compute once and hold."""
    found = set()
    for name, array in state.arrays.items():
        if array.role == "temporary":
            using = [state.statements[place.leaf.statement].body for place in users(state, name)]
            is_shared = len(using) > 2 and len(state.writes.get(name, ())) == 1
            if is_shared and operations(using[0]) > 1 and any(map(update_of, using[1:])):
                found.add(name)
    return found
