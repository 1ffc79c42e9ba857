"""Hand a tile of a matrix product, or of a chain of products and folds, to the tensor cores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from polysched.analysis.liveness import written_under
from polysched.analysis.spans import loop_spans
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.lower.gpu.tensor.owners import CHAIN_COLUMNS, CHAIN_ROWS, LONE, Layout, counts
from polysched.model.instructions import COLUMNS, KINDS, MOST_LINES, PANEL, ROWS, WARPS_IN_A_GROUP
from polysched.model.marks import Tensorize
from polysched.model.state import State
from polysched.model.tree import THREADS, Loop, Mark, Node, Values, nest, replaced, statement_names
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import swapped
from polysched.passes.loops.merge import one_dimensional
from polysched.passes.loops.split import counted, subindex
from polysched.passes.site import Offers, Site
from polysched.polyhedra.names import fresh

DEPTHS = {"mma": 32, "tf32": 16, "wgmma": PANEL}
# The dimensions that make up a row's number, and a column's, fastest first.
_DIGITS = {"row": ("group", "half", "fragment", "warp"), "column": ("pair", "member", "fragment", "warp")}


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
    columns: str | Sequence[str],
    terms: str | Sequence[str],
    *,
    warps: Sequence[int] | None = None,
    depth: int | None = None,
    stages: int | None = None,
    instruction: str = "mma",
    blocks: int | None = None,
) -> Outcome:
    """Give each sum of a tile to the thread whose register holds it in a matrix instruction, and mark the summations.

        for i                           for i.warp, j.warp, i.group*j.member, on threads
          for j                           for i.fragment, j.fragment, i.half, j.pair, in each thread
            S0                    ->        S0
            for k                           mark Tensorize
              C[i, j] += A[i, k]*B[k, j]      for k
            S2                                  C[i, j] += A[i, k]*B[k, j]
                                            S2

    With a list of `columns` it is a chain. The rows become `i.warp, i.group, i.fragment, i.half` around all the rest,
    and each loop of columns `j.member, j.fragment, j.pair` where it stands. A product may then take its left factor
    from the registers that an earlier loop has filled. At most so many `blocks` are launched, which take turns at the
    tiles. `lower` expands the marks into instructions, and the copies that feed them. Legal if rows and columns carry
    only marked reductions, and the accesses under each mark match the instruction's, after this and any later step.
    """
    if instruction not in KINDS:
        message = f"instruction must be one of {', '.join(KINDS)}, not {instruction!r}"
        raise ArgumentError(message, argument="instruction")
    if warps is not None and (not isinstance(warps, list | tuple) or len(warps) != 2):
        raise ArgumentError(f"warps must be a pair, for the rows and the columns, not {warps!r}", argument="warps")
    depth = None if depth is None else arguments.whole(depth, "depth", 1)
    stages = 2 if stages is None else arguments.whole(stages, "stages", 2)
    blocks = 0 if blocks is None else arguments.whole(blocks, "blocks", 1)
    sides, summations = (
        arguments.names(names if isinstance(names, list | tuple) else [names], what)
        for names, what in ((columns, "the columns"), (terms, "the terms"))
    )
    arguments.names([rows, *sides, *summations], "the loops", 3)
    for name in (rows, *sides):
        state, _ = one_dimensional(state, name)

    in_groups = instruction == "wgmma"
    usual = _padded(state, rows, ROWS * WARPS_IN_A_GROUP) // ROWS if in_groups else 1, 1
    row_warps, column_warps = (arguments.whole(count, "warps", 1) for count in warps or usual)
    height = _padded(state, rows, ROWS * row_warps)
    label = Tensorize(instruction, height, 0, row_warps, column_warps, depth or DEPTHS[instruction], stages, blocks)
    cutter = _Cutter(state, rows, label)
    if isinstance(columns, str):
        state = cutter.lone(columns, summations)
    else:
        state = cutter.chain(sides, summations, is_depth_given=depth is not None)
    threads = [loop.name for loop in cutter.made if loop.binding in THREADS]
    return Outcome(state, {"thread": threads, "fragment": [x.name for x in cutter.made if x.name not in threads]})


class _Cutter:
    """Makes the loops of a layout. The `label` has all but the width of each product's tile."""

    def __init__(self, state: State, rows: str, label: Tensorize) -> None:
        self.state, self.rows, self.label = state, rows, label
        self.made: list[Loop] = []

    def lone(self, columns: str, summations: list[str]) -> State:
        state = self.state
        outer, inner = arguments.perfect_nest(state, [name for name in state.loops if name in (self.rows, columns)])
        label, body = replace(self.label, columns=self._width(columns, True)), inner.child
        for name in summations:
            if (summation := state.loop(name)) not in inner.contents.nodes:
                reason = f"needs {name} inside {self.rows} and {columns}"
                raise IllegalSchedule(reason, detail="Reorder the loops first.")
            body = replaced(body, summation, Mark(label, summation))
        return swapped(state, outer, self._nest(LONE, {"row": self.rows, "column": columns}, label, body))

    def chain(self, columns: list[str], summations: list[str], is_depth_given: bool) -> State:
        state = self.state
        (top,) = arguments.perfect_nest(state, [self.rows], 1)
        if self.label.column_warps != 1:
            raise IllegalSchedule("needs one warp along the columns of a chain", detail="A row stays in one warp.")
        body, left = top.child, list(summations)
        for name in columns:
            (loop,) = arguments.perfect_nest(state, [name], 1)
            if loop not in body.contents.nodes or not loop.child.contents.loops.keys().isdisjoint(columns):
                raise IllegalSchedule(f"needs {name} inside {self.rows}, with no other loop of columns around or in it")
            own, inside = [terms for terms in left if terms in loop.child.contents.loops], loop.child
            label = replace(self.label, columns=self._width(name, bool(own)))
            for terms in map(state.loop, own):
                depth = self._depth(top, terms, is_depth_given)
                inside = replaced(inside, terms, Mark(replace(label, depth=depth), terms))
                left.remove(terms.name)
            body = replaced(body, loop, self._nest(CHAIN_COLUMNS, {"column": name}, label, inside))
        if left:
            raise IllegalSchedule(f"needs {state.loop(left[0]).name} inside one of the loops of columns")
        return swapped(state, top, self._nest(CHAIN_ROWS, {"row": self.rows}, self.label, body))

    def _width(self, columns: str, has_product: bool) -> int:
        grain = PANEL if has_product and self.label.instruction == "wgmma" else COLUMNS
        return _padded(self.state, columns, grain * self.label.column_warps)

    def _depth(self, top: Loop, terms: Loop, is_given: bool) -> int:
        """A short summation is one slice. So is any whose factor the chain computes, which registers hold at once."""
        state, (span, *_) = self.state, loop_spans(self.state, terms)
        if not span.extent.is_constant or terms.child.contents.loops:
            return self.label.depth
        read = {state.arrays[x.array].storage for one in statement_names(terms) for x in state.statements[one].accesses}
        is_held = not read.isdisjoint(written_under(state, [top]) - written_under(state, [terms]))
        if not is_held and (is_given or span.extent.constant > MOST_LINES):
            return self.label.depth
        grain = PANEL if self.label.instruction == "wgmma" else DEPTHS[self.label.instruction] // 2
        return -(-max(span.extent.constant, 1) // grain) * grain

    def _nest(self, layout: Layout, loops: Mapping[str, str], label: Tensorize, body: Node) -> Node:
        """The loops of `layout` around `body`, in place of the `loops` of the row, of the column, or of both."""
        extents = counts(label.rows, label.columns, label.row_warps, label.column_warps)
        values: dict[str, Values] = {}
        names: dict[str, str] = {}
        for side, name in loops.items():
            count, below = counted(self.state, self.state.loop(name), from_first=True), 1
            for digit in _DIGITS[side]:
                dim = f"{side}.{digit}"
                values[dim], names[dim] = subindex(count, below, extents[dim]), f"{name.removesuffix('.point')}.{digit}"
                below *= extents[dim]
        first = len(self.made)
        for binding, dims in layout:
            name = fresh("*".join(names[dim] for dim in dims), {*self.state.loops, *(loop.name for loop in self.made)})
            self.made.append(Loop(name, tuple(values[dim] for dim in dims), body, binding, vector=binding is None))
        return nest(self.made[first:], body)


def _padded(state: State, loop: str, grain: int) -> int:
    (span,) = loop_spans(state, state.loop(loop))
    if not span.extent.is_constant or any(span.first.calls()):
        raise IllegalSchedule(f"needs a constant extent for {loop}, which has {span.extent}", detail="Tile it first.")
    return -(-max(span.extent.constant, 1) // grain) * grain
