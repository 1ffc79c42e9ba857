"""Find one's way in a tree that steps keep changing, and make perfect nests in it."""

from math import prod

from polysched.auto.nests import name_of
from polysched.auto.plan import Plan
from polysched.cost.shapes.host_loops import plain_iteration_seconds
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, Node, Place, Sequence, chain, statement_names


def around(state: State, statement: str | Leaf) -> tuple[Loop, ...]:
    """The loops around a statement. Distribution renames them, but their depths stay. Unrolled ones do not count."""
    return tuple(loop for loop in _deepest(state, statement).loops if not loop.unroll)


def instances(plan: Plan, statement: str) -> int:
    return prod(map(plan.length, _deepest(plan.state, statement).loops))


def plain_price(plan: Plan, statement: str) -> float:
    """The seconds of all runs of the innermost loop around it, if that neither waits nor goes across memory."""
    return instances(plan, statement) * plain_iteration_seconds(plan, around(plan.state, statement)[-1])


def _deepest(state: State, statement: str | Leaf) -> Place:
    """Some of a statement's instances may be elsewhere, in fewer loops. A leaf stands for its own alone."""
    if isinstance(statement, Leaf):
        return state.places_under(statement)[0]
    return max(state.places_of(statement), key=lambda place: len(place.loops))


def is_innermost(node: Node) -> bool:
    """Whether it is a loop with no other inside it, once those that are unrolled have been written out."""
    return [loop for loop in node.contents.loops.values() if not loop.unroll] == [node]


def innermost_loops(node: Node) -> list[Loop]:
    return [loop for loop in node.contents.loops.values() if is_innermost(loop)]


def first_statements(plan: Plan) -> list[str]:
    """One for each innermost loop that is not settled, by which it is found again after steps."""
    return [statement_names(loop)[0] for loop in innermost_loops(plan.state.tree) if not is_settled(plan, loop)]


def is_settled(plan: Plan, node: Node) -> bool:
    return not plan.settled.isdisjoint(statement_names(node))


def isolate(plan: Plan, statement: str | Leaf, depth: int, end: int | None = None) -> list[str]:
    """The names of the loops around `statement` from `depth` to `end`, which now hold nothing but one another."""
    for level in reversed(range(depth, len(around(plan.state, statement)[:end]) - 1)):
        loop, inner = around(plan.state, statement)[level : level + 2]
        if isinstance(body := chain(loop)[-1].child, Sequence) and inner in body.children:
            position = body.children.index(inner)
            starts = [name_of(child) for child in body.children[max(position, 1) : position + 2]]
            plan.take("distribute", loop.name, before=starts, why=f"Loop {inner.name} gets a nest of its own.")
    return [loop.name for loop in around(plan.state, statement)[depth:end]]
