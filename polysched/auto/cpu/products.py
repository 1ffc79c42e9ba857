"""Register and cache tiles for sums of products."""

from dataclasses import dataclass
from itertools import takewhile
from math import prod

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.folds import update_of
from polysched.auto.cpu import costs
from polysched.auto.cpu.nesting import around, isolate
from polysched.auto.nests import extent_of
from polysched.auto.plan import Plan
from polysched.model.index import ZERO
from polysched.model.state import State
from polysched.model.tree import Loop, chain, statement_names

# Twelve vectors of 64 bytes, and a panel of the other operand that fits the first cache.
ROWS, ROW_BYTES, TERMS = 6, 128, 192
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


def tile_product(plan: Plan, statement: str) -> bool:
    """Whether `statement` reuses one operand along rows and another along columns, and has been tiled for that."""
    if (product := _product(plan, statement)) is None:
        return False
    with plan.trying(f"The sums of {statement} are not tiled") as trial:
        isolate(plan, statement, product.top)
        (_in_dots if product.dotted else _in_registers)(plan, statement, product)
    return trial.succeeded


def shares_panel(state: State, loop: Loop) -> bool:
    """Whether `loop` runs through tiles of sums that use one panel. Moved outwards, it would have none."""
    stays = [all(m.slope == ZERO for m in access_patterns(state, x) if m.access.writes) for x in chain(loop)]
    return len(stays) > 3 and stays == [False, *[True] * (len(stays) - 3), False, False]


def _product(plan: Plan, statement: str) -> _Product | None:
    state = plan.state
    loops, update = around(state, statement), update_of(state.statements[statement].body)
    if update is None or len(loops) < 3 or len(statement_names(loops[-1])) > 1:
        return None
    moves = [costs.moves(state, loops[-1], loop) for loop in loops]
    if not any(pattern.access.writes for pattern in moves[0]):
        return None
    lengths, stores = [costs.length(plan, loop) for loop in loops], [found[-1] for found in moves]
    summing = [depth for depth, store in enumerate(stores) if store.slope == ZERO]
    terms = list(takewhile(summing.__contains__, range(max(summing, default=-1), -1, -1)))[::-1]
    if (count := prod(lengths[depth] for depth in terms)) < costs.SHORT:
        return None

    def shared(along: int, across: int) -> list[AccessPattern]:
        pairs = zip(moves[along], moves[across], strict=True)
        return [one for one, other in pairs if one.slope != ZERO and other.slope == ZERO and not one.access.writes]

    least = NARROWEST if count >= MANY_TERMS else costs.SHORT
    long = [depth for depth in reversed(range(len(loops))) if depth not in summing and lengths[depth] >= least]
    for columns in sorted(long, key=lambda depth: (not stores[depth].is_contiguous, len(costs.strided(moves[depth])))):
        for rows in (depth for depth in long if shared(columns, depth) and shared(depth, columns)):
            across = [pattern for pattern in shared(columns, rows) if costs.strided([pattern])]
            in_place = any(pattern.array.storage == stores[0].array.storage for pattern in across)
            is_padded = len(shared(columns, rows)) + 1 == sum(pattern.slope != ZERO for pattern in moves[columns][:-1])
            if lengths[columns] < costs.SHORT and not is_padded:
                continue
            if not in_place and (not across or lengths[rows] >= 2 * ROWS):
                return _Product(rows, columns, tuple(terms), dotted=False)
            if len(terms) == 1 and not costs.strided(moves[terms[0]]):
                exact = plan.reassociate or not update.operator.rounds
                return _Product(rows, columns, tuple(terms), dotted=True) if exact else None
    return None


def _in_dots(plan: Plan, statement: str, product: _Product) -> None:
    names = [loop.name for loop in around(plan.state, statement)]
    last = [names[depth] for depth in (*sorted((product.rows, product.columns)), *product.terms)]
    others = [name for name in names[product.top :] if name not in last]
    plan.take("reorder", *others, *last, why="Each sum runs along its operands.")
    side = plan.choose(f"{statement}.tile", DOTTED, 16, 64)
    plan.take("tile", dict.fromkeys(last[:2], side), why="A tile's rows of the operands stay in the cache.")


def _in_registers(plan: Plan, statement: str, product: _Product) -> None:
    """Columns, terms, rows, and then the same within a tile. The generator packs what the rows share."""
    loops = around(plan.state, statement)
    i, j = loops[product.rows], loops[product.columns]
    rows, row_bytes = plan.choose(f"{statement}.tile", (ROWS, ROW_BYTES), (4, 256), (6, 64))
    columns = row_bytes // plan.state.arrays[plan.state.statements[statement].accesses[-1].array].dtype.itemsize
    is_narrow = costs.length(plan, j) < FEW_PANELS * columns and costs.length(plan, i) > 2 * BLOCK * rows
    sizes, whole, room = {i.name: rows, j.name: columns}, list[str](), plan.choose(f"{statement}.terms", TERMS, 96)
    for term in (loops[depth].name for depth in reversed(product.terms)):
        extent = extent_of(plan.state, [term])
        if not extent.is_constant or extent.constant > room:
            sizes[term] = room
            break
        whole.insert(0, term)
        room //= max(extent.constant, 1)
    others = [loop.name for loop in loops[product.top :] if loop.name not in (*sizes, *whole)]
    cut = [name for name in sizes if name not in (i.name, j.name)]
    plan.take("reorder", *others, j.name, *cut, i.name, *whole, why="The rows reuse what the columns read.")
    plan.take("tile", sizes, why="A small tile of sums stays in registers, and a panel of one operand in the cache.")
    names = [loop.name for loop in around(plan.state, statement)][product.top + len(others) :]
    tiles, (across, *terms, down) = names[: len(sizes)], names[len(sizes) : 2 * len(sizes)]
    plan.take("reorder", *terms, *whole, down, across, why="Each term updates the whole tile.")
    if is_narrow and not product.top and not others:
        plan.take("split", tiles[-1], BLOCK, why="There are too few panels for threads to share.")
        blocks = around(plan.state, statement)[len(tiles) - 1].name
        plan.take("reorder", blocks, *tiles[:-1], why="Each block of rows runs through all the panels.")
