"""Temporaries that are better not stored, and those that hold a loop back."""

from collections.abc import Collection

from polysched.analysis.contractions import loops_of
from polysched.analysis.dependences import is_parallel
from polysched.analysis.folds import update_of
from polysched.analysis.liveness import users, webs, worth_privatizing
from polysched.analysis.segments import is_along_a_segment, is_segment
from polysched.analysis.spans import is_longer
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.gpu_time import spare_instructions
from polysched.model.state import State
from polysched.model.tree import Loop, Node, chain, loops, shared_loops, statement_names
from polysched.passes.rewrites.shared.producers import Veto, producers, rounded_factors
from polysched.passes.rewrites.write_out import MOST_TERMS, has_fixed_terms


def inline(
    plan: Plan, _: Node, kept: Collection[str], spare: int | None = None, is_dear: Veto | None = None
) -> Candidates:
    """A statement may repeat the `spare` operations that take as long as a store and a load: by default, on the GPU."""
    kept = kept if spare else {*kept, *rounded_factors(plan.state)}
    if arrays := producers(
        plan.state, kept, spare or spare_instructions(plan.state.device), gathers=True, is_dear=is_dear
    ):
        why = "These temporaries cost less to compute where they are read than to store."
        yield Candidate("Cheap temporaries are stored", Plan.take, "inline", *arrays, why=why)


def inline_in_segments(plan: Plan, nest: Loop) -> Candidates:
    """A temporary along a row of a sparse matrix has room for all rows, so a copy for each row is far too large."""
    state = plan.state
    inside = (name for loop in loops(nest) if is_segment(state, loop) for name in statement_names(loop))
    targets = [state.statements[name].accesses[-1].array for name in dict.fromkeys(inside)]
    own = [name for name in targets if state.arrays[name].role == "temporary" and len(state.writes[name]) == 1]
    if arrays := [name for name in own if len(users(state, name)) > 1]:
        yield Candidate("Temporaries are stored along ragged rows", _inline_each, arrays)


def _inline_each(plan: Plan, arrays: list[str]) -> None:
    for array in reversed(arrays):
        why = f"{array} is computed where it is read, since nothing bounds a row of it but the length of all."
        plan.attempt(f"{array} is stored along ragged rows", "inline", array, why=why)


def write_out_short_sum(plan: Plan, name: str, stencil_inputs: Collection[str] = ()) -> Candidates:
    """A sum over coordinates or colours, if it is taken for all pairs of its operands, or if a stencil reads it."""
    state, statement = plan.state, plan.state.statements[name]
    update = update_of(statement.body)
    if update is None or state.arrays[update.target.array].role != "temporary":
        return
    array, place = update.target.array, state.places_of(name)[0]
    own = [loop for loop in place.loops if len(loop.contents.leaves) == 1]
    operands = [loops_of(state, place, x.element) for x in statement.accesses if x.element and x.array != array]
    axes = loops_of(state, place, update.target).union(*operands) - {loop.name for loop in own}
    is_all_pairs = len(axes) > 1 and not any(axes <= operand for operand in operands)
    if not own or not (is_all_pairs or array in stencil_inputs) or is_longer(state, chain(own[0]), MOST_TERMS):
        return
    if has_fixed_terms(state.places_of(name)[0], chain(own[0])):
        why = f"As one expression, {array} can join what reads it."
        yield Candidate(f"The short sum in {array} stays a loop", Plan.take, "write_out", own[0].name, why=why)


def privatize(plan: Plan, _: Node, only_if_freeing: bool = False) -> Candidates:
    """On the host the copies cost memory, so it asks for them only where they make a loop parallel."""
    state = plan.state
    arrays = [
        name for name, array in state.arrays.items() if not _is_mapped(state, name) and worth_privatizing(state, array)
    ]
    if not only_if_freeing:
        arrays = [name for name in arrays if not _is_too_large_to_copy(plan, name)]
    if arrays:
        steps = _privatize_freeing if only_if_freeing else _privatize
        yield Candidate("Iterations wait for one another to reuse temporaries", steps, arrays)


def _is_mapped(state: State, name: str) -> bool:
    """Whether the innermost loop around all of its uses has threads in it already. Copies would free nothing."""
    using = users(state, name)
    return any(loop.contents.bindings != {None} for loop in shared_loops(*using)[-1:]) if using else False


def _is_too_large_to_copy(plan: Plan, name: str) -> bool:
    """Whether each row's copy would have room for all rows. The host has only one for each of its threads."""
    if found := is_along_a_segment(plan.state, name):
        plan.note(f"The rows wait for one another to reuse {name}, since a copy for each would be too large.")
    return found


def _privatize(plan: Plan, arrays: list[str]) -> None:
    plan.take("privatize", *arrays, why="Iterations would otherwise wait for one another to reuse these temporaries.")


def _privatize_freeing(plan: Plan, arrays: list[str]) -> None:
    """Which loops come free shows only with all of the arrays private, since several may hold one loop back."""
    state, trial = plan.state, plan.fork()
    serial = {}
    for name in arrays:
        serial[name] = [loop.name for _, loops in webs(state, name) for loop in loops if not is_parallel(state, loop)]
    if any(serial.values()):
        _privatize(trial, arrays)
        after = trial.state
        if freeing := [name for name in arrays if any(is_parallel(after, after.loop(loop)) for loop in serial[name])]:
            _privatize(plan, freeing)
