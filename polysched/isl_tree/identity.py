"""When two states are the same, and a form of a state that pickling leaves as it is."""

from dataclasses import replace
from typing import TypeVar

import islpy as isl

from polysched.isl_tree.export import tree_text
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, Node, statement_names, transform

_Isl = TypeVar("_Isl", isl.Set, isl.PwAff)


def identity(state: State) -> tuple[str, tuple[object, ...]]:
    """Equal for states that compute the same in the same way. The text alone can be hashed."""
    statements = {name: (statement.iterators, statement.body) for name, statement in state.statements.items()}
    program = state.signature, state.sizes, dict(state.arrays), statements
    return tree_text(state), (*program, state.device, state.numerics, state.calls, *map(identity, state.routines))


def settled(state: State) -> State:
    """The state with each isl object as it is read from its own text.

    isl objects pickle as text, and equal sets that were built differently can lead to different code.
    """
    statements = {name: replace(old, domain=_reread(old.domain)) for name, old in state.statements.items()}

    def change(node: Node) -> Node:
        if isinstance(node, Leaf):
            domain = statements[node.statement].domain
            return Leaf(node.statement, domain if node.instances.is_equal(domain) else _reread(node.instances))
        if not isinstance(node, Loop):
            return node
        return replace(node, dims=tuple({n: _reread(dim[n]) for n in statement_names(node)} for dim in node.dims))

    return state.as_source(statements=statements, tree=transform(state.tree, change))


def _reread(value: _Isl) -> _Isl:
    seen = []
    while (text := str(value)) not in seen:
        seen.append(text)
        value = type(value)(text)
    return value
