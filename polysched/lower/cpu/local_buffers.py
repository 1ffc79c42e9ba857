"""Give a temporary whose values live for one iteration only the room that this iteration uses.

    for i                               for i
      for j: t[i, j] = f(x[i, j])         declare t[N]
      for j: y[i, j] = t[i, j] + 1  ->    for j: t[j] = f(x[i, j])
                                          for j: y[i, j] = t[j] + 1

The buffer's scope is the loops around all of its accesses that carry no flow dependence on it. Each thread, and each
lane of a vector, then has its own. Where an iteration uses a tile of the array, the buffer is that tile, laid out along
the innermost loops.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from polysched.analysis.liveness import private_loops, users
from polysched.analysis.spans import Span, constant_span, keeping
from polysched.lower.addresses import contracted
from polysched.lower.cpu.loop_nest import LocalBuffer, LoopNest
from polysched.lower.cpu.nodes import arrays_in
from polysched.lower.ir import Comment, Declare, For, If, Node
from polysched.lower.lowered import Work
from polysched.model.affine import to_set, to_sizes
from polysched.model.arrays import Array, dense_strides
from polysched.model.expressions import Element, Expression
from polysched.model.index import Index, equal, index
from polysched.model.statements import accesses_of, with_elements
from polysched.polyhedra.context import if_possible
from polysched.polyhedra.sets import union


def contract_temporaries(nest: LoopNest) -> LoopNest:
    """Drop each axis of a temporary of which an iteration of its scope uses one position, and shorten the others."""
    state, works, exits, buffers = nest.state, dict(nest.works), dict(nest.exits), dict(nest.buffers)
    for name, array in state.arrays.items():
        places = [place for place in users(state, name) if place in works]
        if array.role != "temporary" or not places:
            continue
        scope: tuple[str, ...] = ()
        with if_possible():
            scope = nest.scope(name, private_loops(state, name))
        uses, fixed = [works[place] for place in places], {*scope, *state.sizes.names}
        kept = [axis for axis in range(len(array.shape)) if not _has_one_position(uses, name, axis, fixed)]
        windows = _windows(uses, array, kept, fixed) if scope else {}
        if kept and not windows and (len(kept) == len(array.shape) or not scope):
            continue
        buffer, change = contracted(array, kept)
        if windows:
            innermost = {works[place]: nest.variables[place.loops[-1]][-1] for place in places}
            buffer, change = _as_tile(array, kept, windows, innermost)
        elif len(kept) > 1 and buffer.size.is_constant and all(place.loops[-1].unroll for place in places):
            # With those loops written out, one around them runs in vectors.
            rolled = ([loop for loop in place.loops if not loop.unroll] or place.loops for place in places)
            innermost = {work: nest.variables[loops[-1]][-1] for work, loops in zip(uses, rolled, strict=True)}
            buffer, change = _as_tile(array, kept, windows, innermost)
        comments = (Comment(f"Each iteration of {scope[-1]} has its own {name}."),) if kept else ()
        buffers[name] = LocalBuffer(replace(buffer, scope="register"), scope, comments)
        for place, work in zip(places, uses, strict=True):
            works[place] = replace(work, bodies=(with_elements(work.bodies[0], change),))
        for loop, work in exits.items():
            exits[loop] = replace(work, bodies=(with_elements(work.bodies[0], change),))
    return replace(nest, works=works, exits=exits, buffers=buffers)


def split_scopes(nodes: Sequence[Node], buffers: Mapping[str, LocalBuffer]) -> set[tuple[str, str]]:
    """Each buffer and loop of its scope of which isl has written one iteration in several places.

    It does so when it moves `if j == last:` behind the loop. No one declaration then reaches all of the accesses.
    """

    def parts(nodes: Iterable[Node], name: str, variable: str) -> Iterator[Node]:
        for node in (node for node in nodes if name in arrays_in([node])):
            if isinstance(node, If):
                yield from parts((*node.then, *node.otherwise), name, variable)
            elif isinstance(node, For) and node.variable != variable:
                yield from parts(node.body, name, variable)
            else:
                yield node

    def is_split(name: str, variable: str) -> bool:
        found = list(parts(nodes, name, variable))
        return len(found) > 1 and any(isinstance(part, For) for part in found)

    return {(name, x) for name, buffer in buffers.items() for x in buffer.scope if is_split(name, x)}


def declare_buffers(nodes: Sequence[Node], buffers: Mapping[str, LocalBuffer]) -> tuple[Node, ...]:
    """`nodes` with each buffer declared in the innermost loop of its scope."""
    here: set[str] = set()

    def visit(node: Node) -> Node:
        if isinstance(node, If):
            return replace(node, then=tuple(map(visit, node.then)), otherwise=tuple(map(visit, node.otherwise)))
        used = arrays_in([node]) & buffers.keys()
        inside = {x: buffers[x] for x in used if isinstance(node, For) and node.variable in buffers[x].scope}
        here.update(used - inside.keys())
        return replace(node, body=declare_buffers(node.body, inside)) if isinstance(node, For) and inside else node

    body = tuple(map(visit, nodes))
    declarations: list[Node] = []
    for name in sorted(here):
        declarations += [*buffers[name].comments, Declare(buffers[name].array)]
    return *declarations, *body


def _uses(works: Iterable[Work], name: str, axis: int) -> list[tuple[Index | Expression, Work]]:
    """Each subscript of the array along `axis`, and the work that has it."""
    accesses = ((access, work) for work in works for access in accesses_of(work.bodies[0]) if access.array == name)
    return list({(access.element.subscripts[axis], work): None for access, work in accesses if access.element})


def _windows(works: Sequence[Work], array: Array, axes: Iterable[int], fixed: set[str]) -> dict[int, Span]:
    """Along those axes that have one, the short run of positions that goes with any values of the `fixed` variables."""
    found = {}
    for axis in axes:
        uses, extent = _uses(works, array.name, axis), array.shape[axis]
        positions = [(x, work) for x, work in uses if isinstance(x, Index) and x.is_affine]
        if len(positions) < len(uses):
            continue
        with if_possible():
            values = (to_set(equal(index("@"), x), None, ["@"]).intersect_params(work.where) for x, work in positions)
            span = constant_span(union(keeping(some, fixed) for some in values).coalesce())
            if span and span.stride == 1 and (not extent.is_constant or span.extent.constant < extent.constant):
                found[axis] = span
    return found


def _as_tile(
    array: Array, axes: Sequence[int], windows: Mapping[int, Span], innermost: Mapping[Work, str]
) -> tuple[Array, Callable[[Element], Element]]:
    """As `contracted`, for a tile. Its fastest axis is the one that most of the `innermost` loops move along."""

    def votes(axis: int) -> int:
        uses = _uses(innermost, array.name, axis)
        return sum(isinstance(x, Index) and innermost[work] in x.variables for x, work in uses)

    shape = tuple(windows[axis].extent if axis in windows else array.shape[axis] for axis in axes)
    order = [axes.index(axis) for axis in sorted((x for x in array.memory_order if x in axes), key=votes)]

    def change(element: Element) -> Element:
        if element.array != array.name:
            return element
        own = ((axis, element.subscripts[axis]) for axis in axes)
        moved = (windows[axis].position(x) if axis in windows and isinstance(x, Index) else x for axis, x in own)
        return replace(element, subscripts=tuple(moved))

    return replace(array, shape=shape, strides=dense_strides(shape, order)), change


def _has_one_position(works: Iterable[Work], name: str, axis: int, fixed: set[str]) -> bool:
    """Whether one expression of the `fixed` variables is the subscript along `axis`, wherever the array is accessed."""
    uses = _uses(works, name, axis)

    def is_same(position: Index, other: Index | Expression, work: Work) -> bool:
        if other == position or not (isinstance(other, Index) and other.is_affine and position.is_affine):
            return other == position
        return work.where.is_subset(to_sizes(equal(position, other)))

    candidates = dict.fromkeys(x for x, _ in uses if isinstance(x, Index) and x.variables <= fixed)
    return any(all(is_same(position, other, work) for other, work in uses) for position in candidates)
