"""Try a chain's repairs on one short row, against the source's own folds. This shares nothing with their derivation.

The repairs are identities of real numbers, so one that is wrong is wrong at nearly every point. Whatever needs a fold's
result is evaluated in float64, with no rounding in between. Infinities and overflow are left to the tests.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from polysched.analysis.chains.reading import COLUMN, Link
from polysched.analysis.chains.repairs import Summary
from polysched.analysis.chains.totals import Earlier, Total
from polysched.analysis.evaluation import applied, as_dtype
from polysched.analysis.folds import Operator
from polysched.errors import InternalError
from polysched.model.dtypes import BOOL, FLOAT64, is_float
from polysched.model.expressions import (
    Apply,
    Checked,
    Constant,
    Expression,
    IndexValue,
    Scalar,
    postorder,
    variables_of,
)

_COLUMNS, _TOLERANCE = 5, 1e-3
# Beyond this, float64 would hide an overflow that the repairs count on.
_LARGEST = 1e15


def check_repairs(summary: Summary) -> None:
    row = _Row()
    with np.errstate(all="ignore"):
        results, scales = _in_turn(row, summary)
        totals = _in_one_pass(row, summary)
        for link, scale in scales.items():
            wanted, found = results[link.target], row.value(summary.results[link], 0, {**results, **totals})
            if not np.isfinite(float(wanted)) or scale > _LARGEST:
                return
            if not abs(float(found) - float(wanted)) <= _TOLERANCE * scale:
                raise InternalError(f"the repairs of {link.main.name} give {found} on a trial row, and not {wanted}")


def _in_turn(row: "_Row", summary: Summary) -> tuple[dict[Expression, Any], dict[Link, float]]:
    """The source's result of each fold, from its neutral value, and the size of its terms."""
    results, scales = dict[Expression, Any](), {}
    for link in summary.chain.folds:
        operator = link.update.operator
        terms = [row.value(link.update.term, column, results) for column in range(_COLUMNS)]
        results[link.target] = row.value(operator.neutral, 0, {})
        for term in terms:
            results[link.target] = row.folded(operator, results[link.target], term)
        scales[link] = sum(abs(float(term)) for term in terms) + _TOLERANCE if operator.rounds else 0
    return results, scales


def _in_one_pass(row: "_Row", summary: Summary) -> dict[Expression, Any]:
    """With a tile of one column, and each repair in place and in its order."""
    totals: dict[Expression, Any] = {total: row.value(total.operator.neutral, 0, {}) for total in summary.totals}
    absolute = [total for total in summary.totals if not total.is_relative]
    for column in range(_COLUMNS):
        before: dict[Expression, Any] = {Earlier(total.dtype, total): totals[total] for total in summary.totals}
        for total in absolute:
            totals[total] = row.folded(total.operator, totals[total], row.value(total.term, column, {}))
        for total, repair in summary.repairs.items():
            totals[total] = before[Earlier(total.dtype, total)] = row.value(repair, column, {**totals, **before})
        for total in summary.repairs:
            totals[total] = row.folded(total.operator, totals[total], row.value(total.term, column, totals))
    return totals


class _Row:
    """Gives each element and each parameter a value, which is the same on every run."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._given: dict[tuple[Expression, int], Any] = {}

    def value(self, root: Expression, column: int, known: Mapping[Expression, Any]) -> Any:
        values, exact = dict(known), set(known)
        for node in postorder([root], known.__contains__):
            assert not isinstance(node, Total | Earlier)
            if isinstance(node, Apply):
                operands = [values[operand] for operand in node.operands]
                if is_float(node.dtype) and not exact.isdisjoint(node.operands):
                    exact.add(node)
                    operands = [np.float64(x) if is_float(x.dtype) else x for x in operands]
                values[node] = applied(node.operation, FLOAT64 if node in exact else node.dtype, operands)
            else:
                values[node] = values[node.value] if isinstance(node, Checked) else self._leaf(node, column)
        return values[root]

    def folded(self, operator: Operator, total: Any, term: Any) -> Any:
        first, second = Scalar(operator.dtype, "total"), Scalar(operator.dtype, "term")
        return self.value(operator(first, second), 0, {first: total, second: term})

    def _leaf(self, node: Expression, column: int) -> Any:
        if isinstance(node, Constant):
            return node.value
        if isinstance(node, IndexValue):
            return as_dtype(node.value.evaluate(defaultdict(lambda: 101, {COLUMN: column})), node.dtype)
        key = node, column if COLUMN in variables_of(node) else 0
        if key not in self._given:
            number = self._random.uniform(0.5, 4)
            self._given[key] = as_dtype(number > 1.5 if node.dtype == BOOL else number, node.dtype)
        return self._given[key]
