"""Keep NumPy's accuracy where a schedule leaves one of its sums serial.

NumPy adds in pairs, and BLAS in blocks. One accumulator of the terms' own type loses far more: after 3,000,000 terms of
0.1 in float32 it is 3% off. A sum that the source spells as a loop has no `run`, and stays as it is written.
"""

from polysched.analysis.spans import is_longer
from polysched.model.expressions import Checked, postorder
from polysched.model.marks import Reduce
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, statement_names
from polysched.passes.proof.orders import with_earlier_orders
from polysched.passes.rewrites.widen import may_widen, widened
from polysched.passes.verify import proved
from polysched.polyhedra.context import budget

# So many terms in a row lose a few bits at worst, and mostly none that matter.
LONGEST_RUN = 256


def widen_long_sums(state: State, has_lanes: bool) -> State:
    """The state with each such sum widened. A target that `has_lanes` shares out a declared reduction by itself."""
    for name in [name for name, statement in state.statements.items() if statement.run]:
        with budget(f"widening the sum in {name}"):
            loop = sum_to_widen(state, name)
            if loop and not (has_lanes and _goes_to_lanes(state, loop, name)):
                state = with_earlier_orders(state, proved(widened(state, loop.name, name)))
    return state


def sum_to_widen(state: State, statement: str) -> Loop | None:
    """The outermost loop at which a sum of NumPy's may be widened, if it may add too many terms in a row there."""
    run = state.statements[statement].run
    if run is None or state.fastmath:
        return None
    most = LONGEST_RUN if state.reassociate else run
    for place in state.places_of(statement):
        for depth, loop in enumerate(place.loops):
            if is_longer(state, place.loops[depth:], most) and may_widen(state, loop, place):
                return loop
    return None


def _goes_to_lanes(state: State, loop: Loop, statement: str) -> bool:
    """Lanes take an innermost loop that cannot fault."""
    declared = Reduce(state.statements[statement].accesses[-1].array)
    (place,) = state.places_of(statement)
    bodies = (state.statements[name].body for name in statement_names(loop))
    nodes = postorder(body.value for body in bodies if isinstance(body, Assign))
    is_marked = declared in place.labels(Reduce)
    return is_marked and len(loop.contents.loops) == 1 and not any(isinstance(node, Checked) for node in nodes)
