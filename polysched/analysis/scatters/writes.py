"""Writes through an index, and when the order of those to one array does not matter.

    y[i[k]] = where(valid and x[k] > 0, y[i[k]] + x[k], y[i[k]])

is a `Scatter` with two conditions, whose value is an update by "add". The writes to an array *commute* if they are

- updates by one operator that rounds nothing, such as a sum of integers or a maximum;
- stores of one and the same value; or
- `Elected`, so that each element has at most one.

That is what an `Atomic` mark says. With `fastmath`, sums of float32 and float64 count too.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce

from polysched.analysis.folds import Update, update_anywhere
from polysched.analysis.spans import in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.atomics import Elected
from polysched.model.dtypes import BOOL, FLOAT32, FLOAT64, NAMES
from polysched.model.expressions import (
    Apply,
    Checked,
    Element,
    Expression,
    conjuncts,
    constant,
    depending_on,
    loads_of,
    postorder,
    substitute,
    variables_of,
    where,
    with_parts,
)
from polysched.model.index import Index
from polysched.model.marks import Atomic, Reduce, Stage
from polysched.model.state import State, memoized
from polysched.model.statements import Assign, Body
from polysched.model.tree import Mark, Node, Place


@dataclass(frozen=True)
class Scatter:
    """`target = value` where all `conditions` hold. They read nothing of the array, and the value only the target."""

    target: Element
    conditions: tuple[Expression, ...]
    value: Expression

    @property
    def condition(self) -> Expression:
        return all_hold(self.conditions)

    @property
    def body(self) -> Assign:
        return Assign(self.target, where(self.condition, self.value, self.target) if self.conditions else self.value)

    @cached_property
    def update(self) -> Update | None:
        return update_anywhere(Assign(self.target, self.value))

    @cached_property
    def is_store(self) -> bool:
        """Whether the element's old value plays no part."""
        return self.target not in loads_of(self.value)

    @property
    def election(self) -> tuple[str, tuple[Index, ...]] | None:
        """The table that says which instance writes, if there is one, and which copy of it.

        `privatize` may give each iteration of a loop a copy. Its subscripts are those that the target does not decide.
        Under a `sieve`, the table starts at some distance into the array, and that tells its copies apart too.
        """
        entries = (test.operands[0] for test in self.conditions if isinstance(test, Elected))
        if (entry := next((one for one in entries if isinstance(one, Element)), None)) is None:
            return None
        is_own = any(entry in loads_of(subscript) for subscript in self.target.children)
        undecided = () if is_own else (at for at in entry.indices if at not in self.target.subscripts)
        return entry.array, tuple(map(self._from_target, undecided))

    def _from_target(self, subscript: Index) -> Index:
        """Its distance from a subscript of the target that moves with it. Itself, if there is none."""
        distances = (own - subscript for own in self.target.indices if subscript.variables & own.variables)
        return next((far for far in distances if far.variables.isdisjoint(subscript.variables)), subscript)

    @property
    def checks_its_target(self) -> bool:
        """Whether the element's old value may be the cause of a fault."""
        return any(isinstance(node, Checked) for node in depending_on(self.target, self.value))

    def in_loops(self, state: State, place: Place) -> Scatter:
        """In terms of the `outer_names` of the leaf's loops."""
        values = in_loops(state, place)
        conditions = tuple(substitute(test, values) for test in self.conditions)
        return Scatter(substitute(self.target, values), conditions, substitute(self.value, values))


def all_hold(conditions: Sequence[Expression]) -> Expression:
    return reduce(lambda a, b: Apply(BOOL, "logical_and", (a, b)), conditions) if conditions else constant(True, BOOL)


@lru_cache(maxsize=1024)
def scatter_of(body: Body) -> Scatter | None:
    """None unless the statement is an assignment that reads no other element of its target's array."""
    if not isinstance(body, Assign):
        return None
    target, value = body.target, body.value
    others = [load for load in loads_of(value) if load.array == target.array and load is not target]
    if len(others) == 1 and _is_checked_sooner(others[0], target):
        target, value = others[0], with_parts(value, {target: others[0]})
    elif others:
        return None
    if any(load.array == target.array for subscript in target.children for load in loads_of(subscript)):
        return None

    conditions: list[Expression] = []
    dependent = depending_on(target, value)
    while isinstance(value, Apply) and value.operation == "where" and value.operands[2] is target:
        test, then, _ = value.operands
        tests = _without_masks(conjuncts(test)) if test.dtype == BOOL else []
        conditions += [one for one in tests if one not in dependent]
        if own := [one for one in tests if one in dependent]:
            value = where(all_hold(own), then, target)
        if own or not tests:
            break
        value = then
    return Scatter(target, tuple(dict.fromkeys(conditions)), value)


def unmasked(test: Expression) -> tuple[Expression, set[Expression]]:
    """`valid` and the parts of `mask` in `valid or not mask`, which is how a check on a branch is spelt."""
    match test:
        case Apply(_, "logical_or", (valid, Apply(_, "logical_not", (mask,)))):
            return valid, set(conjuncts(mask))
    return test, set()


def _without_masks(tests: list[Expression]) -> list[Expression]:
    """Beside `mask`, `valid or not mask` is `valid`."""
    return [valid if mask.issubset(tests) else test for test in tests for valid, mask in [unmasked(test)]]


