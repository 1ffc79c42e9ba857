"""Make a loop's accesses wide."""

from dataclasses import replace

from polysched.analysis.access_patterns import access_patterns, fitting_width
from polysched.analysis.scatters.writes import atomic_mark
from polysched.analysis.spans import loop_spans
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.index import ONE, ZERO
from polysched.model.state import State
from polysched.model.statements import Opaque
from polysched.model.tree import Loop
from polysched.passes import arguments
from polysched.passes.declaration import Made, Outcome, declare
from polysched.passes.edits import swapped
from polysched.passes.loops.flatten import flatten
from polysched.passes.loops.merge import one_dimensional
from polysched.passes.loops.split_tail import with_tail
from polysched.passes.site import Offers, Site

WIDTHS = (1, 2, 4, 8, 16)


def _offers(at: Site) -> Offers:
    yield at.offer(at.name, width=at.pick(None, None, 2, 4, 4, 8))


@declare(
    _offers,
    per_loop="width",
    makes={"head": "j.head", "groups": "j", "lane": "j.lane", "tail": "j.tail"},
    mendable=True,
)
def vectorize(state: State, loop: str, width: int | None = None) -> Outcome:
    """Run `loop` a vector at a time: all the loads, the arithmetic lane by lane, then the stores.

        for j in range(N)       ->      for j in range(N // 4)
          S(j)                            for j.lane in range(4), a vector:  S(4*j + j.lane)
                                        for j.tail in range(N % 4):  S(N - N % 4 + j.tail)

    A loop that is one vector long is marked as it is, and any other is cut by `split_tail` first. One that is too
    short for any vector is flattened with the loop around it. Legal if the lanes are independent and each store is
    contiguous along them. Other loads are made element by element.
    """
    state, cut = one_dimensional(state, loop)
    if cut.vector:
        return Outcome(state, {})
    if width is None:
        outer, width = fitting_width(state, cut)
        if outer is not cut and loop_spans(state, cut)[0].extent == ONE:
            state, cut = one_dimensional(state, outer.name)
        elif outer is not cut:
            state = flatten(state, outer.name, loop, name=loop).state
            cut, width = fitting_width(state, state.loop(loop))
    elif arguments.whole(width, "width", 1) not in WIDTHS:
        raise ArgumentError(f"width must be one of {WIDTHS}, not {width}", argument="width")
    if cut.binding:
        raise IllegalSchedule(f"needs a serial loop, but {cut.name} is {arguments.role(cut)}")
    made: Made = {"lane": [cut.name]}
    if loop_spans(state, cut)[0].extent - width != ZERO:
        state, made = with_tail(state, cut, width)
    if "lane" not in made:
        return Outcome(state, made)
    (lane,) = made["lane"]
    if reason := without_vector_form(state, state.loop(lane)):
        raise IllegalSchedule(f"finds no vector form: {reason}")
    return Outcome(swapped(state, state.loop(lane), replace(state.loop(lane), vector=True, unroll=False)), made)


def without_vector_form(state: State, loop: Loop) -> str | None:
    """Why a statement under `loop` gains nothing from vectors along it, if one does not.

    A store that stands still is left to the verifier, which finds the dependence and names it.
    """
    if loop_spans(state, loop)[-1].extent == ONE:
        return None
    for pattern in access_patterns(state, loop):
        if isinstance(state.statements[pattern.statement].body, Opaque):
            return f"{pattern.statement} is opaque C"
        is_stored = pattern.access.writes and not atomic_mark(pattern.place, pattern.array.name)
        if is_stored and pattern.array.role != "temporary" and pattern.slope not in (ONE, ZERO, -ONE):
            return f"{pattern.statement} does not write consecutive elements of {pattern.array.name}"
    return None
