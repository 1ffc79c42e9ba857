"""Store a tile of halves in whole vectors.

A thread holds two neighbouring columns of each fragment, so its stores would be of 4 bytes, and a row's four threads
would fill half a sector. Instead those four exchange their pairs of four fragments, and each stores one fragment's row:

    member 0:  a0 a1  b0 b1  c0 c1  d0 d1             member 0:  a0 a1 a2 a3 a4 a5 a6 a7
    member 1:  a2 a3  b2 b3  c2 c3  d2 d3      ->     member 1:  b0 b1 b2 b3 b4 b5 b6 b7
    ...                                               ...
"""

from dataclasses import replace

from polysched.analysis.alignment import is_aligned
from polysched.analysis.spans import without
from polysched.lower.gpu.items import accesses, work_over
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.tensor.moved_work import moved
from polysched.lower.gpu.tensor.product import TileProduct
from polysched.lower.lowered import Item, Items, SerialLoop, Work, box, with_works, works
from polysched.model.atomics import AtomicUpdate
from polysched.model.dtypes import HALVES
from polysched.model.expressions import constant, variables_of
from polysched.model.index import TRUE, ZERO, index
from polysched.model.instructions import COLUMNS, MEMBERS
from polysched.model.statements import Assign, Instruction


def with_wide_stores(items: Items, product: TileProduct, allocator: Allocator) -> Items:
    """`items` with that done to each store that is the kernel's only use of its array. The threads are `product`'s."""
    arrays = product.state.arrays
    storages = [arrays[access.array].storage for access in accesses(*items) if access.array in arrays]
    new: dict[Work, list[Item]] = {}
    for work, loops in works(items):
        body = work.bodies[0]
        if isinstance(body, Assign) and body.target.array in arrays and body.target.dtype in HALVES:
            is_plain = (
                not body.target.children and body.target.guard == TRUE and not isinstance(body.value, AtomicUpdate)
            )
            if is_plain and storages.count(arrays[body.target.array].storage) == 1:
                feeding = _feeding(work, loops[-1].body if loops else items, allocator)
                if loop := _widened(feeding, work, product, allocator):
                    new |= {**{other: [] for other in feeding}, work: [loop]}
    return with_works(items, new)


def _feeding(store: Work, body: Items, allocator: Allocator) -> list[Work]:
    """The work just before `store` that loads something for each of its elements. Done all first, it would spill."""
    found: list[Work] = []
    for item in reversed(body[: body.index(store)]):
        if not isinstance(item, Work) or not isinstance(assign := item.bodies[0], Assign) or item.is_collective:
            break
        is_own = {lane.variable for lane in item.lanes if lane.extent > 1} <= variables_of(assign.target)
        is_alike = item.lanes == store.lanes and item.where.is_equal(store.where)
        loads = any(access.array in allocator.state.arrays for access in accesses(item))
        if not (is_own and is_alike and loads and assign.target.array in allocator.renewed):
            break
        found.insert(0, item)
    return found


def _widened(feeding: list[Work], work: Work, product: TileProduct, allocator: Allocator) -> Item | None:
    """Four fragments at a time: compute them, exchange them, store them. None if they make no vectors."""
    mapping, target = product.mapping, work.assignment.target
    member, fragment, pair = (product.variables[f"column.{digit}"] for digit in ("member", "fragment", "pair"))
    lanes = {lane.variable: lane for lane in work.lanes}
    if not {fragment, pair} <= lanes.keys() or lanes[fragment].extent % MEMBERS or lanes[pair].extent != 2:
        return None
    array = product.state.arrays[target.array]
    address = array.address(target.static_subscripts)
    origin = address.substitute({member: 0, fragment: 0, pair: 0})
    is_contiguous = address == origin + index(fragment) * COLUMNS + index(member) * 2 + index(pair)
    if not is_contiguous or not is_aligned(array, origin, product.state.sizes.ranges, COLUMNS):
        return None

    rows = [lane for lane in work.lanes if lane.variable not in (fragment, pair)]
    four, column = mapping.variable("four"), mapping.lane("column", COLUMNS, vector=True)
    own = *rows, replace(lanes[fragment], extent=MEMBERS), lanes[pair]
    held = allocator.by_lanes(array.name, "held", array.dtype, own)
    first, number, of_row = index(four) * MEMBERS, index(column.variable), held.subscripts[: len(rows)]
    computed = moved(work, {fragment: first + index(fragment)})
    stored = moved(work, {fragment: first + index(member), member: number // 2, pair: number % 2})

    turns = box([*mapping.thread_dims, (four, lanes[fragment].extent // MEMBERS)])
    warps = turns.intersect(box([(product.variables["row.warp"], product.label.row_warps)]))
    everyone = without(work.where, [*lanes, *mapping.thread_variables]).intersect(warps)
    exchange = Instruction("transpose_pairs", (replace(held, subscripts=(*of_row, ZERO, ZERO)),), collective=False)
    store = Assign(stored.assignment.target, replace(held, subscripts=(*of_row, number // 2, number % 2)))
    computing = work_over(Assign(held, computed.assignment.value), computed.where.intersect(turns), *own)
    cleared = work_over(Assign(held, constant(0, held.dtype)), everyone, *own)
    body = (
        *([] if cleared.where.is_subset(computing.where) else [cleared]),
        *(replace(computing, bodies=moved(other, {fragment: first + index(fragment)}).bodies) for other in feeding),
        computing,
        work_over(exchange, everyone, *rows),
        work_over(store, stored.where.intersect(turns), *rows, column),
    )
    return SerialLoop(four, body, unroll=True)
