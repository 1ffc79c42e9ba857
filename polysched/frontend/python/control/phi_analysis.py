"""The scalar phis of a loop: how large their ints get, and which types they have after it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import islpy as isl

from polysched.frontend.python.control.scalar_phis import PhiLayout, PhiValue, ScalarPhi, layout_for, phi_value
from polysched.frontend.python.numbers.int_arithmetic import span_of
from polysched.frontend.tracing.booleans import any_true, both_true, is_possible, negated
from polysched.frontend.tracing.dtype_rules import PYTHON_INT, Kind, kind_of
from polysched.frontend.tracing.int_bounds import bind_phis, index_bound, new_phi_symbol, solve_phis
from polysched.frontend.tracing.intervals import invariant
from polysched.frontend.tracing.iteration_spaces import IterationSpace
from polysched.frontend.tracing.python_ints import coarse_limit
from polysched.frontend.tracing.tracers import Case, size
from polysched.frontend.tracing.unions import cases_of, tagged_by_value, union_number
from polysched.model.arithmetic.wide import INT64_MAX, WIDE_MAX
from polysched.model.dtypes import BOOL
from polysched.model.expressions import Apply, conjuncts, constant
from polysched.model.index import ZERO, Index, index, negation


class LoopPhis:
    """The phis of one loop: its own, which start at their `initial` values, and the `outer` ones that it assigns.

    The loop has no iteration unless the bool `entered` is true.
    """

    def __init__(
        self, space: IterationSpace, entered: Any, initial: Mapping[str, Any], outer: Mapping[str, PhiValue]
    ) -> None:
        self.space, self.recorder, self.facts = space, space.recorder, space.recorder.facts
        self.entered, self.initial = entered, initial
        # What earlier traces of the body have shown. The bounds are None while the ints are assumed to be small.
        self.layouts: dict[str, PhiLayout | None] = {}
        self._solved: dict[str, Index | None] | None = None
        # In this trace: each phi's value before the loop, at the start of the body, and at its end.
        self._firsts = dict(outer)
        self.heads: dict[str, PhiValue] = {}
        self._ends: dict[str, PhiValue] = {}
        self._symbols: dict[str, str] = {}
        self._bounds: dict[str, Index] = {}
        self._since = 0

    def give_layout(self, name: str, layout: PhiLayout | None) -> None:
        self.layouts[name], self._solved = layout, None

    def name_of(self, phi: ScalarPhi) -> str | None:
        """The variable that `phi` is for. None if an outer loop has made it."""
        return next((name for name in self.layouts if self._firsts[name].phi is phi), None)

    def make_phi(self, name: str) -> None:
        value, layout = self.initial[name], self.layouts[name]
        while (roomier := layout_for(self.recorder, value, layout)) is not layout:
            layout = roomier
        self.layouts[name] = roomier
        self._firsts[name] = phi_value(ScalarPhi(self.recorder, name, roomier, value), value)

    def begin(self) -> None:
        """Give each phi its value for the start of the body."""
        self.heads, self._ends, self._symbols, self._since = {}, {}, {}, len(self.recorder.operations)
        for name, first in self._firsts.items():
            kinds, bound = first.phi.layout.kinds, ZERO
            if PYTHON_INT in kinds and self._solved is not None:
                bound = self._solved[name] or _capacity(first.phi)
            elif PYTHON_INT in kinds:
                self._symbols[name] = new_phi_symbol(self.facts)
                bound = index(self._symbols[name])
            self.heads[name] = PhiValue(first.phi, kinds, bound)

    def end(self, variables: Mapping[str, Any]) -> None:
        """Take note of the variables at the end of the body."""
        for name, head in self.heads.items():
            end = found if isinstance(found := variables.get(name), PhiValue) else head
            self._ends[name] = self._ends.get(name, end).joined(end)

    def settle(self) -> bool:
        """Solve for the bound of each Python int. False if the body assumed a smaller one, and must be retraced."""
        found, symbols = self._solved, self._symbols
        if found is None:
            firsts = {symbol: self._firsts[name].abs_bound for name, symbol in symbols.items()}
            ends = {symbol: self._ends[name].abs_bound for name, symbol in symbols.items()}
            iterations = index_bound(self.facts, self.space.count)
            values = solve_phis(self.facts, firsts, ends, iterations)
            unbounded = [name for name, symbol in symbols.items() if values[symbol] is None]
            if caps := {symbols[name]: cap for name in unbounded if (cap := self._cap(name)) is not None}:
                values = solve_phis(self.facts, firsts, ends | caps, iterations)
            found = {name: values[symbol] for name, symbol in symbols.items()}
        self._bounds = {name: bound or _capacity(self.heads[name].phi) for name, bound in found.items()}
        if not bind_phis(self.facts, {symbol: self._bounds[name] for name, symbol in symbols.items()}):
            self._solved = found
            return False
        return True

    def _cap(self, name: str) -> Index | None:
        """The bound of an int that is clamped, as by `d = min(d * 2, 1024)`. That needs its sign, so an interval."""
        phi = self.heads[name].phi
        if name not in self.layouts or len(phi.elements) > 1:
            return None
        writes = self.recorder.writes_to(phi.unified.at(), self._since)
        span = invariant(self.recorder, span_of(self.recorder, self.initial[name]), writes)
        return None if span is None else index(int(span.magnitude))

    def worth_peeling(self) -> str | None:
        """A variable whose type differs only in the first iteration, but whose tag every iteration would read."""
        for name in self.layouts:
            first, end = self.initial[name], self._ends[name]
            if len(end.kinds) == 1 and end.phi.needs_its_tag(self._since):
                return name
            # The first integer beats an infinity, and no dtype holds both that and an int64.
            if type(first) is float and math.isinf(first) and not all(member.held for member in end.phi.layout.members):
                return name
        return None

    def after(self, name: str) -> Any:
        """The value of a variable after the loop."""
        end, bound = self._ends[name], self._bounds.get(name, ZERO)
        if name not in self.layouts:
            is_never_empty = self.entered is True and self.space.is_never_empty()
            return PhiValue(end.phi, end.kinds if is_never_empty else end.kinds | self._firsts[name].kinds, bound)
        mixed = len(end.phi.layout.members) > 1
        if mixed:
            end = replace(end, kinds=end.kinds - _overwritten_kinds(end.phi, self._since) or end.kinds)
        is_empty = mixed and size(self.recorder, negation(self.space.is_entered), boolean=True)
        is_empty = mixed and any_true([is_empty, negated(self.entered)])
        return _final_value(self.initial[name], end, bound, is_empty, self._since)


def _capacity(phi: ScalarPhi) -> Index:
    """The bound of any int that the phi can hold. Coarse sums with this bound take no more terms."""
    if phi.layout.coarse:
        return index(1 + coarse_limit(phi.layout.coarse) + WIDE_MAX)
    return index(1 + (WIDE_MAX if any(member.wide for member in phi.layout.members) else INT64_MAX))


def _overwritten_kinds(phi: ScalarPhi, since: int) -> set[Kind]:
    """The kinds that the loop never gives a variable, if it is certain to give it another.

    So `s = 0.0` with `if 0 <= i + d < n: s += x[i + d]` ends with the type of `x`, since `d = 0` always passes.
    """
    facts, found = phi.recorder.facts, set()
    depth = len(facts.scope.loops)
    for (kind, role), flag in phi.elements.items():
        writes = phi.recorder.writes_to(flag.at(), since)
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


def _final_value(first: Any, end: PhiValue, bound: Index, is_empty: Any, since: int) -> Any:
    """A variable after its loop, from its `first` value and what is known at the `end` of the body.

    Its tags are read only as a last resort, since they make more work for the loop.
    """
    phi, recorder = end.phi, end.phi.recorder
    stored = phi.cases(phi.elements, bound)
    before = {kind_of(case.value): both_true(is_empty, case.when) for case in cases_of(recorder, first)}
    if len(end.kinds) == 1:
        (last,) = end.kinds
        whens = before | {last: any_true([before.get(last, False), negated(is_empty)])}
        cases = [Case(when, stored[kind].value) for kind, when in whens.items() if is_possible(recorder, when)]
        cases = cases or [stored[last]]
    else:
        cases = list(stored.values())
        members = phi.layout.members
        starts_so = list(before) == [members[0].kind] and members[0].constant is not None
        if len(members) == 2 and starts_so and not phi.layout.is_apart(members[1]) and _is_running_extreme(phi, since):
            cases = tagged_by_value(recorder, phi.unified, cases)
    return cases[0].value if len(cases) == 1 else union_number(recorder, phi.unified, cases)


def _is_running_extreme(phi: ScalarPhi, since: int) -> bool:
    """Whether the variable takes a new value only if that beats the old one, as a running maximum does."""
    recorder, old = phi.recorder, phi.unified.at()
    writes = [operation for operation in recorder.writes_to(old, since) if operation.kind == "rebind"]
    first = phi.layout.members[0].constant
    if len(writes) != 1 or first != first:
        return False
    new = recorder.inlined(writes[0].value)
    conditions = [] if writes[0].predicate is None else conjuncts(recorder.inlined(writes[0].predicate))
    if isinstance(new, Apply) and new.operation in ("maximum", "minimum"):
        return new.operands[0] is old
    if isinstance(new, Apply) and new.operation == "where" and new.operands[2] is old:
        conditions, new = conjuncts(new.operands[0]), new.operands[1]
    tests = (node for node in conditions if isinstance(node, Apply) and node.operation in ("less", "greater"))
    return any(set(node.operands) == {old, new} for node in tests)
