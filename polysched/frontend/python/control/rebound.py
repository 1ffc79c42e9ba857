"""The storage of an array that a loop rebinds: a copy for each dtype that it may have, and which is the real one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from polysched.frontend.python.control.cells import as_variable, carried_scalar
from polysched.frontend.tracing.choices import variant_in, variants_of, with_variants
from polysched.frontend.tracing.layouts import doubt_unless_alike
from polysched.frontend.tracing.operands import converted, copied, read
from polysched.frontend.tracing.shapes import Guessed, kept_order
from polysched.frontend.tracing.values import Case, Tensor
from polysched.model.dtypes import BOOL, DType


class Rebound:
    """The variable `name`, which starts as `first`. If it is `shifting`, its layout may differ between iterations."""

    def __init__(self, name: str, first: Tensor, dtypes: Sequence[DType], shifting: bool) -> None:
        self.recorder = recorder = first.recorder
        self.copies: dict[DType, Tensor] = {}
        self.flags: dict[DType, Tensor] = {}  # None are needed for one dtype.
        for dtype in dtypes:
            when, value = variant_in(first, dtype)
            order = kept_order(value.ndim, [value])
            copy = copied(value, Guessed(order) if shifting else order)
            doubt_unless_alike(copy, value)
            note_copy(name, value, copy)
            self.copies[dtype] = as_variable(name, copy)
            if len(dtypes) > 1:
                self.flags[dtype] = carried_scalar(recorder, f"{name}_type", read(recorder, when, BOOL))

    def load(self) -> Tensor:
        whens = {dtype: replace(copied(flag), weak=True) for dtype, flag in self.flags.items()}
        return with_variants(self.recorder, [Case(whens.get(dtype, True), copy) for dtype, copy in self.copies.items()])

    def holds(self, array: Tensor) -> bool:
        return any(x.storage is copy.storage for _, x in variants_of(array).values() for copy in self.copies.values())

    def lacks_a_variant_of(self, array: Tensor) -> bool:
        return bool(array.variants or self.flags) and not variants_of(array).keys() <= self.copies.keys()

    def next_copies(self, array: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each copy that changes if the variable becomes `array`, with its new value."""
        pairs = ((copy, variant_in(array, dtype).value if self.flags else array) for dtype, copy in self.copies.items())
        return [(copy, value) for copy, value in pairs if not copy.is_same_view(value)]

    def next_flags(self, array: Tensor) -> list[tuple[Tensor, Tensor]]:
        whens = {dtype: case.when for dtype, case in variants_of(array).items()}
        return [(flag, converted(self.recorder, whens.get(dtype, False), BOOL)) for dtype, flag in self.flags.items()]


def note_copy(name: str, value: Tensor, copy: Tensor) -> None:
    construct = f"writing in place to `{name}`, which a loop rebinds, or to an array that it may share memory with,"
    value.recorder.alias(value.storage, copy.storage, construct, f"Assign to `{name}[:]`, or add .copy().")
