"""The whole of `auto`: which strategy each loop nest gets."""

from polysched.auto.elementwise import map_flat
from polysched.auto.fusion import fuse_neighbours
from polysched.auto.nests import Nest, extent_of, nests, order_for_memory
from polysched.auto.parallelism import deepen_nests, expose_parallelism
from polysched.auto.plan import Plan
from polysched.auto.tiled import map_tiled, transposed_reads
from polysched.model.state import State
from polysched.model.tree import THREADS, statement_names
from polysched.passes.mark_scalars import mark_scalars
from polysched.passes.privatize import worth_privatizing
from polysched.passes.producers import producers

# The barriers of a single block come from comparing its statements in pairs.
MOST_STATEMENTS_IN_A_BLOCK = 24


def choose(state: State) -> Plan:
    """Inline, free the loops of false dependences, find parallel loops, fuse, and map each nest to the device."""
    plan = Plan(state)
    if inlined := producers(plan.state):
        plan.take("inline", *inlined, why="These temporaries cost less to compute where they are read than to store.")
    if private := [name for name, array in plan.state.arrays.items() if worth_privatizing(plan.state, array)]:
        plan.take(
            "privatize", *private, why="Iterations would otherwise wait for one another to reuse these temporaries."
        )
    expose_parallelism(plan)
    deepen_nests(plan)
    for nest in nests(plan.state):
        order_for_memory(plan, nest)
    fuse_neighbours(plan)

    hosted: dict[str | None, list[Nest]] = {}
    for nest in nests(plan.state):
        hosted.setdefault(nest.around[0] if nest.around else None, []).append(nest)
    for host, group in hosted.items():
        if host is None or not _in_one_block(plan, host, group):
            for nest in group:
                if not nest.is_innermost or transposed_reads(plan.state, nest) or not map_flat(plan, nest):
                    map_tiled(plan, nest)
    if mark_scalars(plan.state) is not plan.state:
        plan.take("mark_scalars", why="No statement is in a loop, so one thread runs them all.")
    _note_serial_work(plan)
    return plan


def _in_one_block(plan: Plan, host: str, group: list[Nest]) -> bool:
    """Where one block holds every parallel loop inside a serial one, a barrier does the work of each launch."""
    counts = [extent_of(plan.state, nest.spatial) for nest in group]
    if not all(count.is_constant and count.constant <= plan.state.device.threads_per_block for count in counts):
        return False
    if len(statement_names(plan.state.loop(host))) > MOST_STATEMENTS_IN_A_BLOCK:
        return False
    for nest in group:
        if len(nest.spatial) > 1:
            plan.take("merge", *nest.spatial, why="One axis of threads covers these parallel loops.")
    why = f"The parallel loops inside {host} fit one block, so barriers take the place of a launch for each iteration."
    plan.take("bind", {"*".join(nest.spatial): "thread.x" for nest in group}, why=why)
    return True


def _note_serial_work(plan: Plan) -> None:
    serial = [
        place.leaf.statement
        for place in plan.state.places
        if place.loops and not any(loop.binding in THREADS for loop in place.loops)
    ]
    if serial:
        plan.notes.append(
            f"One thread runs {', '.join(dict.fromkeys(serial))}: every loop around carries a dependence."
        )
