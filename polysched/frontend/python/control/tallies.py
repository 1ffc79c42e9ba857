"""A sum of NumPy's floats and Python's numbers, as `s += max(x[i], 1e-6)` is.

Python adds in float64 until it meets the first of NumPy's, and in that one's dtype from then on. Followed step by step,
each addition would wait for the type of the last. But a sum may be wider than its terms and take them in any order. So
they all go into one float64, and two folds of `and` say which type the result has.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import Any

from polysched.frontend.python.control.cells import Holder, carried_scalar
from polysched.frontend.python.syntax.exits import Loop
from polysched.frontend.tracing.choices import (
    PYTHON_INT,
    Kind,
    any_true,
    both_true,
    cases_of,
    either,
    kind_of,
    kind_order,
    untrue,
)
from polysched.frontend.tracing.magnitudes import EXACT_IN_FLOAT, is_proved
from polysched.frontend.tracing.operands import converted, copied, dtype_of, read
from polysched.frontend.tracing.record import Recorder
from polysched.frontend.tracing.values import Case, Symbolic, Tensor, is_python_number
from polysched.frontend.tracing.words import apply, is_python_int, narrow_int, reach, test
from polysched.model.dtypes import BOOL, FLOAT64, INT64, is_float
from polysched.model.index import index

PYTHON_FLOAT: Kind = FLOAT64, True
# No loop has enough ints of this size to make a sum that float64 rounds.
_LARGEST_INT = 2**12


class Untallied(Exception):
    """A term is an int that may be too large for the tally of `name`."""

    def __init__(self, name: str) -> None:
        self.name = name


@lru_cache(maxsize=1024)
def only_summed(loop: Loop) -> frozenset[str]:
    """The names that a loop has no use for but to add to them, or subtract from them."""
    mentions = Counter(node.id for node in ast.walk(loop) if isinstance(node, ast.Name))
    in_sums = Counter[str]()
    for node in ast.walk(loop):
        match node:
            case ast.AugAssign(ast.Name(name), ast.Add() | ast.Sub()):
                in_sums[name] += 1
            case ast.Assign([ast.Name(name)], first):
                while isinstance(first, ast.BinOp) and isinstance(first.op, ast.Add | ast.Sub):
                    first = first.left
                in_sums[name] += 2 * (isinstance(first, ast.Name) and first.id == name)
    return frozenset(name for name, count in in_sums.items() if count == mentions[name])


def is_worth_a_tally(holder: Holder, since: int) -> bool:
    """Whether a sum has one NumPy float among its types, and the operations from `since` on are no plain folds."""
    kinds = holder.layout.kinds
    strong = [dtype for dtype, weak in kinds - {PYTHON_INT, PYTHON_FLOAT} if not weak and is_float(dtype)]
    if len(kinds - {PYTHON_INT, PYTHON_FLOAT}) != 1 or not strong:
        return False
    sources = holder.recorder.sources(holder.carrier.storage.key, since)
    return len(kinds) > 2 or any(flag.storage.key in sources for flag in holder.flags)


class Tally(Symbolic):
    """What the variable `name` is inside a loop that only adds to it. In the end it has one of `kinds`."""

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
        bounds = (reach(recorder, value) for _, value in ints if is_python_int(value))
        if PYTHON_INT in self._kinds and not all(is_proved(recorder.facts, n, _LARGEST_INT) for n in bounds):
            raise Untallied(self._name)
        flags = (read(recorder, any_true(case.when for case in some), BOOL) for some in (cases, ints))
        return [read(recorder, term, FLOAT64), *flags]

    def _fold(self, operation: str, term: Any) -> Tally:
        value, *flags = self._parts(term)
        self.recorder.write("rebind", (), self._total.at(), apply(operation, self._total.at(), value))
        for flag, holds in zip(self._flags, flags, strict=True):
            self.recorder.write("rebind", (), flag.at(), test("logical_and", flag.at(), holds))
        return self

    def __add__(self, term: Any) -> Tally:
        return self._fold("add", term)

    def __sub__(self, term: Any) -> Tally:
        return self._fold("subtract", term)

    __iadd__, __isub__ = __add__, __sub__

    def result(self) -> Any:
        recorder, total = self.recorder, copied(self._total)
        is_python, is_int = (replace(flag, weak=True) for flag in self._flags)
        *weak, (dtype, _) = self._kinds
        cases = [Case(untrue(is_python), carrier := converted(recorder, total, dtype))]
        if PYTHON_FLOAT in weak:
            when = both_true(is_python, untrue(is_int)) if PYTHON_INT in weak else is_python
            cases.append(Case(when, replace(total, weak=True)))
        if PYTHON_INT in weak:
            whole = narrow_int(recorder, read(recorder, total, INT64), index(EXACT_IN_FLOAT))
            cases.append(Case(is_int, whole))
        return either(recorder, carrier, cases)


def kinds_by_data(recorder: Recorder, value: Any) -> list[Kind]:
    """The types of a sum, if data decides between them and NumPy's is one."""
    cases = cases_of(recorder, value)
    is_mixed = any(isinstance(case.when, Tensor) for case in cases) and not is_python_number(value)
    return [kind_of(case.value) for case in cases] if is_mixed else []
