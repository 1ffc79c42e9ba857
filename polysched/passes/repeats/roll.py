"""Turn independent copies of some nests into loops over the copies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import islpy as isl

from polysched.analysis.copies import Family, Run, run_at, runs
from polysched.analysis.forms import inner_nodes, is_plain
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.affine import to_set
from polysched.model.expressions import Apply, Constant, Element, Expression, IndexValue
from polysched.model.index import Index, all_of, at_least, index, less
from polysched.model.rewrite import Copies
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, Node, children, path_to, statement_names, transform, with_children
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.builder import Builder
from polysched.passes.site import Offers, Site
from polysched.polyhedra.names import escape, fresh
from polysched.polyhedra.sets import IN, SET


def _offers(at: Site) -> Offers:
    for run in runs(at.state, 2) if is_plain(at.state) else ():
        if run.copies[0][0] is at.loop:
            yield at.offer({at.name: len(run.copies[0])})


@declare(_offers, makes={"copies": "a.copy"})
def roll(state: State, nests: Mapping[str, int]) -> Outcome:
    """Replace copies of some nests by a loop around each nest, and stack the copies' temporaries.

        for i: a[i] = x[i] * 2              for a.copy in range(3):
        for i: b[i] = x[i + 8] * 2    ->        for i: a[a.copy, i] = x[i + 8*a.copy] * 2
        for i: c[i] = x[i + 16] * 2

    `nests` maps the loop or statement that begins each run to the number of nests in a copy. All the copies that follow
    are taken. Legal if no loop is bound or marked yet, the copies differ only in their own temporaries and in integers
    that move by a fixed step, and none touches what another writes.
    """
    if not isinstance(nests, Mapping) or not all(type(length) is int and length > 0 for length in nests.values()):
        raise ArgumentError(f"expected a dict from loops to numbers of nests, not {nests!r}", argument="nests")
    if not is_plain(state):
        raise IllegalSchedule("needs a tree of serial loops with no marks")
    found = [_run(state, first, length) for first, length in nests.items()]
    families = sorted({family for run in found for family in run.families})
    members = [name for family in families for name in family]
    taken = [leaf for run in found for copy in run.copies for nest in copy for leaf in nest.contents.leaves]
    if len(set(members)) < len(members) or len(set(taken)) < len(taken):
        raise IllegalSchedule("would put a statement or a temporary in two runs")

    builder, loops = Builder(state), dict[Node, Loop]()
    for run in found:
        for nest_copies in zip(*run.copies, strict=True):
            loops[nest_copies[0]] = _rolled(builder, run, nest_copies)
    _stack(builder, families)

    def without_copies(node: Node) -> Node:
        kept = (child for child in children(node) if child in loops or child not in dropped)
        return with_children(node, [loops.get(child) or without_copies(child) for child in kept])

    dropped = {nest for run in found for copy in run.copies for nest in copy}
    firsts = {tuple(loops[nest].name for nest in run.copies[0]): len(run.copies) for run in found}
    rolled = builder.finish(without_copies(state.tree), copies=Copies(firsts, families))
    return Outcome(rolled, {"copies": [loop.name for loop in loops.values()]})


def _run(state: State, first: str, length: int) -> Run:
    start = state.leaves[first][0] if first in state.leaves else state.loop(first)
    path = path_to(state.tree, start)
    around = tuple(node for node, _ in path if isinstance(node, Loop))
    if not path or (run := run_at(state, children(path[-1][0])[path[-1][1] :], around, length)) is None:
        raise IllegalSchedule(f"finds no independent copy of the nests from {first} on")
    return run


def _rolled(builder: Builder, run: Run, copies: Sequence[Node]) -> Loop:
    """The loop over the `copies` of one nest. Its statements are the first copy's, with one more iterator."""
    state, names = builder.state, list(zip(*map(statement_names, copies), strict=True))
    taken = {*state.sizes.names, *(x for same in names for x in state.statements[same[0]].iterators)}
    iterator, heads = fresh("c", taken, "_"), {family[0] for family in run.families}
    counts = all_of(at_least(index(iterator), 0), less(index(iterator), len(copies)))

    for name, *others in names:
        first, second = state.statements[name], state.statements[others[0]]
        assert isinstance(first.body, Assign) and isinstance(second.body, Assign)
        position = min(len(run.around), len(first.iterators))
        iterators = (*first.iterators[:position], iterator, *first.iterators[position:])
        domain = first.domain.insert_dims(SET, position, 1).set_dim_name(SET, position, escape(iterator))
        domain = domain.set_tuple_name(escape(name)).intersect(to_set(counts, name, iterators))
        values = {}
        for loop in state.places_of(name)[0].loops:
            values[loop.name] = [_with_iterator(dim[name], position, domain) for dim in loop.dims]
        body = _counted(first.body, second.body, index(iterator), heads)
        builder.put(replace(first, iterators=iterators, domain=domain, body=body), values)
        for other in others:
            del builder.statements[other]

    def renewed(node: Node) -> Node:
        return replace(node, instances=builder.statements[node.statement].domain) if isinstance(node, Leaf) else node

    target = state.statements[names[0][0]].accesses[-1].array
    return builder.loop_over(builder.loop_name(f"{target}.copy"), iterator, transform(copies[0], renewed))


