"""When a loop may end early: once a test is false, this iteration and all later ones are idle.

A loop that data ends is, to isl and to every step, a plain loop whose statements act only under a condition:

    for t in range(unbounded):                      for j in range(unbounded):
        half = x / 2                                    y[i] = where(j < n[i], y[i] + v[first[i] + j], y[i])
        x = where(going, half, x)
        going = where(going, x > 1, going)

Where `going` is false, each statement leaves its target as it is, or writes a temporary that lives for one iteration,
and no check fails. Then `going` stays false too. So does `j < n[i]`, since `j` only rises. All of this is read off the
statements and the tree as they are now, so no step has to keep a record of it right.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

import islpy as isl

from polysched.analysis import spans
from polysched.analysis.folds import Operator, update_anywhere
from polysched.analysis.liveness import is_flag, private_loops, users, written_under
from polysched.model.affine import from_points, size_names, to_sizes
from polysched.model.dtypes import BOOL
from polysched.model.expressions import (
    Apply,
    Checked,
    Constant,
    Element,
    Expression,
    IndexValue,
    Unspecified,
    conjuncts,
    constant,
    loads_of,
    postorder,
    rewrite,
    substitute,
    variables_of,
)
from polysched.model.index import ONE, Index, all_of
from polysched.model.state import State, memoized
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Place, statement_names
from polysched.polyhedra import sets
from polysched.polyhedra.names import escape

_FALSE, _TRUE = constant(False, BOOL), constant(True, BOOL)
_CHOOSING, _LOGIC = ("where", "logical_not"), ("logical_and", "logical_or", "logical_not")


@dataclass(frozen=True)
class Exit:
    """A loop may end at the start of an iteration unless `test` holds. That is in the `outer_names` of `loops`.

    `loops` has those around it, and then itself. The test reads a flag that the loop changes, or compares the loop's
    counter with a count, or both. Unless it is `exact`, it takes the least value that the counter has in the iteration,
    and the statements still test their own. If it `has_spare`, an idle iteration copies an array there and back.
    """

    loops: tuple[Loop, ...]
    test: Expression
    has_flag: bool
    exact: bool
    has_spare: bool = False

    def in_variables(self, values: Mapping[Place, Mapping[str, isl.PwAff]]) -> tuple[isl.Set, Expression]:
        """Where the loop has an iteration, and its test, in other variables. Each leaf gives their `values` alike."""
        names = [escape(name) for name in next(iter(values.values()))]
        times = (
            sets.graph(place.leaf.instances, own.values()).reverse().apply_range(place.times(self.loops))
            for place, own in values.items()
        )
        points = sets.to_parameters(sets.union(times).coalesce(), names)
        dims = dict(zip(spans.outer_names(self.loops), from_points(points), strict=True))
        return points.params().coalesce(), substitute(self.test, dims)


def is_endless(state: State, loop: Loop) -> bool:
    """Whether `loop` would never end without an exit."""
    names = state.sizes.unbounded
    if not names or all(names.isdisjoint(size_names(leaf.instances.get_space())) for leaf in loop.contents.leaves):
        return False
    return any(not names.isdisjoint(span.extent.variables) for span in spans.loop_spans(state, loop))


def exit_of(state: State, loop: Loop) -> Exit | None:
    return idle_from(state, loop) if loop.is_serial else None


@memoized
def idle_from(state: State, loop: Loop) -> Exit | None:
    """The test from whose failure on a loop is idle, even if it is bound, and so cannot be left."""
    leaves = loop.contents.leaves
    assigned = [body for leaf in leaves if isinstance(body := state.statements[leaf.statement].body, Assign)]
    if len(loop.dims) > 1 or len(assigned) < len(leaves):
        return None
    conditions = [node for body in assigned for node in conditions_of(body)]
    written = written_under(state, [loop]) if conditions else set()
    if not any(_may_end(state, node, written) for node in conditions):
        return None
    places = state.places_under(loop)
    bodies = dict(zip(places, assigned, strict=True))
    loops = (*places[0].loops_above(loop), loop)
    if (same := _in_source(state, loops)) is not None:
        return (found := exit_of(state.source, same)) and replace(found, loops=loops)

    # By test, the statements that are idle without it, and those that at least report no fault.
    idle: dict[Expression, set[Place]] = {}
    quiet: dict[Expression, set[Place]] = {}
    inexact: set[Expression] = set()
    for place, body in bodies.items():
        for condition, keeps_target in _idleness(body).items():
            own_test = substitute(condition, spans.in_loops(state, place)) if variables_of(condition) else condition
            if (test := _steady(state, place, loops, own_test)) is not None:
                quiet.setdefault(test, set()).add(place)
                idle.setdefault(test, set()).update([place] * keeps_target)
                inexact.update([test] * (test is not own_test))

    def ends_loop(test: Expression) -> bool:
        busy = {place: bodies[place].target.array for place in places if place not in idle[test]}
        read = {state.arrays[load.array].storage for load in loads_of(test)}
        if any(_checks(bodies[place]) and place not in quiet[test] for place in busy):
            return False
        changed = (array for place, array in busy.items() if not _restores(state, loop, bodies[place], test))
        return all(array not in read and _is_private(state, array, loop) for array in dict.fromkeys(changed))

    tests, own = list(filter(ends_loop, idle)), spans.outer_names([loop])[0]
    flags = [test for test in tests if isinstance(test, Element) and state.arrays[test.array].storage in written]
    counts = [test for test in tests if own in variables_of(test)]
    if (not flags and not counts) or spans.loop_spans(state, loop)[0].extent == ONE:
        return None
    # On a branch that is not taken a flag starts as false. A count may be anything, so the branch is tested too.
    needed = [*flags, *counts] if flags else tests
    test = reduce(lambda a, b: Apply(BOOL, "logical_and", (a, b)), needed)
    indirect = (body for body in assigned if flags and _once_false(body.value, flags[0]) is not body.target)
    has_spare = any(_restores(state, loop, body, flags[0]) for body in indirect)
    return Exit(loops, _kept_in_bounds(state, places, loops, test), bool(flags), inexact.isdisjoint(needed), has_spare)


def _in_source(state: State, loops: tuple[Loop, ...]) -> Loop | None:
    """The last of `loops` as it was before any reordering, if that has only been inside its iterations or elsewhere."""
    source, old = state.source, state.source.loops.get(loops[-1].name)
    if source is state or source.statements is not state.statements or old is None or not old.is_serial:
        return None
    names = statement_names(old)
    around = (*source.places_under(old)[0].loops_above(old), old)
    if len(around) != len(loops) or any(a.dims is not b.dims for a, b in zip(around, loops, strict=True)):
        return None
    pairs = (source, old), (state, loops[-1])
    are_whole = (len(loop.contents.leaves) == sum(len(one.leaves[name]) for name in names) for one, loop in pairs)
    return old if set(names) == set(statement_names(loops[-1])) and all(are_whole) else None


def assuming(root: Expression, test: Expression) -> Expression:
    """`root`, simplified for where `test` holds."""
    holding = set(conjuncts(test))
    if holding.isdisjoint(postorder([root])):
        return root
    return rewrite(root, lambda node: _TRUE if node in holding else _folded(node))


@lru_cache(maxsize=4096)
def conditions_of(body: Assign) -> list[Expression]:
    """The parts of what a statement chooses by, and of what masks its checks."""
    nodes = postorder([body.target, body.value])
    choices = (node.operands[0] for node in nodes if isinstance(node, Apply) and node.operation in _CHOOSING)
    return list(dict.fromkeys(part for choice in choices if choice.dtype == BOOL for part in conjuncts(choice)))


@lru_cache(maxsize=4096)
def _idleness(body: Assign) -> dict[Expression, bool]:
    """The conditions without which no check of a statement fails, and for each whether the target then may stay."""
    nodes, found = postorder([body.target, body.value]), {}
    logic = [node for node in nodes if isinstance(node, Apply) and node.operation in _LOGIC]
    for condition in conditions_of(body):
        truths: dict[Expression, Expression] = {condition: _FALSE}
        for node in (node for node in logic if not truths.keys().isdisjoint(node.operands) and node not in truths):
            folded = _folded(replace(node, operands=tuple(truths.get(x, x) for x in node.operands)))
            truths |= {node: folded} if folded in (_FALSE, _TRUE) else {}
        if all(truths.get(check.valid) is _TRUE for check in _checks(body)):
            found[condition] = _keeps_target(body, truths)
    return found


def _keeps_target(body: Assign, truths: Mapping[Expression, Expression]) -> bool:
    """Whether a statement need not run where some conditions have these `truths`."""

    def chosen(value: Expression) -> Expression:
        while isinstance(value, Apply) and value.operation == "where" and value.operands[0] in truths:
            value = value.operands[1 if truths[value.operands[0]] is _TRUE else 2]
        return value

    if (value := chosen(body.value)) is body.target or isinstance(value, Unspecified):
        return True
    if (update := update_anywhere(body)) is None:
        return False
    term = chosen(update.term)
    while isinstance(term, Apply) and term.operation == "cast":
        term = chosen(term.operands[0])
    return isinstance(term, Constant) and term is Operator(update.operator.name, term.dtype).neutral


def _restores(state: State, loop: Loop, body: Assign, flag: Expression) -> bool:
    """Whether, once `flag` is false, a statement gives its target the value that it has, perhaps by way of a copy.

    spare[i] = where(going, f(a, i), a[i])
    a[i] = where(going, f(spare, i), spare[i])
    """
    target = body.target
    if not isinstance(flag, Element) or variables_of(flag) or target.children:
        return False
    if (value := _once_false(body.value, flag)) is target:
        return True

    def is_copy(copy: Expression, original: Expression) -> bool:
        """The copy may have further axes first, as a temporary with a copy for each iteration has."""
        if not isinstance(copy, Element) or not isinstance(original, Element) or original.array != target.array:
            return False
        is_plain = copy.guard == original.guard == ONE and not copy.children
        return is_plain and copy.subscripts[len(copy.subscripts) - len(original.subscripts) :] == original.subscripts

    if not isinstance(value, Element) or not is_copy(value, target):
        return False
    writers = [writer.body for writer, _ in state.writes.get(value.array, ())]
    only_copy = all(isinstance(one, Assign) and is_copy(one.target, _once_false(one.value, flag)) for one in writers)
    return only_copy and _is_private(state, value.array, loop)


@lru_cache(maxsize=4096)
def _once_false(value: Expression, flag: Expression) -> Expression:
    return rewrite(value, lambda node: _FALSE if node is flag else _folded(node))


def _may_end(state: State, condition: Expression, written: set[str]) -> bool:
    """Whether it looks like a flag or a count. This spares isl nearly all loops."""
    match condition:
        case Element(array=name):
            return state.arrays[name].storage in written and is_flag(state, name)
        case Apply(_, "less", (IndexValue(), count)):
            return not isinstance(count, Constant | IndexValue)
    return False


def _is_private(state: State, array: str, loop: Loop) -> bool:
    """Whether each value of the array is read only in the iteration of `loop` that writes it."""
    is_local = state.arrays[array].role == "temporary" and all(place.is_under(loop) for place in users(state, array))
    return is_local and loop in private_loops(state, array)


@lru_cache(maxsize=4096)
def _checks(body: Assign) -> list[Checked]:
    return [node for node in postorder([body.target, body.value]) if isinstance(node, Checked)]


def _steady(state: State, place: Place, loops: tuple[Loop, ...], condition: Expression) -> Expression | None:
    """A test in `loops`. Once it is false, so is `condition` for the rest of the last, if no load changes."""
    *around, own = spans.outer_names(loops)
    fixed = {*around, *state.sizes.names}
    if any(isinstance(node, Checked) for node in postorder([condition])):
        return None
    if any(load.children for load in loads_of(condition)):
        return None
    match condition:
        case Apply(_, "less", (IndexValue(dtype, counter), count)) if variables_of(count) <= fixed:
            if not counter.variables <= {*fixed, own}:
                if not counter.is_affine:
                    return None
                counter = _least(state, place, loops, counter)
            slope = counter.slope(own)
            if slope is None or not slope.is_constant or slope.constant < 0 or dtype.itemsize < 8 or dtype.kind != "i":
                return None
            return Apply(BOOL, "less", (IndexValue(dtype, counter), count))
    return condition if variables_of(condition) <= fixed else None


def _least(state: State, place: Place, loops: tuple[Loop, ...], counter: Index) -> Index:
    """A value, in terms of `loops`, that the loops inside them never bring `counter` below."""
    values = spans.values_at(place, loops, spans.at_place(counter, place, state))
    return (spans.constant_span(values) or spans.fixed_span(values, state.sizes.names)).first


def _folded(node: Expression) -> Expression:
    match node:
        case Apply(_, "where", (Constant() as test, then, otherwise)):
            return then if test.value else otherwise
        case Apply(_, "where", (_, then, otherwise)) if then is otherwise:
            return then
        case Apply(_, "logical_not", (operand,)) if operand in (_FALSE, _TRUE):
            return _FALSE if operand is _TRUE else _TRUE
        case Apply(_, "logical_and", operands) if _FALSE in operands:
            return _FALSE
        case Apply(_, "logical_or", operands) if _TRUE in operands:
            return _TRUE
        case Apply(_, "logical_and" | "logical_or", (a, b)) if a.dtype == BOOL and {a, b} & {_FALSE, _TRUE}:
            return b if a in (_FALSE, _TRUE) else a
    return node


def _kept_in_bounds(state: State, places: list[Place], loops: tuple[Loop, ...], test: Expression) -> Expression:
    """`test`, safe in every iteration. Where one of its elements does not exist, no statement makes the test."""
    names = [escape(name) for name in spans.outer_names(loops)]
    times = sets.union(place.times(loops).range() for place in places)
    reached = state.sizes.given(sets.to_parameters(sets.as_relation(times, len(names)), names).params())

    def guarded(node: Expression) -> Expression:
        if not isinstance(node, Element) or not node.subscripts:
            return node
        inside = state.arrays[node.array].contains(node.indices)
        if inside.is_affine and reached.is_subset(to_sizes(inside)):
            return node
        return Element(node.dtype, node.array, node.subscripts, all_of(node.guard, inside))

    return rewrite(test, guarded)
