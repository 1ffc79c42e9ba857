"""A compiled program as users hold it: the runtime's module, able to show itself."""

from __future__ import annotations

from typing import Any

from polysched import runtime
from polysched.views.kernels import Summary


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