def _is_checked_sooner(load: Element, target: Element) -> bool:
    """Whether the two are one element, which the load checks wherever the target does.

    In `if x > y[i]: y[i] = x`, the front end checks `i` for the load, and again on the branch.
    """

    def is_alike(first: Index | Expression, second: Index | Expression) -> bool:
        if first == second or not isinstance(first, Checked) or not isinstance(second, Checked):
            return first == second
        (valid, mask), (same, narrower) = unmasked(first.valid), unmasked(second.valid)
        safe = first.value if mask else where(valid, first.value, constant(0, first.dtype))
        return valid is same and mask <= narrower and second.value is safe

    return load.guard == target.guard and all(map(is_alike, load.subscripts, target.subscripts))


def scatters_into(state: State, node: Node, array: str) -> dict[Place, Scatter]:
    """The statements under `node` that write `array`. Raises if any other uses it, or one reads another element."""
    if state.array(array).overlap is not None:
        raise IllegalSchedule(f"needs {array} to itself, but it overlaps another argument", array=array)
    found = {}
    for place in state.places_under(node):
        statement = state.statements[place.leaf.statement]
        if any(access.array == array for access in statement.accesses):
            scatter = scatter_of(statement.body)
            if scatter is None or scatter.target.array != array:
                reason = f"needs {array} to be read only where it is written, unlike in {statement.name}"
                raise IllegalSchedule(reason, array=array)
            found[place] = scatter
    return found


def indexed_arrays(state: State, node: Node) -> list[str]:
    """The arrays that a statement under `node` writes at an element that data chooses."""
    bodies = (state.statements[leaf.statement].body for leaf in node.contents.leaves)
    return list(dict.fromkeys(b.target.array for b in bodies if isinstance(b, Assign) and b.target.children))


def elected_arrays(state: State, node: Node) -> list[str]:
    """The arrays that a statement under `node` writes where it has been `Elected`."""
    scatters = (scatter_of(state.statements[leaf.statement].body) for leaf in node.contents.leaves)
    return list(dict.fromkeys(one.target.array for one in scatters if one and one.election))


def shared_operator(scatters: Iterable[Scatter]) -> Update | None:
    """The first update, if all are updates by its operator."""
    updates = [scatter.update for scatter in scatters]
    names = {update and update.operator.name for update in updates}
    return updates[0] if len(names) == 1 else None


@memoized
def commuting_operator(state: State, node: Node, array: str) -> str:
    """The operator of the `AtomicUpdate` that each write to `array` under `node` can be. Raises if there is none."""
    found = scatters_into(state, node, array)
    scatters = list(found.values())
    if not found or (dtype := state.arrays[array].dtype) not in NAMES:
        raise IllegalSchedule(f"has nothing to do: nothing there writes numbers to {array}", array=array)
    bodies = (state.statements[leaf.statement] for leaf in node.contents.leaves)
    written = {state.arrays[a.array].storage for statement in bodies for a in statement.accesses if a.writes}
    inside = outer_names(node.contents.loops.values())

    election, *others = {one.election and one.in_loops(state, place).election for place, one in found.items()}
    if election and not others and not any(one.checks_its_target for one in scatters):
        table, copy = election
        if table not in written and all(at.variables.isdisjoint(inside) for at in copy):
            return "alone"
    if all(scatter.is_store for scatter in scatters):
        value, *other_values = {scatter.in_loops(state, place).value for place, scatter in found.items()}
        is_steady = variables_of(value).isdisjoint(inside)
        if (
            is_steady
            and not other_values
            and all(state.arrays[x.array].storage not in written for x in loads_of(value))
        ):
            return "store"
        reason, detail = "the last of its stores has to win", "Take `elect` first."
    elif (update := shared_operator(scatters)) is None:
        reason, detail = "they are not updates by one associative operator", "Take `elect` first."
    elif update.operator.sums and not (state.fastmath and state.reassociate and dtype in (FLOAT32, FLOAT64)):
        reason, detail = "a sum of floats would round differently on each run", "Take `fixed_point` first."
    elif (not update.operator.sums and (update.operator.rounds or dtype.kind == "c")) or (
        dtype == BOOL and "xor" in update.operator.name
    ):
        reason, detail = f"no atomic instruction folds {NAMES[dtype]} by {update.operator.name}", ""
    else:
        return update.operator.name
    raise IllegalSchedule(
        f"needs writes to {array} whose order does not matter, but {reason}", detail=detail, array=array
    )


def atomic_mark(place: Place, array: str) -> Mark | None:
    """The outermost mark above a leaf that frees the writes to `array`."""
    label = Atomic(array)
    return next((node for node, _ in place.path if isinstance(node, Mark) and node.label == label), None)


def check_atomic_marks(state: State, places: Iterable[Place]) -> None:
    """Raise unless each `Atomic` mark above `places` is true, and its array stays in global memory there."""
    for place in places:
        for label in place.labels(Atomic):
            mark = atomic_mark(place, label.array)
            assert mark is not None
            commuting_operator(state, mark, label.array)
            if label.array in [one.array for one in place.labels(Stage)] or Reduce(label.array) in place.labels(Reduce):
                raise IllegalSchedule(
                    f"cannot stage or reduce {label.array}, whose writes are atomic", array=label.array
                )


def checks_in(roots: Iterable[Expression]) -> list[Checked]:
    return [node for node in postorder(roots) if isinstance(node, Checked)]


def retargeted(scatter: Scatter, target: Element, operator: str, term: Expression) -> Assign:
    """Under the scatter's conditions, fold `term` into another `target`."""
    return replace(scatter, target=target, value=Apply(target.dtype, operator, (target, term))).body
