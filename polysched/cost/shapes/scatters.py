"""The ways to make writes through an index on a GPU, with the memory and the time that each takes.

A way is a list of passes. A pass streams through some bytes, and visits some tables at rows that data chooses. Indices
are taken to be random, so each visit takes a sector or more, and finds it in the cache as often as the table fits.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil, inf, sqrt
from typing import NamedTuple

from polysched.analysis.scatters.fixed_point import Rows
from polysched.cost import gpu_time
from polysched.cost.choice import fastest
from polysched.cost.gpu_time import CACHE_CYCLES, MEMORY_CYCLES, SECTOR_BYTES, Demand
from polysched.cost.integers import ceil_div, ceiling_power, round_up
from polysched.cost.shapes.bins import Binned, bin_shape
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.device import Device

# Each round or part of a table is a kernel, which takes time to compile.
_MOST_ROUNDS, _TABLE_PARTS = 24, (2, 4, 8)
# The search for a sieve ends here. By then only tables that a sieve does not shrink are too large.
_MOST_SIEVED_PARTS = 128
# The rounds of an election are enough if random indices need more in at most this share of the calls.
_CHANCE_OF_A_REST = 0.01
INDEX_BYTES = 4


@dataclass(frozen=True)
class ScatterSize:
    """So many `terms` go to so many `rows` of an array. Each has `columns` elements of `itemsize` bytes.

    A sieve would cut an axis of some `length`. The number of a term takes `writer_bytes`. An element of a sum has
    `peaks` and `digits`, whose bytes are listed, with `spare_bits` if it may have a common scale. A term that is looked
    up takes `looked_up` bytes.
    """

    terms: int
    rows: int
    columns: int
    itemsize: int
    length: int = 1
    writer_bytes: int = 4
    peaks: tuple[int, ...] = (4,)
    digits: tuple[int, ...] = (8,)
    spare_bits: int = 0
    looked_up: int = 0

    @property
    def mean(self) -> float:
        """The terms of a row."""
        return self.terms / self.rows

    @property
    def row_bytes(self) -> int:
        return self.columns * self.itemsize


@dataclass(frozen=True)
class Way:
    """The options of `elect`, if it has `rounds`, and then those of `fixed_point`, if it has `rows`.

    The last of the two steps comes after a sieve, if that has a `length`.
    """

    rounds: int = 0
    gather: bool = False
    parts: int = 1
    rows: Rows | None = None
    keep: bool = True
    common: bool = False
    length: int | None = None


class _Visits(NamedTuple):
    """So many visits, each to `width` bytes of a table of `size` bytes. One that `updates` reads and writes them."""

    number: float
    width: int
    size: float
    updates: bool = False


class _Pass(NamedTuple):
    """A kernel with a thread for each of some `items`, which is launched so many `times`."""

    items: float
    streamed: float
    visits: Sequence[_Visits] = ()
    times: int = 1


def ways_to_store(size: ScatterSize, rounds: int, is_ragged: bool, device: Device) -> list[Way]:
    """For an election that leaves nothing to a sum."""
    ways = []
    for gather in (False,) if is_ragged else (True, False):
        whole = Way(rounds, gather)
        fitting = (parts for parts in (1, *_TABLE_PARTS) if _stays_in_cache(size, parts, device))
        in_parts = replace(whole, parts=next(fitting, _TABLE_PARTS[-1]) if rounds == 1 and not is_ragged else 1)
        ways.append(fastest([in_parts, whole], lambda way: seconds([size], way, device)))
    return ways


def ways_to_sum(sizes: Sequence[ScatterSize], may_elect: bool) -> Iterator[Way]:
    """Rounds go three standard deviations past a row's mean number of terms, so that few are left."""
    for keep in (True, False) if any(size.looked_up for size in sizes) else (True,):
        yield Way(rows="all", keep=keep)
        if all(size.spare_bits > 0 for size in sizes):
            yield Way(rows="all", keep=keep, common=True)
        if may_elect:
            yield Way(rows="by_term", keep=keep)
    mean = sizes[0].mean
    if may_elect and len(sizes) == 1 and (rounds := ceil(mean + 3 * sqrt(mean))) <= _MOST_ROUNDS:
        for gather in True, False:
            yield Way(rounds, gather, rows="written", keep=not sizes[0].looked_up)
            yield Way(rounds, gather, rows="by_term", keep=not sizes[0].looked_up)


