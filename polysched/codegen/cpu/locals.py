"""Temporaries that live for one iteration, and so need no more room than that iteration uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from polysched.codegen.cpu.loops import Loops
from polysched.codegen.cpu.nodes import arrays_in
from polysched.codegen.ir import Declare, For, If, Node
from polysched.model.arrays import Array, dense_strides
from polysched.model.dependences import edges, occurs
from polysched.model.expressions import Element, Expression, rewrite
from polysched.model.index import Index
from polysched.model.statements import accesses_of, mapped
from polysched.model.tree import Loop, Place
from polysched.polyhedra.sets import differing


@dataclass(frozen=True)
class Local:
    """No value of `array` outlives an iteration of the loops with these `variables`."""

    array: Array
    variables: frozenset[str]


def localize(loops: Loops) -> dict[str, Local]:
    """Drop each axis of a temporary that such an iteration uses only one position of. Changes `loops.works`."""
    state, found = loops.state, {}
    users: dict[str, list[Place]] = {}
    for place, work in loops.works.items():
        for name in dict.fromkeys(access.array for access in accesses_of(work.bodies[0])):
            users.setdefault(name, []).append(place)
    for name, places in users.items():
        if (array := state.arrays[name]).role != "temporary":
            continue
        variables = frozenset(loops.of(_private_loops(loops, name, places)))
        accesses = (access for place in places for access in accesses_of(loops.works[place].bodies[0]))
        rows = [access.element.subscripts for access in accesses if access.array == name and access.element]
        fixed = variables.union(state.sizes.names)
        kept = [
            axis
            for axis, (first, *others) in enumerate(zip(*rows, strict=True))
            if not (isinstance(first, Index) and first.variables <= fixed and all(first == other for other in others))
        ]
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


def _private_loops(loops: Loops, name: str, places: list[Place]) -> list[Loop]:
    common = [loop for loop in places[0].loops if all(loop in place.loops for place in places)]
    flows = [edge for edge in edges(loops.state, places, name) if edge.dependence.kind == "flow"] if common else []
    for depth, loop in enumerate(common):
        if any(occurs(loops.state, pairs) for edge in flows for pairs in differing(edge.relation, edge.values(loop))):
            return common[:depth]
    return common
