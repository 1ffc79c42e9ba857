"""Hand a tile of a matrix product to the tensor cores."""

from collections.abc import Sequence

from polysched.analysis.spans import loop_spans
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.lower.gpu.tensor.owners import ROLES, extents
from polysched.model.instructions import COLUMNS, GROUPS, KINDS, MEMBERS, PANEL, ROWS, WARPS_IN_A_GROUP
from polysched.model.marks import Tensorize
from polysched.model.state import State
from polysched.model.tree import THREADS, Loop, Mark, nest, replaced
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import swapped
from polysched.passes.loops.merge import one_dimensional
from polysched.passes.loops.split import counted, subindex
from polysched.passes.site import Offers, Site

DEPTHS = {"mma": 32, "tf32": 16, "wgmma": PANEL}


def _offers(at: Site) -> Offers:
    if len(at.nest) > 1:
        for terms in at.inside[2:]:
            yield at.offer(*at.nest[:2], terms, instruction=at.state.device.tensor_cores)


@declare(
    _offers,
    named=("instruction",),
    makes={"thread": "i.warp, j.warp, i.group*j.member", "fragment": "i.fragment, j.fragment, i.half, j.pair"},
)
def tensorize(
    state: State,
    rows: str,
    columns: str,
    terms: str,
    *,
    warps: Sequence[int] | None = None,
    depth: int | None = None,
    stages: int | None = None,
    instruction: str = "mma",
) -> Outcome:
    """Give each sum of a tile to the thread whose register holds it in a matrix instruction, and mark the summation.

        for i                           for i.warp, j.warp, i.group*j.member, on threads
          for j                           for i.fragment, j.fragment, i.half, j.pair, in each thread
            S0                    ->        S0
            for k                           mark Tensorize
              C[i, j] += A[i, k]*B[k, j]      for k
            S2                                  C[i, j] += A[i, k]*B[k, j]
                                            S2

    `lower` expands the mark into instructions, and the copies that feed them. Legal if the two loops are parallel, and
    the accesses under the mark match the instruction's, after this and any later step.
    """
    if instruction not in KINDS:
        message = f"instruction must be one of {', '.join(KINDS)}, not {instruction!r}"
        raise ArgumentError(message, argument="instruction")
    if warps is not None and (not isinstance(warps, list | tuple) or len(warps) != 2):
        raise ArgumentError(f"warps must be a pair, for the rows and the columns, not {warps!r}", argument="warps")
    depth = DEPTHS[instruction] if depth is None else arguments.whole(depth, "depth", 1)
    for name in arguments.names([rows, columns, terms], "the loops", 3)[:2]:
        state, _ = one_dimensional(state, name)
    outer, inner = arguments.perfect_nest(state, [name for name in state.loops if name in (rows, columns)])
    if (summation := state.loop(terms)) not in inner.contents.nodes:
        raise IllegalSchedule(f"needs {terms} inside {rows} and {columns}", detail="Reorder the loops first.")

    in_groups = instruction == "wgmma"
    usual = _padded(state, rows, ROWS * WARPS_IN_A_GROUP) // ROWS if in_groups else 1, 1
    row_warps, column_warps = (arguments.whole(count, "warps", 1) for count in warps or usual)
    height = _padded(state, rows, ROWS * row_warps)
    width = _padded(state, columns, (PANEL if in_groups else COLUMNS) * column_warps)
    stages = 2 if stages is None else arguments.whole(stages, "stages", 2)
    label = Tensorize(instruction, height, width, row_warps, column_warps, depth, stages)
    row, column = (counted(state, state.loop(name), from_first=True) for name in (rows, columns))
    i, j = (name.removesuffix(".point") for name in (rows, columns))
    dims = {
        f"{i}.warp": [(row, height // row_warps)],
        f"{j}.warp": [(column, width // column_warps)],
        f"{i}.group*{j}.member": [(row, 1), (column, COLUMNS // MEMBERS)],
        f"{i}.fragment": [(row, ROWS)],
        f"{j}.fragment": [(column, COLUMNS)],
        f"{i}.half": [(row, GROUPS)],
        f"{j}.pair": [(column, 1)],
    }
    loops = []
    for (name, parts), role, counts in zip(dims.items(), ROLES, [(row_warps,), *extents(label)[1:]], strict=True):
        values = tuple(subindex(*part, count) for part, count in zip(parts, counts, strict=True))
        loops.append(Loop(arguments.new_name(state, None, name), values, inner, binding=role, vector=role is None))
    state = swapped(state, outer, nest(loops, replaced(inner.child, summation, Mark(label, summation))))
    threads = [loop.name for loop in loops if loop.binding in THREADS]
    return Outcome(state, {"thread": threads, "fragment": [loop.name for loop in loops if loop.name not in threads]})


def _padded(state: State, loop: str, grain: int) -> int:
    (span,) = loop_spans(state, state.loop(loop))
    if not span.extent.is_constant or any(span.first.calls()):
        raise IllegalSchedule(f"needs a constant extent for {loop}, which has {span.extent}", detail="Tile it first.")
    return -(-max(span.extent.constant, 1) // grain) * grain
