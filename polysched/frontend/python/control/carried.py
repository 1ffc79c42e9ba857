"""The numbers that go round a loop: how large they get, and which types they have at its end."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import islpy as isl

from polysched.frontend.python.control.cells import Cell, Holder, Layout, cell_of, layout_for
from polysched.frontend.python.numbers.integers import span_of
from polysched.frontend.tracing.choices import (
    PYTHON_INT,
    Kind,
    any_true,
    both_true,
    cases_of,
    either,
    is_possible,
    kind_of,
    told_apart,
    untrue,
)
from polysched.frontend.tracing.intervals import invariant
from polysched.frontend.tracing.iteration import Walk
from polysched.frontend.tracing.magnitudes import new_growth, reach_of, settle, solved
from polysched.frontend.tracing.values import Case, size
from polysched.frontend.tracing.words import coarse_limit
from polysched.model.arithmetic.wide import INT64_MAX, WIDE_MAX
from polysched.model.dtypes import BOOL
from polysched.model.expressions import Apply, Expression, constant
from polysched.model.index import ZERO, Index, index, negation


class Numbers:
    """Those of one loop. It has holders of its own for some that start at `initial`, and shares the `outer` cells."""

    def __init__(self, walk: Walk, initial: Mapping[str, Any], outer: Mapping[str, Cell]) -> None:
        self.walk, self.recorder, self.facts = walk, walk.recorder, walk.recorder.facts
        self.initial = initial
        # What earlier traces of the body have shown. The reaches are None while the ints may be presumed small.
        self.layouts: dict[str, Layout | None] = {}
        self._reaches: dict[str, Index | None] | None = None
        # In this trace: each cell before the loop, at the start of the body, and at its end.
        self._firsts = dict(outer)
        self.heads: dict[str, Cell] = {}
        self._ends: dict[str, Cell] = {}
        self._growths: dict[str, str] = {}
        self._bounds: dict[str, Index] = {}
        self._since = 0

    def runs(self) -> bool:
        """Whether the loop certainly has an iteration."""
        return self.facts.proves(self.walk.includes(self.walk.start))

    def give_layout(self, name: str, layout: Layout | None) -> None:
        self.layouts[name], self._reaches = layout, None

    def name_of(self, holder: Holder) -> str | None:
        """None if an outer loop has made the holder."""
        return next((name for name in self.layouts if self._firsts[name].holder is holder), None)

    def hold(self, name: str) -> None:
        value, layout = self.initial[name], self.layouts[name]
        while (roomier := layout_for(self.recorder, value, layout)) is not layout:
            layout = roomier
        self.layouts[name] = roomier
        self._firsts[name] = cell_of(Holder(self.recorder, name, roomier, value), value)

    def begin(self) -> None:
        """Make the cells for the start of the body."""
        self.heads, self._ends, self._growths, self._since = {}, {}, {}, len(self.recorder.operations)
        for name, first in self._firsts.items():
            kinds, bound = first.holder.layout.kinds, ZERO
            if PYTHON_INT in kinds and self._reaches is not None:
                bound = self._reaches[name] or _capacity(first.holder)
            elif PYTHON_INT in kinds:
                self._growths[name] = new_growth(self.facts)
                bound = index(self._growths[name])
            self.heads[name] = Cell(first.holder, kinds, bound)

    def end(self, variables: Mapping[str, Any]) -> None:
        """Take note of the variables at the end of the body."""
        for name, head in self.heads.items():
            end = found if isinstance(found := variables.get(name), Cell) else head
            self._ends[name] = self._ends.get(name, end).joined(end)

    def settle(self) -> bool:
        """Find the reach of each Python int. False if the body has taken one for smaller, and must be traced again."""
        found, growths = self._reaches, self._growths
        if found is None:
            firsts = {growth: self._firsts[name].reach for name, growth in growths.items()}
            ends = {growth: self._ends[name].reach for name, growth in growths.items()}
            iterations = reach_of(self.facts, self.walk.count)
            values = solved(self.facts, firsts, ends, iterations)
            exploding = [name for name, growth in growths.items() if values[growth] is None]
            if caps := {growths[name]: cap for name in exploding if (cap := self._cap(name)) is not None}:
                values = solved(self.facts, firsts, ends | caps, iterations)
            found = {name: values[growth] for name, growth in growths.items()}
        self._bounds = {name: bound or _capacity(self.heads[name].holder) for name, bound in found.items()}
        if not settle(self.facts, {growth: self._bounds[name] for name, growth in growths.items()}):
            self._reaches = found
            return False
        return True

    def _cap(self, name: str) -> Index | None:
        """The reach of an int that is clamped, as by `d = min(d * 2, 1024)`. That turns on its sign."""
        holder = self.heads[name].holder
        if name not in self.layouts or len(holder.elements) > 1:
            return None
        operations = self.recorder.operations[self._since :]
        writes = [operation for operation in operations if operation.target is holder.carrier.at()]
        span = invariant(self.recorder, span_of(self.recorder, self.initial[name]), writes)
        return None if span is None else index(int(span.magnitude))

    def worth_peeling(self) -> str | None:
        """A variable that only the first iteration finds with another type, and that makes all of them ask for it."""
        for name in self.layouts:
            first, end = self.initial[name], self._ends[name]
            if len(end.kinds) == 1 and _turns_on_its_type(end.holder, self._since):
                return name
            # The first integer beats an infinity, and no dtype holds both that and an int64.
            if type(first) is float and math.isinf(first) and not all(form.held for form in end.holder.layout.forms):
                return name
        return None

    def after(self, name: str) -> Any:
        """A variable behind the loop."""
        end, bound = self._ends[name], self._bounds.get(name, ZERO)
        if name not in self.layouts:
            return Cell(end.holder, end.kinds if self.runs() else end.kinds | self._firsts[name].kinds, bound)
        mixed = len(end.holder.layout.forms) > 1
        if mixed:
            end = replace(end, kinds=end.kinds - _left_behind(end.holder, self._since) or end.kinds)
        is_empty = mixed and size(self.recorder, negation(self.walk.includes(self.walk.start)), boolean=True)
        return _final_value(self.initial[name], end, bound, is_empty, self._since)


def _capacity(holder: Holder) -> Index:
    """The reach of any int that the holder can have. Coarse sums that have it take no more terms."""
    if holder.layout.coarse:
        return index(1 + coarse_limit(holder.layout.coarse) + WIDE_MAX)
    return index(1 + (WIDE_MAX if any(form.wide for form in holder.layout.forms) else INT64_MAX))


def _left_behind(holder: Holder, since: int) -> set[Kind]:
    """The kinds that the loop never gives a variable, if it is certain to give it another.

    So `s = 0.0` with `if 0 <= i + d < n: s += x[i + d]` ends with the type of `x`, since `d = 0` always passes.
    """
    facts, found = holder.recorder.facts, set()
    depth = len(facts.scope.loops)
    for (kind, role), flag in holder.elements.items():
        writes = [operation for operation in holder.recorder.operations[since:] if operation.target is flag.at()]
        cleared = Apply(BOOL, "logical_and", (flag.at(), constant(False, BOOL)))
        if kind is None or role != "type" or any(write.value is not cleared for write in writes):
            continue
        missed = facts.scope.domain.intersect_params(facts.sizes.context)
        for write in writes:
            if write.predicate is None:
                inner = len(write.scope.loops) - depth
                missed = missed.subtract(write.scope.domain.project_out(isl.dim_type.set, depth, inner))
        if missed.is_empty():
            found.add(kind)
    return found


def _turns_on_its_type(holder: Holder, since: int) -> bool:
    """Whether the operations from position `since` on need the variable's type to compute its next value."""
    sources = holder.recorder.sources(holder.carrier.storage.key, since)
    return any(flag.storage.key in sources for flag in holder.flags)


