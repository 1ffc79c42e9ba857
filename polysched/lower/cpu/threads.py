"""Give the outermost loop that is bound to blocks to threads. Bound loops inside it stay serial.

    for i bound to block.x            threads for i
      for j bound to block.y    ->      for j

The verifier has shown that a bound loop carries no dependence.
"""

from collections.abc import Iterable
from dataclasses import replace

from polysched.lower.cpu.loop_nest import LoopNest
from polysched.lower.cpu.nodes import Threads, bodies_in, loops_in, map_loops, recast
from polysched.lower.ir import For, If, Node
from polysched.model.index import Index, index, minimum, total
from polysched.model.statements import accesses_of

# Where data decides how long an iteration takes, threads take the loop in so many runs, one after another.
RUNS = 256


def thread_loops(nodes: Iterable[Node], nest: LoopNest) -> tuple[Node, ...]:
    def visit(loop: For) -> list[Node]:
        if not nest.loops[loop.variable].binding:
            return [replace(loop, body=map_loops(loop.body, visit))]
        uneven = any(loop.variable in (x.last - x.first).variables and not _is_short(x) for x in loops_in(loop.body))
        if any(inner.may_leave for inner in loops_in(loop.body)):
            return [replace(recast(loop, Threads), uneven=True, runs=RUNS)]
        most = _most_accesses([loop], set())
        return [
            replace(recast(loop, Threads), uneven=uneven, accesses=None if most is None or most.is_constant else most)
        ]

    return map_loops(nodes, visit)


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
