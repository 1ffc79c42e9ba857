"""The iterations of a recurrence in tiles of chunks, and a plain way to list statements over those.

    TIME = origin + (TILE*count + CHUNK)*size + TERM

A `Row` is a statement under some `Axis` values. The step turns a list of rows into a tree, and the verifier compares a
tree with one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from polysched.analysis.recurrences.entries import ENTRY, by_entry
from polysched.analysis.recurrences.transition import Recurrence, Times
from polysched.analysis.spans import Span, outer_names
from polysched.model.dtypes import DType
from polysched.model.expressions import Element, Expression, substitute
from polysched.model.index import ONE, TRUE, ZERO, Index, all_of, at_least, index, less
from polysched.model.statements import Assign

TILE, CHUNK, TERM = index("@tile"), index("@chunk"), index("@term")


@dataclass(frozen=True)
class Axis:
    """A loop of `counter` from 0 to below `extent`, as far as `condition` holds, by a `step` of 1 or -1.

    Neighbouring rows share a loop if they have equal axes down to it. The `nest` tells loops of one `role` apart.
    """

    role: str
    nest: int
    counter: Index
    extent: Index
    condition: Index = TRUE
    step: int = 1


Axes = tuple[Axis, ...]


def once(nest: int) -> Axis:
    """A loop of one iteration, around statements that one block can take together."""
    return Axis("once", nest, index("@once"), ONE)


@dataclass(frozen=True)
class Row:
    """A statement under some `axes`, in those of their iterations that meet `condition`."""

    purpose: str
    axes: Axes
    body: Assign
    condition: Index = TRUE

    @property
    def domain(self) -> Index:
        bounds = (all_of(at_least(x.counter, 0), less(x.counter, x.extent), x.condition) for x in self.axes)
        return all_of(*bounds, self.condition)


@dataclass(frozen=True)
class Numbers:
    """`size` numbers in an array, along an axis of their own if they are several. `element` is the one at `ENTRY`."""

    element: Element
    size: int

    @property
    def entries(self) -> list[Element]:
        return [substitute(self.element, {str(ENTRY): index(n)}) for n in range(self.size)]

    def at(self, values: Mapping[Index, Index]) -> "Numbers":
        """With `values` for some of the counters."""
        return Numbers(substitute(self.element, {str(name): value for name, value in values.items()}), self.size)

    def assigned(self, purpose: str, axes: Axes, values: Sequence[Expression], nest: int) -> Row:
        """One statement for all entries, so that many take little longer to compile than one."""
        return Row(purpose, (*axes, *entry_axis(self.size, nest)), Assign(self.element, by_entry(values)))


def entry_axis(size: int, nest: int) -> Axes:
    return (Axis("entry", nest, ENTRY, index(size)),) if size > 1 else ()


@dataclass(frozen=True)
class Chunks:
    """The iterations of a `recurrence` in tiles, each of `count` chunks of `size`. `spans` cover the loops around.

    `allocate` gives the name of a temporary for a purpose, a dtype and a shape.
    """

    recurrence: Recurrence
    size: int
    count: int
    spans: Sequence[Span]
    allocate: Callable[[str, DType, Sequence[Index]], str]

    @property
    def times(self) -> Times:
        return self.recurrence.times

    @cached_property
    def origin(self) -> Index:
        """The time at which the first tile starts. From 0, the tiles of an array are aligned."""
        lowest = self.times.lowest
        return ZERO if lowest.is_constant and 0 <= lowest.constant < self.size else lowest

    @cached_property
    def tiles(self) -> Index:
        """The most that there are."""
        return (self.times.lowest - self.origin + self.times.length - 1) // (self.size * self.count) + 1

    def time(self, tile: Index = TILE, chunk: Index | int = CHUNK, term: Index | int = TERM) -> Index:
        return self.origin + (tile * self.count + chunk) * self.size + term

    def has_tile(self, tile: Index) -> Index:
        return all_of(at_least(tile, 0), self.times.reach(self.time(tile, 0, 0), 1))

    def ends(self, count: int) -> tuple[int, int]:
        """The first and the last of `count` chunks or terms, in the loop's order."""
        return (0, count - 1) if self.times.step > 0 else (count - 1, 0)

    def tile_axis(self, nest: int) -> Axis:
        return Axis("tile", nest, TILE, self.tiles, self.has_tile(TILE))

    def chunk_axis(self, nest: int) -> Axis:
        return Axis("chunk", nest, CHUNK, index(self.count))

    def term_axis(self, nest: int) -> Axis:
        return Axis("term", nest, TERM, index(self.size), self.times.contain(self.time()), self.times.step)

    def temporary(self, purpose: str, dtype: DType, axes: Sequence[Axis]) -> Element:
        """A new array's element for each iteration of the loops around, and of the `axes`."""
        own = [axis for axis in axes if axis.role != "once"]
        name = self.allocate(purpose, dtype, [*(span.extent for span in self.spans), *(axis.extent for axis in own)])
        counters = zip(self.spans, outer_names(self.recurrence.outer), strict=True)
        around = (span.position(index(counter)) for span, counter in counters)
        return Element(dtype, name, (*around, *(axis.counter for axis in own)))

    def numbers(self, purpose: str, dtype: DType, axes: Axes, size: int) -> Numbers:
        """The same, with `size` elements for each."""
        return Numbers(self.temporary(purpose, dtype, [*axes, *entry_axis(size, 0)]), size)
