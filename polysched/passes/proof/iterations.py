"""Prove a step on one iteration of the loops around it, if it rewrites each iteration by itself.

    for t                                   for i: S[i]         `t` is now a parameter, and every array that
      for i: S[t, i]            ->          for i: T[i]         another iteration may read is a result
      for i: T[t, i]

If each iteration leaves the same values from the same values, so do all of them together. isl then looks for no write
in an earlier iteration, which is most of its work in nested time loops.
"""

from dataclasses import replace
from itertools import groupby

import islpy as isl

from polysched.analysis.value_flow import flow, touch_in
from polysched.model.affine import from_function, to_map
from polysched.model.expressions import substitute
from polysched.model.index import Index, index
from polysched.model.rewrite import Origin, Rewrite, Untouched
from polysched.model.state import State
from polysched.model.statements import Statement, substituted
from polysched.model.tree import Leaf, Loop, Node, Sequence, parts_of, sequence, statement_names, transform
from polysched.passes.proof.window import Window
from polysched.polyhedra.names import escape
from polysched.polyhedra.sets import OUT


def one_iteration(before: State, rewrite: Rewrite, after: State) -> tuple[Window, Rewrite] | None:
    """The body of the loop `rewrite.within`, and the claims about it. None unless that is all that has changed."""
    if rewrite.within not in before.loops or rewrite.within not in after.loops:
        return None
    old, new = (_Body(state, state.loop(rewrite.within)) for state in (before, after))
    if not old.is_plain or not new.is_plain or not _alike_outside(old, new):
        return None
    origins = {}
    for name, values in new.values.items():
        same = before.statements.get(name)
        claims = rewrite.origins.get(name, [Origin(name, tuple(map(index, same.iterators)))] if same else [])
        moved = [old.claim(claim, values) for claim in claims]
        if None in moved:
            return None
        if name in rewrite.origins:
            origins[name] = [claim for claim in moved if claim]

    known: dict[object, tuple[Node, dict[str, Statement]]] = {}
    was, now = old.as_program(known), new.as_program(known)
    outside = (statement for name, statement in before.statements.items() if name not in old.values)
    live = {access.array for statement in outside for access in statement.accesses if not access.writes}
    live |= _carried(now, before.arrays.keys() - live, (old, new))
    claims_inside = replace(rewrite, origins=origins)
    return Window(was, now, claims_inside, live_outside=live), claims_inside


class _Body:
    """`values` has, for each statement under the loop, the parameter that takes the place of each loop's iterator."""

    def __init__(self, state: State, loop: Loop) -> None:
        self.state, self.loop = state, loop
        self.around = (*state.places_under(loop)[0].loops_above(loop), loop)
        self.values: dict[str, dict[str, Index]] = {}
        self.is_plain = all(one.is_serial and len(one.dims) == 1 for one in self.around)
        self.is_plain &= not isinstance(loop.child, Sequence) or loop.child.ordered
        for name in statement_names(loop):
            iterators = state.statements[name].iterators
            leading = [index(iterator) for iterator in iterators[: len(self.around)]]
            self.is_plain &= leading == [from_function(one.dims[0][name], iterators) for one in self.around]
            self.is_plain &= all(place.is_under(loop) for place in state.places_of(name))
            self.values[name] = {x: index(f"@iteration{n}") for n, x in enumerate(iterators[: len(self.around)])}

    def claim(self, claim: Origin | Untouched, values: dict[str, Index]) -> Origin | Untouched | None:
        """That of a new statement with these `values`. None if it stands for an instance outside its iteration."""
        condition = claim.condition.substitute(values)
        if isinstance(claim, Untouched):
            return Untouched(substitute(claim.element, values), condition)
        point = tuple(at.substitute(values) for at in claim.point)
        if claim.statement not in self.values or point[: len(values)] != tuple(values.values()):
            return None
        return Origin(claim.statement, point[len(values) :], condition)

    def as_program(self, known: dict[object, tuple[Node, dict[str, Statement]]]) -> State:
        """A part that is `known` from the other body becomes the same objects, so that the window leaves it out."""
        parts, statements = [], dict[str, Statement]()
        for part in parts_of(self.loop.child):
            key = part, *(self.state.statements[name] for name in statement_names(part))
            if key not in known:
                known[key] = self._without_loops(part)
            parts.append(known[key][0])
            statements |= known[key][1]
        return self.state.as_source(statements=statements, tree=sequence(parts))

    def _without_loops(self, part: Node) -> tuple[Node, dict[str, Statement]]:
        statements, functions = {}, {}
        for name in statement_names(part):
            whole, values = self.state.statements[name], self.values[name]
            iterators = whole.iterators[len(values) :]
            embedding = to_map([*values.values(), *map(index, iterators)], name, iterators)
            functions[name] = embedding.set_tuple_name(OUT, escape(name)).as_pw_multi_aff()
            domain = whole.domain.preimage_pw_multi_aff(functions[name])
            statements[name] = replace(whole, iterators=iterators, domain=domain, body=substituted(whole.body, values))

        def change(node: Node) -> Node:
            if isinstance(node, Leaf):
                return Leaf(node.statement, node.instances.preimage_pw_multi_aff(functions[node.statement]))
            if isinstance(node, Loop):
                names = statement_names(node)
                dims = ({name: dim[name].pullback_pw_multi_aff(functions[name]) for name in names} for dim in node.dims)
                return replace(node, dims=tuple(dims))
            return node

        return transform(part, change), statements


def _alike_outside(old: _Body, new: _Body) -> bool:
    """Whether all other statements are the same objects, under the same loops, and on the same side of the body."""

    def outline(body: _Body) -> list[object]:
        found: list[object] = []
        for is_inside, places in groupby(body.state.places, lambda place: place.leaf.statement in body.values):
            found += [[loop.name for loop in body.around]] * is_inside
            for place in () if is_inside else places:
                statement = body.state.statements[place.leaf.statement]
                arrays = [body.state.arrays[access.array] for access in statement.accesses]
                values = [(loop.name, id(dim[statement.name])) for loop in place.loops for dim in loop.dims]
                found.append((place.leaf, statement, arrays, values))
        return found

    return outline(old) == outline(new)


def _carried(body: State, arrays: set[str], loops: tuple[_Body, _Body]) -> set[str]:
    """Those of `arrays` in which the body may read what an earlier iteration of either of the `loops` has written."""
    written: dict[str, list[isl.Set]] = {}
    for loop in loops:
        for name in loop.values:
            for write in (access for access in loop.state.statements[name].accesses if access.writes):
                written.setdefault(write.array, []).append(touch_in(loop.state, name, write).relation.range())
    temporaries = {name for name in arrays & written.keys() if loops[0].state.arrays[name].role == "temporary"}
    found = set[str]()
    for name, statement in body.statements.items():
        for read in (access for access in statement.accesses if not access.writes):
            if read.array in temporaries - found:
                touched = touch_in(body, name, read).relation.wrap().flatten()
                earlier = body.sizes.given(flow(body, name, read).initial.intersect_domain(touched)).range()
                found.update([read.array] * any(not earlier.is_disjoint(cells) for cells in written[read.array]))
    return found
