"""The proofs of the steps that keep one copy of repeated code. Both write the copies out again, and compare.

A rolled loop is unrolled with the stacked arrays taken apart, and must give the old nests. What is left to show is that
copies may overtake one another, since each nest now runs for all of them before the next does. A routine is read with
its call's arrays, and must give the nests that the call stands for.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from operator import is_

import islpy as isl

from polysched.analysis.accesses import storage_touch
from polysched.analysis.dependences import apart
from polysched.analysis.forms import form_of, is_plain
from polysched.analysis.pieces import role_in
from polysched.errors import IllegalSchedule, InternalError
from polysched.model.affine import to_set
from polysched.model.expressions import Constant, Element, Expression, IndexValue, constant
from polysched.model.index import Index, all_of, at_least, index, less
from polysched.model.rewrite import Copies
from polysched.model.state import State
from polysched.model.statements import Access, Assign, Statement
from polysched.model.tree import Leaf, Loop, Node, Place, children, parts_of, statement_names
from polysched.polyhedra.names import escape
from polysched.polyhedra.sets import OUT, agreeing, graph


def check_calls(before: State, after: State) -> None:
    """The program itself stays as it was. Steps in a routine are verified against that routine."""
    kept = (getattr(after, part) is getattr(before, part) for part in ("tree", "statements", "arrays", "sizes"))
    _require(all(kept), "the program around its routines has changed")
    if after.calls is before.calls:
        return
    nests = parts_of(before.tree)
    _require([n for call in after.calls for n in call.nests] == list(range(len(nests))), "calls miss or repeat a nest")
    for call in after.calls:
        routine, names = after.routines[call.routine], call.arrays
        _require(len(set(names.values())) == len(routine.arrays), "a call has one array in two places")
        for name, array in routine.arrays.items():
            given = replace(before.arrays[names[name]], name=name, role=role_in(before, names[name], call.nests))
            _require(given == array, f"a call gives {names[name]} for {name}")
        theirs = [form_of(before, nests[n]) for n in call.nests]
        ours = (form_of(routine, nest) for nest in parts_of(routine.tree))
        renamed = [(form.shape, form.numbers, tuple(names[x] for x in form.arrays)) for form in ours]
        _require(renamed == [(x.shape, x.numbers, x.arrays) for x in theirs], "a call stands for other nests")


def check_copies(before: State, after: State, claim: Copies) -> None:
    """Raises `IllegalSchedule` if copies depend on one another, and `InternalError` if they are not the old ones."""
    _require(is_plain(before) and is_plain(after) and after.sizes is before.sizes, "the tree is not plain")
    _Unrolling(before, after, claim).match(parts_of(after.tree), parts_of(before.tree), ())


class _Unrolling:
    def __init__(self, before: State, after: State, claim: Copies) -> None:
        self.before, self.after = before, after
        self.old_places, self.new_places = ({x.leaf.statement: x for x in state.places} for state in (before, after))
        self.runs = {loops[0]: (len(loops), count) for loops, count in claim.loops.items()}
        self.families = {family[0]: family for family in claim.families}
        self.layers = {name for family in claim.families for name in family}
        arrays = dict(before.arrays)
        for family in claim.families:
            first, *others = map(arrays.pop, family)
            _require(all(replace(x, name=first.name) == first for x in others), f"{first.name} has unlike layers")
            _require(first.role == "temporary", f"{first.name} is seen by the caller")
            shape, strides = (index(len(family)), *first.shape), (before.sizes.expand(first.size), *first.strides)
            arrays[first.name] = replace(first, shape=shape, strides=strides)
        _require(arrays == after.arrays, "the arrays are not the old ones, stacked")

    def match(self, new: Sequence[Node], old: Sequence[Node], around: tuple[Loop, ...]) -> None:
        """Go through neighbouring nodes of both trees, which lie in the old loops `around`."""
        new, old = list(new), list(old)
        while new and old:
            first, was = new[0], old[0]
            if isinstance(first, Loop) and first.name in self.runs:
                length, count = self.runs[first.name]
                _require(len(new) >= length and len(old) >= length * count, "a run has too few nests")
                self._match_run(new[:length], old[: length * count], around)
                del new[:length], old[: length * count]
                continue
            if isinstance(first, Loop) and isinstance(was, Loop):
                self.match(parts_of(first.child), parts_of(was.child), (*around, was))
            else:
                _require(isinstance(first, Leaf) and _outline(first) == _outline(was), "the order has changed")
                self._match_statement(statement_names(first)[0])
            del new[0], old[0]
        _require(not new and not old, "a nest is lost or added")

    def _match_statement(self, name: str) -> None:
        """One that is in no run has its old instances at their old times."""
        new, old = self.after.statements[name], self.before.statements[name]
        times = (_dims(places[name].loops, name) for places in (self.new_places, self.old_places))
        _require(new.domain is old.domain and all(map(is_, *times)), f"{name} runs at other times")
        is_unstacked = all(access.array not in self.layers for access in old.accesses)
        _require((new is old and is_unstacked) or self._same(new, old, lambda x: x), f"{name} computes something else")

    def _match_run(self, loops: Sequence[Node], nests: Sequence[Node], around: tuple[Loop, ...]) -> None:
        counters: dict[Place, str] = {}
        for position, loop in enumerate(loops):
            copies = nests[position :: len(loops)]
            shapes = {form_of(self.before, copy, around).shape for copy in copies}
            _require(isinstance(loop, Loop) and len(shapes) == 1, "the copies have different loops")
            _require(_outline(children(loop)[0]) == _outline(copies[0]), "the order in a copy has changed")
            for names in zip(*map(statement_names, copies), strict=True):
                place, new = self.new_places[names[0]], self.after.statements[names[0]]
                counter = counters[place] = self._counter(place, len(around), len(copies))
                for number, name in enumerate(names):
                    is_same = self._same(new, self.before.statements[name], _in_copy(counter, number))
                    _require(is_same, f"copy {number} of {new.name} is not {name}")
        self._check_independent(counters, len(around))

    def _counter(self, place: Place, depth: int, count: int) -> str:
        """The iterator that the loop at `depth` adds. For each of its values, the first copy's instances run."""
        name = place.leaf.statement
        new, old, was = self.after.statements[name], self.before.statements[name], self.old_places[name]
        (counter,) = set(new.iterators) - set(old.iterators)
        # { new instance -> old instance }
        origin = graph(new.domain, (new.function(index(x)) for x in old.iterators)).set_tuple_name(OUT, escape(name))
        number = graph(new.domain, [new.function(index(counter))])
        numbers = to_set(all_of(at_least(index("@"), 0), less(index("@"), count)), None, ["@"])
        is_whole = origin.range_product(number).range().is_equal(old.domain.product(numbers))
        others = place.loops[:depth] + place.loops[depth + 1 :]
        is_on_time = place.times(others).is_equal(origin.apply_range(was.times(was.loops)))
        _require(is_whole and is_on_time and place.times([place.loops[depth]]).is_equal(number), f"{name} has moved")
        return counter

    def _check_independent(self, counters: Mapping[Place, str], depth: int) -> None:
        state, uses = self.after, dict[str, list[tuple[Place, Access]]]()
        for place in counters:
            for access in state.statements[place.leaf.statement].accesses:
                uses.setdefault(state.arrays[access.array].storage, []).append((place, access))

        def relation(place: Place, access: Access) -> isl.Map:
            return storage_touch(state.statements[place.leaf.statement], access, state.arrays[access.array]).relation

        for storage, found in uses.items():
            in_layers = (a.element and a.element.subscripts[:1] == (index(counters[place]),) for place, a in found)
            if storage in self.families and all(in_layers):
                continue
            for (writer, write), (user, use) in product([pair for pair in found if pair[1].writes], found):
                loops = writer.loops[: depth + 1], user.loops[: depth + 1]
                *outer, numbers = zip(writer.values(loops[0]), user.values(loops[1]), strict=True)
                pairs = agreeing(relation(writer, write).apply_range(relation(user, use).reverse()), outer)
                if any(apart(state, pairs, [numbers])):
                    raise IllegalSchedule(f"would let copies overtake one another at {use.array}", array=use.array)

    def _same(self, new: Statement, old: Statement, in_copy: Callable[[Index], Index]) -> bool:
        """Whether `new` is `old`, with `in_copy` applied to its indices and with the stacked arrays taken apart."""
        assert isinstance(new.body, Assign) and isinstance(old.body, Assign)
        pending: list[tuple[object, object]] = [(new.body.target, old.body.target), (new.body.value, old.body.value)]
        seen: set[tuple[Expression, Expression]] = set()
        while pending:
            ours, theirs = pending.pop()
            if isinstance(ours, Expression) and isinstance(theirs, Expression):
                if (ours, theirs) not in seen:
                    seen.add((ours, theirs))
                    pending.append((self._parts(ours, theirs, in_copy), (type(theirs), *vars(theirs).values())))
            elif isinstance(ours, tuple) and isinstance(theirs, tuple) and len(ours) == len(theirs):
                pending += zip(ours, theirs, strict=True)
            elif (in_copy(ours) if isinstance(ours, Index) else ours) != theirs:
                return False
        return new.run == old.run

    def _parts(self, node: Expression, old: Expression, in_copy: Callable[[Index], Index]) -> tuple[object, ...]:
        """The type and the fields that a new node has in one copy."""
        if isinstance(node, IndexValue) and isinstance(old, Constant) and (value := in_copy(node.value)).is_constant:
            node = constant(value.constant, node.dtype)
        elif isinstance(node, Element) and node.array in self.families:
            family, layer = self.families[node.array], in_copy(node.static_subscripts[0])
            _require(layer.is_constant and 0 <= layer.constant < len(family), f"{node.array} has no such layer")
            return Element, node.dtype, family[layer.constant], node.subscripts[1:], node.guard
        return type(node), *vars(node).values()


@lru_cache(maxsize=256)
def _in_copy(counter: str, number: int) -> Callable[[Index], Index]:
    return lru_cache(maxsize=256)(lambda value: value.substitute({counter: number}))


def _outline(node: Node) -> object:
    return node.statement if isinstance(node, Leaf) else (type(node), *map(_outline, children(node)))


def _dims(loops: Sequence[Loop], statement: str) -> list[isl.PwAff]:
    return [dim[statement] for loop in loops for dim in loop.dims]


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise InternalError(f"a step does not stand for the code that it replaces: {fault}")