def rounds_for_all(size: ScatterSize) -> int:
    """The rounds that leave no term over, if indices are random. 0 if those are too many."""
    # The chance that a row has more terms than there are rounds is below `mean**(rounds + 1) / (rounds + 1)!`.
    crowded = size.rows * size.mean
    for rounds in range(1, _MOST_ROUNDS + 1):
        crowded *= size.mean / (rounds + 1)
        if crowded < _CHANCE_OF_A_REST:
            return rounds
    return 0


def within(room: float, sizes: Sequence[ScatterSize], way: Way) -> Way | None:
    """The way with the fewest parts of a sieve at which its temporaries take at most `room` bytes."""
    if temporary_bytes(sizes, way) <= room:
        return way
    longest = max(size.length for size in sizes)
    for parts in range(2, min(longest, _MOST_SIEVED_PARTS) + 1):
        length = ceil_div(longest, parts)
        # Parts start on whole vectors where they can.
        for sieved in (replace(way, parts=1, length=n) for n in (round_up(length, VECTOR_BYTES), length)):
            if temporary_bytes(sizes, sieved) <= room:
                return sieved
    return None


def temporary_bytes(sizes: Sequence[ScatterSize], way: Way) -> int:
    total = 0
    for size in sizes:
        rows = _sieve(size, way)[1]
        total += way.rounds * size.writer_bytes * (size.rows if way.rows else rows) + (way.rounds > 1) * size.terms
        if way.rows:
            total += _element_bytes(size, way) * size.columns * (size.terms if way.rows == "by_term" else rows)
            total += (way.rows != "all") * size.writer_bytes * rows + _keeps(size, way) * size.looked_up * size.terms
        total += (way.common or (way.rounds > 1 and not way.rows)) * 8  # The top of a sum, or the end of a rest.
    return total


def seconds(sizes: Sequence[ScatterSize], way: Way, device: Device) -> float:
    """Those of all passes. The few updates that no round reaches are left out."""
    passes: list[_Pass] = []
    for size in sizes:
        parts, rows = _sieve(size, way)
        if way.rounds:
            own = _election(size, way, size.rows, 1) if way.rows else _election(size, way, rows, parts)
            passes += _with_bins(own, replace(size, columns=1), size.writer_bytes, device)
        if way.rows:
            passes += _with_bins(_sum(size, way, rows, parts), size, sum(size.digits), device)
    operands = sum(size.terms * INDEX_BYTES + (size.rows + size.terms) * size.row_bytes for size in sizes)
    return _seconds(passes, operands + temporary_bytes(sizes, way), device)


def atomic_seconds(size: ScatterSize, device: Device) -> float:
    """In one pass, with no table."""
    return _seconds(_with_bins([_updates(size)], size, size.itemsize, device), _updates(size).streamed, device)


def serial_seconds(size: ScatterSize, threads: int, device: Device) -> float:
    """So many `threads` make the writes in their order, and wait for each."""
    updates = _updates(size)
    is_cached = updates.streamed <= gpu_time.cached_bytes(device)
    demand = _demand(updates, is_cached, device)
    demand.path_cycles = size.terms * size.columns / threads * (CACHE_CYCLES + (0 if is_cached else MEMORY_CYCLES))
    demand.warp_cycles = demand.path_cycles * ceil_div(threads, device.warp_size)
    busy = gpu_time.time_of(demand, device, device.resident_threads / device.warp_size)
    return gpu_time.launch_seconds(device, 1) + busy.seconds


