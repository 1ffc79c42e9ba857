"""Hand a target's strategy each chain that a table feeds, however the source spells it.

Three spellings hide one. The steps that show it would cost memory by themselves, so they stay only if it is fused.

    s = q @ k.T;  s *= scale;  s -= s.max(1)        work in place: each version of `s` gets an array
    for j: d = ...; if d < best: best, at = d, j    a search: `locate` makes two folds of it
    exp(q @ k.T).sum()                              one total: each row gets a partial result

The same goes for a table that has other readers: see `shared_tables.py`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile

from polysched.analysis.chains.prospects import Prospect, folds_in, prospects, whole_table
from polysched.auto.nests import each_prospect, name_of
from polysched.auto.plan import Candidate, Candidates, Declined, Plan
from polysched.auto.shared_tables import shared_table, unshare
from polysched.auto.strategy import Strategy, run, run_each
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.expressions import loads_of
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, parts_of

# Steps that may show a chain.
Opening = Callable[[Plan], object]


def fuse_fed_chains(plan: Plan, strategy: Strategy[Prospect, []], spare: int | None = None) -> None:
    """A word's store and load take as long as `spare` instructions: by default, on the GPU."""
    for opening in list(_openings(plan.state)):
        run(plan, _fuse_after, [opening], strategy)
    for table in [prospect.tables for prospect in prospects(plan.state) if prospect.tables]:
        sharing = (shared_table(plan.state, one) for one in prospects(plan.state) if one.tables == table)
        run(plan, _fuse_after, [partial(unshare, x, spare) for x in sharing if x], strategy, needs_all=True)
    run_each(plan, strategy, fed_chains(plan))


def fed_chains(plan: Plan) -> Iterator[Prospect]:
    return (one for one in each_prospect(plan) if one.tables)


def _fuse_after(plan: Plan, opening: Opening, strategy: Strategy[Prospect, []], needs_all: bool = False) -> Candidates:
    fork, known = plan.fork(), [one.statements for one in prospects(plan.state)]
    try:
        opening(fork)
    except (IllegalSchedule, Declined, ArgumentError):  # The latter, if an earlier fusion has taken its loop.
        return
    shown = (one for one in fed_chains(fork) if one.statements not in known)
    fused = [fork.take_first(strategy(fork, one)) for one in shown]
    if any(fused) and (all(fused) or not needs_all):
        yield Candidate("A product is stored for its folds", Plan.follow, fork)


def _openings(state: State) -> Iterator[Opening]:
    folds = folds_in(state)
    if len(folds) > 1 and (arrays := _updated_in_place(state)):
        yield partial(_rename, arrays)
    for loop in state.loops.values():
        if (start := _search_after_sum(state, loop)) is not None:
            yield partial(_locate, loop.name, start)
    for fold in folds.values():
        if whole_table(state, fold):
            yield partial(_fold_by_rows, fold.summed[0])


def _updated_in_place(state: State) -> list[str]:
    """The temporaries of several axes in which a statement that is no fold replaces each element."""
    folds, found = folds_in(state), []
    for name, array in state.arrays.items():
        writers = (writer for writer, _ in state.writes.get(name, ()) if writer.name not in folds)
        in_place = (x for x in writers if isinstance(x.body, Assign) and x.body.target in loads_of(x.body.value))
        if array.role == "temporary" and len(array.shape) > 1 and any(in_place):
            found.append(name)
    return found


def _search_after_sum(state: State, loop: Loop) -> str | None:
    """If a loop holds another, and then statements that keep a best value and its place: the first of those."""
    parts = parts_of(loop.child)
    after = [name_of(part) for part in takewhile(lambda part: isinstance(part, Leaf), reversed(parts))]
    bodies = [state.statements[name].body for name in after]
    choices = sum(isinstance(body, Assign) and body.target in body.value.children[2:] for body in bodies)
    return after[-1] if choices > 1 and len(after) < len(parts) and loop.contents.bindings == {None} else None


def _rename(arrays: list[str], plan: Plan) -> None:
    plan.take("privatize", *arrays, why="Each version of an array that is changed in place can then be inlined.")


def _locate(loop: str, start: str, plan: Plan) -> None:
    why = "The extreme and its position can each be found in parallel."
    plan.take("locate", plan.take("distribute", loop, before=[start], why=why)["parts"][-1], why=why)


def _fold_by_rows(loop: str, plan: Plan) -> None:
    plan.take("split_reduction", loop, 1, why="Each row of the table gets a result of its own first.")
