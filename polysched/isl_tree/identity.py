"""When two states are the same, and a form of a state that pickling leaves as it is."""

from dataclasses import replace
from typing import Any, TypeVar, cast

import islpy as isl

from polysched.isl_tree.export import tree_text
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, Node, transform, walk
from polysched.polyhedra.names import escape
from polysched.polyhedra.sets import IN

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
    known: dict[str, Any] = {}

    def reread(value: _Isl, statement: str) -> _Isl:
        """Unrolled code has the same few texts many times over, each with another statement's name."""
        name = escape(statement)
        text = str(value).replace(f" {name}[", " S[")
        if text not in known:
            known[text] = _reread(type(value)(text))
        if isinstance(value, isl.Set):
            return cast(isl.Set, known[text]).set_tuple_name(name)
        return cast(isl.PwAff, known[text]).set_tuple_id(IN, statements[statement].domain.get_tuple_id())

    statements = {name: replace(old, domain=reread(old.domain, name)) for name, old in state.statements.items()}

    def change(node: Node) -> Node:
        if isinstance(node, Leaf):
            name, domain = node.statement, statements[node.statement].domain
            is_whole = node.instances is state.statements[name].domain or node.instances.is_equal(domain)
            return Leaf(name, domain if is_whole else reread(node.instances, name))
        if not isinstance(node, Loop):
            return node
        names = dict.fromkeys(found.statement for found in walk(node) if isinstance(found, Leaf))
        return replace(node, dims=tuple({name: reread(dim[name], name) for name in names} for dim in node.dims))

    return state.as_source(statements=statements, tree=transform(state.tree, change))


def _reread(value: _Isl) -> _Isl:
    seen = []
    while (text := str(value)) not in seen:
        seen.append(text)
        value = type(value)(text)
    return value
