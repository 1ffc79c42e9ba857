"""Register and cache tiles for sums of products."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.contractions import loops_of, sum_at
from polysched.analysis.dependences import is_parallel
from polysched.analysis.folds import update_of
from polysched.analysis.innermost import patterns_along
from polysched.analysis.regrouping import may_regroup
from polysched.analysis.spans import is_longer, loop_spans
from polysched.analysis.steady_reads import steady_operands
from polysched.analysis.symmetry import mirrored
from polysched.auto.cpu.nesting import around, is_settled, isolate
from polysched.auto.plan import Candidate, Candidates, Declined, Plan, recognised
from polysched.cost.host_time import FEWEST_LANES
from polysched.cost.integers import ceil_div
from polysched.cost.shapes.host_loops import is_strided, strided
from polysched.cost.shapes.host_products import (
    MOST_ROWS,
    MOST_TERMS,
    HostProduct,
    blocks,
    most_terms,
    register_tiles,
    streamed_tiles,
)
from polysched.cost.workload import extent_of
from polysched.lower.cpu.transposes import TRANSPOSED_WIDTHS
from polysched.model.dtypes import is_complex, is_inexact
from polysched.model.expressions import Element, loads_of
from polysched.model.index import ZERO, index
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, Place, chain, statement_names
from polysched.polyhedra.sets import SET

# The rows of each operand that stay in the second cache, where every sum runs along both.
DOTTED = 32
# A transposed operand is worth packing for so many rows.
FEWEST_ROWS = 6
# A sum of so many terms repays a tile whose vectors are mostly padding.
MANY_TERMS, NARROWEST = 64, 3
# The processor fetches ahead along so many rows of an operand at once.
STREAMS = 8


@dataclass(frozen=True)
class _Product:
    """The depths of its loops. It is `dotted` if both operands lie along the terms, and neither can be packed.

    If the columns' operand is `transposed`, it lies along the terms, and is packed.
    """

    rows: int
    columns: int
    terms: tuple[int, ...]
    dotted: bool
    transposed: bool = False

    @property
    def top(self) -> int:
        return min(self.rows, self.columns, *self.terms)


def tile_product(plan: Plan, site: str | Leaf) -> Candidates:
    """For a statement that reuses one operand along rows, and another along columns."""
    if product := _product(plan, site):
        steps = _in_dots if product.dotted else _in_registers
        yield Candidate(f"The sums of {_name(site)} are not tiled", steps, site, product)


def _name(site: str | Leaf) -> str:
    return site if isinstance(site, str) else site.statement


def use_symmetry(plan: Plan, rows: Loop) -> Candidates:
    """For sums such as those of `x.T @ x`, if they take longer than the copy that stands in for half of them."""
    if len(chain(rows)) < 2 or len(rows.contents.loops) < 3 or is_settled(plan, rows):
        return
    summing = (place.loops[place.loops.index(rows) + 2 :] for place in plan.state.places_under(rows))
    terms = max(prod(map(plan.length, loops)) for loops in summing)
    is_large = min(terms, *map(plan.length, chain(rows)[:2])) >= MANY_TERMS
    if is_large and recognised(mirrored, plan.state, rows) is not None:
        otherwise = f"Loop {rows.name} computes a symmetric matrix in full"
        why = "The results below the diagonal equal those above it."
        yield Candidate(otherwise, Plan.take, "mirror", rows.name, why=why)


def tile_loops(plan: Plan, top: Loop) -> list[Loop]:
    """Of the perfect nest at `top`, the loops of a tile of sums, and those that take it through its panels.

    Moved outwards, any of them would leave the tile without its registers or without a panel.
    """
    loops, roles = list(chain(top)), ""
    for loop in loops:
        stores = (pattern for pattern in access_patterns(plan.state, loop) if pattern.access.writes)
        roles += "t" if all(store.slope == ZERO for store in stores) else "r"  # Over terms, or over results.
    found = re.search("r{1,2}t+rr$", roles)
    return loops[found.start() :] if found and plan.length(loops[-2]) <= MOST_ROWS else []


def _product(plan: Plan, site: str | Leaf) -> _Product | None:
    """The sum's rows and columns: the columns are those along which the most accesses are contiguous."""
    state, loops = plan.state, around(plan.state, site)
    if len(loops) < 3 or len(statement_names(loops[-1])) > 1:
        return None
    names = [loop.name for loop in loops]
    place, steady = state.places_under(loops[-1])[0], set[Element]()
    if len(statement_names(loops[-3])) == 1:  # An update in place may still be a product, as a factorisation's is.
        steady = steady_operands(state, place, [place], place.loops_above(loops[-3]))
    first = len(loops) - 3 if steady or isinstance(site, Leaf) else 0  # The loops around such an update stay there.
    if (found := sum_at(state, place, names[first:], steady)) is None:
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
    long = [depth for depth in reversed(range(first, len(loops))) if depth not in summing and lengths[depth] >= least]
    ranked = sorted(long, key=lambda depth: (not stores[depth].is_contiguous, len(strided(patterns[depth]))))
    # Where either operand would have to be transposed, and one is far smaller, it costs less to store across memory.
    is_dot = len(ranked) == 2 and count >= MOST_TERMS and all(_reads_across(patterns[depth]) for depth in ranked)
    if is_dot and FEWEST_LANES <= lengths[ranked[1]] <= min(MANY_TERMS, lengths[ranked[0]] // 4):
        ranked.reverse()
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
        if (steady or stores[0].array.storage not in transposed) and (not transposed or lengths[rows] >= FEWEST_ROWS):
            return _Product(rows, columns, terms, dotted=False, transposed=bool(transposed))
        if len(terms) == 1 and not strided(patterns[terms[0]]):
            return _Product(rows, columns, terms, dotted=True) if may_regroup(state, found.update.operator) else None
    return None


def _reads_across(patterns: Sequence[AccessPattern]) -> bool:
    """Whether an operand of a sum is strided along the loop. The sum's own element is the last pattern's."""
    own = patterns[-1].access.element
    return any(is_strided(pattern) for pattern in patterns if pattern.access.element is not own)


def _in_dots(plan: Plan, site: str | Leaf, product: _Product) -> None:
    isolate(plan, site, product.top)
    names = [loop.name for loop in around(plan.state, site)]
    last = [names[depth] for depth in (*sorted((product.rows, product.columns)), *product.terms)]
    others = [name for name in names[product.top :] if name not in last]
    plan.take("reorder", *others, *last, why="Each sum runs along its operands.")
    side = plan.choose(f"{_name(site)}.tile", DOTTED, 16, 64)
    plan.take("tile", dict.fromkeys(last[:2], side), why="A tile's rows of the operands stay in the cache.")


def _in_registers(plan: Plan, site: str | Leaf, product: _Product) -> None:
    """The loops of cost/shapes/host_products.py. Lowering packs the operands, and keeps the tile in registers."""
    isolate(plan, site, product.top)
    loops = around(plan.state, site)
    i, j, terms = loops[product.rows], loops[product.columns], [loops[depth] for depth in product.terms]
    shape = _shape(plan, site, i, j, terms)
    tiles = register_tiles(plan.host, shape, TRANSPOSED_WIDTHS if product.transposed else ())
    # With one tile of rows, a panel of the columns' operand would serve once. It is read as it lies, in a few streams.
    is_large = shape.columns * shape.terms * shape.itemsize > plan.host.core_cache_bytes and shape.terms >= MANY_TERMS
    whole = [tile for tile in tiles if index(tile[0]) == extent_of(plan.state, [i.name])]
    streams = bool(whole) and is_large and not product.transposed and not shape.is_triangle
    is_deep = len(terms) == 1 and is_longer(plan.state, terms, STREAMS * MOST_TERMS)
    if streams and is_deep and plan.state.reassociate and isinstance(site, str):
        _in_chunks(plan, site, product)
        return
    rows, columns = tile = plan.choose(f"{_name(site)}.tile", *(whole if streams else tiles)[:3])
    most = STREAMS if streams else most_terms(plan.host, shape, rows)
    uncut, cut = _runs_of_terms(plan, terms, plan.choose(f"{_name(site)}.terms", most, most // 2))
    run = prod(cut.values()) * plan.iterations(uncut)
    height, width = (1, streamed_tiles(plan.host, shape, tile)) if streams else blocks(plan.host, shape, tile, run)

    others = [loop.name for loop in loops[product.top :] if loop.name not in (i.name, j.name, *cut, *uncut)]
    plan.take("reorder", *others, j.name, *cut, i.name, *uncut, why="The rows reuse what the columns read.")
    why = "A tile of sums stays in registers, and a panel of each operand in a cache."
    made = plan.take("tile", {j.name: columns, **cut, i.name: rows}, why=why)
    (across, *runs, down), (column, *term, row) = made["tile"], made["point"]
    plan.take("reorder", *term, *uncut, row, column, why="Each term updates the whole tile.")

    def in_blocks(name: str, size: int) -> tuple[str, str]:
        made = plan.take("tile", {name: size}, why="A thread takes a block of tiles at a time.")
        return made["tile"][0], made["point"][0]

    outer, inner = [across], list[str]()
    if width > 1:
        outer[0], across = in_blocks(across, width)
        inner = [across]
    if streams:
        outer.append(down)
    elif height * rows < shape.rows or not extent_of(plan.state, [down]).is_constant:
        block, down = in_blocks(down, height)
        outer.append(block)
    if outer[1:] or inner:
        order = [*outer, *runs, *[down] * (not streams), *inner]
        plan.take("reorder", *order, why="Within a block, each panel serves a whole row or column of tiles.")


def _in_chunks(plan: Plan, statement: str, product: _Product) -> None:
    """So many short runs of terms would lose more bits than NumPy's sum does, if they were added in turn."""
    names = [loop.name for loop in around(plan.state, statement)]
    terms = names.pop(product.terms[0])
    plan.take("reorder", terms, *names[product.top :], why="Each term updates all the sums.")
    plan.take("split_reduction", terms, STREAMS * MOST_TERMS, why="Chunks of the terms are summed apart.")
    if (chunked := _product(plan, statement)) is None:
        raise Declined("its chunks are no products")
    _in_registers(plan, statement, chunked)


def _shape(plan: Plan, site: str | Leaf, rows: Loop, columns: Loop, terms: Sequence[Loop]) -> HostProduct:
    state, loops = plan.state, around(plan.state, site)
    body = state.statements[_name(site)].body
    assert isinstance(body, Assign)
    place, dtype = state.places_under(loops[-1])[0], body.target.dtype
    moving = [loops_of(state, place, load) for load in loads_of(body.value) if load is not body.target]
    # What loads along one side alone goes into a panel. Several such loads may make one value.
    sides = (rows.name, columns.name), (columns.name, rows.name)
    operands = min(max(sum(one in x and other not in x for x in moving), 1) for one, other in sides)
    update = update_of(body, loads_of(body.value))
    is_plain = update is not None and update.operator.name == "add" and is_inexact(dtype)
    parts = 2 if is_complex(dtype) else 1
    return HostProduct(
        batch=prod(
            plan.length(loop) for loop in loops if loop not in (rows, columns, *terms) and is_parallel(state, loop)
        ),
        rows=plan.length(rows),
        columns=plan.length(columns),
        terms=prod(map(plan.length, terms)),
        itemsize=dtype.itemsize // parts,
        parts=parts,
        instructions=parts * parts * (2 * operands - is_plain),
        operands=operands,
        is_triangle=_is_triangle(state, place, rows, columns),
    )


def _is_triangle(state: State, place: Place, rows: Loop, columns: Loop) -> bool:
    """Whether the columns that a row has depend on the row."""
    outer = place.loops[: min(map(place.loops.index, (rows, columns)))]
    first, second, both = (place.times([*outer, *own]).range() for own in ([rows], [columns], [rows, columns]))
    count = both.dim(SET)
    box = first.add_dims(SET, 1).intersect(second.insert_dims(SET, count - 2, 1))
    return not state.sizes.given(box).is_subset(both)


def _runs_of_terms(plan: Plan, terms: Sequence[Loop], most: int) -> tuple[list[str], dict[str, int]]:
    """The innermost loops over terms that fit a run whole, and the length to which the one before them is cut."""
    uncut: list[str] = []
    for loop in reversed(terms):
        (span,) = loop_spans(plan.state, loop)
        if not span.extent.is_constant or span.first != ZERO:
            return uncut, {loop.name: most}
        if (count := span.extent.constant) > most:
            even = ceil_div(count, ceil_div(count, most))
            return uncut, {loop.name: min(even + -even % FEWEST_LANES, most)}
        uncut.insert(0, loop.name)
        most //= max(count, 1)
    return uncut, {}
