"""A chain whose products a matrix instruction can take: its cells never leave the registers that hold the sums."""

from collections.abc import Iterator, Sequence

from polysched.analysis.chains.reading import COLUMN
from polysched.analysis.folds import Operator, Update
from polysched.analysis.spans import loop_spans, loop_values, outer_names, without
from polysched.auto.chains import Ready
from polysched.auto.gpu.contractions.chain_loops import ChainLoops
from polysched.auto.gpu.contractions.tensor_cores import assume_aligned_rows, can_be_boxes, matched_factors
from polysched.auto.nests import merged
from polysched.auto.plan import Candidate, Plan
from polysched.cost.shapes.chain_tiles import ChainShape
from polysched.cost.shapes.product_tiles import LEAST
from polysched.cost.shapes.tensor_chain_tiles import TensorTile, tensor_chain_tiles
from polysched.lower.gpu.tensor.factors import Factors
from polysched.model.affine import size_names
from polysched.model.dtypes import HALVES
from polysched.model.expressions import variables_of


def tensor_tiles(ready: Ready, shape: ChainShape) -> Sequence[TensorTile]:
    """The fastest first. There are none unless every product of the chain is one for the tensor cores."""
    state, chain = ready.fork.state, ready.chain
    tables = [link.start and matched_factors(state, link.update, chain.own_axes(link.main)) for link in chain.tables]
    products = [found for found in (*tables, *second_products(ready)) if found]
    if not state.reassociate or len(products) < len(shape.depths + shape.widths) or min(shape.depths) < LEAST:
        return ()
    kinds = {found.instruction.kind for found in products}
    if len(kinds) > 1 or (shape.widths and products[-1].instruction.dtype not in HALVES):
        return ()
    widths = set(chain.width_axes)
    copied = [x for n, one in enumerate(products) for x in one.pair if n < len(tables) or widths & variables_of(x)]
    if products[-1].is_split and any(factor.dtype not in HALVES for factor in copied):
        return ()
    pieces = 2 if any(found.is_split for found in products) and not state.fastmath else 1
    if state.device.tensor_cores == "wgmma" and all(can_be_boxes(ready.fork, factor) for factor in copied):
        kinds.add("wgmma")
    found = (tile for kind in sorted(kinds) for tile in tensor_chain_tiles(shape, kind, pieces, state.device))
    return sorted(found, key=lambda tile: tile.seconds)


def second_products(ready: Ready) -> Iterator[Factors | None]:
    """For each total that has a width, its factors for the tensor cores, if it has any."""
    chain = ready.chain
    widths = {axis: link for link in chain.folds for axis in chain.own_axes(link.main)}
    for total in ready.summary.totals:
        if own := sorted(widths.keys() & variables_of(total.term)):
            update = Update(widths[own[0]].target, Operator(total.operation, total.dtype), total.term, total.term)
            yield matched_factors(ready.fork.state, update, [COLUMN], may_split=True)


def map_tensor_chain(plan: Plan, tile: TensorTile, loops: ChainLoops) -> None:
    """From the rows of a pass, whose folds have their marks, to a kernel."""
    persistent = tile.blocks * plan.state.device.multiprocessors if _are_tiles_equal(plan, loops) else None
    for loop in loops.depths if tile.depth is None else ():
        if not (extent := loop_spans(plan.state, plan.state.loop(loop))[0].extent).is_constant:
            plan.take("assume", loop, most=plan.estimate(extent), why="One slice then holds all terms of a cell.")
    assume_aligned_rows(plan, [*loops.depths, *loops.widths])
    made = plan.take("tile", {loops.row: tile.rows}, why="A block loads each column once for a whole tile of rows.")
    blocks = merged(plan, [*loops.batch, *made["tile"]], "One axis of blocks covers the tiles.")
    plan.take("bind", {blocks: "block.x"}, why="The tiles are independent.")

    options = {"warps": (tile.warps, 1), "stages": tile.stages, "depth": tile.depth}
    arguments = *made["point"], [*loops.columns, *loops.widths], [*loops.depths, *loops.terms]
    why = "A matrix instruction computes each product, and the next takes its factor from the same registers."

    def tensorize(plan: Plan, /, **more: object) -> None:
        plan.take("tensorize", *arguments, why=why, **options, **more)

    if tile.instruction != "wgmma":
        tensorize(plan, instruction=tile.instruction)
    else:
        otherwise = f"The products in loop {loops.tile} do not use wgmma"
        if not plan.take_first([Candidate(otherwise, tensorize, instruction="wgmma", blocks=persistent)]):
            tensorize(plan, instruction="mma")
    arrays = dict.fromkeys([*loops.cells, *loops.sums])
    plan.take("stage", *arrays, scope="register", at=blocks, why="Each cell and each sum stays in one thread.")


def _are_tiles_equal(plan: Plan, loops: ChainLoops) -> bool:
    """Whether all rows have as many tiles of columns. If not, the device shares out the blocks better than turns do."""
    values = plan.state.sizes.given(loop_values(plan.state, plan.state.loop(loops.tile)))
    rows = [name for name in size_names(values.get_space()) if name in outer_names([plan.state.loop(loops.row)])]
    return without(values, rows).intersect_params(values.params()).is_subset(values)
