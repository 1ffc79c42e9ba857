"""Temporaries that live for one iteration, and so need no more room than that iteration uses."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from polysched.analysis.dependences import edges, occurs
from polysched.lower.cpu.nest import Loops
from polysched.lower.cpu.nodes import arrays_in
from polysched.lower.ir import Declare, For, If, Node
from polysched.lower.lowered import Work
from polysched.model.affine import to_sizes
from polysched.model.arrays import Array, dense_strides
from polysched.model.expressions import Element, Expression, rewrite
from polysched.model.index import Index, equal
from polysched.model.statements import accesses_of, mapped
from polysched.model.tree import Loop, Place
from polysched.polyhedra.context import if_possible
from polysched.polyhedra.sets import differing

# An array, and the variable of a loop that does not hold all of its accesses in one body.
Torn = tuple[str, str]


@dataclass(frozen=True)
class Local:
    """No value of `array` outlives an iteration of the loops with these `variables`, outermost first."""

    array: Array
    variables: tuple[str, ...]

    def avoiding(self, avoided: Collection[Torn]) -> "Local":
        outer = takewhile(lambda variable: (self.array.name, variable) not in avoided, self.variables)
        return Local(self.array, tuple(outer))


def localize(loops: Loops, avoided: Collection[Torn]) -> dict[str, Local]:
    """Drop each axis of a temporary that such an iteration uses only one position of. Changes `loops.works`."""
    state, found = loops.state, {}
    users: dict[str, list[Place]] = {}
    for place, work in loops.works.items():
        for name in dict.fromkeys(access.array for access in accesses_of(work.bodies[0])):
            users.setdefault(name, []).append(place)
    for name, places in users.items():
        if (array := state.arrays[name]).role != "temporary":
            continue
        variables = Local(array, tuple(loops.of(_private_loops(loops, name, places)))).avoiding(avoided).variables
        works, fixed = [loops.works[place] for place in places], {*variables, *state.sizes.names}
        kept = [axis for axis in range(len(array.shape)) if not _has_one_position(works, name, axis, fixed)]
        if kept and (len(kept) == len(array.shape) or not variables):
            continue
        shape = tuple(array.shape[axis] for axis in kept)
        strides = dense_strides(shape, [kept.index(axis) for axis in array.memory_order if axis in kept])
        found[name] = Local(replace(array, shape=shape, strides=strides, scope="register"), variables)

        def change(node: Expression, name: str = name, kept: list[int] = kept) -> Expression:
            if not isinstance(node, Element) or node.array != name:
                return node
            return Element(node.dtype, name, tuple(node.subscripts[axis] for axis in kept), node.guard)

        for place in places:
            work = loops.works[place]
            loops.works[place] = replace(work, bodies=(mapped(work.bodies[0], lambda root: rewrite(root, change)),))
    return found


def torn(nodes: Sequence[Node], found: Mapping[str, Local]) -> set[Torn]:
    """Where isl has written one iteration in several places, as when it moves `if j == last:` behind the loop."""

    def homes(nodes: Iterable[Node], name: str, variable: str) -> Iterator[Node]:
        for node in (node for node in nodes if name in arrays_in([node])):
            if isinstance(node, If):
                yield from homes((*node.then, *node.otherwise), name, variable)
            elif isinstance(node, For) and node.variable != variable:
                yield from homes(node.body, name, variable)
            else:
                yield node

    def is_torn(name: str, variable: str) -> bool:
        parts = list(homes(nodes, name, variable))
        return len(parts) > 1 and any(isinstance(part, For) for part in parts)

    return {(name, x) for name, local in found.items() for x in local.variables if is_torn(name, x)}


def declared(nodes: Sequence[Node], found: Mapping[str, Local]) -> tuple[Node, ...]:
    """`nodes` with each local declared in the innermost of its loops, so that threads and lanes have their own."""
    here: set[str] = set()

    def visit(node: Node) -> Node:
        if isinstance(node, If):
            return replace(node, then=tuple(map(visit, node.then)), otherwise=tuple(map(visit, node.otherwise)))
        used = arrays_in([node]) & found.keys()
        inside = {
            name: found[name] for name in used if isinstance(node, For) and node.variable in found[name].variables
        }
        here.update(used - inside.keys())
        return replace(node, body=declared(node.body, inside)) if isinstance(node, For) and inside else node

    body = tuple(map(visit, nodes))
    return (*(Declare(found[name].array) for name in sorted(here)), *body)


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


def _private_loops(loops: Loops, name: str, places: list[Place]) -> list[Loop]:
    common = [loop for loop in places[0].loops if all(loop in place.loops for place in places)]
    with if_possible():
        flows = [edge for edge in edges(loops.state, places, name) if edge.dependence.kind == "flow"] if common else []
        for depth, loop in enumerate(common):
            crossing = (pairs for edge in flows for pairs in differing(edge.relation, edge.values(loop)))
            if any(occurs(loops.state, pairs) for pairs in crossing):
                return common[:depth]
        return common
    return []
