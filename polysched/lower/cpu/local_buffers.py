"""Give a temporary whose values live for one iteration only the room that this iteration uses.

    for i                               for i
      for j: t[i, j] = f(x[i, j])         declare t[N]
      for j: y[i, j] = t[i, j] + 1  ->    for j: t[j] = f(x[i, j])
                                          for j: y[i, j] = t[j] + 1

The buffer's scope is the loops around all of its accesses that carry no flow dependence on it. Each thread, and each
lane of a vector, then has its own.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from polysched.analysis.liveness import private_loops, users
from polysched.lower.addresses import contracted
from polysched.lower.cpu.loop_nest import LocalBuffer, LoopNest
from polysched.lower.cpu.nodes import arrays_in
from polysched.lower.ir import Comment, Declare, For, If, Node
from polysched.lower.lowered import Work
from polysched.model.affine import to_sizes
from polysched.model.expressions import Expression
from polysched.model.index import Index, equal
from polysched.model.statements import accesses_of, with_elements
from polysched.polyhedra.context import if_possible


def contract_temporaries(nest: LoopNest) -> LoopNest:
    """Drop each axis of a temporary of which an iteration of its scope uses one position."""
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
        if kept and (len(kept) == len(array.shape) or not scope):
            continue
        buffer, change = contracted(array, kept)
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


def _has_one_position(works: Iterable[Work], name: str, axis: int, fixed: set[str]) -> bool:
    """Whether one expression of the `fixed` variables is the subscript along `axis`, wherever the array is accessed."""
    accesses = ((access, work) for work in works for access in accesses_of(work.bodies[0]) if access.array == name)
    uses = {(access.element.subscripts[axis], work): None for access, work in accesses if access.element}

    def is_same(position: Index, other: Index | Expression, work: Work) -> bool:
        if other == position or not (isinstance(other, Index) and other.is_affine and position.is_affine):
            return other == position
        return work.where.is_subset(to_sizes(equal(position, other)))

    candidates = dict.fromkeys(x for x, _ in uses if isinstance(x, Index) and x.variables <= fixed)
    return any(all(is_same(position, other, work) for other, work in uses) for position in candidates)
