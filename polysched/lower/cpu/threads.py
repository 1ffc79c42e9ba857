"""Give the outermost loop that is bound to blocks to threads, together with the bound loops directly inside it.

    for i bound to block.x            threads for task
      for j bound to block.y    ->      i, j = divmod(task, N)

The verifier has shown that a bound loop carries no dependence.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import inf

from polysched.lower.addresses import Memory
from polysched.lower.cpu.loop_nest import LoopNest
from polysched.lower.cpu.nodes import Threads, bodies_in, descendants, loops_in, map_loops, recast
from polysched.lower.cpu.proofs import within
from polysched.lower.ir import Declare, For, If, Let, Node
from polysched.lower.walk import branch
from polysched.model.index import TRUE, ZERO, Index, all_of, delinearize, index, maximum, minimum, product, total
from polysched.model.ranges import Ranges
from polysched.model.statements import accesses_of

# Where data decides how long an iteration takes, threads take the loop in so many runs, one after another.
RUNS = 256
LEAST_LARGE_PANEL = 1 << 15


def thread_loops(nodes: Iterable[Node], nest: LoopNest) -> tuple[Node, ...]:
    large_panels = {name for name, x in nest.buffers.items() if x.side and x.array.bytes > LEAST_LARGE_PANEL}

    def visit(loop: For) -> list[Node]:
        if not nest.loops[loop.variable].binding:
            return [replace(loop, body=map_loops(loop.body, visit))]
        uneven = any(loop.variable in (x.last - x.first).variables and not _is_short(x) for x in loops_in(loop.body))
        # So long an iteration repays asking for it, and a core that is shared or slower then takes fewer.
        uneven |= any(isinstance(x, Declare) and x.array.name in large_panels for x in descendants(loop.body))
        if any(inner.may_leave for inner in loops_in(loop.body)):
            return [replace(recast(loop, Threads), uneven=True, runs=RUNS)]
        most = _most_accesses([loop], set())
        return [
            replace(recast(loop, Threads), uneven=uneven, accesses=None if most is None or most.is_constant else most)
        ]

    return map_loops(nodes, visit)


def collapse_threads(nodes: Iterable[Node], nest: LoopNest, memory: Memory) -> tuple[Node, ...]:
    """An inner loop whose bounds move with an outer one counts through all the values that it may take."""

    def visit(loop: For) -> list[Node]:
        if not isinstance(loop, Threads):
            return [replace(loop, body=map_loops(loop.body, visit))]
        boxes, tests, body = [For(loop.variable, loop.first, loop.last, loop.step, ())], list[Index](), loop.body
        ranges = nest.state.sizes.ranges.between(loop.variable, loop.first, loop.last)
        while loop.step == 1 and (found := _bound_loop_in(body, nest)):
            inner, guard = found
            if (side := _side(inner, {x.variable for x in boxes}, ranges)) is None:
                break
            tests.append(guard)
            boxes.append(side)
            tests += [within(inner)] * ((side.first, side.last) != (inner.first, inner.last))
            body, ranges = inner.body, ranges.between(side.variable, side.first, side.last)
        if len(boxes) == 1:
            return [loop]
        task, extents = memory.variable("task"), [x.last - x.first + 1 for x in boxes]
        values = [
            Let(x.variable, x.first + n) for x, n in zip(boxes, delinearize(index(task), extents[1:]), strict=True)
        ]
        tasks = replace(loop, variable=task, first=ZERO, last=product(extents) - 1)
        tasks = replace(
            tasks, body=(*values, *branch(all_of(*tests), body)), collapsed=tuple(x.variable for x in boxes)
        )
        return [*branch(all_of(*(x.has_iterations for x in boxes)), [tasks])]

    return map_loops(nodes, visit)


def _bound_loop_in(body: Sequence[Node], nest: LoopNest) -> tuple[For, Index] | None:
    """The bound loop that is all of `body`, and the condition under which it runs."""
    guard = TRUE
    while len(body) == 1 and isinstance(body[0], If) and not body[0].otherwise:
        guard, body = all_of(guard, body[0].condition), body[0].then
    if len(body) != 1 or type(inner := body[0]) is not For or inner.step != 1:
        return None
    return (inner, guard) if inner.variable in nest.loops and nest.loops[inner.variable].binding else None


def _side(loop: For, outer: set[str], ranges: Ranges) -> For | None:
    """The loop between those of its bounds that do not depend on the `outer` variables, or else between constants."""
    starts, ends = ([x for x in bounds if outer.isdisjoint(x.variables)] for bounds in (loop.starts, loop.ends))
    low, high = ranges.interval(loop.first)[0], ranges.interval(loop.last)[1]
    starts, ends = (
        starts or [index(int(x)) for x in [low] if x != -inf],
        ends or [index(int(x)) for x in [high] if x != inf],
    )
    return For(loop.variable, maximum(*starts), minimum(*ends), 1, ()) if starts and ends else None


def _most_accesses(nodes: Iterable[Node], inside: set[str]) -> Index | None:
    """A bound that depends on no variable `inside` the threads' loop, if there is a simple one."""
    parts = []
    for node in nodes:
        if isinstance(node, For):
            trips = [span + 1 for span in node.spans if inside.isdisjoint(span.variables)]
            if not trips or (each := _most_accesses(node.body, inside | {node.variable})) is None:
                return None
            parts.append(minimum(*trips) * each)
        elif isinstance(node, If):
            if (both := _most_accesses((*node.then, *node.otherwise), inside)) is None:
                return None
            parts.append(both)
        else:
            parts += (index(len(accesses_of(body))) for body in bodies_in([node]))
    return total(parts)


def _is_short(loop: For) -> bool:
    """Whether constants bound it, as they do a tile's loop, whose length varies only at the edge."""
    return loop.first.is_constant and any(end.is_constant for end in loop.ends)
