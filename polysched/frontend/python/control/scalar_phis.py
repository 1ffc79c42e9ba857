"""Phis for numbers: the storage of a number that a loop carries from one iteration to the next.

A variable that is always of one type has one element. One of a union type has its unified value, a tag for each type
but the last, and an element for each case that neither the unified value nor a constant gives. Every assignment writes
them all, and those that nothing reads are dead code.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from polysched.frontend.python.control.variables import Placeholder, Retrace
from polysched.frontend.tracing import python_ints
from polysched.frontend.tracing.booleans import any_true, negated
from polysched.frontend.tracing.conversions import can_hold, copied, read
from polysched.frontend.tracing.dtype_rules import PYTHON_INT, Kind, common_type, kind_of, kind_order, unit_of
from polysched.frontend.tracing.int_bounds import max_bound
from polysched.frontend.tracing.queries import is_constant, is_number, is_same_constant
from polysched.frontend.tracing.recorder import Recorder, backward_slice
from polysched.frontend.tracing.tracers import Case, Tensor, Wide, scalar
from polysched.frontend.tracing.unions import cases_by_kind, cases_of, from_unified, union_number
from polysched.model.dtypes import BOOL, INT64, UINT64, DType, is_inexact
from polysched.model.expressions import Expression, constant, test
from polysched.model.index import ZERO, Index

_COARSE_ROLES = ("coarse", "high", "top")


@dataclass(frozen=True)
class CaseLayout:
    """How a phi keeps one case: as a `constant`, `held` in the unified value, or in elements of its own.

    A Python int may be `wide`, and while it is only added to has this many `coarse` sums for its high limb.
    """

    kind: Kind
    constant: Any = None
    held: bool = True
    wide: bool = False
    coarse: int = 1


@dataclass(frozen=True)
class PhiLayout:
    """How a phi keeps each of its cases, and the `dtype` of its unified value."""

    members: tuple[CaseLayout, ...]
    dtype: DType

    @property
    def kinds(self) -> frozenset[Kind]:
        return frozenset(member.kind for member in self.members)

    @property
    def coarse(self) -> int:
        """How many coarse sums its Python int has."""
        return max(member.coarse if member.wide else 0 for member in self.members)

    def is_apart(self, member: CaseLayout) -> bool:
        """Whether a case has elements of its own.

        An integer unified value reports a fault for what it cannot hold, so then no case may depend on it.
        """
        if len(self.members) == 1:
            return member.wide
        shares = member.held and (is_inexact(self.dtype) or all(other.held for other in self.members))
        return member.constant is None and not shares


def layout_for(recorder: Recorder, value: Any, layout: PhiLayout | None = None) -> PhiLayout:
    """A layout that holds `value` too: `layout` itself if that does.

    With a new kind, every case is again assumed to be held, since the body may now be traced differently.
    """
    values = [python_ints.legalised(recorder, case.value) for case in cases_of(recorder, value)]
    members = {} if layout is None else {member.kind: member for member in layout.members}
    if layout is None or any(kind_of(each) not in members for each in values):
        for each in values:
            members.setdefault(kind_of(each), CaseLayout(kind_of(each), each if is_constant(each) else None))
        ordered = tuple(replace(members[kind], held=True) for kind in sorted(members, key=kind_order))
        return PhiLayout(ordered, common_type(*map(unit_of, members)))
    changed = False
    for each in values:
        old = member = members[kind_of(each)]
        if python_ints.is_wide(each) and not member.wide:
            member = replace(member, wide=True)
        elif python_ints.is_wide(each) and member.coarse and not 0 < python_ints.coarse_count(each) <= member.coarse:
            member = replace(member, coarse=python_ints.coarse_count(each))
        if len(members) > 1 and member.constant is not None and not is_same_constant(member.constant, each):
            member = replace(member, constant=None)
        if len(members) > 1 and member.held and not can_hold(recorder, layout.dtype, each):
            if layout.dtype.kind in "iu" and layout.dtype not in (INT64, UINT64):
                return replace(layout, dtype=INT64)
            member = replace(member, held=False)
        members[member.kind], changed = member, changed or member is not old
    return replace(layout, members=tuple(members.values())) if changed else layout


class WidenPhi(Retrace):
    """The loop of `phi` must be traced again with this `layout`. With none, the variable was given no number."""

    def __init__(self, phi: ScalarPhi, layout: PhiLayout | None) -> None:
        self.phi = phi
        self.layout = layout


def as_variable(name: str, copy: Tensor) -> Tensor:
    """Make a new tensor the storage of a variable, which a loop will write again."""
    storage = copy.storage
    storage.name, storage.pinned, storage.value, storage.closed_form = name, True, None, None
    return copy


def carried_scalar(recorder: Recorder, name: str, first: Expression) -> Tensor:
    return as_variable(name, scalar(recorder, first))


class ScalarPhi:
    """The elements of the variable `name`, which start with the value `first`."""

    def __init__(self, recorder: Recorder, name: str, layout: PhiLayout, first: Any) -> None:
        self.recorder, self.layout = recorder, layout
        self.elements = {
            part: carried_scalar(recorder, f"{name}_{part[1]}" if part[1] else name, value)
            for part, value in self._parts(first).items()
        }

    @property
    def unified(self) -> Tensor:
        return self.elements[None, ""]

    def needs_its_tag(self, since: int) -> bool:
        """Whether the operations from position `since` on need the variable's type to compute its next value."""
        sources = backward_slice([self.unified.storage.key], self.recorder.operations[since:])
        return any(flag.storage.key in sources for (_, role), flag in self.elements.items() if role == "type")

    def _parts(self, value: Any) -> dict[tuple[Kind | None, str], Expression]:
        recorder, layout = self.recorder, self.layout
        cases = cases_by_kind(recorder, value)
        may_not_fit = any(member.wide or not member.held for member in layout.members)
        with recorder.predicated(constant(True, BOOL) if may_not_fit else None):
            parts: dict[tuple[Kind | None, str], Expression] = {(None, ""): read(recorder, value, layout.dtype)}
        for member in layout.members:
            when, own = cases.get(member.kind, Case(False, unit_of(member.kind)))
            if member is not layout.members[-1]:
                parts[member.kind, "type"] = read(recorder, when, BOOL)
            if layout.is_apart(member) and member.wide and member.coarse:
                for role, part in zip(_COARSE_ROLES, python_ints.coarse_of(recorder, own, member.coarse), strict=False):
                    parts[member.kind, role] = part
                parts[member.kind, "low"] = python_ints.limbs_of(recorder, own)[1]
            elif layout.is_apart(member) and member.wide:
                parts[member.kind, "high"], parts[member.kind, "low"] = python_ints.limbs_of(recorder, own)
            elif layout.is_apart(member):
                parts[member.kind, "value"] = read(recorder, own, member.kind[0])
        return parts

    def write(self, value: Any) -> None:
        if not is_number(value):
            raise WidenPhi(self, None)
        if (layout := layout_for(self.recorder, value, self.layout)) is not self.layout:
            raise WidenPhi(self, layout)
        # All are read before any is written.
        parts = self._parts(value)
        for part, new in parts.items():
            element = self.elements[part].at()
            if part[1] == "type" and new is constant(False, BOOL):
                new = test("logical_and", element, new)  # In this form it is a fold.
            self.recorder.write("rebind", (), element, new)

    def cases(self, elements: Mapping[tuple[Kind | None, str], Tensor], bound: Index) -> dict[Kind, Case]:
        """The case of each kind, from the elements or from copies of them. `bound` is the bound of a Python int."""
        cases: dict[Kind, Case] = {}
        for member in self.layout.members:
            kind, last = member.kind, member is self.layout.members[-1]
            if len(self.layout.members) > 1 and member.constant is not None:
                value = member.constant
            elif not self.layout.is_apart(member):
                value = from_unified(self.recorder, elements[None, ""], kind)
            elif member.wide and member.coarse:
                roles = ("low", *_COARSE_ROLES[: member.coarse])
                low, *coarse = (replace(elements[kind, role], weak=True) for role in roles)
                value = python_ints.coarse_int(self.recorder, coarse, low, bound)
            elif member.wide:
                high, low = (replace(elements[kind, role], weak=True) for role in ("high", "low"))
                value = python_ints.with_limbs(self.recorder, Wide(high, low), bound)
            else:
                value = replace(elements[kind, "value"], weak=kind[1])
            if kind == PYTHON_INT and isinstance(value, Tensor):
                value = replace(value, abs_bound=bound)
            others = (case.when for case in cases.values())
            cases[kind] = Case(negated(any_true(others)) if last else replace(elements[kind, "type"], weak=True), value)
        return cases


