"""Private copies of the user's examples, and the results that every candidate must give on them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polysched.arguments.buffers import describe
from polysched.arguments.copies import laid_out
from polysched.checking.comparison import Outcome, difference, outcome
from polysched.checking.rounding import tolerances
from polysched.checking.samples import copied_arguments
from polysched.errors import DataError
from polysched.model.state import State
from polysched.module import Module
from polysched.runtime.array_libraries import is_foreign
from polysched.tuning.timing import download


def on_host(values: Sequence[Any]) -> list[Any]:
    """The values, with a NumPy copy of each array that is on a GPU, and a view of any other library's on the host."""
    views = {n: buffer.view() for n, value in enumerate(values) if is_foreign(value) and (buffer := describe(value))}
    remote = {n: buffer for n, value in enumerate(values) if (buffer := describe(value)) and buffer.on_device}
    copies = dict(zip(remote, laid_out(list(remote.values())), strict=True))
    for n, copy in copies.items():
        download(remote[n], describe(copy) or remote[n])
    return [copies.get(n, views.get(n, value)) for n, value in enumerate(values)]


class ExpectedResults:
    """What `module` returns and writes. Floats may differ by what rounding alone does to it, as in `assert_agrees`."""

    def __init__(self, module: Module, source: State, values: Sequence[Any]) -> None:
        self._module, self._source, self._values = module, source, values
        self._expected = outcome(module, source, values)
        with np.errstate(all="ignore"):
            # Candidates round their factors as the untuned schedule does, so TF32 needs no allowance.
            self._wider = tolerances(source, source, values, self._expected, self._rerun)
            self._tolerance = next(self._wider)

    def arguments(self) -> list[Any]:
        return copied_arguments(self._values)

    def difference(self, module: Module) -> str | None:
        try:
            found = outcome(module, self._source, self._values)
        except DataError as error:
            return str(error)
        if all(np.array_equal(found[name], value) for name, value in self._expected.items()):
            return None
        with np.errstate(all="ignore"):
            while problem := difference(found, self._expected, self._tolerance):
                if (wider := next(self._wider, None)) is None:
                    break
                self._tolerance = wider
        return problem

    def _rerun(self, values: Sequence[Any], wide: bool) -> Outcome | None:
        """Kernels compute halves in float32 as it is."""
        try:
            return None if wide else outcome(self._module, self._source, values)
        except DataError:
            return None
