"""Register and cache tiles for sums of products."""

import itertools
from dataclasses import dataclass
from math import prod

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.contractions import sum_at
from polysched.analysis.innermost import patterns_along
from polysched.analysis.regrouping import may_regroup
from polysched.auto.cpu.nesting import around, isolate
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.host_time import FEWEST_LANES
from polysched.cost.shapes.host_loops import is_strided, strided
from polysched.cost.workload import extent_of
from polysched.model.index import ZERO
from polysched.model.state import State
from polysched.model.tree import Loop, chain, statement_names

# Twelve vectors of 64 bytes, and a panel of the other operand that fits the first cache.
ROWS, ROW_BYTES, TERMS = 6, 128, 192
# A tile that is not full leaves the registers, and takes longer than one that is. So many rows fit there too.
OTHER_ROWS = 8, 7
# The rows of each operand that stay in the second cache, where every sum runs along both.
DOTTED = 32
# With fewer panels than this across the result, threads take blocks of so many tiles of rows.
FEW_PANELS, BLOCK = 8, 16
# A sum of so many terms repays a tile whose vectors are mostly padding.
MANY_TERMS, NARROWEST = 64, 3


@dataclass(frozen=True)
class _Product:
    """The depths of its loops. It is `dotted` if both operands lie along the terms, and neither can be packed."""

    rows: int
    columns: int
    terms: tuple[int, ...]
    dotted: bool

    @property
    def top(self) -> int:
        return min(self.rows, self.columns, *self.terms)


def tile_product(plan: Plan, statement: str) -> Candidates:
    """For a statement that reuses one operand along rows, and another along columns."""
    if product := _product(plan, statement):
        steps = _in_dots if product.dotted else _in_registers
        yield Candidate(f"The sums of {statement} are not tiled", steps, statement, product)


def shares_panel(state: State, top: Loop) -> bool:
    """Whether `top` runs through tiles of sums that use one panel. Moved outwards, it would have none."""
    stays = []
    for loop in chain(top):
        stays.append(all(pattern.slope == ZERO for pattern in access_patterns(state, loop) if pattern.access.writes))
    return len(stays) > 3 and stays == [False, *[True] * (len(stays) - 3), False, False]


def are_rows_of_a_tile(plan: Plan, rows: Loop) -> bool:
    """Whether it is the short loop between a sum's terms and its vectors. Moved outwards, it would leave no tile."""
    state = plan.state
    above = state.places_under(rows)[0].loops_above(rows)
    if not above or len(chain(rows)) != 2 or plan.length(rows) > max(OTHER_ROWS):
        return False
    return all(pattern.slope == ZERO for pattern in access_patterns(state, above[-1]) if pattern.access.writes)


def _product(plan: Plan, statement: str) -> _Product | None:
    """The sum's rows and columns: the columns are those along which the most accesses are contiguous."""
    state, loops = plan.state, around(plan.state, statement)
    if len(loops) < 3 or len(statement_names(loops[-1])) > 1:
        return None
    names = [loop.name for loop in loops]
    if (found := sum_at(state, state.places_under(loops[-1])[0], names)) is None:
        return None
    patterns = [patterns_along(state, loops[-1], loop) for loop in loops]
    if not any(pattern.access.writes for pattern in patterns[0]):
        return None
    lengths, stores = [plan.length(loop) for loop in loops], [along[-1] for along in patterns]
    summing = [names.index(name) for name in found.depth]
    last_adjacent = itertools.takewhile(summing.__contains__, range(summing[-1], -1, -1))
    terms = tuple(sorted(last_adjacent))
    if (count := prod(lengths[depth] for depth in terms)) < FEWEST_LANES:
        return None

    least = NARROWEST if count >= MANY_TERMS else FEWEST_LANES
    long = [depth for depth in reversed(range(len(loops))) if depth not in summing and lengths[depth] >= least]
    ranked = sorted(long, key=lambda depth: (not stores[depth].is_contiguous, len(strided(patterns[depth]))))
    for columns, rows in itertools.product(ranked, long):
        panel = found.reused(names[columns], names[rows])
        if not panel or not found.reused(names[rows], names[columns]):
            continue
        moving = [pattern for pattern in patterns[columns][:-1] if pattern.slope != ZERO]
        packed = [pattern for pattern in moving if pattern.access.element in panel]
        is_padded = len(packed) + 1 == len(moving)  # Beside the panel, only the sum itself moves with the columns.
        if lengths[columns] < FEWEST_LANES and not is_padded:
            continue
        transposed = {pattern.array.storage for pattern in packed if is_strided(pattern)}
        if stores[0].array.storage not in transposed and (not transposed or lengths[rows] >= ROWS):
            return _Product(rows, columns, terms, dotted=False)
        if len(terms) == 1 and not strided(patterns[terms[0]]):
            return _Product(rows, columns, terms, dotted=True) if may_regroup(state, found.update.operator) else None
    return None


