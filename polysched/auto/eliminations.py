"""What both targets do to take the pivots of a factorisation or a substitution a tile at a time."""

from collections.abc import Iterator

from polysched.analysis.coordinates import coordinates
from polysched.analysis.eliminations import MOST_STATEMENTS, Elimination, elimination
from polysched.analysis.folds import update_of
from polysched.analysis.steady_reads import overwritten_pivots
from polysched.auto.plan import Candidate, Candidates, Declined, Plan, recognised
from polysched.auto.strategy import Strategy
from polysched.auto.temporaries import privatize
from polysched.errors import IllegalSchedule
from polysched.model.tree import Loop, loops
from polysched.passes.declaration import Made


def deep_loops(plan: Plan) -> Iterator[Loop]:
    """The loops that have another inside, and no threads, outermost first. A loop that a step makes is among them."""
    seen = set[str]()
    while loop := next((x for x in plan.state.loops.values() if x.name not in seen), None):
        seen.add(loop.name)
        places = plan.state.places_under(loop)
        if _depth(plan, loop) > 1 and all(inner.is_serial for place in places for inner in place.loops):
            yield loop


def _depth(plan: Plan, top: Loop) -> int:
    """The most loops around a statement, from `top` inwards."""
    return max(len(place.loops) - place.loops.index(top) for place in plan.state.places_under(top))


def tile_with_old_pivots(plan: Plan, loop: Loop, tile_elimination: Strategy[Loop, []]) -> Candidates:
    """Where an update includes its pivot, NumPy stores all of its results first. A copy of the pivot does as well."""
    state, copies = plan.state, list[tuple[str, str, str]]()
    places = state.places_under(loop)
    if len(places) > MOST_STATEMENTS or _depth(plan, loop) < 3:
        return
    for place in places:
        stored = state.arrays[state.statements[place.leaf.statement].accesses[-1].array]
        own = [inner for inner in place.loops if len(inner.contents.leaves) == 1]
        if own and stored.role == "temporary" and not coordinates(state, place.leaf.statement).are_iterators:
            copies += [(load.array, own[0].name, stored.name) for load in overwritten_pivots(state, own[0], place)]
    if not copies:
        return
    trial = plan.fork()
    with trial.trying("The pivots are not copied"):
        for array, nest, stored_name in dict.fromkeys(copies):
            trial.take("preserve", array, nest, pivots=True, why="The update overwrites the pivot that it reads.")
            trial.take("inline", stored_name, why="With its pivot in a copy, the update can work in place.")
        trial.take_first(privatize(trial, trial.state.tree))
    # The copies are worth only what the tiles gain. Without those, `snapshot` serves such a loop better.
    if len(trial.steps) > len(plan.steps) and trial.take_first(tile_elimination(trial, trial.state.loop(loop.name))):
        yield Candidate(f"Loop {loop.name} stores each update first", Plan.follow, trial)


def elimination_at(plan: Plan, loop: Loop, otherwise: str) -> Elimination | None:
    """If the loop is one but has to keep its order, a note that starts with `otherwise` says why."""
    try:
        return elimination(plan.state, loop)
    except IllegalSchedule as error:
        # Nothing is given up if there could be no contraction, or if this loop only repeats one that can be tiled.
        inner = (x for x in loops(loop.child) if _depth(plan, x) > 1)
        if _depth(plan, loop) > 2 and not any(recognised(elimination, plan.state, x) for x in inner):
            plan.note(f"{otherwise}: tile_pivots {error.reason}.")
        return None


def check_temporaries(plan: Plan, found: Elimination) -> None:
    for member in found.members:
        place = plan.state.places_of(member.statement)[0]
        target = plan.state.arrays[plan.state.statements[member.statement].accesses[-1].array]
        if len(member.axes) == 2 and target.role == "temporary" and len(target.shape) >= len(place.loops):
            raise Declined(f"{target.name} would have to be kept for every pivot")


def tile_pivots(plan: Plan, loop: str, found: Elimination, size: int, why: str, **options: bool) -> Made:
    for statement in found.backwards:
        _turn_terms(plan, statement)
    updates = [member.statement for member in found.members if len(member.axes) == 2]
    if sliced := [name for name in updates if not coordinates(plan.state, name).are_iterators]:
        plan.take("reindex", *sliced, why="Counted by rows and columns, an operand is the same for many results.")
    return plan.take("tile_pivots", loop, size, why=why, **options)


def _turn_terms(plan: Plan, statement: str) -> None:
    if not plan.state.reassociate:
        raise Declined(f"{statement} would take its terms in another order, which reassociate=False forbids")
    terms = plan.state.places_of(statement)[0].loops[-1].name
    if update_of(plan.state.statements[statement].body) is None:
        plan.take("accumulate", terms, why="Apart from its operands, this is a sum.")
    plan.take("reverse_reduction", terms, why="The sum can now take each term as soon as it exists.")
