"""Sum up a run of iterations as a few numbers, which give its effect on any values that it starts from.

    s = a[t]*s + x[t]       is the pair (a[t], x[t]), and (a, x) then (b, y) is (b*a, b*x + y)

Such a summary is a matrix and a vector over a semiring, or for one variable a line between two limits. Composing
summaries is associative, so chunks can be summed up apart. Variables that fit no one kind come in layers, each of which
may depend in any way on those before it.

Summaries only serve to predict where a chunk starts. `seams.py` checks each prediction, so a wrong one costs time.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from polysched.analysis.recurrences.transition import TIME, Recurrence, Variable, depending_on_any, guarded
from polysched.analysis.semirings import Semiring, Values, as_scaling, operation_of
from polysched.errors import IllegalSchedule
from polysched.model.dtypes import BOOL, COMPLEX128, FLOAT64, INT64, UINT64, DType, is_float, is_inexact
from polysched.model.expressions import (
    Apply,
    Constant,
    Element,
    Expression,
    constant,
    postorder,
    rewrite,
    substitute,
    variables_of,
    where,
    with_parts,
)
from polysched.model.index import index

# Each layer takes another pass over the input. Each entry of a summary takes a register, and shared memory.
MOST_LAYERS, MOST_ENTRIES = 3, 48


class Layer(ABC):
    """Some `variables`, and the summaries of their iterations: lists of entries of `dtype`.

    `identity` is the summary of no iteration, and `step` that of the one at `TIME`.
    """

    variables: Sequence[Variable]
    dtype: DType
    identity: Values
    step: Values

    @abstractmethod
    def composed(self, earlier: Values, later: Values) -> Values:
        """The summary of two runs, one after the other."""

    @abstractmethod
    def applied(self, summary: Values, values: Values) -> Values:
        """The variables after a run, from their `values` before it."""


@dataclass(frozen=True)
class Prediction:
    """The `layers`, and the `delayed` variables, which just hold an earlier input: their values at `TIME`."""

    layers: tuple[Layer, ...]
    delayed: Mapping[Expression, Expression]


def prediction_of(recurrence: Recurrence) -> Prediction:
    """Raises `IllegalSchedule` if some variable fits no kind of summary."""
    left = [replace(one, next=rewrite(one.next, _whatever_the_type)) for one in recurrence.variables]
    delayed: dict[Expression, Expression] = {}
    while found := next((one for one in left if _is_delayed(recurrence, one, left)), None):
        delayed[found.value] = _delayed_value(recurrence, found)
        left = [replace(one, next=with_parts(one.next, delayed)) for one in left if one is not found]

    layers: list[Layer] = []
    while left:
        layer = max(_possible_layers(left), key=lambda layer: len(layer.variables), default=None)
        if layer is None:
            name = min(left, key=lambda one: len(recurrence.sources(one))).home.array
            raise IllegalSchedule(f"needs a recurrence that is linear, or of sums and extremes, unlike that of {name}")
        layers.append(layer)
        left = [one for one in left if one not in layer.variables]
    if len(layers) > MOST_LAYERS or any(len(layer.identity) > MOST_ENTRIES for layer in layers):
        raise IllegalSchedule(
            f"needs at most {MOST_LAYERS} layers of variables, each summed up in {MOST_ENTRIES} numbers"
        )
    return Prediction(tuple(layers), delayed)


def _whatever_the_type(node: Expression) -> Expression:
    """A Python variable that starts as 0 and becomes a float32 is computed in either type, as a flag says."""
    match node:
        case Apply(_, "where", (_, then, otherwise)) if _untyped(then) is _untyped(otherwise):
            return min(then, otherwise, key=lambda side: len(postorder([side])))
    return node


def _untyped(root: Expression) -> Expression:
    def change(node: Expression) -> Expression:
        if isinstance(node, Apply):
            return node.operands[0] if node.operation == "cast" else replace(node, dtype=FLOAT64)
        if isinstance(node, Constant) and node.dtype.kind in "iuf":
            with np.errstate(over="ignore"):
                return constant(node.value, np.dtype(np.float32))
        return node

    return rewrite(root, change)


def _is_delayed(recurrence: Recurrence, variable: Variable, among: Sequence[Variable]) -> bool:
    changing = {*(one.value for one in among), *recurrence.overwritten}
    return changing.isdisjoint(postorder([variable.next]))


def _delayed_value(recurrence: Recurrence, variable: Variable) -> Expression:
    earlier = index(TIME) - recurrence.times.step
    has_run = recurrence.times.contain(earlier)
    return where(has_run, guarded(substitute(variable.next, {TIME: earlier}), has_run), variable.initial)


def _possible_layers(variables: Sequence[Variable]) -> Iterator[Layer]:
    """The largest layer of each kind, among the variables that have none yet."""
    unknown = [one.value for one in variables]
    for ring in _semirings(variables):
        reader = _LinearReader(ring, unknown)
        forms = {one: form for one in variables if (form := reader.read(one.next)) is not None}
        while open_ended := [one for one in forms if not forms[one].keys() <= {None, *(x.value for x in forms)}]:
            del forms[open_ended[0]]
        if forms:
            yield _Linear(replace(ring, resets=reader.resets), forms)
    for variable in variables:
        if (step := _read_clamped(variable, unknown)) is not None:
            yield _Clamped(variable, step)


def _semirings(variables: Sequence[Variable]) -> Iterator[Semiring]:
    yield Semiring("add", "multiply", FLOAT64, "f", -0.0, 1)
    yield Semiring("add", "multiply", INT64, "iu", 0, 1)
    yield Semiring("add", "multiply", COMPLEX128, "fc", complex(-0.0, -0.0), 1)
    yield Semiring("maximum", "add", FLOAT64, "iuf", -np.inf, 0)
    yield Semiring("minimum", "add", FLOAT64, "iuf", np.inf, 0)
    yield Semiring("logaddexp", "add", FLOAT64, "f", -np.inf, 0)
    yield Semiring("logical_or", "logical_and", BOOL, "b", 0, 1)
    yield Semiring("logical_xor", "logical_and", BOOL, "b", 0, 1)
    yield Semiring("bitwise_xor", "bitwise_and", INT64, "iu", 0, -1)
    yield Semiring("bitwise_or", "bitwise_and", INT64, "iu", 0, -1)
    unknown, nodes = [one.value for one in variables], postorder(one.next for one in variables)
    changing = depending_on_any(unknown, nodes)
    for node in nodes:
        match node:
            case Apply(dtype, "remainder" | "bitwise_and" as operation, (value, by)) if value in changing:
                is_mask = isinstance(by, Constant) and by.dtype.kind in "iu" and not int(by.value) & (int(by.value) + 1)
                if (is_mask or operation == "remainder") and by not in changing and TIME not in variables_of(by):
                    yield Semiring("add", "multiply", UINT64 if dtype == UINT64 else INT64, "iu", 0, 1, (operation, by))


# The coefficient of each variable, and under None the term that has none.
_Form = dict[Expression | None, Expression]


class _LinearReader:
    """Reads expressions as sums of the `unknown` variables times coefficients. `resets` tells of a choice of none."""

    def __init__(self, ring: Semiring, unknown: Values) -> None:
        self.ring, self.unknown, self.resets = ring, unknown, False

    def read(self, root: Expression) -> _Form | None:
        nodes = postorder([root])
        self.changing = depending_on_any(self.unknown, nodes)
        self.forms: dict[Expression, _Form] = {one: {one: self.ring.number(self.ring.one)} for one in self.unknown}
        for node in nodes:
            if isinstance(node, Apply) and node in self.changing and (form := self._of_operation(node)) is not None:
                self.forms[node] = form
        return self._form(root)

    def _form(self, node: Expression) -> _Form | None:
        if not self.ring.covers(node.dtype):
            return None
        return self.forms.get(node) if node in self.changing else {None: self.ring.lifted(node)}

    def _of_operation(self, node: Apply) -> _Form | None:
        ring, (name, operands) = self.ring, operation_of(node)
        if not ring.covers(node.dtype):
            return None
        if name == "cast":
            return self._form(operands[0]) if is_inexact(node.dtype) or not is_inexact(operands[0].dtype) else None
        if (name, operands[-1]) == ring.modulus:
            return self._form(operands[0])
        if name == "where":
            return None if operands[0] in self.changing else self._chosen(*operands)
        if name == ring.plus:
            return self._added(*map(self._form, operands))
        if ring.plus == "add":
            if name == "subtract":
                negated = as_scaling("negative", operands[1:], self.changing, ring.dtype)
                return self._added(self._form(operands[0]), self._scaled(*negated or ()))
            scaling = as_scaling(name, operands, self.changing, ring.dtype)
            return None if scaling is None else self._scaled(*scaling)
        if name == "subtract" and ring.times == "add" and operands[1] not in self.changing:
            return self._scaled(operands[0], Apply(ring.dtype, "negative", (ring.lifted(operands[1]),)))
        if name == ring.times and not self.changing.issuperset(operands):
            return self._scaled(*sorted(operands, key=lambda operand: operand not in self.changing))
        if name == "logical_not" and ring.plus == "logical_xor":
            return self._added(self._form(operands[0]), {None: ring.number(1)})
        return None

    def _added(self, first: _Form | None, second: _Form | None) -> _Form | None:
        if first is None or second is None:
            return None
        return {key: self.ring.sum([form[key] for form in (first, second) if key in form]) for key in first | second}

    def _scaled(self, value: Expression, factor: Expression) -> _Form | None:
        form, factor = self._form(value), self.ring.lifted(factor)
        return form and {key: self.ring.product(factor, coefficient) for key, coefficient in form.items()}

    def _chosen(self, condition: Expression, then: Expression, otherwise: Expression) -> _Form | None:
        first, second, zero = self._form(then), self._form(otherwise), self.ring.number(self.ring.zero)
        if first is None or second is None:
            return None
        self.resets |= first.keys() - {None} != second.keys() - {None} and not _is_by_index(condition)
        return {key: where(condition, first.get(key, zero), second.get(key, zero)) for key in first | second}


def _is_by_index(condition: Expression) -> bool:
    return not condition.children and not isinstance(condition, Element)


class _Linear(Layer):
    """`variables = matrix @ variables + vector`. The entries are those `positions` that some run can make nonzero.

    A position is a pair of variables, the second of which is None for the vector.
    """

    def __init__(self, ring: Semiring, forms: Mapping[Variable, _Form]) -> None:
        self.ring, self.dtype, self.variables = ring, ring.dtype, list(forms)
        rows: dict[Expression, _Form] = {variable.value: form for variable, form in forms.items()}
        reached: dict[Expression, set[Expression | None]] = {row: {row} for row in rows}
        for _ in rows:
            for row, form in rows.items():
                reached[row].update(form, *(reached[column] for column in form if column is not None))
        self.rows = list(rows)
        matrix = [(row, column) for row in rows for column in rows if column in reached[row]]
        self.positions = [*matrix, *((row, None) for row in rows if None in reached[row])]
        self.identity = [ring.number(ring.one if row is column else ring.zero) for row, column in self.positions]
        self.step = [rows[row].get(column, ring.number(ring.zero)) for row, column in self.positions]

    def composed(self, earlier: Values, later: Values) -> Values:
        first, second = (dict(zip(self.positions, summary, strict=True)) for summary in (earlier, later))
        zero, entries = self.ring.number(self.ring.zero), []
        for row, column in self.positions:
            terms = [self.ring.product(second.get((row, by), zero), first.get((by, column), zero)) for by in self.rows]
            entries.append(self.ring.sum([*terms, second[row, None]] if column is None else terms))
        return entries

    def applied(self, summary: Values, values: Values) -> Values:
        known: _Form = dict(zip(self.rows, values, strict=True))
        terms: dict[Expression, list[Expression]] = {row: [] for row in self.rows}
        for (row, column), entry in zip(self.positions, summary, strict=True):
            terms[row].append(entry if column is None else self.ring.product(entry, known[column]))
        return [self.ring.sum(some) for some in terms.values()]


_REALS = Semiring("add", "multiply", FLOAT64, "iuf", -0.0, 1)


class _Clamped(Layer):
    """`variable = clip(slope*variable + offset, least, most)`, with these four entries."""

    dtype = FLOAT64
    # Limits are finite, so that a slope of 0 makes no NaN of them.
    identity = tuple(constant(value, FLOAT64) for value in (1, -0.0, np.finfo(float).min, np.finfo(float).max))

    def __init__(self, variable: Variable, step: Values) -> None:
        self.variables, self.step = [variable], step

    def composed(self, earlier: Values, later: Values) -> Values:
        return _clamped_twice(earlier, later)

    def applied(self, summary: Values, values: Values) -> Values:
        return [_clipped(summary, values[0])]


def _clipped(summary: Values, value: Expression) -> Expression:
    slope, offset, least, most = summary
    result = _REALS.sum([_REALS.product(slope, value), offset])
    for name, limit, no_limit in ("maximum", least, _Clamped.identity[2]), ("minimum", most, _Clamped.identity[3]):
        result = result if limit is no_limit else Apply(FLOAT64, name, (result, limit))
    return result


def _clamped_twice(earlier: Values, later: Values) -> Values:
    """The earlier limits go through the later run, which swaps them if its slope is negative."""
    slope, offset, *limits = earlier
    ends = tuple(_clipped(later, limit) for limit in limits)
    if not (isinstance(later[0], Constant) and later[0].value > 0):
        ends = Apply(FLOAT64, "minimum", ends), Apply(FLOAT64, "maximum", ends)
    return [_REALS.product(later[0], slope), _REALS.sum([_REALS.product(later[0], offset), later[1]]), *ends]


def _read_clamped(variable: Variable, unknown: Values) -> Values | None:
    """The summary of one iteration, if that only scales, shifts and limits the variable, or chooses among such."""
    nodes, (one, zero, lowest, highest) = postorder([variable.next]), _Clamped.identity
    changing = depending_on_any(unknown, nodes)
    found: dict[Expression, Values | None] = {variable.value: _Clamped.identity}

    def summary(node: Expression) -> Values | None:
        if not _REALS.covers(node.dtype):
            return None
        return found.get(node) if node in changing else [zero, _REALS.lifted(node), lowest, highest]

    def then(node: Expression, *later: Expression) -> Values | None:
        if (earlier := summary(node)) is None:
            return None
        composed = _clamped_twice(earlier, later)
        return [*composed[:2], *later[2:]] if tuple(earlier[2:]) == (lowest, highest) else composed

    def of_operation(node: Apply) -> Values | None:
        name, operands = operation_of(node)
        if name == "cast":
            return summary(operands[0]) if is_float(node.dtype) or not is_float(operands[0].dtype) else None
        if name == "where":
            first, second = map(summary, operands[1:])
            if operands[0] in changing or first is None or second is None:
                return None
            return [where(operands[0], a, b) for a, b in zip(first, second, strict=True)]
        if scaling := as_scaling(name, operands, changing, FLOAT64) if name != "left_shift" else None:
            return then(scaling[0], scaling[1], zero, lowest, highest)
        if len(operands) != 2 or changing.issuperset(operands):
            return None
        value, other = sorted(operands, key=lambda operand: operand not in changing)
        other = _REALS.lifted(other)
        if name == "subtract" and value is operands[0]:
            name, other = "add", Apply(FLOAT64, "negative", (other,))
        entries = {
            "add": (one, other, lowest, highest),
            "subtract": (constant(-1, FLOAT64), other, lowest, highest),
            "maximum": (one, zero, other, highest),
            "minimum": (one, zero, lowest, other),
        }
        return then(value, *entries[name]) if name in entries else None

    for node in nodes:
        if isinstance(node, Apply) and node in changing and _REALS.covers(node.dtype):
            found[node] = of_operation(node)
    return summary(variable.next)
