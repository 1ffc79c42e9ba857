"""What a statement moves, from the addresses that one warp touches in some iterations in a row.

Memory is fetched in sectors. Lanes that touch the same one share it, and so do iterations and neighbouring accesses:

    x[thread]           4 sectors a warp, all of them new
    x[1000 * thread]    32 sectors
    x[k], in a loop     1 sector, which is new in one iteration of 8
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from polysched.cost.sampling import Numbers, Sample, Visit, Warp, evaluate
from polysched.lower.ir import Move, Run
from polysched.model.arrays import VECTOR_BYTES, Array
from polysched.model.expressions import Apply, Element, Expression, IndexValue, Scalar, postorder
from polysched.model.index import Index
from polysched.model.statements import Assign, Body, Instruction, accesses_of

# A value from data stands for any position: its own address times this odd number, modulo `_POSITIONS`.
_SCRAMBLE, _POSITIONS = 40503, 1 << 20
# How far apart the registers of two lanes are taken to lie.
_OWN_REGISTERS = 257


@dataclass(frozen=True)
class Transfer:
    """One access, of `width` bytes a thread, which so many `threads` and `warps` make in all.

    A warp's request touches so many `sectors`, of which the share `new` is not in the first cache. The share
    `stalls` of the requests have such a sector. An access whose address comes from data is `gathered`, and nothing
    waits for an `asynchronous` one.
    """

    array: Array
    writes: bool
    width: int
    threads: float
    warps: float
    sectors: float = 0
    new: float = 0
    stalls: float = 0
    stride: int = 0
    gathered: bool = False
    asynchronous: bool = False

    @property
    def bytes(self) -> float:
        return self.width * self.threads


class Traffic:
    """Takes the statements of one function in their order. It notes which integers in registers differ by lane."""

    def __init__(self, arrays: Mapping[str, Array], sector_bytes: int) -> None:
        self._arrays, self._sector_bytes = arrays, sector_bytes
        self._varying: set[str] = set()

    def transfers(self, visit: Visit) -> list[Transfer]:
        """The accesses of a statement or a move, but for those to registers. Only global ones have sectors."""
        self._note_registers(visit)
        found = []
        fetched: dict[tuple[str, bool], set[int]] = {}
        for array, element, writes, width, asynchronous in _accesses(visit, self._arrays):
            moved = Transfer(array, writes, width, visit.threads, visit.warps, asynchronous=asynchronous)
            if array.scope != "global":
                found.append(moved)
            elif element is None:
                found.append(replace(moved, sectors=max(width / self._sector_bytes, 1), new=1))
            elif (sample := visit.sample.where(evaluate(element.guard, visit.sample.values) != 0)).threads:
                found.append(self._in_sectors(moved, element, sample, fetched.setdefault((array.name, writes), set())))
        return found

    def _in_sectors(self, moved: Transfer, element: Element, sample: Sample, earlier: set[int]) -> Transfer:
        """`earlier` has the sectors that the statement has touched so far, and gets these."""
        warp, itemsize, (address,) = sample.one_warp, moved.array.dtype.itemsize, element.subscripts
        now = np.atleast_1d(self._value(address, warp.values, warp))
        touched = set((now * itemsize // self._sector_bytes).tolist())
        unseen = len(touched - earlier) / len(touched)
        earlier |= touched
        in_turn = np.atleast_2d(self._value(address, warp.in_turn, warp))
        if len(in_turn) == 1:  # It stays where it is.
            stride, fresh = 0, 1 / max(warp.trips, 1)
            stalls = fresh
        else:
            _, firsts = np.unique(in_turn * itemsize // self._sector_bytes, return_index=True)
            stride, fresh = abs(int(in_turn[1, 0] - in_turn[0, 0])), min(len(firsts) / (len(in_turn) * len(touched)), 1)
            stalls = len(set((firsts // in_turn.shape[1]).tolist())) / len(in_turn)
        counted = replace(moved, threads=sample.threads, warps=sample.warps, gathered=bool(element.children))
        return replace(counted, sectors=len(touched), new=unseen * fresh, stalls=stalls * (unseen > 0), stride=stride)

    def _note_registers(self, visit: Visit) -> None:
        node = visit.node
        if isinstance(node, Move):
            assignments = [] if node.stores else [Assign(node.registers, node.memory)]
        else:
            assignments = [body for body in node.bodies if isinstance(body, Assign)] if isinstance(node, Run) else []
        for target, value in ((body.target, body.value) for body in assignments):
            if target.dtype.kind in "iu" and self._arrays[target.array].scope == "register":
                warp = visit.sample.one_warp
                if target.array not in self._varying and np.ptp(self._value(value, warp.values, warp)):
                    self._varying.add(target.array)

    def _value(self, root: Index | Expression, values: Mapping[str, Numbers], warp: Warp) -> Numbers:
        """Values from data are taken to be scattered. Two lanes that load one element still get the same."""
        if isinstance(root, Index):
            return evaluate(root, values)
        known: dict[Expression, Numbers] = {}
        for node in postorder([root]):
            operands = [known[child] for child in node.children]
            match node:
                case IndexValue():
                    known[node] = evaluate(node.value, values) + 0
                case Element():
                    address = sum(operands) + sum(evaluate(subscript, values) for subscript in node.indices)
                    if node.array in self._varying:
                        address = address + warp.lanes * _OWN_REGISTERS
                    known[node] = address * _SCRAMBLE % _POSITIONS
                case Apply(operation="multiply") if isinstance(node.operands[1], IndexValue | Scalar):
                    known[node] = np.multiply(*operands)
                case Apply(operation="add" | "subtract"):
                    known[node] = np.add(*operands)
                case Apply(operation="where"):
                    known[node] = max(operands[1:], key=np.ndim)
                case _:  # It moves with an operand.
                    known[node] = max(operands, key=np.ndim, default=1)
        return known[root]


def _accesses(visit: Visit, arrays: Mapping[str, Array]) -> Iterator[tuple[Array, Element | None, bool, int, bool]]:
    """The array, the element if it is known, whether it is written, the bytes, and whether it is asynchronous."""
    node = visit.node
    if isinstance(node, Move):
        array = arrays[node.memory.array]
        yield array, node.memory, node.stores, node.width * array.dtype.itemsize, False
        return
    assert isinstance(node, Run)
    held: set[Element | None] = set()
    for body in node.bodies:
        for access in accesses_of(_as_printed(body)):
            array, element = arrays[access.array], access.element
            if array.scope == "register" or (element in held and not access.writes):
                continue
            held.add(element)
            width, is_copy = array.dtype.itemsize, isinstance(body, Instruction) and body.helper.startswith("copy_")
            if isinstance(body, Instruction) and body.tensor_map and element is None:
                width *= prod(body.tensor_map.box)
            elif isinstance(body, Instruction) and body.helper.startswith("copy_async"):
                width = int(body.helper.removeprefix("copy_async").strip("<>"))
            elif isinstance(body, Instruction) and body.helper.startswith("load_matrices"):
                width = VECTOR_BYTES
            yield array, element, access.writes, width, is_copy


def _as_printed(body: Body) -> Body:
    """A write under a condition does not load the value that it would leave as it is, nor a copy what is not there."""
    match body:
        case Assign(target, Apply(dtype, "where", (condition, then, otherwise))) if otherwise is target:
            return Assign(target, Apply(dtype, "where", (condition, then, then)))
        case Instruction(helper, _, (source,), (IndexValue(_, is_there),)) if helper.startswith("copy_async"):
            return replace(body, sources=(replace(source, guard=is_there),))
    return body