@dataclass(frozen=True, eq=False)
class PhiValue(Placeholder):
    """What is known of a variable in a `phi` at one point of a loop: its `kinds`, and as a Python int its bound.

    `known` is its value where that needs no load.
    """

    phi: ScalarPhi
    kinds: frozenset[Kind]
    abs_bound: Index
    known: Any = None

    def load(self) -> Any:
        if self.known is not None:
            return self.known
        recorder = self.phi.recorder
        copies = {part: copied(element) for part, element in self.phi.elements.items()}
        cases = [case for kind, case in self.phi.cases(copies, self.abs_bound).items() if kind in self.kinds]
        return cases[0].value if len(cases) == 1 else union_number(recorder, copies[None, ""], cases)

    def given(self, value: Any) -> PhiValue:
        self.phi.write(value)
        return phi_value(self.phi, value)

    def joined(self, other: PhiValue) -> PhiValue:
        facts = self.phi.recorder.facts
        return PhiValue(self.phi, self.kinds | other.kinds, max_bound(facts, self.abs_bound, other.abs_bound))


def phi_value(phi: ScalarPhi, value: Any) -> PhiValue:
    """What is known of a phi that has just been given `value`."""
    recorder = phi.recorder
    cases, count = cases_by_kind(recorder, value), phi.layout.coarse
    own = cases[PYTHON_INT].value if PYTHON_INT in cases else None
    bound = ZERO
    if own is not None:
        bound = python_ints.coarse_bound(recorder, own, count) if count else python_ints.abs_bound(recorder, own)
    return PhiValue(phi, frozenset(cases), bound, None if isinstance(value, Tensor) else value)
