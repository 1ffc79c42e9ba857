"""Turn a vector loop into wide loads, arithmetic on registers, and wide stores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from math import gcd

from polysched.analysis.alignment import alignment, may_be_aligned
from polysched.analysis.progressions import Lane, in_every_lane, lane_invariant, progression
from polysched.codegen.gpu.row_ends import row_by_row
from polysched.lower.addresses import Memory
from polysched.lower.ir import Declare, For, Move, Node, Run
from polysched.lower.walk import branch
from polysched.model.arrays import VECTOR_BYTES, Array
from polysched.model.dtypes import BOOL
from polysched.model.expressions import Element, Expression, IndexValue, constant, replacing
from polysched.model.index import ONE, TRUE, ZERO, Index, all_of, index
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign, Body, Instruction, accesses_of, elements, rewritten


def lane_loops(lanes: Sequence[Lane], body: Sequence[Node], unroll: bool = True) -> tuple[Node, ...]:
    for lane in reversed(lanes):
        body = [For(lane.variable, ZERO, index(lane.extent - 1), 1, tuple(body), unroll)]
    return tuple(body)


def vectorized(bodies: Sequence[Body], lanes: Sequence[Lane], ranges: Ranges, memory: Memory) -> list[Node]:
    """All of `lanes`, the last of which is the vector. Every virtual thread's loads are issued before any is used."""
    *virtual, lane = lanes
    invariant = partial(rewritten, change_index=lambda value: lane_invariant(value, lane, ranges))
    nodes: list[Node] = []
    for batch in _batches([invariant(body) if isinstance(body, Assign) else body for body in bodies], memory):
        if moves := _register_moves(batch, lanes, ranges, memory):
            nodes += moves
            continue
        found = (_Vector.of(element, lanes, ranges, memory) for element in elements(batch))
        vectors = {vector.element: vector for vector in found if vector and isinstance(batch[0], Assign)}
        if copied := _copied(batch, vectors):
            source, target = copied
            nodes += [Declare(source.registers), *lane_loops(virtual, source.moves(stores=False, fills=False))]
            nodes += lane_loops(virtual, replace(target, registers=source.registers).moves(stores=True))
            continue
        accesses = [(a.element, a.writes) for body in batch for a in accesses_of(body) if a.element in vectors]
        first_is_write = dict(reversed(accesses))
        loads = [vector for element, vector in vectors.items() if not first_is_write[element]]
        stores = [vector for element, vector in vectors.items() if (element, True) in accesses]

        nodes += [Declare(vector.registers) for vector in vectors.values()]
        for varying, group in groupby(loads, lambda vector: vector.virtual):
            nodes += lane_loops(varying, [move for vector in group for move in vector.moves(stores=False)])
        held: dict[Expression, Expression] = {
            element: vector.lane_element(element.guard if vector in stores else TRUE)
            for element, vector in vectors.items()
        }
        arithmetic = [rewritten(body, replacing(held)) for body in batch]
        computed = row_by_row(arithmetic, lane, ranges, memory, lambda new: lane_loops([lane], [Run(tuple(new))]))
        nodes += lane_loops(virtual, [*computed, *(move for vector in stores for move in vector.moves(stores=True))])
    return nodes


def started_copies(body: Body, lanes: Sequence[Lane], ranges: Ranges, memory: Memory) -> Sequence[Node]:
    """Asynchronous copies from global to shared memory: of whole vectors if they are aligned, and else of elements.

    Zeros arrive where the source's guard fails. Nothing if `body` is no copy.
    """
    if not isinstance(body, Assign) or not isinstance(body.value, Element):
        return ()
    target, source, width = body.target, body.value, 1
    if lanes and lanes[-1].vector:
        lane = lanes[-1]
        guard = lane_invariant(source.guard, lane, ranges)
        vector = _Vector.of(replace(source, guard=guard), lanes, ranges, memory)
        if vector and vector.aligned and not vector.backwards and (vector.width, vector.whole) == (lane.extent, guard):
            target = replace(target, subscripts=(target.indices[0].substitute({lane.variable: 0}),))
            source, width, lanes = replace(source, subscripts=(vector.start,), guard=guard), lane.extent, lanes[:-1]
    is_there = constant(True, BOOL) if source.guard == TRUE else IndexValue(BOOL, source.guard)
    helper = f"copy_async<{width * source.dtype.itemsize}>"
    return lane_loops(
        lanes, [Run((Instruction(helper, (target,), (replace(source, guard=TRUE),), (is_there,), False),))]
    )


def _register_moves(batch: Sequence[Body], lanes: Sequence[Lane], ranges: Ranges, memory: Memory) -> list[Node]:
    """The batch as moves alone, if each statement copies a vector to or from consecutive registers. Else nothing."""
    nodes: list[Node] = []
    for body in batch:
        if not isinstance(body, Assign) or not isinstance(body.value, Element):
            return []
        stores = memory.arrays[body.value.array].scope == "register"
        held, other = (body.value, body.target) if stores else (body.target, body.value)
        (address,) = held.subscripts
        if memory.arrays[held.array].scope != "register" or held.guard != TRUE or not isinstance(address, Index):
            return []
        vector = _Vector.of(other, lanes, ranges, memory, held) if address.slope(lanes[-1].variable) == ONE else None
        if vector is None or vector.backwards:
            return []
        nodes += lane_loops(lanes[:-1], vector.moves(stores=stores))
    return nodes


