"""What a nest over rows reads and writes, as far as its mapping depends on that."""

from collections.abc import Iterable
from itertools import permutations, product

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.accumulation import accumulation, accumulators, subscripts_in_loops
from polysched.analysis.alignment import is_aligned, row_start, vector_start
from polysched.analysis.liveness import users
from polysched.analysis.neighbours import in_the_middle
from polysched.auto.gpu.reductions.row_nests import span_of, variable
from polysched.auto.nests import accesses_under
from polysched.cost.integers import ceil_div
from polysched.cost.operations import operations
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.index import ONE, Index
from polysched.model.state import State, memoized
from polysched.model.tree import Loop, loops, statement_names

# Each further column that a thread reads takes a register, for each of its vectors.
FARTHEST_NEIGHBOUR = 4


class RowOperands:
    """The nest starts at `top`, and `row` is the loop at or under it whose body is one row.

    `phases` lists, for each array that moves with both the rows and the columns, the loops over columns that use it.
    Those are `large` unless they are `locals`, temporaries that nothing else uses. `across` are the sums over rows.
    `common` holds the arrays that move with the columns alone, and `words` is what a column keeps from phase to phase.
    `uniform` holds those of which every column reads the same element, such as a mean that another kernel has found.
    `sliding` holds those of which a column also reads the neighbours, as a difference does.
    """

    def __init__(self, state: State, top: Loop, row: Loop) -> None:
        self.state, self.top, self.row = state, top, row
        self.columns = [loop for loop in loops(row.child) if len(loop.contents.loops) == 1]
        self.has_rows = span_of(state, row).extent != ONE
        used = dict.fromkeys(access.array for access in accesses_under(state, top))
        temporaries = (name for name in used if state.arrays[name].role == "temporary")
        self.locals = [name for name in temporaries if all(place.is_under(top) for place in users(state, name))]

        self.phases: dict[str, list[int]] = {}
        moving: dict[str, int] = {}  # The item size of each array that moves with the columns.
        for phase, loop in enumerate(self.columns):
            patterns = [pattern for pattern in access_patterns(state, loop) if _moves(pattern, loop)]
            moving |= {pattern.array.name: pattern.array.dtype.itemsize for pattern in patterns}
            for name in dict.fromkeys(one.array.name for one in patterns if _moves(one, row) or not self.has_rows):
                self.phases.setdefault(name, []).append(phase)
        self.common = [name for name in moving if name not in self.phases]
        self.large = [name for name in self.phases if name not in self.locals]
        widest = max((itemsize for name, itemsize in moving.items() if name not in self.locals), default=4)
        self.itemsize = min(widest, VECTOR_BYTES)

        self.across = accumulators(state, row) if self.has_rows else []
        live = ([x for x, at in self.phases.items() if at[0] < n <= at[-1]] for n in range(len(self.columns)))
        self.words = max(map(self.words_of, live)) + self.words_of(name for name in self.common if name in self.across)
        found = {name: accumulation(state, loop, name) for loop in self.columns for name in accumulators(state, loop)}
        self.results = [name for name in found if name not in self.locals]
        self.scans = any(one.keeps_order for one in found.values())
        self.uniform = self._uniform()
        self.sliding = [name for name in self.large if name not in state.written and self._slides(name)]

    @property
    def length(self) -> Index:
        return span_of(self.state, self.columns[0]).extent

    @property
    def instructions(self) -> float:
        """Those of one column, in all phases."""
        names = (name for loop in self.columns for name in statement_names(loop))
        return operations(tuple(self.state.statements[name].body for name in names)).instructions

    @property
    def streams(self) -> int:
        return max(len(self.large), 1)

    def words_of(self, arrays: Iterable[str]) -> int:
        return sum(ceil_div(self.state.arrays[name].dtype.itemsize, 4) for name in arrays)

    def width(self, fast: str) -> int:
        """The widest vector that is aligned for each large operand that is contiguous along the `fast` axis."""
        width = VECTOR_BYTES // self.itemsize
        while width > 1 and not all(self._fits(x, width) for x in ([self.row] if fast == "rows" else self.columns)):
            width //= 2
        return width

    def aligner(self) -> str | None:
        """An operand by which to align the vectors of ragged rows, if all the large ones are ragged alike."""
        width, ranges = VECTOR_BYTES // self.itemsize, self.state.sizes.ranges
        starts = [row_start(self.state, self.columns[n], name) for name in self.large for n in self.phases[name]]
        if self.common or not starts or (first := starts[0]) is None or not self.length.is_constant:
            return None
        alike = all(start is not None and ranges.divisor(start - first) % width == 0 for start in starts)
        return self.large[0] if alike and not any(first.calls()) else None

    def run(self) -> int | None:
        """How many rows lie side by side in memory, if the rows are flattened from axes that do not."""
        patterns = access_patterns(self.state, self.row)
        addresses = (pattern.address for pattern in patterns if pattern.array.name in self.phases and pattern.address)
        calls = (call for address in addresses for call in address.calls() if call.operator in ("div", "mod"))
        divisors = [call.operands[1] for call in calls if variable(self.row) in call.operands[0].variables]
        return min((divisor.constant for divisor in divisors if divisor.is_constant), default=None)

    def _uniform(self) -> list[str]:
        addresses: dict[str, set[Index | None]] = {}  # None stands for a write too.
        for pattern in access_patterns(self.state, self.row):
            addresses.setdefault(pattern.array.name, set()).add(None if pattern.access.writes else pattern.address)
        read = {pattern.array.name for loop in self.columns for pattern in access_patterns(self.state, loop)}
        unmoved = read - {*self.phases, *self.common}
        return [name for name, own in addresses.items() if name in unmoved and len(own) == 1 and None not in own]

    def _slides(self, array: str) -> bool:
        for loop in self.columns:
            own = (x for x in access_patterns(self.state, loop) if x.array.name == array)
            addresses = {self._middle(pattern, loop) for pattern in own}
            for first, second in permutations(filter(None, addresses), 2):
                step = first.slope(variable(loop))
                if step and any(first - second == step * n for n in range(1, FARTHEST_NEIGHBOUR + 1)):
                    return True
        return False

    def _middle(self, pattern: AccessPattern, loop: Loop) -> Index | None:
        """The address away from the ends of a row, where a roll wraps around."""
        place, element = self.state.places_of(pattern.statement)[0], pattern.access.element
        if element is None or element.children:
            return None
        subscripts = [at for at in subscripts_in_loops(self.state, place, element.subscripts) if at is not None]
        axes = zip(subscripts, pattern.array.shape, strict=True)
        return pattern.array.address([in_the_middle(at, n) if variable(loop) in at.variables else at for at, n in axes])

    def _fits(self, loop: Loop, width: int) -> bool:
        span, ranges = span_of(self.state, loop), self.state.sizes.ranges
        if span.stride != 1 or (span.extent.is_constant and span.extent.constant < width):
            return False
        large = [pattern for pattern in access_patterns(self.state, loop) if pattern.array.name in self.large]
        aligned = []
        for pattern, step in product(large, (1, -1)):
            address = pattern.address
            if pattern.array.name in self.sliding and loop is not self.row and (address := self._middle(pattern, loop)):
                address -= address.constant  # A thread loads an aligned vector, and gets the rest from its neighbours.
            start = address and vector_start(address, variable(loop), width, ranges, span.first, step)
            if start is not None:
                aligned.append(is_aligned(pattern.array, start, ranges, width))
        return all(aligned) and (bool(aligned) or not large)


@memoized
def row_operands(state: State, top: Loop, row: Loop) -> RowOperands:
    return RowOperands(state, top, row)


def _moves(pattern: AccessPattern, loop: Loop) -> bool:
    return pattern.address is not None and variable(loop) in pattern.address.variables
