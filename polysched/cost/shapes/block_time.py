"""The time of a serial loop inside a kernel, for each shape of its blocks, and its time as launches.

A block is `x` by `y` threads for each of its `problems`. Each phase lays its rows and columns over those two axes in
the way that costs it least. An array stays in registers, in shared memory or in global memory, as room allows.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import ceil, inf, log2
from typing import Literal, NamedTuple

from polysched.analysis.segments import needs_exit
from polysched.cost import gpu_time
from polysched.cost.choice import fastest
from polysched.cost.gpu_time import BARRIER_CYCLES, DEPENDENT_CYCLES, ISSUE_CYCLES, NEAR_CYCLES, Demand
from polysched.cost.integers import ceil_div, ceiling_power, floor_power, round_up
from polysched.cost.shapes.block_work import NO_AXIS, Axis, BlockWork, Phase, Task, Use
from polysched.cost.workload import extent_of
from polysched.lower.gpu.memory.copies import UNROLLED_ROUNDS
from polysched.model.arrays import VECTOR_BYTES

# Where an array is kept: in registers throughout, or only while its "thread" needs it. Or in shared memory, which holds
# all of it, what one iteration needs, or what a tile of them needs.
Home = Literal["registers", "thread", "whole", "iteration", "tile", "global"]

# Limits on the length of the code: the elements of a row that a thread has under way at once, if that is
# all of its share, and otherwise. And its rows.
_MOST_LANES, _STREAMED_LANES, _MOST_ROWS = 64, 4, 8
# What a thread needs beside the arrays that it holds. The share of shared memory that padding and sums may take.
_SPARE_REGISTERS, _SPARE_SHARED = 40, 0.125
# So many elements of a temporary that no other thread needs stay in registers.
_MOST_PRIVATE = 16
# A launch shares a sum out further, before its threads wait for more slices of it than this.
_MOST_SLICES = 8
# A longer tile of iterations hides no more of the wait for its loads.
_LONGEST_TILE = 32


class Cut(NamedTuple):
    """The factors of `map_threads` for one loop."""

    x: int = 1
    y: int = 1
    virtual: int = 1
    step: int = 1

    @property
    def threads(self) -> int:
        return self.x * self.y

    @property
    def lanes(self) -> int:
        return self.virtual * self.step

    def share(self, axis: Axis) -> float:
        """The iterations that a thread goes through, with the idle ones of its last pass."""
        at_once = self.threads * self.lanes
        return max(ceil_div(axis.most, at_once) * axis.fill, 1) * self.lanes


@dataclass(frozen=True)
class BlockShape:
    x: int
    y: int
    problems: int = 1

    @property
    def threads(self) -> int:
        return self.x * self.y * self.problems


@dataclass(frozen=True)
class BlockMapping:
    """The loops `sums` are reductions. `tile` counts the iterations whose operands are loaded together."""

    shape: BlockShape
    cuts: Mapping[str, Cut]
    sums: tuple[str, ...]
    homes: Mapping[str, Home]
    tile: int
    seconds: float


def block_mappings(work: BlockWork, problems: int) -> list[BlockMapping]:
    """The fastest first, unless one that keeps each problem in a warp is about as fast. Its barriers cost less."""
    found = [_Block(work, shape, problems).mapping() for shape in _shapes(work, problems)]
    found.sort(key=lambda mapping: (mapping.seconds, mapping.shape.threads))
    in_a_warp = [mapping for mapping in found if mapping.shape.x * mapping.shape.y <= work.state.device.warp_size]
    # A batch with no example may be too small to fill the device with single warps.
    is_known = work.workload.knows(extent_of(work.state, work.batch))
    first = fastest([*in_a_warp[:is_known], *found[:1]], lambda mapping: mapping.seconds)
    return [first, *(mapping for mapping in found if mapping is not first)]


def least_in_blocks(work: BlockWork, problems: int) -> float:
    """The seconds of the arithmetic alone, which no shape goes below."""
    device = work.state.device
    count = sum(_instances(phase, task) * task.operations.instructions for phase in work.phases for task in phase.tasks)
    return count * ceil_div(problems, device.multiprocessors) / (device.lanes * device.hertz)


def as_launches(work: BlockWork, problems: int) -> float:
    """The seconds if the serial loops stay on the host, and each phase has all of the device."""
    device, trips = work.state.device, work.workload.length(work.time)
    launches = max(sum(phase.repeats for phase in work.phases if phase.waits and phase.rows != NO_AXIS), trips)
    seconds = launches * gpu_time.launch_seconds(device, int(launches))
    seconds += trips * gpu_time.WAIT_SECONDS * needs_exit(work.state, work.time)
    for phase in work.phases:
        demand = Demand()
        for task in phase.tasks:
            warps = _instances(phase, task) * problems / device.warp_size
            demand.instructions += warps * (task.operations.instructions + 1)
            demand.doubles += warps * task.operations.doubles
            # A chain that has no rows beside it may yet become a scan, or partial results.
            turns = task.turns if phase.rows != NO_AXIS else min(task.turns, _MOST_LANES)
            demand.path_cycles += phase.repeats * turns * task.operations.depth * DEPENDENT_CYCLES
        # Nothing is on chip when a kernel starts, and the terms of a sum come a slice at a time.
        terms = max((axis.most for axis in (phase.rows, *phase.columns) if axis.is_sum), default=0)
        loads = phase.waits + min(ceil_div(terms, device.warp_size), _MOST_SLICES if phase.columns else 1)
        demand.path_cycles += phase.repeats * loads * gpu_time.CACHE_CYCLES
        for name in {use.array for task in phase.tasks for use in task.uses}:
            one, two = (work.footprint(name, count, 1) for count in (1, 2))
            moved = one * (problems if two > one else 1) * work.state.arrays[name].dtype.itemsize
            demand.cache_bytes += min(phase.repeats, trips) * moved if moved < inf else 0
        seconds += gpu_time.time_of(demand, device, device.resident_threads / device.warp_size).seconds
    return seconds


def _instances(phase: Phase, task: Task) -> float:
    return phase.repeats * task.turns * phase.rows.most * phase.rows.fill * task.columns.most * task.columns.fill


def _shared_sums(phase: Phase, cuts: Mapping[str, Cut]) -> Iterator[str]:
    """The loops whose terms are no longer taken one by one."""
    columns = [axis for axis in phase.columns if cuts[axis.name] != Cut()]
    if phase.rows.is_sum and (columns or cuts[phase.rows.name] != Cut()):
        yield phase.rows.name
    yield from (axis.name for axis in columns if axis.is_sum)


def _shapes(work: BlockWork, problems: int) -> Iterator[BlockShape]:
    """Powers of two, and along `y` also what covers some phase's rows. Small problems share a block."""
    device = work.state.device
    warp, most = device.warp_size, min(device.threads_per_block, *device.block_limits[:2])
    widest = max(phase.rows.most * task.columns.most for phase in work.phases for task in phase.tasks)
    longest = max(max(phase.rows.most, task.columns.most) for phase in work.phases for task in phase.tasks)
    most = min(most, ceiling_power(widest))
    powers = [1 << exponent for exponent in range(most.bit_length())]
    rows = {phase.rows.most for phase in work.phases if phase.columns}
    for x in (x for x in powers if x <= ceiling_power(longest)):
        covering = {round_up(count, ceil_div(warp, x)) for count in rows if x * count > warp}
        heights = {y for y in {*powers, *covering} if x * y <= most and y <= ceiling_power(longest)}
        for y in sorted(heights) if rows and x > 1 else [1]:
            if x * y > 1 and (x * y >= min(warp, most) or problems == 1):
                yield BlockShape(x, y)
            for count in (warp // (x * y), 4 * warp // (x * y)) if y in powers else ():
                if 1 < count <= min(problems, device.block_limits[2]) and count * x * y <= device.threads_per_block:
                    yield BlockShape(x, y, count)


class _Block:
    """One shape: where its arrays stay, how it cuts each loop, and what that asks of a multiprocessor."""

    def __init__(self, work: BlockWork, shape: BlockShape, problems: int) -> None:
        self.work, self.shape, self.device = work, shape, work.state.device
        self.blocks = ceil_div(problems, shape.problems)
        self.warps = ceil_div(shape.threads, self.device.warp_size)
        self.tile = 1
        self.shared_bytes = 0.0

    def mapping(self) -> BlockMapping:
        """Arrays leave the registers, the largest first, until the cuts that they lead to have room for the others."""
        work, device = self.work, self.device
        room = min(device.registers_per_thread, device.resident_registers // self.shape.threads) - _SPARE_REGISTERS
        held = self._may_be_held(room)
        while True:
            homes = self._homes(held)
            cuts: dict[str, Cut] = {}
            demand = Demand(blocks=1)
            for phase in work.phases:
                self._lay_out(phase, homes, cuts, demand)
            words = {name: self._words(name, cuts) for name in held}
            if sum(words.values()) <= room:
                break
            held.remove(max(held, key=words.__getitem__))
        self._add_copies(homes, demand)
        sums = tuple(name for phase in work.phases for name in _shared_sums(phase, cuts))
        return BlockMapping(self.shape, cuts, sums, homes, self.tile, self._seconds(demand, sum(words.values())))

    def _may_be_held(self, room: int) -> list[str]:
        """What no iteration changes or moves through. A thread that has a problem to itself can hold anything small."""
        work, team, found = self.work, self.shape.x * self.shape.y, []
        for array in (array for array in work.movable if array.name not in work.locals):
            uses = work.uses[array.name]
            is_constant = all(use.is_steady and not use.writes for use in uses)
            is_own = team == 1 and all(None not in use.form for use in uses) and not self._is_stream(array.name)
            if (is_constant or is_own) and self._elements(array.name) * array.dtype.itemsize <= 4 * room * team:
                found.append(array.name)
        return found

    def _elements(self, name: str, problems: int = 1) -> float:
        return self.work.footprint(name, problems, 1 if name in self.work.locals else inf)

    def _is_stream(self, name: str) -> bool:
        """Whether an iteration touches little of the array."""
        return name not in self.work.locals and 4 * self.work.footprint(name, 1, 1) <= self.work.footprint(name)

    def _words(self, name: str, cuts: Mapping[str, Cut]) -> float:
        """The registers that a thread needs for an array. There is no limit to them if a loop goes in passes."""
        size = ceil_div(self.work.state.arrays[name].dtype.itemsize, 4)
        if self.shape.x * self.shape.y == 1:
            return size * self._elements(name)
        slots: dict[object, float] = {}
        for phase in self.work.phases:
            for columns, use in ((task.columns, use) for task in phase.tasks for use in task.uses if use.array == name):
                steps = (phase.rows, use.row_step), (columns, use.column_step)
                along = [(axis, cuts[axis.name]) for axis, step in steps if axis != NO_AXIS and step != 0]
                slots[key := (use.form, *(cut for _, cut in along))] = size
                for axis, cut in along:
                    slots[key] *= cut.lanes if axis.is_bounded and axis.most <= cut.threads * cut.lanes else inf
        return sum(slots.values())

    def _homes(self, held: list[str]) -> dict[str, Home]:
        """Shared memory goes first to what threads pass to one another, then to what is read again, then to streams."""
        work, problems = self.work, self.shape.problems
        beside = min(ceil_div(self.blocks, self.device.multiprocessors), self.device.resident_threads // 256)
        limit = min(self.device.shared_bytes, self.device.resident_shared_bytes / beside * 2) * (1 - _SPARE_SHARED)
        homes: dict[str, Home] = dict.fromkeys(work.uses, "global")
        homes.update(dict.fromkeys(held, "registers"))
        team = self.shape.x * self.shape.y
        privates = work.privates if team > 1 else sorted(work.locals)
        homes.update((name, "thread") for name in privates if self._elements(name) <= _MOST_PRIVATE * team)
        sizes = {array.name: array.dtype.itemsize for array in work.movable if homes[array.name] == "global"}
        # A loop that data ends cannot be split, so only a batch gives a place around it.
        is_plain = not needs_exit(work.state, work.time)
        streams = [name for name in sizes if self._is_stream(name)]
        kept = {name: sizes[name] * self._elements(name, problems) for name in sizes if name not in streams}
        self.shared_bytes = 0
        for name in sorted(kept, key=lambda name: (name not in work.written, kept[name])):
            if self.shared_bytes + kept[name] <= limit and (is_plain or work.batch or name in work.locals):
                homes[name] = "iteration" if name in work.locals else "whole"
                self.shared_bytes += kept[name]
        if not is_plain and not work.batch:
            homes.update(dict.fromkeys(held, "global"))

        self.tile = floor_power(min(_LONGEST_TILE, work.workload.length(work.time) // 2)) if is_plain else 1
        streams = [name for name in streams if 2 * sizes[name] * work.footprint(name, problems, 1) <= limit]
        while self.tile > 1:
            need = sum(sizes[name] * work.footprint(name, problems, self.tile) for name in streams)
            if self.shared_bytes + need <= limit:
                homes.update(dict.fromkeys(streams, "tile"))
                self.shared_bytes += need
                break
            self.tile //= 2
        return homes

    def _lay_out(self, phase: Phase, homes: Mapping[str, Home], cuts: dict[str, Cut], total: Demand) -> None:
        """Add the cheapest layout of a phase. Rows that are cut as the last ones were need no barrier to meet those."""
        x, y = self.shape.x, self.shape.y
        layouts = [((1, y), (x, 1)), ((x, 1), (1, y)), ((x, y), (1, 1)), ((1, 1), (x, y))]
        earlier = [other.rows for other in self.work.phases if other.rows.name in cuts]
        options = []
        for row_threads, column_threads in dict.fromkeys(layouts) if phase.rows != NO_AXIS else layouts[:1]:
            own = {axis.name: self._cut_columns(phase, axis, column_threads, homes) for axis in phase.columns}
            rows = self._cut_rows(phase, row_threads, own)
            demand = self._demand(phase, rows, own, homes)
            if phase.waits or (earlier and cuts[earlier[-1].name] != rows):
                demand.path_cycles += BARRIER_CYCLES + NEAR_CYCLES + self.warps
                demand.instructions += self.warps
            options.append((self._seconds(demand, 0), demand, own | {phase.rows.name: rows}))
        _, demand, own = min(options, key=lambda option: option[0])
        cuts.update((name, cut) for name, cut in own.items() if name)
        for field in "instructions", "doubles", "requests", "cache_bytes", "path_cycles":
            setattr(total, field, getattr(total, field) + phase.repeats * getattr(demand, field))

    def _cut_columns(self, phase: Phase, axis: Axis, threads: tuple[int, int], homes: Mapping[str, Home]) -> Cut:
        """A thread takes vectors where all that it reads along the columns, outside its registers, is contiguous."""
        cut = Cut(*threads)
        if self.shape.x * self.shape.y == 1:
            return cut
        uses = [use for task in phase.tasks if task.columns == axis for use in task.uses if use.column_step != 0]
        is_innermost = not self.work.state.loop(axis.name).child.contents.loops
        loaded = [use for use in uses if homes[use.array] != "registers"]
        step = 1
        if is_innermost and axis.is_sum and axis.fill == 1 and loaded and all(x.column_step == 1 for x in loaded):
            step = VECTOR_BYTES // max(self.work.state.arrays[use.array].dtype.itemsize for use in loaded)
            while step > 1 and (not axis.is_bounded or axis.most % (step * cut.threads)):
                step //= 2
        runs = ceil_div(axis.most, cut.threads * max(step, 1))
        is_held = len(loaded) < len(uses) and axis.is_bounded and runs * step <= _MOST_LANES
        virtual = runs if is_held else min(runs, _STREAMED_LANES if is_innermost else 1)
        return cut._replace(virtual=virtual, step=max(step, 1))

    def _cut_rows(self, phase: Phase, threads: tuple[int, int], columns: Mapping[str, Cut]) -> Cut:
        """A few passes over the rows run interleaved."""
        if phase.rows == NO_AXIS or self.shape.x * self.shape.y == 1:
            return Cut()
        passes = ceil_div(phase.rows.most, threads[0] * threads[1])
        room = min(_MOST_ROWS, 2 * _MOST_LANES // max((cut.lanes for cut in columns.values()), default=1))
        # A loop of passes cannot index registers.
        if not columns and any(use.array in self.work.privates for task in phase.tasks for use in task.uses):
            room = _MOST_PRIVATE
        is_flat = all(task.turns == 1 for task in phase.tasks)
        return Cut(*threads, virtual=passes if passes <= room and is_flat else 1 if columns or not is_flat else 4)

    def _demand(self, phase: Phase, rows: Cut, columns: Mapping[str, Cut], homes: Mapping[str, Home]) -> Demand:
        """That of one block, for one repeat."""
        demand, row_share = Demand(), rows.share(phase.rows)
        for task in phase.tasks:
            cut, work = columns.get(task.columns.name, Cut()), task.operations
            count = task.turns * row_share * cut.share(task.columns)
            warps = self._busy_warps(phase.rows, rows, task.columns, cut)
            instructions, wait = work.instructions, 0
            for use in (use for use in task.uses if homes[use.array] not in ("registers", "thread")):
                is_global = homes[use.array] == "global"
                # An accumulator, or an operand that lanes have in common, is moved once for all of them.
                moves = count / (1 if use.row_step != 0 else rows.lanes)
                moves /= cut.share(task.columns) if use.column_step == 0 else cut.step
                demand.instructions += warps * moves * (1 + is_global)
                instructions += moves / count
                requests = warps * moves * self._requests(use, rows, cut, is_global)
                demand.requests += requests
                if is_global and (use.array in self.work.written or not self._stays_near(use.array)):
                    demand.cache_bytes += requests * gpu_time.LINE_BYTES
                    wait = max(wait, 0 if use.writes else gpu_time.CACHE_CYCLES)
                elif not use.writes and homes[use.array] != "iteration":
                    wait = max(wait, NEAR_CYCLES)
            demand.instructions += warps * count * work.instructions
            demand.doubles += warps * count * work.doubles
            # The lanes of a pass overlap, but for the chain through an accumulator. In a triangle, tests part them.
            lanes, is_triangle = rows.lanes * cut.lanes, phase.rows.fill * task.columns.fill < 1
            passes = count / (min(lanes, 2) if is_triangle else lanes)
            chain = DEPENDENT_CYCLES * task.columns.is_sum / rows.lanes
            demand.path_cycles += passes * (wait + work.depth * DEPENDENT_CYCLES)
            demand.path_cycles += count * max(instructions * ISSUE_CYCLES, chain)
        for axis in (axis for axis in phase.columns if axis.is_sum):
            turns = max(task.turns for task in phase.tasks if task.columns == axis)
            self._add_combining(demand, columns[axis.name], turns * row_share, rows.lanes)
        if phase.rows.is_sum:
            self._add_combining(demand, Cut(self.shape.x, self.shape.y) if columns else rows, 1, 1)
        return demand

    def _busy_warps(self, rows: Axis, row_cut: Cut, columns: Axis, column_cut: Cut) -> float:
        """Those of a block with a thread at work. Threads that idle along `x` spare no warp, if `x` is short."""
        warp, shape = self.device.warp_size, self.shape
        x = max(min(row_cut.x, rows.most), min(column_cut.x, columns.most))
        y = max(min(row_cut.y, rows.most), min(column_cut.y, columns.most))
        if shape.x * shape.y <= warp:
            return self.warps
        return shape.problems * (ceil_div(x, warp) * y if shape.x >= warp else ceil_div(shape.x * y, warp))

    def _requests(self, use: Use, rows: Cut, columns: Cut, is_global: bool) -> float:
        """The passes that a warp's access takes: one for each line of global memory, or each 128 bytes of shared."""
        warp, shape = self.device.warp_size, self.shape
        size = self.work.state.arrays[use.array].dtype.itemsize
        across = min(shape.x, warp)
        down = min(shape.y, warp // across)
        is_own = self.work.footprint(use.array, 2, 1) > self.work.footprint(use.array, 1, 1)
        pieces, run = warp // (across * down) if is_own and shape.problems > 1 else 1, size
        for cut, step in (rows, use.row_step), (columns, use.column_step):
            threads = (across if cut.x > 1 else 1) * (down if cut.y > 1 else 1)
            if step == 1:
                run *= threads * cut.step
            elif step != 0:
                pieces *= threads
        return pieces * ceil_div(run, gpu_time.LINE_BYTES) if is_global else ceil_div(pieces * run, gpu_time.LINE_BYTES)

    def _stays_near(self, name: str) -> bool:
        """Whether the first cache keeps the array from one iteration to the next."""
        size = self._elements(name, self.shape.problems) * self.work.state.arrays[name].dtype.itemsize
        return not self._is_stream(name) and size <= self.device.resident_shared_bytes / 2

    def _add_combining(self, demand: Demand, team: Cut, sums: float, at_once: int) -> None:
        """Lanes of a warp combine by shuffles, and then every thread folds the warps' results from shared memory."""
        warp = self.device.warp_size
        shuffled = min(team.x, warp) * max(min(team.y & -team.y, warp // self.shape.x), 1)
        shuffles, gathered = log2(shuffled), team.threads // shuffled
        demand.instructions += self.warps * sums * (3 * shuffles + 1)
        demand.requests += self.warps * sums * shuffles
        demand.path_cycles += sums / at_once * shuffles * NEAR_CYCLES
        if gathered > 1:
            demand.instructions += self.warps * sums * 2 * gathered
            demand.requests += self.warps * sums * gathered / (4 if team.x > 1 else 1)
            demand.path_cycles += sums / at_once * (BARRIER_CYCLES + NEAR_CYCLES + gathered * DEPENDENT_CYCLES)

    def _add_copies(self, homes: Mapping[str, Home], demand: Demand) -> None:
        work, trips = self.work, self.work.workload.length(self.work.time)
        for name, home in homes.items():
            is_stream = home in ("tile", "global") and self._is_stream(name)
            elements = work.footprint(name, self.shape.problems, 1 if is_stream else inf) * (trips if is_stream else 1)
            if name not in work.locals and elements < inf:
                demand.cache_bytes += elements * work.state.arrays[name].dtype.itemsize * (home != "global")
                demand.memory_bytes += elements * work.state.arrays[name].dtype.itemsize * is_stream
        waits = max((self._waits_for_tile(name) for name, home in homes.items() if home == "tile"), default=0)
        demand.path_cycles += gpu_time.MEMORY_CYCLES * (1 + waits * trips / self.tile)

    def _waits_for_tile(self, name: str) -> int:
        """A copy of many rounds stays a loop, which waits in each."""
        elements = self.work.footprint(name, self.shape.problems, self.tile)
        nbytes = elements * self.work.state.arrays[name].dtype.itemsize / self.shape.threads
        rounds = ceil(nbytes / VECTOR_BYTES)
        return 1 if rounds <= UNROLLED_ROUNDS else rounds

    def _seconds(self, one: Demand, words: float) -> float:
        """That of all blocks, from the demand of one. The multiprocessor that gets the most of them decides."""
        device, most = self.device, ceil_div(self.blocks, self.device.multiprocessors)
        registers = int(words) + _SPARE_REGISTERS
        resident = gpu_time.resident_blocks(device, self.shape.threads, registers, int(self.shared_bytes))
        busiest = Demand(
            instructions=most * one.instructions,
            doubles=most * one.doubles,
            requests=most * one.requests,
            cache_bytes=most * one.cache_bytes,
            memory_bytes=self.blocks * one.memory_bytes,
            path_cycles=ceil_div(most, resident) * one.path_cycles,
        )
        return gpu_time.time_of(busiest, device, resident_warps=1, multiprocessors=1).seconds
