"""Find one's way in a tree that steps keep changing, and make perfect nests in it."""

from dataclasses import replace

from polysched.auto.plan import Plan
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, Mark, Node, Place, Sequence, chain


def fork(plan: Plan) -> Plan:
    """A plan in which steps can be tried without changing this one."""
    return replace(plan, steps=list(plan.steps), reasons=list(plan.reasons), notes=list(plan.notes))


def deepest(state: State, statement: str) -> Place:
    """isl's scheduler may put some of a statement's instances elsewhere, in fewer loops."""
    return max(state.places_of(statement), key=lambda place: len(place.loops))


def around(state: State, statement: str) -> tuple[Loop, ...]:
    """The loops around a statement. Distribution renames them, but their depths stay. Unrolled ones do not count."""
    return tuple(loop for loop in deepest(state, statement).loops if not loop.unroll)


def is_flat(node: Node) -> bool:
    """Whether it is a loop with no other inside it, once those that are unrolled have been written out."""
    return [loop for loop in node.contents.loops.values() if not loop.unroll] == [node]


def isolate(plan: Plan, statement: str, depth: int, end: int | None = None) -> list[str]:
    """The names of the loops around `statement` from `depth` to `end`, which now hold nothing but one another."""
    for level in reversed(range(depth, len(around(plan.state, statement)[:end]) - 1)):
        loop, inner = around(plan.state, statement)[level : level + 2]
        if isinstance(body := chain(loop)[-1].child, Sequence) and inner in body.children:
            position = body.children.index(inner)
            starts = [name_of(child) for child in body.children[max(position, 1) : position + 2]]
            plan.take("distribute", loop.name, before=starts, why=f"Loop {inner.name} gets a nest of its own.")
    return [loop.name for loop in around(plan.state, statement)[depth:end]]


def name_of(node: Node) -> str:
    """What a step calls a part of a sequence."""
    while isinstance(node, Mark):
        node = node.child
    assert isinstance(node, Loop | Leaf)
    return node.name if isinstance(node, Loop) else node.statement
