"""Which block, thread and lane runs each instance of a kernel."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

import islpy as isl

from polysched.analysis import spans
from polysched.analysis.dependences import Edge, apart, carried, edges
from polysched.analysis.liveness import written_under
from polysched.analysis.progressions import Lane
from polysched.analysis.spans import Span
from polysched.analysis.witness import refusal
from polysched.errors import DeviceLimit, IllegalSchedule
from polysched.lower.gpu.kernel_regions import KernelRegion
from polysched.lower.gpu.tensor.owners import owners
from polysched.lower.lowered import HardwareAxis
from polysched.model.index import ONE, ZERO, Index, index, maximum, product
from polysched.model.marks import Pack, Reduce, Stage
from polysched.model.state import State
from polysched.model.tree import BLOCKS, THREADS, VIRTUAL, Loop, Mark, Node, Place, chain, labels_under
from polysched.polyhedra.names import fresh

# The instances that one thread interleaves are all spelled out, and their values are all in registers at once.
MOST_LANES = 4096
WARP = 32


class ThreadMapping:
    """Names a variable for each serial loop and each hardware index, and gives its value on each leaf.

    Loops on one axis share its variables, and so do vectors, and virtual threads at one depth. A leaf outside an
    axis's loops runs at index 0 of it. `wavefronts` are the loops of blocks whose threads cross a tile by diagonals.
    """

    def __init__(self, state: State, region: KernelRegion) -> None:
        self.state, self.region = state, region
        self.places = region.places(state)
        self.written = written_under(state, region.nodes)
        self.taken = set(state.sizes.names)
        self.serial: dict[Loop, tuple[str, ...]] = {}
        self.lanes: dict[Place, list[Lane]] = {place: [] for place in self.places}
        self.values: dict[Place, dict[str, isl.PwAff]] = {place: {} for place in self.places}
        self.starts: dict[Index, str] = {}
        self.loops = list(dict.fromkeys(loop for place in self.places for loop in place.loops))
        self.wavefronts = [loop for loop in self.loops if _runs_wavefronts(state, loop)]
        self.fixed = {loop: counts for place in self.places for loop, counts in owners(place).items()}
        for loop in self.loops:
            if not loop.binding and not loop.vector:
                self._add_serial(loop)
        self.host = tuple(variable for loop in region.host for variable in self.serial[loop])
        self.axes = tuple(self._add_axis(name, on) for name in (*BLOCKS, *THREADS) if (on := self._bound_to(name)))
        self.virtual = self._add_virtual_threads()
        vectors = [loop for loop in self.loops if loop.vector]
        lane = self.variable(vectors[0].name) if vectors else ""
        for loop in vectors:
            self._add_lane(loop, lane)
        self._check_lanes()
        self.reduced_over: dict[tuple[Place, str], set[str]] = {}
        self._add_reductions()
        # Where a leaf reads a storage, if that is not where it runs, as with a factor of a matrix instruction.
        self.read_at: dict[tuple[Place, str], dict[str, isl.PwAff]] = {}

    @property
    def block_dims(self) -> list[tuple[str, Index]]:
        return [dim for axis in self.axes if axis.is_block for dim in axis.dims]

    @property
    def block_variables(self) -> list[str]:
        return [variable for variable, _ in self.block_dims]

    @property
    def thread_axes(self) -> list[HardwareAxis]:
        """Slowest first."""
        return [axis for axis in reversed(self.axes) if not axis.is_block]

    @property
    def thread_dims(self) -> list[tuple[str, Index]]:
        """The variables that make up a thread's number, slowest first, with their extents."""
        return [dim for axis in self.thread_axes for dim in axis.dims]

    @property
    def uniform_variables(self) -> list[str]:
        """Those that are the same throughout one run of a block."""
        return [*self.state.sizes.names, *self.host, *self.block_variables]

    @property
    def thread_variables(self) -> list[str]:
        return [variable for axis in self.thread_axes for variable in axis.variables]

    def thread_extents(self, purpose: str) -> dict[str, int]:
        """Of each thread variable, slowest first. Raises unless all are constant, which some `purpose` needs."""
        if not all(extent.is_constant for _, extent in self.thread_dims):
            raise IllegalSchedule(f"needs a constant number of threads to {purpose}", detail="Split first.")
        return {name: max(extent.constant, 1) for name, extent in self.thread_dims}

    def variable(self, name: str) -> str:
        self.taken.add(name := fresh(name, self.taken))
        return name

    def lane(self, name: str, extent: int, vector: bool = False) -> Lane:
        """A lane of a new variable, which stands for no loop of the tree."""
        return Lane(self.variable(name), extent, vector)

    def serial_variables(self, loops: Iterable[Loop]) -> list[str]:
        return [variable for loop in loops for variable in self.serial.get(loop, ())]

    def variables_under(self, node: Node) -> list[str]:
        """The variables of the loops under `node`, other than those of blocks."""
        inside = node.contents.loops
        found = self.serial_variables(inside.values())
        found += [name for axis in self.thread_axes if inside.keys() & set(axis.loops) for name in axis.variables]
        lanes = (lane for place in self.state.places_under(node) for lane in self.lanes[place])
        return list(dict.fromkeys([*found, *(lane.variable for lane in lanes if lane.loop in inside)]))

    def in_variables(self, place: Place) -> tuple[isl.Set, dict[str, Index]]:
        """Where a leaf runs, and its iterators. What the hardware indices add up to in each is noted in `starts`."""
        where, iterators = spans.in_variables(place, self.values[place], self.state)
        hardware = {variable for axis in self.axes for variable in axis.variables}
        for name, value in iterators.items():
            start = Index(tuple(term for term in value.terms if term[0] in hardware))
            if len(start.terms) > 1 and start not in self.starts:
                self.starts[start] = self.variable(f"@{name}")
        return where, iterators

    def crossing(
        self, edges: Iterable[Edge], within: Sequence[Loop], variables: Collection[str]
    ) -> tuple[Edge, isl.Map] | None:
        """Dependent instances in one iteration of the loops `within` that differ in one of `variables`."""
        for edge in edges if variables else ():
            ends = ([self._at(end, edge.dependence.storage, x) for x in variables] for end in (edge.source, edge.sink))
            values = zip(*ends, strict=True)
            for pairs in apart(self.state, edge.within(within), values):
                return edge, pairs
        return None

    def check(self) -> None:
        """Raise if blocks would have to wait for one another, or if a block is too large."""
        if found := self.crossing(edges(self.state, self.places), self.region.host, self.block_variables):
            why = "runs in another block of the same kernel, which cannot wait for it"
            raise refusal([self.state], found[0].dependence, found[1], "breaks", why)
        device = self.state.device
        fixed = [axis for axis in self.thread_axes if axis.extent.is_constant]
        if (threads := product(axis.extent for axis in fixed).constant) > device.threads_per_block:
            loops = " by ".join(axis.loops[0] for axis in fixed)
            raise DeviceLimit(f"loop {loops}", "threads in a block", threads, device.threads_per_block)
        for axis in fixed:
            if axis.extent.constant > (limit := device.block_limits[axis.dimension]):
                raise DeviceLimit(f"loop {axis.loops[0]}", f"threads along {axis.name}", axis.extent.constant, limit)

    def _at(self, place: Place, storage: str, variable: str) -> isl.PwAff:
        """The variable where a leaf touches a storage. The first thread of a reduction does so for all of them."""
        if variable in self.read_at.get((place, storage), ()):
            return self.read_at[place, storage][variable]
        if variable in self.values[place] and variable not in self.reduced_over.get((place, storage), ()):
            return self.values[place][variable]
        return self._zero(place)

    def _add_reductions(self) -> None:
        """Note the variables that each reduction runs over, and pad the block to the whole warps that shuffles need."""
        shared_out = False
        for node in dict.fromkeys(node for place in self.places for node, _ in place.path):
            if isinstance(node, Mark) and isinstance(node.label, Reduce) and is_spread(node):
                variables = set(self.variables_under(node))
                shared_out |= not variables.isdisjoint(self.thread_variables)
                for place in self.state.places_under(node):
                    self.reduced_over.setdefault((place, node.label.array), set()).update(variables)
        if shared_out or self._has_nearly_whole_rows():
            self._pad_to_warps()

    def _has_nearly_whole_rows(self) -> bool:
        """Whether rows of threads that stage an array lack one of a warp, as they do beside a diagonal."""
        rows = self.thread_axes
        return len(rows) > 1 and rows[-1].extent == index(WARP - 1) and bool(labels_under(self.region.nodes, Stage))

    def _pad_to_warps(self) -> None:
        threads = [axis for axis in self.axes if not axis.is_block]
        if all(len(axis.dims) == 1 and axis.extent.is_constant for axis in threads):
            filled, below = {}, 1
            for axis in threads:
                extent, grain = max(axis.extent.constant, 1), max(WARP // below, 1)
                fits = axis is not threads[-1] and extent < grain
                extent = 1 << (extent - 1).bit_length() if fits else -(-extent // grain) * grain
                filled[axis], below = replace(axis, dims=((axis.variables[0], index(extent)),)), below * extent
            if below <= self.state.device.threads_per_block:
                self.axes = tuple(filled.get(axis, axis) for axis in self.axes)

    def _bound_to(self, axis: str) -> list[Loop]:
        return [loop for loop in self.loops if loop.binding == axis]

    def _variables(self, loop: Loop, count: int) -> tuple[str, ...]:
        """A merged loop's dimensions are called after the loops that it was merged from."""
        parts = [loop.name] if count == 1 else loop.name.split("*")
        return tuple(self.variable(parts[n] if len(parts) == count else f"{loop.name}.{n}") for n in range(count))

    def _add_serial(self, loop: Loop) -> None:
        self.serial[loop] = self._variables(loop, len(loop.dims))
        for place in self.places if loop in self.region.host else self.state.places_under(loop):
            self.values[place].update(zip(self.serial[loop], place.values([loop]), strict=True))

    def _spans(self, loop: Loop) -> list[Span]:
        """A span for each dimension. Its extent is in terms of the sizes and the variables of the host loops."""
        if loop in self.fixed:
            return [Span(ZERO, 1, index(count)) for count in self.fixed[loop]]
        if loop.binding in (*BLOCKS, *THREADS) and self.wavefronts:
            # Blocks and threads off the diagonal idle. Following it would put its cases into each subscript.
            values = (spans.loop_values(self.state, loop, dim) for dim in range(len(loop.dims)))
            fixed = [spans.fixed_span(along, self.state.sizes.names) for along in values]
            count = product(one.extent for one in fixed)
            if loop in self.wavefronts or (count.is_constant and count.constant <= 2 * WARP):
                return fixed
        host = dict(zip(spans.outer_names(self.region.host), map(index, self.host), strict=True))
        free = [*self.state.sizes.names, *host]
        found = spans.spans_by(spans.span, self.state, loop, free)
        if any(any(one.first.calls()) for one in found) and labels_under([loop], Pack):
            # isl would write such a start in terms of the depth, and the panels would seem to move along that.
            found = spans.spans_by(spans.span, self.state, loop, self.state.sizes.names)
        return [replace(one, extent=one.extent.substitute(host)) for one in found]

    def _add_axis(self, name: str, loops: list[Loop]) -> HardwareAxis:
        by_loop = {loop: self._spans(loop) for loop in loops}
        shapes = {tuple(one.extent for one in found[1:]) for found in by_loop.values()}
        by_dimension = len(shapes) == 1
        if not by_dimension and not all(extent.is_constant for shape in shapes for extent in shape):
            reason = f"binds {name} to loops of one kernel that are merged from different symbolic extents"
            raise IllegalSchedule(reason)
        rows = [[one.extent for one in found] for found in by_loop.values()]
        if not by_dimension:
            rows = [[product(row)] for row in rows]
        if len(loops) > 1 or len(self.state.places_under(loops[0])) < len(self.places):
            rows.append([ONE] * len(rows[0]))
        variables = self._variables(loops[0], len(rows[0]))
        for place in self.places:
            on = [loop for loop in place.loops if loop in by_loop]
            if len(on) > 1:
                raise IllegalSchedule(
                    f"binds both {on[0].name} and {on[1].name}, which is inside it, to {name}",
                    detail="Merge them first, or use another axis.",
                )
            if not on:
                values = [self._zero(place)] * len(variables)
            elif by_dimension:
                values = spans.positions(self.state, place, on[0], by_loop[on[0]])
            else:
                values = [spans.position(self.state, place, on[0], by_loop[on[0]])]
            self.values[place].update(zip(variables, values, strict=True))
        extents = [maximum(*column) for column in zip(*rows, strict=True)]
        return HardwareAxis(name, tuple(zip(variables, extents, strict=True)), tuple(loop.name for loop in loops))

    def _add_virtual_threads(self) -> list[str]:
        variables: list[str] = []
        for loop in self._bound_to(VIRTUAL):
            depth = sum(above.binding == VIRTUAL for above in self.state.places_under(loop)[0].loops_above(loop))
            if depth == len(variables):
                variables.append(self.variable(loop.name))
            self._add_lane(loop, variables[depth])
        for place in self.places:
            for variable in variables[len(self.lanes[place]) :]:
                self.lanes[place].append(Lane(variable, 1))
                self.values[place][variable] = self._zero(place)
        return variables

    def _add_lane(self, loop: Loop, variable: str) -> None:
        dims = self._spans(loop)
        for dim, one in enumerate(dims):
            if not one.extent.is_constant:  # An adopted tree's context may bound it.
                dims[dim] = spans.constant_span(self.state.sizes.given(spans.loop_values(self.state, loop, dim))) or one
        extent = product(one.extent for one in dims)
        if not extent.is_constant:
            reason = f"needs a constant extent for {loop.name}, which has {extent}"
            raise IllegalSchedule(reason, detail="Split it first.")
        for place in self.state.places_under(loop):
            self.lanes[place].append(Lane(variable, extent.constant, loop.vector, loop.name))
            self.values[place][variable] = spans.position(self.state, place, loop, dims)

    def _check_lanes(self) -> None:
        for lanes in self.lanes.values():
            vectors = [lane.loop for lane in lanes if lane.vector]
            if len(vectors) > 1:
                raise IllegalSchedule(f"makes vectors of both {vectors[0]} and {vectors[1]}, which is inside it")
            if (count := product(index(lane.extent) for lane in lanes).constant) > MOST_LANES:
                outermost = next(lane.loop for lane in lanes if lane.loop)
                raise DeviceLimit(f"loop {outermost}", "interleaved instances in a thread", count, MOST_LANES)

    def _zero(self, place: Place) -> isl.PwAff:
        return self.state.statements[place.leaf.statement].function(ZERO)


def is_spread(node: Node) -> bool:
    """Whether a loop under `node` is bound or is a vector."""
    return any(loop.binding or loop.vector for loop in node.contents.loops.values())


def _runs_wavefronts(state: State, block: Loop) -> bool:
    """Whether a loop of blocks holds a serial loop around threads that carries a dependence between them.

    The terms of a reduction do not count, since they wait for nothing.
    """
    serial = block.child
    while isinstance(serial, Mark):
        serial = serial.child
    if block.binding not in BLOCKS or not isinstance(serial, Loop):
        return False
    threads = list(takewhile(lambda loop: loop.binding in THREADS, chain(serial.child)))
    if serial.binding or serial.vector or len(serial.dims) > 1 or not threads:
        return False
    places = state.places_under(serial)
    reduced = {label.array for label in places[0].labels(Reduce)}
    waits = (edge for edge in edges(state, places) if edge.dependence.storage not in reduced)
    return any(carried(state, threads, among=carried(state, [serial], waits), within=()))