def _with_iterator(value: isl.PwAff, position: int, domain: isl.Set) -> isl.PwAff:
    wider = value.insert_dims(IN, position, 1).set_dim_id(IN, position, domain.get_dim_id(SET, position))
    return wider.set_tuple_id(IN, domain.get_tuple_id())


def _counted(first: Assign, second: Assign, copy: Index, heads: set[str]) -> Assign:
    """The body that is `first` in copy 0 and `second` in copy 1. The `heads` of families get the copy's axis."""
    new: dict[Expression, Expression] = {}

    def part(one: Expression, other: Expression) -> Expression:
        if isinstance(one, Constant) and isinstance(other, Constant) and one is not other:
            return IndexValue(one.dtype, copy * (int(other.value) - int(one.value)) + int(one.value))
        return new.get(one, one)

    for node, twin in zip(inner_nodes(first), inner_nodes(second), strict=True):
        if isinstance(node, Element) and isinstance(twin, Element):
            steps = (b - a for a, b in zip(node.static_subscripts, twin.static_subscripts, strict=True))
            moved = zip(node.subscripts, steps, strict=True)
            at = [x + copy * step if isinstance(x, Index) else new.get(x, x) for x, step in moved]
            new[node] = replace(node, subscripts=(copy, *at) if node.array in heads else tuple(at))
        elif isinstance(node, Apply):
            new[node] = replace(node, operands=tuple(map(part, node.children, twin.children)))
        else:
            new[node] = node.rebuilt(lambda child: new.get(child, child))
    target = new[first.target]
    assert isinstance(target, Element)
    return Assign(target, new.get(first.value, first.value))


def _stack(builder: Builder, families: Sequence[Family]) -> None:
    """Put each family in one array under its first name, in every access that does not have the new axis yet."""
    layers = {name: (family[0], index(n)) for family in families for n, name in enumerate(family)}
    old = builder.state.arrays

    def stacked(element: Element) -> Element:
        if element.array not in layers or len(element.subscripts) > len(old[element.array].shape):
            return element
        head, layer = layers[element.array]
        return replace(element, array=head, subscripts=(layer, *element.subscripts))

    for name, statement in builder.statements.items():
        if any(access.element and stacked(access.element) is not access.element for access in statement.accesses):
            builder.statements[name] = statement.with_elements(stacked)
    for head, *others in families:
        array = old[head]
        shape, strides = (index(len(others) + 1), *array.shape), (builder.sizes.expand(array.size), *array.strides)
        builder.arrays[head] = replace(array, shape=shape, strides=strides)
        for name in others:
            del builder.arrays[name]
