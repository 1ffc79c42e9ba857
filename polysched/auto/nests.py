"""The regions that strategies take, which are mostly nests and loops, and what they ask about any of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from polysched.analysis.chains.prospects import Prospect, prospects
from polysched.analysis.dependences import is_parallel
from polysched.auto.plan import Plan
from polysched.model.state import State
from polysched.model.statements import Access
from polysched.model.tree import Leaf, Loop, Mark, Node, chain, children, loops, parts_of, statement_names
from polysched.passes.mapping.map_elementwise import spatial_loops


@dataclass(frozen=True)
class Nest:
    """A perfect nest of `spatial` loops, which are parallel, and `serial` ones, inside the serial loops `around`."""

    around: tuple[str, ...]
    top: str
    spatial: tuple[str, ...]
    serial: tuple[str, ...]
    is_innermost: bool


def nests(state: State) -> list[Nest]:
    """Those that have no threads yet."""
    return list(nests_under(state, state.tree, ()))


def nests_under(state: State, node: Node, around: tuple[str, ...]) -> Iterator[Nest]:
    if isinstance(node, Loop):
        if node.binding:
            return
        if node.contents.bindings == {None} and (spatial := tuple(loop.name for loop in thread_loops(state, node))):
            serial = tuple(loop.name for loop in chain(node) if loop.name not in spatial)
            yield Nest(around, node.name, spatial, serial, len(loops(node)) == len(spatial))
            return
        around = (*around, node.name)
    for child in children(node):
        yield from nests_under(state, child, around)


def thread_loops(state: State, top: Loop) -> list[Loop]:
    """The spatial loops of the nest at `top`, or none if that is better left on the host.

    It is if it is serial, and would hold back further parallel loops by going inside the spatial ones.
    """
    spatial = spatial_loops(state, top)
    others = [loop for loop in chain(top)[1:] if loop not in spatial] if spatial and top not in spatial else []
    return [] if any(is_parallel(state, loop) for loop in others) else spatial


def each_nest(plan: Plan) -> Iterator[Nest]:
    """Finding them takes isl's time. As a generator, this spends the budget of the strategy that takes them."""
    yield from nests(plan.state)


def each_loop(plan: Plan, among: Iterable[Node]) -> Iterator[Loop]:
    """The loops `among` some nodes, each as it is when its turn comes, unless a step has removed it by then."""
    for node in among:
        if isinstance(node, Loop) and node.name in plan.state.loops:
            yield plan.state.loop(node.name)


def outermost_loops(plan: Plan) -> Iterator[Loop]:
    return each_loop(plan, parts_of(plan.state.tree))


def outermost_under(node: Node) -> list[Loop]:
    """The loops at or under `node` that no other there holds."""
    return [node] if isinstance(node, Loop) else [loop for child in children(node) for loop in outermost_under(child)]


def each_prospect(plan: Plan) -> Iterator[Prospect]:
    """The folds that may be a chain and are not settled, each as it is when its turn comes."""
    seen = set[Prospect]()
    while found := next((one for one in prospects(plan.state) if one not in seen), None):
        seen.add(found)
        if plan.settled.isdisjoint(found.statements):
            yield found


def accesses_under(state: State, node: Node) -> list[Access]:
    return [access for name in statement_names(node) for access in state.statements[name].accesses]


def arrays_under(state: State, node: Node) -> set[str]:
    return {access.array for access in accesses_under(state, node)}


def name_of(node: Node) -> str:
    """What a step calls a part of a sequence."""
    while isinstance(node, Mark):
        node = node.child
    assert isinstance(node, Loop | Leaf)
    return node.name if isinstance(node, Loop) else node.statement


def merged(plan: Plan, names: Sequence[str], why: str) -> str:
    """Merge a perfect nest, unless it is one loop, and return the name that it then has."""
    return names[0] if len(names) == 1 else plan.take("merge", *names, why=why)["merged"][0]
