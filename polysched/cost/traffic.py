"""What a statement moves, from the addresses that one warp touches in two iterations in a row.

Memory is fetched in sectors. Lanes that touch the same one share it, and so do iterations and neighbouring accesses:

    x[thread]           4 sectors a warp, all of them new
    x[1000 * thread]    32 sectors
    x[k], in a loop     1 sector, which is new in one iteration of 8
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from polysched.cost.sampling import Numbers, Visit, Warp, evaluate
from polysched.lower.ir import Move, Run
from polysched.model.arrays import VECTOR_BYTES, Array
from polysched.model.expressions import Apply, Element, Expression, IndexValue, Scalar, postorder
from polysched.model.index import TRUE, Index
from polysched.model.statements import Assign, Body, Instruction, accesses_of

# A value from data stands for any position: its own address times this odd number, modulo `_POSITIONS`.
_SCRAMBLE, _POSITIONS = 40503, 1 << 20


@dataclass(frozen=True)
class Transfer:
    """One access, of `width` bytes a thread, which so many `threads` and `warps` make in all.

    A warp's request touches so many `sectors`, of which the share `new` is not in the first cache. An access whose
    address comes from data is `gathered`, and nothing waits for an `asynchronous` one.
    """

    array: Array
    writes: bool
    width: int
    threads: float
    warps: float
    sectors: float = 0
    new: float = 0
    stride: int = 0
    gathered: bool = False
    asynchronous: bool = False

    @property
    def bytes(self) -> float:
        return self.width * self.threads


def transfers(visit: Visit, arrays: Mapping[str, Array], sector_bytes: int) -> list[Transfer]:
    """The accesses of a statement or a move, but for those to registers. Only those to global memory have sectors."""
    found = []
    fetched: dict[tuple[str, bool], set[int]] = {}
    for array, element, writes, width, asynchronous in _accesses(visit, arrays):
        if array.scope != "global" or element is None:
            sectors = max(width / sector_bytes, 1) * (array.scope == "global")
            found.append(Transfer(array, writes, width, visit.threads, visit.warps, sectors, 1, 0, False, asynchronous))
            continue
        sample = visit.sample
        if element.guard != TRUE:
            sample = sample.where(np.asarray(evaluate(element.guard, sample.values), bool))
        if not sample.threads:
            continue
        warp = sample.one_warp
        addresses, stride = _addresses(element, warp)
        touched = set((addresses * array.dtype.itemsize // sector_bytes).tolist())
        earlier = fetched.setdefault((array.name, writes), set())
        unseen = len(touched - earlier) / len(touched)
        earlier |= touched
        # The next iteration finds again what lies in the same sector, or in the same run of sectors.
        run_bytes = sector_bytes * len(touched) / sum(sector - 1 not in touched for sector in touched)
        reused = min(max(stride * array.dtype.itemsize / run_bytes, 1 / max(warp.trips, 1)), 1)
        counts = sample.threads, sample.warps, len(touched), unseen * reused
        found.append(Transfer(array, writes, width, *counts, stride, bool(element.children), asynchronous))
    return found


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
    """A write under a condition does not load the value that it would leave as it is."""
    match body:
        case Assign(target, Apply(dtype, "where", (condition, then, otherwise))) if otherwise is target:
            return Assign(target, Apply(dtype, "where", (condition, then, then)))
    return body


def _addresses(element: Element, warp: Warp) -> tuple[Numbers, int]:
    """Those of the warp's lanes, and how far the first moves in the next iteration."""
    (address,) = element.subscripts
    now, later = (np.atleast_1d(_value(address, values)) for values in (warp.values, warp.later))
    return now, abs(int(later[0] - now[0]))


def _value(address: Index | Expression, values: Mapping[str, Numbers]) -> Numbers:
    """Values from data are taken to be scattered. Two lanes that load one element still get the same."""
    if isinstance(address, Index):
        return evaluate(address, values)
    known: dict[Expression, Numbers] = {}
    for node in postorder([address]):
        operands = [known[child] for child in node.children]
        match node:
            case IndexValue():
                known[node] = evaluate(node.value, values) + 0
            case Element():
                known[node] = (sum(operands) + sum(evaluate(x, values) for x in node.indices)) * _SCRAMBLE % _POSITIONS
            case Apply(operation="multiply") if isinstance(node.operands[1], IndexValue | Scalar):
                known[node] = np.multiply(*operands)
            case Apply(operation="add" | "subtract"):
                known[node] = np.add(*operands)
            case Apply(operation="where"):
                known[node] = max(operands[1:], key=np.ndim)
            case _:  # It moves with an operand.
                known[node] = max(operands, key=np.ndim, default=1)
    return known[address]
