"""Write a large array past the caches, where a loop only stores to it.

    vector for j: y[j] = f(x[j])      ->      for each strip of the loop, which ends where a cache line of y does
                                                vector for j in the strip: strip[j - start] = f(x[j])
                                                copy the strip to y, with stores that fetch nothing

An ordinary store first loads the line that it goes to, so a copy moves three bytes for every two that it has to.
The loop's iterations are independent, and nothing else in its nest touches the array, so no value can change.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from polysched.lower.addresses import Memory
from polysched.lower.cpu.nodes import Vectors, bodies_in, loops_in, map_loops, may_fault
from polysched.lower.cpu.polls import Strips
from polysched.lower.cpu.vectors import needs_fence
from polysched.lower.ir import For, Node, Run
from polysched.lower.walk import branch
from polysched.model.arrays import Array
from polysched.model.expressions import Element
from polysched.model.index import ONE, TRUE, Index, all_of, at_least, index
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign, accesses_of

# A smaller array may still be in the last cache when it is next read.
LEAST_BYTES = 32 << 20
# A shorter row has too many lines that it fills only in part.
STRIP_BYTES, LEAST_ROW_BYTES = 512, 1024


@dataclass(frozen=True, kw_only=True)
class Streams(Vectors):
    """Each strip starts at the iteration `start`, runs the `buffered` body into `strip`, and goes to `destination`."""

    start: str
    strip: Array
    buffered: tuple[Node, ...]
    destination: Element


def stream_stores(nodes: Iterable[Node], memory: Memory, ranges: Ranges) -> tuple[Node, ...]:
    def in_nest(nest: For) -> Sequence[Node]:
        accesses = [access for body in bodies_in([nest]) for access in accesses_of(body)]
        read = {memory.arrays[access.array].storage for access in accesses if not access.writes}

        def visit(loop: For) -> Sequence[Node]:
            if loops_in(loop.body) and not isinstance(loop, Strips):
                return [replace(loop, body=map_loops(loop.body, visit))]
            match loop.body:
                case (Run((Assign() as store,)),) if memory.arrays[store.target.array].storage not in read:
                    return _versions(loop, store, memory, ranges)
            return [loop]

        return visit(nest)

    return map_loops(nodes, in_nest)


def _versions(loop: For, store: Assign, memory: Memory, ranges: Ranges) -> Sequence[Node]:
    target, (address,) = store.target, store.target.subscripts
    array, itemsize = memory.arrays[target.array], target.dtype.itemsize
    if (
        type(loop) is not Vectors
        or loop.step != 1
        or needs_fence(loop)
        or may_fault([loop])
        or target.dtype.kind == "c"
    ):
        return [loop]
    if array.scope != "global" or target.guard != TRUE or not isinstance(address, Index):
        return [loop]
    longest = min(ranges.interval(span)[1] for span in loop.spans) + 1
    if address.slope(loop.variable) != ONE or longest * itemsize < LEAST_ROW_BYTES:
        return [loop]
    is_large = ranges.simplify(at_least(array.size, LEAST_BYTES // itemsize))
    is_long = TRUE if array.size.is_constant else at_least(loop.last - loop.first + 1, LEAST_ROW_BYTES // itemsize)
    if is_large.is_constant and not is_large.constant:
        return [loop]

    start, strip = (
        memory.variable("start"),
        memory.registers(f"{array.name}.strip", target.dtype, [STRIP_BYTES // itemsize]),
    )
    own = Element(target.dtype, strip.name, (index(loop.variable) - index(start),))
    streams = Streams(
        loop.variable, loop.first, loop.last, 1, loop.body, start=start, strip=strip,
        buffered=(Run((Assign(own, store.value),)),),
        destination=replace(target, subscripts=(address.substitute({loop.variable: index(start)}),)),
    )  # fmt: skip
    return branch(all_of(is_large, is_long), [streams], [loop])
