"""Register and cache tiles for sums of products."""

from polysched.auto.cpu import costs
from polysched.auto.cpu.nesting import around, isolate
from polysched.auto.plan import Plan
from polysched.model.index import ZERO
from polysched.model.reductions import update_of
from polysched.model.tree import statement_names

# Twelve vectors of 64 bytes, and a panel of the other operand that fits the first cache.
ROWS, ROW_BYTES, TERMS = 6, 128, 192
# The rows of each operand that stay in the second cache, where every sum runs along both.
DOTTED = 32


def tile_product(plan: Plan, statement: str) -> bool:
    """Whether `statement` reuses one operand along rows and another along columns, and has been tiled for that."""
    state = plan.state
    core, update = (loops := around(state, statement))[-1], update_of(state.statements[statement].body)
    if update is None or len(loops) < 3 or len(statement_names(core)) > 1:
        return False
    if min(costs.length(plan, loop) for loop in loops[-3:]) < costs.SHORT:
        return False
    found = {depth: costs.moves(state, core, loops[depth]) for depth in (-1, -2, -3)}
    stores = {depth: [motion for motion in motions if motion.access.writes] for depth, motions in found.items()}
    if not all(stores.values()):
        return False
    reused = [depth for depth, motions in found.items() if any(motion.slope == ZERO for motion in motions)]
    terms = [depth for depth in found if stores[depth][0].slope == ZERO]
    if len(terms) != 1 or len(reused) < 3:
        return False
    k = terms[0]
    j, i = sorted((depth for depth in found if depth != k), key=lambda depth: len(costs.strided(found[depth])))
    dotted = bool(costs.strided(found[j]))
    if dotted and (costs.strided(found[k]) or (not plan.reassociate and update.operator.rounds)):
        return False
    with plan.trying(f"The sums of {statement} are not tiled") as trial:
        names = isolate(plan, statement, len(loops) - 3)
        if dotted:
            plan.take(
                "reorder", *(names[d] for d in (min(i, j), max(i, j), k)), why="Each sum runs along its operands."
            )
            side = plan.choose(f"{statement}.tile", DOTTED, 16, 64)
            plan.take("tile", {names[i]: side, names[j]: side}, why="A tile's rows of the operands stay in the cache.")
        else:
            rows, row_bytes = plan.choose(f"{statement}.tile", (ROWS, ROW_BYTES), (4, 256), (6, 64))
            sizes = {
                i: rows,
                j: row_bytes // update.target.dtype.itemsize,
                k: plan.choose(f"{statement}.terms", TERMS, 96),
            }
            why = "A small tile of sums stays in registers, and a panel of one operand in the cache."
            plan.take("tile", {names[depth]: size for depth, size in sizes.items()}, why=why)
            tiled = [loop.name for loop in around(plan.state, statement)]
            order = [tiled[depth - 3] for depth in (j, k, i)] + [tiled[depth] for depth in (k, i, j)]
            plan.take("reorder", *order, why="Every tile of rows uses one panel before the next is loaded.")
    return trial.succeeded
