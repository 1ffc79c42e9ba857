"""Ready the tiles of a chain that no product feeds for a GPU's threads, or for the lanes of the host's vectors."""

from polysched.analysis.accumulation import accumulators
from polysched.analysis.folds import update_of
from polysched.analysis.liveness import users
from polysched.auto.plan import Plan
from polysched.model.tree import loops, statement_names


def reduce_tiles(plan: Plan, tiles: str) -> None:
    """`tiles` is the loop that `fuse_folds` has made."""
    state = plan.state
    inside = (state.statements[name] for loop in loops(state.loop(tiles).child) for name in statement_names(loop))
    written = (statement.accesses[-1].array for statement in inside if not update_of(statement.body))
    if read_once := [name for name in written if len(users(state, name)) == 2]:
        plan.take("inline", *read_once, why="One fold reads each of these, so they need no room.")
    for loop in loops(plan.state.loop(tiles).child):
        if accumulators(plan.state, loop):
            plan.take("reduce", loop.name, why="The columns of a tile are shared out, and the shares combined.")
