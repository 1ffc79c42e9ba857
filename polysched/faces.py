"""Modules and refusals as users hold them: those of the lower layers, able to draw themselves."""

from __future__ import annotations

from typing import Any, cast

from polysched import runtime
from polysched.errors import DeviceLimit, IllegalSchedule
from polysched.model.state import State
from polysched.views.kernels import Summary
from polysched.views.witness import Witness


class Module(runtime.Module):
    """CUDA source and the launches that go with it. Call it as you would the function that it came from.

    Nothing is compiled, and no GPU is needed, until the first call. A module pickles, and threads may share it.
    It shows as its kernels' launch shapes and resources; printed, or in a notebook, with the source too.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return Module, (self.executable, self.target)

    def __repr__(self) -> str:
        return repr(Summary(self))

    def __str__(self) -> str:
        return f"{self!r}\n\n{self.source}"

    def _repr_html_(self) -> str:
        return Summary(self)._repr_html_()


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
