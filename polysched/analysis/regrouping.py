"""Which sums may have their terms regrouped. The iterations of such a sum need not wait for one another."""

from collections.abc import Collection, Sequence

from polysched.analysis.accumulation import accumulation, accumulators
from polysched.analysis.dependences import carried, edges
from polysched.analysis.folds import Operator
from polysched.model.state import State
from polysched.model.tree import Loop


def may_regroup(state: State, operator: Operator) -> bool:
    """Whether its terms may be folded in chunks."""
    return state.reassociate or not operator.rounds


def divisible(state: State, loop: Loop) -> set[str]:
    """The accumulators of `loop` whose terms may be regrouped, and whose running values nobody reads."""
    found = {name: accumulation(state, loop, name) for name in accumulators(state, loop)}
    return {name for name, one in found.items() if not one.readers and may_regroup(state, one.operator)}


def reducible(state: State, loop: Loop) -> set[str]:
    """The accumulators of `loop` whose terms may be folded in any order."""
    return {name for name in divisible(state, loop) if not accumulation(state, loop, name).keeps_order}


def is_serial(state: State, loops: Sequence[Loop], sums: Collection[str]) -> bool:
    """Whether the nested `loops` carry a dependence on any storage but the `sums`."""
    others = (edge for edge in edges(state, state.places_under(loops[0])) if edge.dependence.storage not in sums)
    return any(carried(state, loops, others))
