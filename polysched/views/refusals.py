"""Refusals that draw themselves, as `why_not` returns them."""

from __future__ import annotations

from typing import cast

from polysched.errors import DeviceLimit, IllegalSchedule
from polysched.model.state import State
from polysched.views.witness import Witness


class _Drawn(Exception):
    """`str` gives the message, as of any error. `repr` and a notebook add the picture."""

    _view: Witness

    def __repr__(self) -> str:
        return repr(self._view)

    def _repr_html_(self) -> str:
        return self._view._repr_html_()


class IllegalStep(_Drawn, IllegalSchedule):
    """An `IllegalSchedule` that `why_not` has returned."""


class StepOverLimit(_Drawn, DeviceLimit):
    """A `DeviceLimit` that `why_not` has returned."""


def drawn(state: State, error: IllegalSchedule | DeviceLimit) -> IllegalSchedule | DeviceLimit:
    """`error`, with all its fields, as a value that draws itself on the iteration space of `state`."""
    kind = IllegalStep if isinstance(error, IllegalSchedule) else StepOverLimit
    face = Exception.__new__(kind)
    face.args = error.args
    vars(face).update(vars(error), _view=Witness(state, error.with_traceback(None)))
    return cast(IllegalSchedule | DeviceLimit, face)
