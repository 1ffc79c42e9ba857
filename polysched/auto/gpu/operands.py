"""What a nest over rows reads and writes, as far as its mapping depends on that."""

from __future__ import annotations

from collections.abc import Iterable

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.accumulation import accumulation, accumulators
from polysched.analysis.liveness import users
from polysched.auto.units import span_of, variable
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.index import ONE, Index, index
from polysched.model.state import State
from polysched.model.tree import Loop, loops, statement_names
from polysched.passes.mapping.map_rows import row_start


class Operands:
    """The nest starts at `top`, and `row` is the loop at or under it whose body is one row.

    `phases` lists, for each array that moves with both the rows and the columns, the loops over columns that use it.
    `common` holds those that move with the columns alone, and `words` is what a column keeps from phase to phase.
    `steady` holds those of which every column reads the same element, such as a mean that another kernel has found.
    """

    def __init__(self, state: State, top: Loop, row: Loop) -> None:
        self.state, self.top, self.row = state, top, row
        self.columns = [loop for loop in loops(row.child) if len(loop.contents.loops) == 1]
        self.has_rows = span_of(state, row).extent != ONE
        used = dict.fromkeys(a.array for name in statement_names(top) for a in state.statements[name].accesses)
        temporaries = (name for name in used if state.arrays[name].role == "temporary")
        self.locals = [name for name in temporaries if all(place.is_under(top) for place in users(state, name))]

        self.phases: dict[str, list[int]] = {}
        moving = [
            (n, m) for n, loop in enumerate(self.columns) for m in access_patterns(state, loop) if _moves(m, loop)
        ]
        for n, pattern in moving:
            if (_moves(pattern, row) or not self.has_rows) and n not in self.phases.setdefault(pattern.array.name, []):
                self.phases[pattern.array.name].append(n)
        self.common = list(dict.fromkeys(m.array.name for _, m in moving if m.array.name not in self.phases))
        widest = max((m.array.dtype.itemsize for _, m in moving if m.array.name not in self.locals), default=4)
        self.itemsize = min(widest, VECTOR_BYTES)

        self.across = accumulators(state, row) if self.has_rows else []
        live = ([x for x, at in self.phases.items() if at[0] < n <= at[-1]] for n in range(len(self.columns)))
        self.words = max(map(self.words_of, live)) + self.words_of(name for name in self.common if name in self.across)
        found = {name: accumulation(state, loop, name) for loop in self.columns for name in accumulators(state, loop)}
        self.results = [name for name in found if name not in self.locals]
        self.scans = any(one.keeps_order for one in found.values())
        self.steady = self._steady()

    @property
    def length(self) -> Index:
        return span_of(self.state, self.columns[0]).extent

    def words_of(self, arrays: Iterable[str]) -> int:
        return sum(-(-self.state.arrays[name].dtype.itemsize // 4) for name in arrays)

    def width(self, fast: str) -> int:
        """The widest vector that is aligned for each large operand that is contiguous along the `fast` axis."""
        width = VECTOR_BYTES // self.itemsize
        while width > 1 and not all(self._fits(x, width) for x in ([self.row] if fast == "rows" else self.columns)):
            width //= 2
        return width

    def aligner(self) -> str | None:
        """An operand by which to align the vectors of ragged rows, if all the large ones are ragged alike."""
        large, width = [name for name in self.phases if name not in self.locals], VECTOR_BYTES // self.itemsize
        used = [(name, self.columns[n]) for name in large for n in self.phases[name]]
        starts = [row_start(self.state, loop, name) for name, loop in used]
        if self.common or not starts or (first := starts[0]) is None or not self.length.is_constant:
            return None
        alike = all(
            start is not None and self.state.sizes.ranges.divisor(start - first) % width == 0 for start in starts
        )
        return large[0] if alike and not any(first.calls()) else None

    def run(self) -> int | None:
        """How many rows lie side by side in memory, if the rows are flattened from axes that do not."""
        addresses = (
            m.address for m in access_patterns(self.state, self.row) if m.array.name in self.phases and m.address
        )
        calls = (call for address in addresses for call in address.calls() if call.operator in ("div", "mod"))
        divisors = [call.operands[1] for call in calls if variable(self.row) in call.operands[0].variables]
        return min((divisor.constant for divisor in divisors if divisor.is_constant), default=None)

    def _steady(self) -> list[str]:
        uses: dict[str, list[AccessPattern]] = {}
        for pattern in access_patterns(self.state, self.row):
            uses.setdefault(pattern.array.name, []).append(pattern)
        read = {pattern.array.name for loop in self.columns for pattern in access_patterns(self.state, loop)}
        return [
            name
            for name, own in uses.items()
            if name in read - {*self.phases, *self.common}
            and all(m.address and m.address == own[0].address and not m.access.writes for m in own)
        ]

    def _fits(self, loop: Loop, width: int) -> bool:
        span, lane = span_of(self.state, loop), "@lane"
        if span.stride != 1 or (span.extent.is_constant and span.extent.constant < width):
            return False
        ranges = self.state.sizes.ranges.between(lane, 0, width - 1)
        position = {variable(loop): span.first + index("@vector") * width + index(lane)}
        large = [
            m
            for m in access_patterns(self.state, loop)
            if m.array.name in self.phases and m.array.name not in self.locals
        ]
        aligned = []
        for pattern in large:
            address = None if pattern.address is None else ranges.simplify(pattern.address.substitute(position))
            if address is not None and (slope := address.slope(lane)) in (ONE, -ONE):
                start = address.substitute({lane: 0 if slope == ONE else width - 1})
                aligned.append(
                    ranges.divisor(start + pattern.array.misalignment // pattern.array.dtype.itemsize) % width
                )
        return not any(aligned) and (bool(aligned) or not large)


def _moves(pattern: AccessPattern, loop: Loop) -> bool:
    return pattern.address is not None and variable(loop) in pattern.address.variables
