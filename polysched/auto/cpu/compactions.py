"""Selections by a mask, which a core makes in one pass."""

from polysched.analysis.compactions import compacted, starts_positions
from polysched.auto.plan import Candidate, Candidates, Plan, recognised
from polysched.model.tree import Loop


def compact_in_one_pass(plan: Plan, loop: Loop) -> Candidates:
    if starts_positions(plan.state, loop) and recognised(compacted, plan.state, loop) is not None:
        why = "One pass over the mask takes less than a search for each position."
        yield Candidate(f"Loop {loop.name} searches for each position", Plan.take, "compact", loop.name, why=why)
