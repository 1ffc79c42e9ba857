"""Take the divisions out of an innermost loop's subscripts, where `reshape`, `repeat` or `tile` has put them.

for i in range(4096)                        for i.outer in range(64)
  y[i] = x[i % 64] * w[i // 64]     ->        for i.inner in range(64)
                                                y[64*i.outer + i.inner] = x[i.inner] * w[i.outer]
"""

from polysched.analysis.spans import in_loops, loop_spans, outer_names
from polysched.auto.cpu.nesting import is_innermost
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.host_time import FEWEST_LANES, dwarfs_a_call
from polysched.cost.shapes.host_loops import plain_seconds
from polysched.model.index import ONE, ZERO
from polysched.model.state import State
from polysched.model.tree import Loop


def split_divisions(plan: Plan, loop: Loop) -> Candidates:
    """Each run of the new inner loop then goes along memory, where the old loop gathered its elements."""
    state = plan.state
    if not is_innermost(loop) or not (divisors := _divisors(state, loop)):
        return
    factor, nest = min(divisors), state.places_under(loop)[0].loops[0]
    is_even = all(divisor % factor == 0 for divisor in divisors) and loop_spans(state, loop)[0].first == ZERO
    if is_even and FEWEST_LANES <= factor < plan.length(loop) and dwarfs_a_call(plain_seconds(plan, nest)):
        why = "The subscripts then divide nothing in the innermost loop."
        yield Candidate(f"Loop {loop.name} divides its index", Plan.take, "unflatten", loop.name, factor, why=why)


def _divisors(state: State, loop: Loop) -> set[int]:
    """The constants by which subscripts divide the loop's value, if that is at most shifted by multiples of them."""
    own, found = outer_names([loop])[0], set[int]()
    for place in state.places_under(loop):
        statement = state.statements[place.leaf.statement]
        subscripts = (at for access in statement.accesses if access.element for at in access.element.indices)
        calls = [call for at in subscripts for call in at.calls() if call.operator in ("div", "mod")]
        values = in_loops(state, place) if calls else {}
        for call in calls:
            dividend, divisor = (operand.substitute(values) for operand in call.operands)
            is_plain = divisor.is_constant and dividend.slope(own) == ONE
            if is_plain and dividend.substitute({own: 0}) % divisor == ZERO:
                found.add(divisor.constant)
    return found
