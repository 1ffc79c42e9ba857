"""The storage of a number that a loop carries round.

A variable that is always of one type has one element. One that is not has what an `Either` has: a carrier, a flag for
each type but the last, and room for the values that neither the carrier nor a constant gives. Every assignment writes
them all, and those that nothing reads are dead code.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from polysched.frontend.tracing.choices import (
    PYTHON_INT,
    Kind,
    any_true,
    cases_of,
    either,
    from_carrier,
    is_constant,
    is_same_constant,
    kind_of,
    kind_order,
    one_of,
    untrue,
)
from polysched.frontend.tracing.magnitudes import wider
from polysched.frontend.tracing.operands import common_type, copied, holds, read
from polysched.frontend.tracing.record import Recorder
from polysched.frontend.tracing.values import Case, Tensor, Wide, is_number, scalar
from polysched.frontend.tracing.words import (
    coarse_count,
    coarse_int,
    coarse_of,
    coarse_reach,
    is_wide,
    lowered,
    reach,
    test,
    with_words,
    words_of,
)
from polysched.model.dtypes import BOOL, INT64, UINT64, DType, is_float
from polysched.model.expressions import Expression, constant
from polysched.model.index import ZERO, Index

_COARSE_ROLES = ("coarse", "high", "top")


@dataclass(frozen=True)
class Form:
    """How the values of one kind are kept: as one `constant`, in the carrier if that has `held` them, or apart.

    A Python int may be `wide`, and while it is only added to has this many `coarse` sums for its high word.
    """

    kind: Kind
    constant: Any = None
    held: bool = True
    wide: bool = False
    coarse: int = 1


@dataclass(frozen=True)
class Layout:
    """`dtype` is the carrier's."""

    forms: tuple[Form, ...]
    dtype: DType

    @property
    def kinds(self) -> frozenset[Kind]:
        return frozenset(form.kind for form in self.forms)

    @property
    def coarse(self) -> int:
        """How many coarse sums its Python int has."""
        return max(form.coarse if form.wide else 0 for form in self.forms)

    def is_apart(self, form: Form) -> bool:
        """An integer carrier reports a fault for a value that it cannot hold, so then nothing may depend on it."""
        if len(self.forms) == 1:
            return form.wide
        shares = form.held and (is_float(self.dtype) or all(other.held for other in self.forms))
        return form.constant is None and not shares


def layout_for(recorder: Recorder, value: Any, layout: Layout | None = None) -> Layout:
    """A layout that takes `value` too: `layout` itself if that does.

    A new kind starts the search again, hopefully: what was traced without it may have been traced otherwise.
    """
    values = [lowered(recorder, case.value) for case in cases_of(recorder, value)]
    forms = {} if layout is None else {form.kind: form for form in layout.forms}
    if layout is None or any(kind_of(each) not in forms for each in values):
        for each in values:
            forms.setdefault(kind_of(each), Form(kind_of(each), each if is_constant(each) else None))
        ordered = tuple(replace(forms[kind], held=True) for kind in sorted(forms, key=kind_order))
        return Layout(ordered, common_type(*map(one_of, forms)))
    changed = False
    for each in values:
        old = form = forms[kind_of(each)]
        if is_wide(each) and not form.wide:
            form = replace(form, wide=True)
        elif is_wide(each) and form.coarse and not 0 < coarse_count(each) <= form.coarse:
            form = replace(form, coarse=coarse_count(each))
        if len(forms) > 1 and form.constant is not None and not is_same_constant(form.constant, each):
            form = replace(form, constant=None)
        if len(forms) > 1 and form.held and not holds(recorder, layout.dtype, each):
            if layout.dtype.kind in "iu" and layout.dtype not in (INT64, UINT64):
                return replace(layout, dtype=INT64)
            form = replace(form, held=False)
        forms[form.kind], changed = form, changed or form is not old
    return replace(layout, forms=tuple(forms.values())) if changed else layout


class Retype(Exception):
    """The loop that made `holder` must run again: it needs this `layout`, or with none has been given no number."""

    def __init__(self, holder: Holder, layout: Layout | None) -> None:
        self.holder = holder
        self.layout = layout


def as_variable(name: str, copy: Tensor) -> Tensor:
    """Make a new tensor the storage of a variable, which a loop will write again."""
    storage = copy.storage
    storage.name, storage.pinned, storage.value, storage.formula = name, True, None, None
    return copy


def carried_scalar(recorder: Recorder, name: str, first: Expression) -> Tensor:
    return as_variable(name, scalar(recorder, first))


