"""The sizes at which costs are estimated."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod

from polysched.analysis.segments import is_segment
from polysched.analysis.spans import loop_spans
from polysched.model.host import Host
from polysched.model.index import Index, product
from polysched.model.sizes import Sizes
from polysched.model.state import State
from polysched.model.tree import Loop

# Stands for an extent with no example.
LARGE = 1 << 22
# The same, where the extents of several loops are multiplied.
UNKNOWN_EXTENT = 1024
# Stands for the iterations of a loop that only data ends.
UNBOUNDED_TRIPS = 64


@dataclass
class Workload:
    """A state, and the `examples` of its symbolic sizes: those of the call that is being compiled, if there is one.

    A GPU's figures are in the state. Those of the `host` are here, since no step and no lowering depends on them.
    """

    state: State
    examples: Mapping[str, int]
    host: Host = field(default_factory=Host, kw_only=True)

    def knows(self, extent: Index) -> bool:
        return self.state.sizes.expand(extent).variables <= self.examples.keys()

    def estimate(self, extent: Index, unknown: int = LARGE) -> int:
        """What an extent is worth in the example."""
        return max(self._sizes.expand(extent).evaluate(self.examples), 1) if self.knows(extent) else unknown

    def assumed_sizes(self) -> dict[str, int]:
        """A value for every symbol: its example, or else one that gives the largest array about `LARGE` elements."""
        unknown = set(self.state.sizes.symbols) - self.examples.keys()
        shapes = (array.shape for array in self.state.arrays.values() if array.role == "argument")
        rank = max((sum(not unknown.isdisjoint(n.variables) for n in shape) for shape in shapes), default=1)
        extent = 1 << (LARGE.bit_length() - 1) // max(rank, 1)
        of_arrays = {name for array in self.state.arrays.values() for n in array.shape for name in n.variables}
        return {**{name: extent if name in of_arrays else UNBOUNDED_TRIPS for name in unknown}, **self.examples}

    @property
    def _sizes(self) -> Sizes:
        return self.state.sizes.with_bound(UNBOUNDED_TRIPS)

    def iterations(self, loops: Iterable[str], unknown: int = LARGE) -> int:
        """Those of nested loops together."""
        return self.estimate(extent_of(self.state, loops), unknown)

    def length(self, loop: Loop) -> int:
        """The iterations of one loop, to be multiplied by those of others."""
        most = self.iterations([loop.name], UNKNOWN_EXTENT)
        if most <= UNBOUNDED_TRIPS or not is_segment(self.state, loop):
            return most
        # The bound of a ragged row is that of all rows together.
        rows = prod(map(self.length, self.state.places_under(loop)[0].loops_above(loop)))
        return max(most // rows, UNBOUNDED_TRIPS)


def extent_of(state: State, loops: Iterable[str]) -> Index:
    return product(span.extent for name in loops for span in loop_spans(state, state.loop(name)))