def _in_dots(plan: Plan, statement: str, product: _Product) -> None:
    isolate(plan, statement, product.top)
    names = [loop.name for loop in around(plan.state, statement)]
    last = [names[depth] for depth in (*sorted((product.rows, product.columns)), *product.terms)]
    others = [name for name in names[product.top :] if name not in last]
    plan.take("reorder", *others, *last, why="Each sum runs along its operands.")
    side = plan.choose(f"{statement}.tile", DOTTED, 16, 64)
    plan.take("tile", dict.fromkeys(last[:2], side), why="A tile's rows of the operands stay in the cache.")


def _rows_of_a_tile(plan: Plan, rows: Loop) -> int:
    """A number that leaves no tile partly empty, if there is one."""
    extent = extent_of(plan.state, [rows.name])
    dividing = (count for count in (ROWS, *OTHER_ROWS) if extent.is_constant and extent.constant % count == 0)
    return next(dividing, ROWS)


def _in_registers(plan: Plan, statement: str, product: _Product) -> None:
    """Columns, terms, rows, and then the same within a tile. The generator packs what the rows share."""
    isolate(plan, statement, product.top)
    loops = around(plan.state, statement)
    i, j = loops[product.rows], loops[product.columns]
    rows, row_bytes = plan.choose(f"{statement}.tile", (_rows_of_a_tile(plan, i), ROW_BYTES), (4, 256), (6, 64))
    columns = row_bytes // plan.state.arrays[plan.state.statements[statement].accesses[-1].array].dtype.itemsize
    is_narrow = plan.length(j) < FEW_PANELS * columns and plan.length(i) > 2 * BLOCK * ROWS
    sizes, whole, room = {i.name: rows, j.name: columns}, list[str](), plan.choose(f"{statement}.terms", TERMS, 96)
    for term in (loops[depth].name for depth in reversed(product.terms)):
        extent = extent_of(plan.state, [term])
        if not extent.is_constant or extent.constant > room:
            sizes[term] = room
            break
        whole.insert(0, term)
        room //= max(extent.constant, 1)
    others = [loop.name for loop in loops[product.top :] if loop.name not in (*sizes, *whole)]
    outer = [loop for depth, loop in enumerate(loops) if depth < product.top or loop.name in others]
    batch, height = prod(map(plan.length, outer)), plan.length(i)
    cut = [name for name in sizes if name not in (i.name, j.name)]
    plan.take("reorder", *others, j.name, *cut, i.name, *whole, why="The rows reuse what the columns read.")
    why = "A small tile of sums stays in registers, and a panel of one operand in the cache."
    made = plan.take("tile", sizes, why=why)
    tiles, (across, *terms, down) = made["tile"], made["point"]
    plan.take("reorder", *terms, *whole, down, across, why="Each term updates the whole tile.")
    if is_narrow and batch < FEW_PANELS:
        block = BLOCK if height >= FEW_PANELS * BLOCK * rows else BLOCK // 2
        (blocks,) = plan.take("split", tiles[-1], block, why="There are too few panels for threads to share.")["outer"]
        plan.take("reorder", blocks, *tiles[:-1], why="Each block of rows runs through all the panels.")
