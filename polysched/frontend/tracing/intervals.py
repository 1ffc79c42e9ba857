"""Value ranges of expressions, by interval arithmetic. They spare the checks that cannot fail.

In `math.sqrt(x * x + 1.0)` the square is at least 0, so the operand is at least 1, and there is nothing to check.
"""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from polysched.analysis.evaluation import applied
from polysched.analysis.intervals import Interval, hull, in_dtype, of_dtype, of_operation
from polysched.frontend.tracing.facts import Scope
from polysched.frontend.tracing.int_bounds import LONGEST
from polysched.frontend.tracing.recorder import Operation, Recorder
from polysched.model.dtypes import BOOL, INT64, is_complex, is_float
from polysched.model.expressions import Apply, Checked, Constant, Element, Expression, IndexValue, postorder
from polysched.model.index import TRUE, Index

_DEEPEST, _SHALLOW = 32, 16
_FEW = 4
_GUESSES = ((0, 2**31), (-(2**31), 2**31), (0, 2**48), (-(2**48), 2**48))
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "negative", "absolute", "cast")


def interval(recorder: Recorder, value: Expression) -> Interval:
    return _Analysis(recorder).of(value, recorder.facts.scope, 0)


def invariant(recorder: Recorder, first: Interval, writes: Sequence[Operation]) -> Interval | None:
    """An interval that an int64 variable never leaves, from its `first` value and all `writes` to it, if one is found.

    A guess holds if no write can leave it, and nothing on the way there can wrap.
    """
    for guess in _GUESSES:
        analysis = _Analysis(recorder, {write.target.array: Interval(*guess) for write in writes})
        found = reduce(hull, (analysis.of(write.value, write.scope, 0) for write in writes), first)
        if found.is_within(*guess) and of_dtype(INT64) not in analysis.known.values():
            return found
    return None


def possible_values(recorder: Recorder, value: Expression) -> list[Any] | None:
    """All that `value` can be, if it is arithmetic on a choice among a few constants."""
    found: dict[Expression, list[Any] | None] = {}
    for node in postorder([value := recorder.inlined(value, _SHALLOW)]):
        parts = [found[child] for child in node.children]
        values = [node.value] if isinstance(node, Constant) else None
        if isinstance(node, Apply) and node.operation == "where" and parts[1] and parts[2]:
            values = parts[1] + parts[2]
        elif isinstance(node, Apply) and node.operation in _ARITHMETIC and all(parts):
            values = [applied(node.operation, node.dtype, each) for each in itertools.product(*filter(None, parts))]
        distinct = list({each.tobytes(): each for each in values or ()}.values())
        found[node] = distinct if 0 < len(distinct) <= _FEW else None
    return found[value]


class _Analysis:
    def __init__(self, recorder: Recorder, assumed: dict[str, Interval] | None = None) -> None:
        self.recorder, self.assumed = recorder, assumed or {}
        self.known: dict[tuple[Expression, Scope], Interval] = {}

    def of(self, node: Expression, scope: Scope, depth: int) -> Interval:
        if (node, scope) not in self.known:
            found = self._node(node, scope, depth + 1) if depth < _DEEPEST and not is_complex(node.dtype) else None
            self.known[node, scope] = of_dtype(node.dtype) if found is None else in_dtype(found, node.dtype)
        return self.known[node, scope]

    def _node(self, node: Expression, scope: Scope, depth: int) -> Interval | None:
        match node:
            case Constant():
                value = float(node.value) if is_float(node.dtype) else int(node.value)
                return None if math.isnan(value) else Interval(value, value)
            case IndexValue():
                return self._index(node.value, scope)
            case Checked():  # What a failed check gives does not matter: the first fault is the one that is reported.
                return self.of(node.value, scope, depth)
            case Element() if node.array in self.assumed:
                return self.assumed[node.array]
            case Element():
                storage = self.recorder.storage[node.array]
                # An array of an outer loop may be written further down this one's body.
                steady = (storage.immutable and not storage.extents) or storage.scope.loops == scope.loops
                if storage.upper_bound is not None:
                    return Interval(0, min(self._index(storage.upper_bound, storage.scope).high, LONGEST))
                if storage.value is None or not steady:
                    return None
                found = self.of(storage.value, storage.scope, depth)
                return found if node.guard == TRUE else hull(found, Interval(0, 0))
            case Apply() if node.dtype != BOOL:
                return of_operation(node, [self.of(operand, scope, depth) for operand in node.operands])
        return None

    def _index(self, value: Index, scope: Scope) -> Interval:
        ranges = self.recorder.facts.sizes.ranges
        data_sizes, ends = self.recorder.facts.data_sizes, [end for loop in scope.loops for end in loop.span or ()]
        for name in data_sizes.among(value, *ends):
            known = data_sizes[name]
            ranges = ranges.between(name, known.low or -known.magnitude, known.high or known.magnitude)
        for loop in scope.loops:
            if loop.span is not None:
                ranges = ranges.between(loop.iterator, *loop.span)
        low, high = ranges.interval(value)
        # An index is computed only where it fits.
        return Interval(max(low, -(2**63)), min(high, 2**63 - 1))
