"""The strategy for factorisations and triangular solves: tiles of pivots, with the updates as contractions.

Each tile of pivots takes three kinds of launch. One block works through the diagonal block, with a thread for each
element and barriers between the statements. In the panels a thread takes a whole row or column, and waits for no other.
Both work in shared memory. The trailing update holds nearly all the arithmetic, and `products.py` maps it later.

A single right side has no trailing update, and `serial/substitutions.py` maps its tiles.
"""

from dataclasses import replace
from math import isqrt

from polysched.analysis.dependences import is_parallel
from polysched.analysis.eliminations import Elimination
from polysched.auto.eliminations import check_temporaries, elimination_at, tile_pivots
from polysched.auto.gpu.contractions import products
from polysched.auto.gpu.serial import substitutions
from polysched.auto.gpu.tiled import map_tiled
from polysched.auto.nests import Nest, arrays_under, merged, nests_under
from polysched.auto.plan import Candidate, Candidates, Declined, Plan
from polysched.model.tree import Loop, chain, loops, parts_of, statement_names


def tile_elimination(plan: Plan, loop: Loop) -> Candidates:
    otherwise = f"Loop {loop.name} takes its pivots one at a time"
    found, device = elimination_at(plan, loop, otherwise), plan.state.device
    # The diagonal block has a thread for each element, and a warp for each row.
    side = min(device.warp_size, isqrt(device.threads_per_block))
    around = plan.state.places_under(loop)[0].loops_above(loop)
    if not found or substitutions.extent(plan, found.members[0], found.members[0].pivot) <= side:
        return
    if any(is_parallel(plan.state, outer) for outer in around):
        return
    if any(len(member.axes) > 1 for member in found.members):
        size = plan.choose(f"{loop.name}.pivots", side, side // 2)
        yield Candidate(otherwise, _tile_factorisation, loop.name, found, size)
    elif pivots := substitutions.tile_size(plan, loop, found):
        yield Candidate(otherwise, _tile_substitution, loop.name, found, pivots)


def _tile_factorisation(plan: Plan, loop: str, found: Elimination, size: int) -> None:
    check_temporaries(plan, found)
    made = tile_pivots(plan, loop, found, size, f"With {size} pivots at a time, most of the work is a contraction.")
    batch = len(found.members[0].batch)
    for top in made["diagonal"]:
        _map_diagonal(plan, top, batch)
    for top in made["panel"]:
        _map_panels(plan, top, batch)
    contractions = []
    for top in made["trailing"]:
        for nest in list(nests_under(plan.state, plan.state.loop(top), tuple(made["tile"]))):
            if products.worthwhile(plan, nest):
                contractions.append(nest)
            else:
                map_tiled(plan, nest)
    if len(contractions) > 1:  # A single one is mapped later, with all the others.
        with plan.trying(f"The updates of loop {loop} take a launch each"):
            _map_together(plan, contractions)


def _map_together(plan: Plan, updates: list[Nest]) -> None:
    """One kernel for several contractions, as an LU by rows has one for each triangle. They divide shared memory."""
    device, blocks = plan.state.device, []
    plan.state = replace(plan.state, device=replace(device, shared_bytes=device.shared_bytes // len(updates)))
    for nest in updates:
        statement, old = statement_names(plan.state.loop(nest.top))[0], plan.state.loops
        if not plan.take_first(products.map_contraction(plan, nest)):
            raise Declined(f"the contraction in {statement} needs more than its share of shared memory")
        blocks.append(next(name for name, new in plan.state.loops.items() if name not in old and new.binding))
    plan.state = replace(plan.state, device=device)
    plan.take(
        "fuse", *blocks, why="A block takes its tile of each update, which saves a launch for each tile of pivots."
    )


def _tile_substitution(plan: Plan, loop: str, found: Elimination, size: int) -> None:
    substitutions.part_from_matrix(plan, loop, found)
    why = f"One block takes {size} pivots, and then all of the device updates the rows beyond them."
    substitutions.map_tiles(plan, found, tile_pivots(plan, loop, found, size, why), size)


def _map_diagonal(plan: Plan, top: str, batch: int) -> None:
    *outer, pivots = chain(plan.state.loop(top))[: batch + 2]
    block = merged(plan, [loop.name for loop in outer], "A block takes one matrix of the batch.")
    axes = {block: "block.x"}
    for part in parts_of(pivots.child):
        axes |= dict(zip(reversed([loop.name for loop in chain(part)]), ("thread.x", "thread.y"), strict=False))
    plan.take("bind", axes, why="One block takes the diagonal block, with a barrier in place of each launch.")
    _stage(plan, block)


def _map_panels(plan: Plan, top: str, batch: int) -> None:
    *outer, across, pivots = chain(plan.state.loop(top))[: batch + 2]
    why = "A thread takes one row or column of the panels, which needs no other."
    made = plan.take("tile", {across.name: plan.state.device.warp_size}, why=why)
    block = merged(plan, [*(loop.name for loop in outer), *made["tile"]], "One axis of blocks covers the batch too.")
    plan.take("bind", {block: "block.x", made["point"][0]: "thread.x"}, why=why)
    _stage(plan, block)
    for loop in loops(pivots):
        plan.take("unroll", loop.name, why="The compiler can then keep a thread's row in registers.")


def _stage(plan: Plan, block: str) -> None:
    arrays = sorted(arrays_under(plan.state, plan.state.loop(block)))
    plan.stage(arrays, "shared", block, "Each pivot waits for the one before, so its operands stay on chip.")