def chunk_with_copies(
    size: ScatterSize, threads: int, copy_bytes: int, room: float, device: Device
) -> tuple[int, float]:
    """The serial iterations for which some `threads` get a copy of the array, and the seconds: inf if no two fit."""
    serial = ceil_div(size.terms * size.columns, threads)

    def taken(chunk: int) -> float:
        copies = ceil_div(serial, chunk)
        if copies < 2 or copies * copy_bytes > room:
            return inf
        over_copies = _Pass(copies * copy_bytes / size.itemsize, copies * copy_bytes, times=2)
        updating = serial_seconds(replace(size, rows=copies * copy_bytes // size.row_bytes), copies * threads, device)
        return updating + _seconds([over_copies], copies * copy_bytes, device)

    longest = ceiling_power(serial)
    chunk = fastest((longest >> n for n in range(longest.bit_length())), taken)
    return chunk, taken(chunk)


def _sieve(size: ScatterSize, way: Way) -> tuple[int, int]:
    """Its parts, and the rows of each."""
    length = min(way.length or size.length, size.length)
    return ceil_div(size.length, length), ceil_div(size.rows * length, size.length)


def _element_bytes(size: ScatterSize, way: Way) -> int:
    """Those of the accumulators of one element."""
    return sum(size.peaks) + sum(size.digits) * (1 + way.common)


def _keeps(size: ScatterSize, way: Way) -> bool:
    return way.keep and way.length is None and size.looked_up > 0


def _updates(size: ScatterSize) -> _Pass:
    visits = _Visits(size.terms, size.row_bytes, size.rows * size.row_bytes, updates=True)
    return _Pass(size.terms * size.columns, size.terms * (INDEX_BYTES + size.row_bytes), [visits])


def _with_bins(passes: Iterable[_Pass], size: ScatterSize, bin_bytes: int, device: Device) -> list[_Pass]:
    """Where a block would have bins for a sector's worth of columns, updates do not reach the second cache."""
    columns = min(size.columns, ceil_div(SECTOR_BYTES, size.itemsize))
    work = Binned(
        ceil_div(size.columns, columns), size.terms * columns, size.itemsize, size.rows * columns, bin_bytes, 1
    )
    if bin_shape(work, device) is None:
        return list(passes)
    return [one._replace(visits=[visits for visits in one.visits if not visits.updates]) for one in passes]


def _election(size: ScatterSize, way: Way, rows: int, parts: int) -> Iterator[_Pass]:
    """For each of the `parts` of a sieve, which has so many `rows`."""
    table, terms, indices = rows * size.writer_bytes, size.terms / parts, size.terms * INDEX_BYTES
    yield _Pass(rows, way.rounds * table, times=parts)
    votes = _Visits(terms / way.parts, size.writer_bytes, table / way.parts, updates=True)
    yield _Pass(size.terms, indices, [votes], parts * way.parts)
    for earlier in range(1, way.rounds):
        # A term looks its row up in the round before, and votes if it has not won that.
        waiting = terms * (_share_left(size.mean, earlier - 1) + _share_left(size.mean, earlier))
        yield _Pass(size.terms, indices + 2 * size.terms, [_Visits(waiting, size.writer_bytes, 2 * table)], parts)

    winners = min(terms, rows * way.rounds)
    values = _Visits(winners, size.row_bytes, size.terms * size.row_bytes)
    if way.gather:
        yield _Pass(rows * size.columns, way.rounds * table + 2 * rows * size.row_bytes, [values], parts)
    else:
        each = winners / way.rounds
        visits = [_Visits(terms, size.writer_bytes, table), _Visits(each, size.row_bytes, rows * size.row_bytes)]
        yield _Pass(size.terms * size.columns, indices + each * size.row_bytes, visits, parts * way.rounds)


def _share_left(mean: float, rounds: int) -> float:
    """About the share of the terms that come after so many others of their row."""
    return max(1 - rounds / (mean + sqrt(mean) + 1), 0) if rounds else 1


def _sum(size: ScatterSize, way: Way, rows: int, parts: int) -> Iterator[_Pass]:
    """The same for `fixed_point`. After rounds, its passes find next to nothing to do."""
    terms, elements = (0 if way.rounds else size.terms / parts), size.terms * size.columns
    scanned = size.terms * INDEX_BYTES
    held = size.terms if way.rows == "by_term" else rows

    def visits(widths: Sequence[int], count: float, updates: bool = True) -> list[_Visits]:
        touched = min(held, max(terms, 1)) * size.columns * sum(widths)
        return [_Visits(count, width * size.columns, touched, updates) for width in widths]

    writers = rows * size.writer_bytes
    # Each term looks up whether the rounds have taken it, and which accumulators are its row's.
    waits = [_Visits(size.terms, size.writer_bytes, size.rows * size.writer_bytes)] if way.rounds else []
    owners = waits + ([_Visits(size.terms / parts, size.writer_bytes, writers)] if way.rows == "by_term" else [])
    if way.rows != "all":
        yield _Pass(rows, writers, times=parts)
        yield _Pass(size.terms, scanned, [*waits, _Visits(terms, size.writer_bytes, writers, updates=True)], parts)

    # Clearing and finishing.
    element_bytes = _element_bytes(size, way)
    used = rows if way.rows == "all" else min(terms, rows)
    if way.rows == "by_term":
        yield _Pass(elements, scanned + used * size.columns * element_bytes, owners, parts)
        sums = _Visits(2 * used, size.row_bytes, rows * size.row_bytes)
        yield _Pass(elements, scanned + used * size.columns * element_bytes, [*owners, sums], parts)
    else:
        cleared = used * size.columns * element_bytes + (way.rows == "written") * writers
        yield _Pass(rows * size.columns, cleared, times=parts)
        yield _Pass(rows * size.columns, cleared + 2 * used * size.row_bytes, times=parts)

    streamed = scanned + terms * size.row_bytes
    first = [_Visits(terms, size.looked_up, size.rows * size.looked_up)] if size.looked_up else []
    again = [] if _keeps(size, way) else first
    if way.common:
        far = terms / 2**size.spare_bits
        yield _Pass(1, 0, times=parts)
        yield _Pass(rows * size.columns, rows * size.row_bytes, times=parts)
        yield _Pass(elements, streamed, first, parts)
        yield _Pass(elements, streamed, [*again, *visits(size.digits, terms), *visits(size.peaks, far)], parts)
        yield _Pass(elements, streamed, [*again, *visits(size.peaks + size.digits, far)], parts)
    else:
        yield _Pass(elements, streamed, [*first, *owners, *visits(size.peaks, terms)], parts)
        yield _Pass(
            elements, streamed, [*again, *owners, *visits(size.peaks, terms, False), *visits(size.digits, terms)], parts
        )


def _seconds(passes: Sequence[_Pass], footprint: float, device: Device) -> float:
    is_cached = footprint <= gpu_time.cached_bytes(device)
    launch = gpu_time.launch_seconds(device, sum(one.times for one in passes))
    resident_warps = device.resident_threads / device.warp_size
    busy = (gpu_time.time_of(_demand(one, is_cached, device), device, resident_warps).seconds for one in passes)
    return sum(one.times * (launch + taken) for one, taken in zip(passes, busy, strict=True))


def _demand(one: _Pass, is_cached: bool, device: Device) -> Demand:
    """A thread waits for its index, and then for its row."""
    demand = Demand(cache_bytes=one.streamed, memory_bytes=one.streamed, path_cycles=2 * CACHE_CYCLES)
    for visits in one.visits:
        moved = visits.number * round_up(visits.width, SECTOR_BYTES)
        missed = max(1 - gpu_time.cached_bytes(device) / max(visits.size, 1), 0)
        demand.cache_bytes += moved * (1 + visits.updates)
        demand.memory_bytes += max(moved * missed, min(moved, visits.size))
    demand.instructions = one.items / device.warp_size * (gpu_time.OPENING_INSTRUCTIONS + gpu_time.MOVE_INSTRUCTIONS)
    if is_cached:
        return replace(demand, memory_bytes=0)
    return replace(demand, path_cycles=2 * MEMORY_CYCLES)


def _stays_in_cache(size: ScatterSize, parts: int, device: Device) -> bool:
    """Whether a part of a table fits, beside the indices that stream by between two visits to one of its sectors."""
    part = size.rows * size.writer_bytes / parts
    return part + part / SECTOR_BYTES * parts * INDEX_BYTES <= gpu_time.cached_bytes(device)