def _final_value(first: Any, end: Cell, bound: Index, is_empty: Any, since: int) -> Any:
    """A variable after its loop, from its `first` value and the cell at the `end` of the body.

    Its flags are read only as a last resort, since they make more work for the loop.
    """
    holder, recorder = end.holder, end.holder.recorder
    stored = holder.cases(holder.elements, bound)
    before = {kind_of(case.value): both_true(is_empty, case.when) for case in cases_of(recorder, first)}
    if len(end.kinds) == 1:
        (last,) = end.kinds
        whens = before | {last: any_true([before.get(last, False), untrue(is_empty)])}
        cases = [Case(when, stored[kind].value) for kind, when in whens.items() if is_possible(recorder, when)]
        cases = cases or [stored[last]]
    else:
        cases = list(stored.values())
        forms = holder.layout.forms
        starts_so = list(before) == [forms[0].kind] and forms[0].constant is not None
        if len(forms) == 2 and starts_so and not holder.layout.is_apart(forms[1]) and _never_returns(holder, since):
            cases = told_apart(recorder, holder.carrier, cases)
    return cases[0].value if len(cases) == 1 else either(recorder, holder.carrier, cases)


def _never_returns(holder: Holder, since: int) -> bool:
    """Whether the variable takes a new value only if that beats the old one, as a running maximum does."""
    recorder, old = holder.recorder, holder.carrier.at()
    writes = [operation for operation in recorder.operations[since:] if operation.target is old]
    writes = [operation for operation in writes if operation.kind == "rebind"]
    first = holder.layout.forms[0].constant
    if len(writes) != 1 or first != first:
        return False
    new = recorder.inlined(writes[0].value)
    conditions = [] if writes[0].predicate is None else _conjuncts(recorder.inlined(writes[0].predicate))
    if isinstance(new, Apply) and new.operation in ("maximum", "minimum"):
        return new.operands[0] is old
    if isinstance(new, Apply) and new.operation == "where" and new.operands[2] is old:
        conditions, new = _conjuncts(new.operands[0]), new.operands[1]
    tests = (node for node in conditions if isinstance(node, Apply) and node.operation in ("less", "greater"))
    return any(set(node.operands) == {old, new} for node in tests)


def _conjuncts(condition: Expression) -> Sequence[Expression]:
    if isinstance(condition, Apply) and condition.operation == "logical_and":
        return [part for operand in condition.operands for part in _conjuncts(operand)]
    return [condition]