class Holder:
    """The elements of the variable `name`, which start with the value `first`."""

    def __init__(self, recorder: Recorder, name: str, layout: Layout, first: Any) -> None:
        self.recorder, self.layout = recorder, layout
        self.elements = {
            part: carried_scalar(recorder, f"{name}_{part[1]}" if part[1] else name, value)
            for part, value in self._parts(first).items()
        }

    @property
    def carrier(self) -> Tensor:
        return self.elements[None, ""]

    @property
    def flags(self) -> list[Tensor]:
        return [element for (_, role), element in self.elements.items() if role == "type"]

    def _parts(self, value: Any) -> dict[tuple[Kind | None, str], Expression]:
        recorder, layout = self.recorder, self.layout
        cases = {kind_of(case.value): case for case in cases_of(recorder, value)}
        may_not_fit = any(form.wide or not form.held for form in layout.forms)
        with recorder.supposing(constant(True, BOOL) if may_not_fit else None):
            parts: dict[tuple[Kind | None, str], Expression] = {(None, ""): read(recorder, value, layout.dtype)}
        for form in layout.forms:
            when, own = cases.get(form.kind, Case(False, one_of(form.kind)))
            if form is not layout.forms[-1]:
                parts[form.kind, "type"] = read(recorder, when, BOOL)
            if layout.is_apart(form) and form.wide and form.coarse:
                for role, part in zip(_COARSE_ROLES, coarse_of(recorder, own, form.coarse), strict=False):
                    parts[form.kind, role] = part
                parts[form.kind, "low"] = words_of(recorder, own)[1]
            elif layout.is_apart(form) and form.wide:
                parts[form.kind, "high"], parts[form.kind, "low"] = words_of(recorder, own)
            elif layout.is_apart(form):
                parts[form.kind, "value"] = read(recorder, own, form.kind[0])
        return parts

    def write(self, value: Any) -> None:
        if not is_number(value):
            raise Retype(self, None)
        if (layout := layout_for(self.recorder, value, self.layout)) is not self.layout:
            raise Retype(self, layout)
        # All are read before any is written.
        parts = self._parts(value)
        for part, new in parts.items():
            element = self.elements[part].at()
            if part[1] == "type" and new is constant(False, BOOL):
                new = test("logical_and", element, new)  # In this form it is a fold.
            self.recorder.write("rebind", (), element, new)

    def cases(self, elements: Mapping[tuple[Kind | None, str], Tensor], bound: Index) -> dict[Kind, Case]:
        """The case of each kind, from the elements or from copies of them. `bound` is the reach of a Python int."""
        cases: dict[Kind, Case] = {}
        for form in self.layout.forms:
            kind, last = form.kind, form is self.layout.forms[-1]
            if len(self.layout.forms) > 1 and form.constant is not None:
                value = form.constant
            elif not self.layout.is_apart(form):
                value = from_carrier(self.recorder, elements[None, ""], kind)
            elif form.wide and form.coarse:
                roles = ("low", *_COARSE_ROLES[: form.coarse])
                low, *coarse = (replace(elements[kind, role], weak=True) for role in roles)
                value = coarse_int(self.recorder, coarse, low, bound)
            elif form.wide:
                high, low = (replace(elements[kind, role], weak=True) for role in ("high", "low"))
                value = with_words(self.recorder, Wide(high, low), bound)
            else:
                value = replace(elements[kind, "value"], weak=kind[1])
            if kind == PYTHON_INT and isinstance(value, Tensor):
                value = replace(value, reach=bound)
            others = (case.when for case in cases.values())
            cases[kind] = Case(untrue(any_true(others)) if last else replace(elements[kind, "type"], weak=True), value)
        return cases


@dataclass(frozen=True, eq=False)
class Cell:
    """What a variable in a `holder` is at one point of a loop: one of `kinds`, and as a Python int within `reach`.

    `known` is its value where that needs no load.
    """

    holder: Holder
    kinds: frozenset[Kind]
    reach: Index
    known: Any = None

    def load(self) -> Any:
        if self.known is not None:
            return self.known
        recorder = self.holder.recorder
        copies = {part: copied(element) for part, element in self.holder.elements.items()}
        cases = [case for kind, case in self.holder.cases(copies, self.reach).items() if kind in self.kinds]
        return cases[0].value if len(cases) == 1 else either(recorder, copies[None, ""], cases)

    def given(self, value: Any) -> Cell:
        self.holder.write(value)
        return cell_of(self.holder, value)

    def joined(self, other: Cell) -> Cell:
        facts = self.holder.recorder.facts
        return Cell(self.holder, self.kinds | other.kinds, wider(facts, self.reach, other.reach))


def cell_of(holder: Holder, value: Any) -> Cell:
    """The cell of a holder that has been given `value`."""
    recorder = holder.recorder
    values = {kind_of(case.value): case.value for case in cases_of(recorder, value)}
    own, count = values.get(PYTHON_INT), holder.layout.coarse
    bound = ZERO if own is None else coarse_reach(recorder, own, count) if count else reach(recorder, own)
    return Cell(holder, frozenset(values), bound, None if isinstance(value, Tensor) else value)
