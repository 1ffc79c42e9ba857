"""Put into long loops the points at which a call can stop, as for Ctrl-C.

Work is counted in operations. Code that takes at most a `QUANTUM` of them, whatever the sizes, is left as it is. A
longer loop tells its thread's meter what each iteration does, which costs a subtraction. If an iteration is too short
for that to be free, the loop runs in strips, and each strip stays the plain loop that the compiler knows:

    for (t = 0; t < T; ++t)          for each strip of up to 65,536 values of t
      s = sin(s)               ->      poll(36 * its length)
                                       for (t in the strip) s = sin(s)

A quick pass along a row of an array is not cut, since to start a strip costs as much as a short row does. It is counted
before it starts, and takes no longer than one of NumPy's operations.

A poll that says to stop leaves all loops, so that no statement reads what a skipped one would have written.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import inf

from polysched.lower.cpu.nodes import Threads, Vectors, bodies_in, descendants, expressions_in
from polysched.lower.ir import Comment, For, If, Let, Node, Poll
from polysched.model.expressions import Apply, Expression
from polysched.model.index import Index, index, maximum
from polysched.model.ranges import Ranges
from polysched.model.statements import elements

# Under half a second even if each operation misses the cache, and far longer than a look at the clock.
QUANTUM = 1 << 22
# Beside an iteration of so many operations, a poll is free.
_LEAST_POLLED = 1 << 12
# What an operation counts as, unless it takes only an instruction or two. A quick pass does less for each element.
_SLOW = 32
_QUICK = frozenset({
    "absolute", "add", "bitwise_and", "bitwise_or", "bitwise_xor", "cast", "divide", "equal", "greater",
    "greater_equal", "invert", "left_shift", "less", "less_equal", "logical_and", "logical_not", "logical_or",
    "maximum", "minimum", "multiply", "negative", "not_equal", "right_shift", "square", "subtract", "where",
    "complex", "conjugate", "imag", "real", "scalar_multiply", "view",
})  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Strips(For):
    """The loop `whole`, run `length` iterations at a time, with a poll before each strip. An iteration does `work`."""

    whole: For
    length: int
    work: int


def insert_polls(nodes: Iterable[Node], ranges: Ranges) -> tuple[Node, ...]:
    return _sequence(nodes, ranges, is_nested=False)[0]


def has_polls(nodes: Iterable[Node]) -> bool:
    return any(isinstance(node, Poll | Strips) for node in descendants(nodes))


def _sequence(nodes: Iterable[Node], ranges: Ranges, is_nested: bool) -> tuple[tuple[Node, ...], int]:
    """The nodes with their polls, and a bound on the work that those do not count, which is at most a quantum."""
    found: list[Node] = []
    uncounted = 0
    for node in nodes:
        if isinstance(node, Let):
            ranges = ranges.defining(node.variable, node.value)
        polled, work = _node(node, ranges, is_nested)
        if uncounted + work > QUANTUM:
            found.append(Poll(index(uncounted)))
            uncounted = 0
        found += polled
        uncounted += work
    return tuple(found), uncounted


def _node(node: Node, ranges: Ranges, is_nested: bool) -> tuple[list[Node], int]:
    if isinstance(node, If):
        then, first = _sequence(node.then, ranges, is_nested)
        otherwise, second = _sequence(node.otherwise, ranges, is_nested)
        return [If(node.condition, then, otherwise)], max(first, second)
    if isinstance(node, For):
        return _loop(node, ranges, is_nested)
    return [node], min(sum(map(_cost, expressions_in([node]))), QUANTUM)


def _loop(loop: For, ranges: Ranges, is_nested: bool) -> tuple[list[Node], int]:
    body, inside = _sequence(loop.body, ranges.between(loop.variable, loop.first, loop.last), is_nested=True)
    each = inside + 1
    work = _most_trips(loop, ranges) * each
    is_plain = not has_polls(body)
    polled = replace(loop, body=_counting(each, body))
    if is_plain and work <= QUANTUM:
        # To wake threads and wait for them may take any time.
        return [loop], QUANTUM if isinstance(loop, Threads) else int(work)
    if isinstance(loop, Threads):
        return [polled, Poll(index(QUANTUM))], 0  # The second passes on the threads' stop.
    # OpenMP lets nothing leave a loop in vectors, however long its body is.
    if not is_plain or (each >= _LEAST_POLLED and not isinstance(loop, Vectors)) or loop.may_leave:
        return [polled], 0
    if is_nested and each < _SLOW and _runs_along_a_row(loop):
        return [Poll(maximum(loop.last - loop.first + 1, index(0)) * each), loop], 0
    # A power of two, so that only the last strip has iterations that fill no vector.
    length = 1 << (QUANTUM // each).bit_length() - 1
    return [Strips(loop.variable, loop.first, loop.last, loop.step, body, whole=loop, length=length, work=each)], 0


def _counting(work: int, body: tuple[Node, ...]) -> tuple[Node, ...]:
    first = next((node for node in body if not isinstance(node, Comment)), None)
    if isinstance(first, Poll):
        return Poll(first.work + work), *(node for node in body if node is not first)
    return Poll(index(work)), *body


def _cost(node: Expression) -> int:
    return _SLOW if isinstance(node, Apply) and node.operation not in _QUICK else 1


def _most_trips(loop: For, ranges: Ranges) -> float:
    longest = min(ranges.interval(span)[1] for span in loop.spans)
    return inf if longest == inf else max(longest // loop.step + 1, 0)


def _runs_along_a_row(loop: For) -> bool:
    """Whether each iteration touches a new element, so that the size of an array bounds their number."""
    addresses = [element.subscripts[0] for element in elements(bodies_in(loop.body))]
    slopes = [address.slope(loop.variable) for address in addresses if isinstance(address, Index)]
    return any(slope not in (None, index(0)) for slope in slopes)
