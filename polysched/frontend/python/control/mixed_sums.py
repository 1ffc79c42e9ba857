"""A sum of NumPy's floats and Python's numbers, as `s += max(x[i], 1e-6)` is.

Python adds in float64 until it meets the first of NumPy's, and in that one's dtype from then on. Followed step by step,
each addition would wait for the type of the last. But a sum may be wider than its terms and take them in any order. So
they all go into one float64, and two folds of `and` say which type the result has.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from polysched.frontend.python.control.scalar_phis import ScalarPhi, carried_scalar
from polysched.frontend.tracing.booleans import any_true, both_true, negated
from polysched.frontend.tracing.conversions import converted, copied, read
from polysched.frontend.tracing.dtype_rules import PYTHON_FLOAT, PYTHON_INT, Kind, dtype_of, kind_of, kind_order
from polysched.frontend.tracing.int_bounds import EXACT_IN_FLOAT, proved_within
from polysched.frontend.tracing.python_ints import abs_bound, narrow_int
from polysched.frontend.tracing.queries import is_python_int, is_python_number
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Case, Tensor, Tracer
from polysched.frontend.tracing.unions import cases_of, union_number
from polysched.model.dtypes import BOOL, FLOAT64, INT64, is_float
from polysched.model.expressions import apply, test
from polysched.model.index import index

# No loop has enough ints of this size to make a sum that float64 rounds.
_LARGEST_INT = 2**12


class TermTooLarge(Exception):
    """A term is an int that may be too large for the mixed sum of `name`."""

    def __init__(self, name: str) -> None:
        self.name = name


def is_mixed_sum(phi: ScalarPhi, since: int) -> bool:
    """Whether a sum has one NumPy float among its types, and the operations from `since` on depend on its tag."""
    kinds = phi.layout.kinds
    strong = [dtype for dtype, weak in kinds - {PYTHON_INT, PYTHON_FLOAT} if not weak and is_float(dtype)]
    if len(kinds - {PYTHON_INT, PYTHON_FLOAT}) != 1 or not strong:
        return False
    return len(kinds) > 2 or phi.needs_its_tag(since)


class MixedSum(Tracer):
    """The variable `name` inside a loop that only adds to it. After the loop it has one of `kinds`."""

    def __init__(self, recorder: Recorder, name: str, first: Any, kinds: Collection[Kind]) -> None:
        self.recorder, self._name, self._kinds = recorder, name, sorted(kinds, key=kind_order)
        total, is_python, is_int = self._parts(first)
        self._total = carried_scalar(recorder, name, total)
        self._flags = [carried_scalar(recorder, f"{name}_type", flag) for flag in (is_python, is_int)]

    def _parts(self, term: Any) -> list[Any]:
        """Its value, whether it is Python's, and whether it is an integer as well."""
        recorder = self.recorder
        cases = [case for case in cases_of(recorder, term) if is_python_number(case.value)]
        ints = [case for case in cases if not is_float(dtype_of(case.value))]
        bounds = (abs_bound(recorder, value) for _, value in ints if is_python_int(value))
        if PYTHON_INT in self._kinds and not all(proved_within(recorder.facts, n, _LARGEST_INT) for n in bounds):
            raise TermTooLarge(self._name)
        flags = (read(recorder, any_true(case.when for case in some), BOOL) for some in (cases, ints))
        return [read(recorder, term, FLOAT64), *flags]

    def _fold(self, operation: str, term: Any) -> MixedSum:
        value, *flags = self._parts(term)
        self.recorder.write("rebind", (), self._total.at(), apply(operation, self._total.at(), value))
        for flag, holds in zip(self._flags, flags, strict=True):
            self.recorder.write("rebind", (), flag.at(), test("logical_and", flag.at(), holds))
        return self

    def __add__(self, term: Any) -> MixedSum:
        return self._fold("add", term)

    def __sub__(self, term: Any) -> MixedSum:
        return self._fold("subtract", term)

    __iadd__, __isub__ = __add__, __sub__

    def result(self) -> Any:
        recorder, total = self.recorder, copied(self._total)
        is_python, is_int = (replace(flag, weak=True) for flag in self._flags)
        *weak, (dtype, _) = self._kinds
        cases = [Case(negated(is_python), unified := converted(recorder, total, dtype))]
        if PYTHON_FLOAT in weak:
            when = both_true(is_python, negated(is_int)) if PYTHON_INT in weak else is_python
            cases.append(Case(when, replace(total, weak=True)))
        if PYTHON_INT in weak:
            whole = narrow_int(recorder, read(recorder, total, INT64), index(EXACT_IN_FLOAT))
            cases.append(Case(is_int, whole))
        return union_number(recorder, unified, cases)


def kinds_by_data(recorder: Recorder, value: Any) -> list[Kind]:
    """The types of a sum, if data decides between them and NumPy's is one."""
    cases = cases_of(recorder, value)
    is_mixed = any(isinstance(case.when, Tensor) for case in cases) and not is_python_number(value)
    return [kind_of(case.value) for case in cases] if is_mixed else []
