"""Put the parallel loops of a nest where threads can take them, in the order that suits memory."""

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.dependences import is_parallel
from polysched.auto.nests import Nest
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.shapes.nest_orders import traffic_seconds
from polysched.cost.workload import extent_of
from polysched.model.arrays import magnitude
from polysched.model.index import ONE, ZERO
from polysched.model.state import State
from polysched.model.tree import Loop, Sequence, chain


def deepen_nest(plan: Plan, nest: Nest) -> Candidates:
    """Distribute parallel loops around further parallel loops, so that those can go to threads too."""
    body = chain(plan.state.loop(nest.top))[-1].child
    parts = body.children if isinstance(body, Sequence) and not nest.serial else ()
    if any(isinstance(part, Loop) and is_parallel(plan.state, part) for part in parts):
        otherwise = f"The parallel loops inside {nest.top} get no threads"
        why = "A part of its body has another parallel loop."
        yield Candidate(otherwise, Plan.take, "distribute", nest.top, why=why)


def order_for_memory(plan: Plan, nest: Nest) -> Candidates:
    """Spatial loops go outside serial ones, in the order of the widest store, and the best coalesced goes innermost."""
    state, order = plan.state, list(nest.spatial)
    if len(order) > 1:
        order.sort(key=lambda name: _store_step(state, name), reverse=True)
        long = [name for name in reversed(order) if extent_of(state, [name]) != ONE]
        if long and (not nest.is_innermost or _store_step(state, long[0]) != magnitude(ONE)):
            innermost = min(long, key=lambda name: traffic_seconds(plan, state.loop(name)))
            order = [*(name for name in order if name != innermost), innermost]
    if [*order, *nest.serial] != [loop.name for loop in chain(state.loop(nest.top))]:
        why = f"Parallel loops go outermost, and neighbouring threads touch neighbouring elements along {order[-1]}."
        yield Candidate(f"The nest at {nest.top} keeps its order", Plan.take, "reorder", *order, *nest.serial, why=why)


def _store_step(state: State, loop: str) -> tuple[int, int]:
    """The magnitude of the step that the widest store takes along a loop. Results count before temporaries."""
    patterns = access_patterns(state, state.loop(loop))
    stores = [pattern for pattern in patterns if pattern.access.writes and pattern.slope is not None]
    widest = max(stores, key=lambda store: (store.array.role != "temporary", store.array.dtype.itemsize), default=None)
    return magnitude(ZERO if widest is None or widest.slope is None else widest.slope)
