"""How far a block of the arguments must overlap its neighbours, for a program to give its part of the whole result."""

from collections.abc import Collection, Iterator, Sequence

import islpy as isl

from polysched.analysis.chunk_edges import DEEPEST, ChunkAxis, edge_effect
from polysched.analysis.dependences import is_parallel
from polysched.analysis.spans import loop_spans
from polysched.errors import ArgumentError
from polysched.model.index import Index
from polysched.model.signature import ArrayParameter, ArrayResult, Result, Results
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, Node, children
from polysched.process.libraries import nx

Depth = int | tuple[int, int]
# For each array, the elements at its left and at its right that may be wrong in a block.
_Margins = dict[str, tuple[int, int]]

_LONG, _SHORTER = 1 << 20, 1 << 14


def halo(state: State, arguments: Sequence[str], axes: Sequence[int] | None) -> dict[int, Depth]:
    """The depth along each of `axes`, when the `arguments` are cut alike and all others are given whole."""
    alike = cut_arguments(state, arguments)
    shape = state.arrays[alike[0]].shape
    axes = range(len(shape)) if axes is None else axes
    if not isinstance(axes, Sequence) or not all(type(n) is int and -len(shape) <= n < len(shape) for n in axes):
        raise ArgumentError(f"axes must list axes of {state.arrays[alike[0]]}, not {axes!r}", argument="axes")
    cuts = (_cut(state, alike, axis % len(shape)) for axis in axes)
    return {cut.axis: _depth(cut, alike[0]) for cut in cuts}


def cut_arguments(state: State, arguments: Sequence[str]) -> list[str]:
    """The arrays of the named `arguments`. With none named, the first array and all of its shape."""
    known = {p.name: p.array for p in state.signature.parameters if type(p) is ArrayParameter}
    if not known or not all(isinstance(name, str) and name in known for name in arguments):
        raise ArgumentError(f"halo takes names of array arguments, which are {', '.join(known) or 'none'}")
    names = [known[name] for name in arguments or known]
    shape = state.arrays[names[0]].shape
    alike = [name for name in names if state.arrays[name].shape == shape]
    if arguments and alike != names:
        raise ArgumentError(f"the arguments that are cut must have one shape, unlike {', '.join(arguments)}")
    return alike


def _cut(state: State, arguments: Collection[str], axis: int) -> ChunkAxis:
    """An axis of a temporary or a result stands for the cut one if some statement runs along both with one iterator."""
    graph: nx.Graph[object] = nx.Graph([("cut", (name, axis)) for name in arguments])
    for statement in state.statements.values():
        for element in (access.element for access in statement.accesses if access.element):
            if element.array in arguments or state.arrays[element.array].role != "argument":
                for n, subscript in enumerate(element.subscripts):
                    moving = subscript.variables if isinstance(subscript, Index) else ()
                    # Of several iterators, as in a window, the outermost runs along the axis.
                    for name in [name for name in statement.iterators if name in moving][:1]:
                        graph.add_edge((element.array, n), f"{statement.name}.{name}")
    found = sorted(node for node in nx.node_connected_component(graph, "cut") if isinstance(node, tuple))
    long = {name for argument in arguments for extent in state.arrays[argument].shape for name in extent.variables}
    sizes = state.sizes.complete({name: _LONG if name in long else _SHORTER for name in state.sizes.symbols})
    cut = ChunkAxis(state, axis, dict(found), sizes)
    if len(cut.array_axes) < len(found):
        raise cut.refusal("the program mixes it with another axis")
    return cut


def _depth(cut: ChunkAxis, argument: str) -> Depth:
    state, margins = cut.state, _MarginPropagation(cut).margins
    written = [name for name, array in state.arrays.items() if array.role == "argument" and name in state.written]
    depths: list[Depth] = []
    shortfalls = set()
    for name in list(_returned(cut, state.signature.result)) or written:
        if cut.array_axes.get(name) != cut.axis:
            raise cut.refusal(f"{name} does not have that axis in the same place")
        shortfalls.add(short := cut.extent(argument) - cut.extent(name))
        if short and (any(margins[name]) or not 0 < short <= DEEPEST):
            raise cut.refusal(f"{name} is neither as long as {argument} nor what is left of it without its edges")
        if short % 2:
            depths.append((short // 2, short - short // 2))
        else:
            depths.append(short // 2 if short else max(margins[name]))
    if len(shortfalls) > 1:
        raise cut.refusal("the results differ in length")
    return max(depths, default=0)


def _returned(cut: ChunkAxis, result: Result) -> Iterator[str]:
    if isinstance(result, Results):
        for item in result.items:
            yield from _returned(cut, item)
    elif isinstance(result, ArrayResult):
        if result.shape is not None:
            raise cut.refusal(f"the result is a view of {result.array} and not a copy")
        yield result.array


class _MarginPropagation:
    """Follows the source's order. A serial loop repeats until its last iteration, or until no margin grows."""

    def __init__(self, cut: ChunkAxis) -> None:
        self._cut, state = cut, cut.state
        self._effects = {name: edge_effect(cut, statement) for name, statement in state.statements.items()}
        self._trips = {loop.name: self._trip_count(loop) for loop in state.loops.values()}
        self.margins: _Margins = dict.fromkeys(cut.array_axes, (0, 0))
        self._run(state.tree)

    def _trip_count(self, loop: Loop) -> int | None:
        """How often the loop's statements can pass something on to one another. None if there is no bound."""
        state = self._cut.state
        if is_parallel(state, loop):
            return 1
        for place in state.places_under(loop):
            statement, found = state.statements[place.leaf.statement], self._effects[place.leaf.statement]
            if found and found.iterator:
                position = statement.iterators.index(found.iterator)
                if any(value.involves_dims(isl.dim_type.in_, position, 1) for value in place.values([loop])):
                    raise self._cut.refusal(f"loop {loop.name} carries a dependence along it")
        extent = loop_spans(state, loop)[0].extent
        return extent.constant if extent.is_constant else None

    def _run(self, node: Node) -> None:
        if isinstance(node, Leaf) and (found := self._effects[node.statement]):
            read = [(self.margins[name][0] + left, self.margins[name][1] + right) for name, left, right in found.reads]
            lefts, rights = zip(self.margins[found.target], found.edges, *read, strict=True)
            self.margins[found.target] = max(lefts), max(rights)
            if max(self.margins[found.target]) > DEEPEST:
                raise self._cut.refusal(f"the depth for {found.target} passes {DEEPEST}, or grows with a size")
        trips, done = self._trips[node.name] if isinstance(node, Loop) else 1, 0
        while trips is None or done < trips:
            before, done = dict(self.margins), done + 1
            for child in children(node):
                self._run(child)
            if self.margins == before:
                break
