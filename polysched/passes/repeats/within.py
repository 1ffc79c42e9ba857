"""Take a step in one routine."""

from collections.abc import Mapping, Sequence

from polysched.errors import ArgumentError
from polysched.model.state import State
from polysched.passes.apply import apply_in_routine
from polysched.passes.declaration import declare
from polysched.passes.site import Offers, Site
from polysched.passes.step import Step


def _offers(_: Site) -> Offers:
    return iter(())


@declare(_offers)
def within(
    state: State, routine: int, step: str, args: Sequence[object] = (), options: Mapping[str, object] | None = None
) -> State:
    """Take the `step` of that name in a routine that `extract` has made, and so in all of its calls.

    `args` and `options` are those of the `Step`, as in `within(0, "split", ["i", 4])`. Legal if that step is legal in
    the routine.
    """
    if type(routine) is not int or not 0 <= routine < len(state.routines):
        raise ArgumentError(f"there is no routine {routine!r} among {len(state.routines)}", argument="routine")
    if not isinstance(args, list | tuple) or not isinstance(options, Mapping | None):
        raise ArgumentError(f"expected a list and a dict of arguments, not {args!r} and {options!r}")
    return apply_in_routine(state, routine, Step(step, *args, **options or {})).state
