"""Put the statements of an `Expansion` in the place of its loop."""

from collections.abc import Sequence
from itertools import groupby

from polysched.analysis.expansions import Expansion, Line
from polysched.model.index import index
from polysched.model.rewrite import Expanded
from polysched.model.statements import substituted
from polysched.model.tree import NOTHING, Leaf, Loop, Node, replaced, sequence, statement_names
from polysched.passes.declaration import Outcome
from polysched.passes.rewrites.shared.builder import Builder
from polysched.polyhedra.names import fresh


def expanded(expansion: Expansion, assumed: Expanded) -> Outcome:
    """The new state, and the outermost loop of each new nest by its role."""
    state, builder = expansion.state, Builder(expansion.state)
    builder.sizes = expansion.sizes
    builder.arrays = expansion.all_arrays
    nests, made = list[Node](), dict[str, list[str]]()
    for role, lines in expansion.nests:
        leaves = [(line, _statement(builder, line)) for line in lines]
        for nest in _nested(builder, leaves, len(expansion.outer)):
            nests.append(nest)
            made.setdefault(role, []).extend([nest.name] if isinstance(nest, Loop) else [])
    tree = state.tree
    for node in expansion.replaced:
        for name in statement_names(node):
            del builder.statements[name]
        tree = replaced(tree, node, sequence(nests) if node is expansion.top else NOTHING)
    return Outcome(builder.finish(tree, assumes=[assumed]), made)


def _statement(builder: Builder, line: Line) -> Leaf:
    iterators = builder.iterators(line.loops)
    for name, _ in line.axes:
        iterators.append(fresh(name.lstrip("@"), {*builder.sizes.names, *iterators}))
    body = substituted(line.body, dict(zip(line.variables, map(index, iterators), strict=True)))
    name = f"{line.places[0].leaf.statement}_{line.purpose}"
    return builder.change(builder.statement(name, iterators, line.points, body, line.loops).statement, run=line.run)


def _nested(builder: Builder, leaves: Sequence[tuple[Line, Leaf]], depth: int) -> list[Node]:
    """The leaves under their loops from `depth` on. Neighbours share as many as they have in common."""
    nodes: list[Node] = []
    for levels, group in groupby(leaves, lambda pair: pair[0].levels[depth : depth + 1]):
        members = list(group)
        if not levels:
            nodes += [leaf for _, leaf in members]
            continue
        body = sequence(_nested(builder, members, depth + 1))
        if isinstance(levels[0], Loop):
            nodes.append(builder.nest_like([levels[0]], body))
        else:
            line, leaf = members[0]
            iterator = builder.statements[leaf.statement].iterators[line.variables.index(levels[0])]
            nodes.append(builder.nest_over([iterator], body))
    return nodes
