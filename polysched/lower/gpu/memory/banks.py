"""Leave gaps in a shared buffer, so that the threads of a warp fall on different banks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, product
from math import gcd, prod

from polysched.analysis.alignment import alignment
from polysched.analysis.progressions import Lane
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.thread_mapping import WARP, ThreadMapping
from polysched.lower.lowered import Item, Items, works
from polysched.model.arrays import VECTOR_BYTES, Array, dense_strides, room
from polysched.model.index import ONE, ZERO, Index
from polysched.model.ranges import Ranges
from polysched.model.statements import elements

BANKS = 32
BANK_BYTES = 4
# How much more an access counts for each serial loop around it.
LOOP_WEIGHT = 8


@dataclass(frozen=True)
class PaddedArray(Array):
    """A dense array, but for `gap` unused elements after every `period` of them."""

    period: int = 1
    gap: int = 0

    def address(self, subscripts: Sequence[Index]) -> Index:
        dense, fastest = super().address(subscripts), self.memory_order[-1]
        row = self.shape[fastest].constant
        if self.period % row:
            return dense + dense // self.period * self.gap
        rows = super().address([ZERO if axis == fastest else s for axis, s in enumerate(subscripts)]) // row
        return dense + rows // (self.period // row) * self.gap


@dataclass(frozen=True)
class _Request:
    """Each thread of the first warp accesses `width` elements from one of `offsets`, in a dense buffer."""

    offsets: tuple[int, ...]
    width: int

    def cost(self, period: int, gap: int, itemsize: int) -> tuple[int, int]:
        """The passes over shared memory, and the instructions. A gap out of step with the vectors narrows them."""
        width = gcd(self.width, period, gap) if gap else self.width
        together = _threads_per_pass(width * itemsize)
        words = [(offset + offset // period * gap) * itemsize // BANK_BYTES for offset in self.offsets]
        groups = (set(words[first : first + together]) for first in range(0, len(words), together))
        passes = sum(max(Counter(word % BANKS for word in group).values()) for group in groups)
        return passes * (self.width // width), self.width // width


def padded_shared(items: Items, mapping: ThreadMapping, allocator: Allocator) -> list[Array]:
    """The buffers in shared memory, padded against bank conflicts if there is room."""
    plain = allocator.shared()
    roomy = [buffer if buffer.name in allocator.self_managed else _padded(buffer, items, mapping) for buffer in plain]
    return roomy if room(roomy) <= allocator.shared_limit else plain


def _padded(buffer: Array, items: Iterable[Item], mapping: ThreadMapping) -> Array:
    """`buffer` with the gaps that cost the first warp the fewest passes, then instructions, then bytes.

    In wavefronts, a whole warp has work only some iterations in, and gaps go after rows to keep addresses cheap.
    """
    threads = {name: max(extent.constant, 1) for name, extent in mapping.thread_dims}
    numbers = islice(product(*map(range, threads.values())), WARP)
    warp = [dict(zip(threads, number, strict=True)) for number in numbers]
    ranges = Ranges({name: (0, extent - 1) for name, extent in threads.items()})
    requests: Counter[_Request] = Counter()
    only_after_rows = bool(mapping.wavefronts)
    for work, loops in works(items):
        for element in (element for element in elements(work.bodies) if element.array == buffer.name):
            only_after_rows |= bool(element.children)
            address = buffer.address(element.static_subscripts)
            if mapping.wavefronts:
                address = address.substitute({loop.variable: WARP - 1 for loop in loops})
            for request, times in _requests(address, work.lanes, warp, ranges, buffer):
                requests[request] += times * LOOP_WEIGHT ** len(loops)
    if not buffer.shape or not requests:
        return buffer
    row = max(buffer.shape[buffer.memory_order[-1]].constant, 1)

    choices = tuple(choice for choice in _choices(buffer, row) if choice[0] == row or not only_after_rows)
    period, gap = _cheapest(tuple(requests.items()), choices, buffer.dtype.itemsize)
    if period != row:
        return PaddedArray(**vars(buffer), period=period, gap=gap)
    shape = [extent + gap * (axis == buffer.memory_order[-1]) for axis, extent in enumerate(buffer.shape)]
    return replace(buffer, strides=dense_strides(shape, buffer.memory_order)) if gap else buffer


@lru_cache(maxsize=256)
def _cheapest(
    requests: tuple[tuple[_Request, int], ...], choices: tuple[tuple[int, int], ...], itemsize: int
) -> tuple[int, int]:
    """The search goes from the least room up, and ends at a choice that has whole vectors and no conflict."""
    ideal = sum(-(-len(request.offsets) // _threads_per_pass(request.width * itemsize)) * n for request, n in requests)
    costs = {}
    for choice in sorted(choices, key=lambda choice: choice[1] / choice[0]):
        parts = [(request.cost(*choice, itemsize), times) for request, times in requests]
        costs[choice] = sum(part[0] * n for part, n in parts), sum(part[1] * n for part, n in parts)
        if costs[choice] == (ideal, sum(n for _, n in requests)):
            break
    return min(costs, key=costs.__getitem__)


def _threads_per_pass(nbytes: int) -> int:
    """How many threads one pass can serve, if each asks for so many bytes."""
    return BANKS * BANK_BYTES // max(nbytes, BANK_BYTES)


def _choices(buffer: Array, row: int) -> Iterator[tuple[int, int]]:
    """Periods and gaps: after each row, some rows, or some sweeps of the banks. None adds over a quarter."""
    itemsize, size = buffer.dtype.itemsize, buffer.size.constant
    sweep = BANKS * BANK_BYTES // itemsize
    gaps = sorted({1, 2, *(max(n // itemsize, 1) for n in (4, 8, 12, 16, 32, 48, 64))})
    yield row, 0
    for period in dict.fromkeys(unit << n for unit in (row, sweep) for n in range(5)):
        yield from ((period, gap) for gap in gaps if period < size and (4 * gap <= period or (period, gap) == (row, 1)))


def _requests(
    address: Index, lanes: Sequence[Lane], warp: Sequence[dict[str, int]], ranges: Ranges, buffer: Array
) -> Iterator[tuple[_Request, int]]:
    """What the first and the last instruction of an access ask for, and how often the like of each is asked for."""
    times = prod(lane.extent for lane in lanes if lane.variable in address.variables)
    width, ends = 1, [{lane.variable: 0 for lane in lanes}]
    if lanes and (lane := lanes[-1]).vector:
        address = ranges.between(lane.variable, 0, lane.extent - 1).simplify(address)
        if (slope := address.slope(lane.variable)) in (ONE, -ONE):
            address = address.substitute({lane.variable: 0 if slope == ONE else lane.extent - 1})
            width = alignment(buffer, address, ranges, gcd(VECTOR_BYTES // buffer.dtype.itemsize, lane.extent))
        ends.append({lane.variable: lane.extent - 1})
    for end in ends:
        offsets = tuple(address.evaluate(defaultdict(int, thread | end)) for thread in warp)
        yield _Request(offsets, width), max(2 * times // (width * len(ends)), 1)
