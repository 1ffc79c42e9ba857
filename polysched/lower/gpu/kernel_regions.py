"""Which parts of a tree are kernels, and which loops stay on the host."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from polysched.model.marks import Kernel, Pack, Pipeline, Reduce, Stage
from polysched.model.state import State
from polysched.model.tree import BLOCKS, THREADS, Loop, Mark, Node, Place, Sequence

# A kernel takes at most some five hundred arrays, and compilers slow down on long functions.
MOST_SERIAL_STATEMENTS = 100


@dataclass(frozen=True)
class KernelRegion:
    """One kernel: `nodes` in order, launched once for each iteration of the `host` loops."""

    nodes: tuple[Node, ...]
    host: tuple[Loop, ...]

    def places(self, state: State) -> list[Place]:
        return [place for node in self.nodes for place in state.places_under(node)]


def regions(node: Node, host: tuple[Loop, ...] = ()) -> Iterator[KernelRegion]:
    """The kernels under `node`, in order.

    A serial loop around blocks is on the host, since blocks cannot wait for one another. Any other loop is inside a
    kernel, which has a single block if nothing is bound to blocks. Serial neighbours share a kernel of one thread.
    """
    if isinstance(node, Sequence):
        for serial, run in groupby(node.children, _is_serial):
            if serial:
                yield from (KernelRegion(piece, host) for piece in _pieces(run))
            else:
                yield from (region for child in run for region in regions(child, host))
    elif isinstance(node, Loop) and not node.binding and not node.vector and node.contents.bindings & set(BLOCKS):
        yield from regions(node.child, (*host, node))
    elif isinstance(node, Mark) and not isinstance(node.label, Kernel | Pack | Pipeline | Stage | Reduce):
        yield from regions(node.child, host)
    else:
        yield KernelRegion((node,), host)


def _pieces(run: Iterable[Node]) -> Iterator[tuple[Node, ...]]:
    piece: list[Node] = []
    count = 0
    for node in run:
        if count >= MOST_SERIAL_STATEMENTS:
            yield tuple(piece)
            piece, count = [], 0
        piece.append(node)
        count += len(node.contents.leaves)
    yield tuple(piece)


def _is_serial(node: Node) -> bool:
    if isinstance(node, Mark) and node.label == Kernel():
        return False
    return node.contents.bindings.isdisjoint(BLOCKS + THREADS)
