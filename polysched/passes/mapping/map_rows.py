"""Map a nest that works row by row onto blocks, threads and vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from polysched.analysis.alignment import row_start
from polysched.analysis.spans import at_place, loop_spans
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.index import Index
from polysched.model.state import State
from polysched.model.tree import VIRTUAL, Loop, Node, Values, loops, nest, transform
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import swapped
from polysched.passes.grid import Factors, Subloop, factors_of, subloops
from polysched.passes.loops.merge import as_one_loop, one_dimensional
from polysched.passes.loops.reorder import reorder
from polysched.passes.loops.split import counted
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    if len(at.inside) > 1:
        thread = [at.pick(4, 1, 2), at.pick(32, 1, 2, 4)]
        step = [1, at.pick(1, 2, 4)]
        block = [thread[0], thread[1] * step[1] * at.pick(1, 2)]
        yield at.offer(at.name, block=block, thread=thread, step=step)


@declare(
    _offers,
    makes={"block": "i.block", "rows": "i.vthread, i.thread, i.step", "columns": "j.pass, j.vthread, j.thread, j.step"},
)
def map_rows(
    state: State,
    *rows: str,
    block: Sequence[int],
    thread: Sequence[int],
    step: Sequence[int],
    fast: str = "columns",
    align: str | None = None,
    columns: Mapping[str, int] | None = None,
) -> Outcome:
    """Give each row to a team of threads, which share out every innermost loop under it: the row's columns.

        for i                       for i.block, on block.x
          s[i] = 0                    for i.vthread, then i.thread on thread.y, then i.step
          mark Reduce(s)    ->          s[i] = 0
            for j: S                    mark Reduce(s)
                                          for j.pass, then j.vthread, then j.thread on thread.x, then j.step: S

    The factors are pairs, for rows and for columns, as in `map_elementwise`. Columns beyond a block's take further
    passes, and loops of one iteration are left out. The `fast` axis, "columns" or "rows", gets `thread.x` and the
    vector. Of several nested `rows`, all but the last go to blocks. With the name of an array to `align`, each row's
    columns are counted from the start of the vector that holds its first element.

    `columns` names the loops to share out, which may then hold loops of their own, as the columns of a product do. It
    gives each the run that a thread takes, in place of `step`. A thread's rows are then all virtual threads, so that
    each value of an operand serves them together. Legal if the loops carry only marked reductions.
    """
    factors = factors_of(block, thread, step)
    if len(factors) != 2 or fast not in ("columns", "rows"):
        raise ArgumentError('map_rows takes factors for rows and for columns, and fast="columns" or fast="rows"')
    *outer, row = arguments.names(rows, "the rows")
    state = one_dimensional(reorder(state, *rows), row)[0]
    top = arguments.perfect_nest(state, rows, 1)[-1]
    if any(not loop.is_serial or len(loop.dims) > 1 for loop in loops(top)):
        raise IllegalSchedule(f"needs a nest with no bound or merged loop, unlike {row}")
    runs = {} if columns is None else _runs(state, top, columns, factors[1]["step"])
    taken = set(state.loops)
    roles: dict[str, list[str]] = {"rows": [], "columns": []}

    def cut(loop: Loop, body: Node, sizes: Factors, is_row: bool) -> Node:
        is_fast = is_row == (fast == "rows")
        counts, extent = counted(state, loop, from_first=True), loop_spans(state, loop)[0].extent
        if align is not None and not is_row:
            counts, extent = _aligned(state, loop, counts, align, sizes["step"]), extent + sizes["step"] - 1
        step = Subloop("step", sizes["step"], vector=is_fast, unroll=not is_fast)
        parts = [
            Subloop("step", sizes["step"], VIRTUAL) if runs and not is_fast else step,
            Subloop("thread", sizes["thread"], "thread.x" if is_fast else "thread.y"),
            Subloop("vthread", sizes["vthread"], VIRTUAL),
        ]
        at_once = prod(sizes.values())
        if is_row:
            parts.append(Subloop("block"))
        elif at_once == 1 or not extent.is_constant or extent.constant > at_once:
            parts.append(Subloop("pass"))
        made = subloops(loop.name, counts, parts, taken)
        roles["rows" if is_row else "columns"] += [loop.name for loop in made]
        return nest(made, body)

    def cut_columns(node: Node) -> Node:
        if isinstance(node, Loop) and node.name in runs:
            virtual = factors[1]["vthread"] * factors[1]["step"] // runs[node.name]
            return cut(node, node.child, {**factors[1], "step": runs[node.name], "vthread": virtual}, False)
        if isinstance(node, Loop) and not runs and not node.child.contents.loops:
            return cut(node, node.child, factors[1], False)
        return node

    mapped = cut(top, transform(top.child, cut_columns), factors[0], True)
    assert isinstance(mapped, Loop)
    state, name = as_one_loop(swapped(state, top, mapped), [*outer, mapped.name])
    state = swapped(state, state.loop(name), replace(state.loop(name), binding="block.x"))
    return Outcome(state, {"block": [name], "rows": roles["rows"][1:], "columns": roles["columns"]})


def _runs(state: State, row: Loop, columns: Mapping[str, int], step: int) -> dict[str, int]:
    """For each named loop of columns, the neighbouring ones that a thread takes."""
    runs = {
        name: arguments.whole(run, "a run", 1) for name, run in arguments.by_loop(state, columns, "columns").items()
    }
    for name, run in runs.items():
        if name not in row.child.contents.loops:
            raise IllegalSchedule(f"needs the columns {name} inside the rows {row.name}")
        if step % run:
            raise ArgumentError(f"a step of {step} is no multiple of the run of {run} along {name}", argument="columns")
    return runs


def _aligned(state: State, loop: Loop, counts: Values, array: str, width: int) -> Values:
    """All the loops over columns count alike, so that a thread keeps its elements from one to the next."""
    row = state.places_under(loop)[0].loops_above(loop)[-1]
    innermost = (other for other in loops(row) if not other.child.contents.loops)
    starts = (row_start(state, other, state.array(array).name) for other in innermost)
    if (start := next((start for start in starts if start is not None), None)) is None:
        raise IllegalSchedule(f"needs rows of {array} that are contiguous, and a constant distance apart", array=array)
    offset = Index(tuple((atom, n % width) for atom, n in start.terms if n % width), start.constant) % width
    return {
        place.leaf.statement: counts[place.leaf.statement].add(at_place(offset, place, state))
        for place in state.places_under(loop)
    }