def _copied(batch: Sequence[Body], vectors: Mapping[Element, _Vector]) -> tuple[_Vector, _Vector] | None:
    """The source and the target, if all that `batch` does is to store the very vectors that it loads."""
    match batch:
        case [Assign(target, Element() as source)] if source in vectors and target in vectors:
            forms = {(end.guard, vectors[end].virtual, vectors[end].backwards) for end in (source, target)}
            return (vectors[source], vectors[target]) if len(forms) == 1 else None
    return None


def _batches(bodies: Sequence[Body], memory: Memory) -> Iterator[list[Body]]:
    """Runs of statements whose loads can all come first and whose stores can all come last.

    A run ends before a statement that touches what the run has written, unless by the very same address.
    """
    batch: list[Body] = []
    written: dict[str, Element | None] = {}
    for body in bodies:
        touched = [(memory.arrays[a.array], a) for a in accesses_of(body) if memory.arrays[a.array].scope != "register"]
        clash = any(written.get(array.storage, access.element) is not access.element for array, access in touched)
        if batch and (clash or not isinstance(body, Assign) or not isinstance(batch[-1], Assign)):
            yield batch
            batch, written = [], {}
        batch.append(body)
        written |= {array.storage: access.element for array, access in touched if access.writes}
    yield batch


@dataclass(frozen=True)
class _Vector:
    """The elements that an access covers across the lanes, from address `start` up, `width` to an instruction.

    They are all there, and side by side, only if the vector is `whole`.
    """

    element: Element
    registers: Array
    virtual: tuple[Lane, ...]
    lane: Lane
    start: Index
    backwards: bool
    width: int
    aligned: bool
    whole: Index
    first_register: Index

    @staticmethod
    def of(
        element: Element, lanes: Sequence[Lane], ranges: Ranges, memory: Memory, held: Element | None = None
    ) -> _Vector | None:
        """None unless the access is contiguous, and may be aligned for two elements or more.

        Its registers are new ones, unless it is to be `held` in some that exist.
        """
        array, (address,), lane = memory.arrays[element.array], element.subscripts, lanes[-1]
        if array.scope == "register" or not isinstance(address, Index):
            return None
        if (run := progression(address, lane)) is None or abs(run.step) != 1:
            return None
        start = run.first if run.step == 1 else run.first - (lane.extent - 1)
        wanted = gcd(max(VECTOR_BYTES // array.dtype.itemsize, 1), lane.extent)
        width = certain = alignment(array, start, ranges, wanted)
        is_narrow = certain * array.dtype.itemsize < VECTOR_BYTES // 2
        if is_narrow and array.scope == "global" and may_be_aligned(array, start, ranges, wanted):
            width = wanted  # With a test at run time.
        if width < 2:
            return None
        virtual = tuple(other for other in lanes[:-1] if other.variable in address.variables | element.guard.variables)
        if held and isinstance(at := held.subscripts[0], Index):
            registers, first = memory.arrays[held.array], at.substitute({lane.variable: 0})
        else:
            registers = memory.registers(f"{array.name}.v", array.dtype, [other.extent for other in (*virtual, lane)])
            first = registers.address([*(index(other.variable) for other in virtual), ZERO])
        whole = ranges.simplify(all_of(run.holds, in_every_lane(element.guard, lane)))
        return _Vector(element, registers, virtual, lane, start, run.step < 0, width, width == certain, whole, first)

    def lane_element(self, guard: Index) -> Element:
        position = index(self.lane.variable)
        return self._register(self.lane.extent - 1 - position if self.backwards else position, guard)

    def moves(self, *, stores: bool, fills: bool = True) -> Sequence[Node]:
        """A vector that is not whole goes lane by lane. A load that `fills` leaves zeros where the guard fails."""
        wide = [
            Move(self._register(index(first)), self._memory(first), self.width, stores, self.aligned)
            for first in range(0, self.lane.extent, self.width)
        ]
        held = self.lane_element(TRUE if fills and not stores else self.element.guard)
        narrow = Assign(self.element, held) if stores else Assign(held, self.element)
        if self.whole == self.element.guard:
            if stores or not fills:
                return branch(self.whole, wide)
            narrow = Assign(held, constant(0, held.dtype))
        return branch(self.whole, wide, lane_loops([self.lane], [Run((narrow,))]))

    def _memory(self, position: int) -> Element:
        return Element(self.element.dtype, self.element.array, (self.start + position,))

    def _register(self, position: Index, guard: Index = TRUE) -> Element:
        return Element(self.element.dtype, self.registers.name, (self.first_register + position,), guard)
