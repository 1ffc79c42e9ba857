"""Which sums may be taken in another order, and more precision for those of NumPy's that may not."""

from collections.abc import Iterable, Mapping, Sequence

from polysched.analysis.folds import Update
from polysched.analysis.regrouping import divisible, is_serial, may_regroup
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.integers import ceiling_power
from polysched.model.index import Index
from polysched.model.state import State
from polysched.model.tree import Loop
from polysched.passes.accuracy.long_sums import sum_to_widen
from polysched.passes.loops.assume import extent_in_sizes

# The dependences of more statements than this take long to follow, and are seldom all of one kind.
MOST_STATEMENTS = 24


def widen_sum(plan: Plan, statement: str) -> Candidates:
    """Without `reassociate`, this cannot wait until the code is generated: tiles take the terms of a sum apart."""
    if not plan.state.reassociate and (loop := sum_to_widen(plan.state, statement)):
        why = "Taken in turn, the terms would lose more bits than NumPy's do."
        yield Candidate(f"The sum in {statement} may lose bits", Plan.take, "widen", loop.name, why=why)


def only_accumulates(state: State, loop: Loop, scattered: Iterable[Update] = ()) -> bool:
    """Whether the loop carries nothing but `divisible` sums, and `scattered` updates that may be regrouped."""
    bins = {update.target.array for update in scattered if may_regroup(state, update.operator)}
    return not is_serial(state, [loop], divisible(state, loop) | bins)


def limit_bins(plan: Plan, made: Mapping[str, Sequence[str]], bins: Iterable[Index]) -> None:
    """Assume that the extents of a histogram, whose copies `split_reduction` has `made`, stay near their examples."""
    (chunk,), symbols = made["chunk"], {symbol for extent in bins for symbol in extent.variables}
    for loop in [name for name in plan.state.loop(chunk).contents.loops if name in made["fold"]]:
        extent = extent_in_sizes(plan.state, loop)
        if extent.variables & symbols:
            why = "With more bins than this, the copies would take too much memory."
            plan.take("assume", loop, most=2 * ceiling_power(plan.estimate(extent)), why=why)
