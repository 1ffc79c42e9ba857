"""Phis for arrays that a loop rebinds: a copy for each dtype that the array may have, and tags for the real one."""

from collections.abc import Sequence
from dataclasses import replace

from polysched.frontend.numpy.result_orders import mark_if_uncertain
from polysched.frontend.python.control.scalar_phis import as_variable, carried_scalar
from polysched.frontend.tracing.conversions import converted, copied, read
from polysched.frontend.tracing.memory_order import UncertainOrder, kept_order
from polysched.frontend.tracing.queries import is_union_array
from polysched.frontend.tracing.tracers import Case, Tensor
from polysched.frontend.tracing.unions import case_in, cases_by_dtype, union_array
from polysched.model.dtypes import BOOL, DType


class ArrayPhi:
    """The variable `name`, which starts as `first`. With `unstable_order`, its layout may differ between iterations."""

    def __init__(self, name: str, first: Tensor, dtypes: Sequence[DType], unstable_order: bool) -> None:
        self.recorder = recorder = first.recorder
        self.copies: dict[DType, Tensor] = {}
        self.flags: dict[DType, Tensor] = {}  # None are needed for one dtype.
        for dtype in dtypes:
            when, value = case_in(first, dtype)
            order = kept_order(value.ndim, [value])
            copy = copied(value, UncertainOrder(order) if unstable_order else order)
            mark_if_uncertain(copy, value)
            note_copy(name, value, copy)
            self.copies[dtype] = as_variable(name, copy)
            if len(dtypes) > 1:
                self.flags[dtype] = carried_scalar(recorder, f"{name}_type", read(recorder, when, BOOL))

    def load(self) -> Tensor:
        whens = {dtype: replace(copied(flag), weak=True) for dtype, flag in self.flags.items()}
        return union_array(self.recorder, [Case(whens.get(dtype, True), copy) for dtype, copy in self.copies.items()])

    def holds(self, array: Tensor) -> bool:
        return any(
            x.storage is copy.storage for _, x in cases_by_dtype(array).values() for copy in self.copies.values()
        )

    def lacks_a_case_of(self, array: Tensor) -> bool:
        return (is_union_array(array) or bool(self.flags)) and not cases_by_dtype(array).keys() <= self.copies.keys()

    def next_copies(self, array: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each copy that changes if the variable becomes `array`, with its new value."""
        pairs = ((copy, case_in(array, dtype).value if self.flags else array) for dtype, copy in self.copies.items())
        return [(copy, value) for copy, value in pairs if not copy.is_same_view(value)]

    def next_flags(self, array: Tensor) -> list[tuple[Tensor, Tensor]]:
        whens = {dtype: case.when for dtype, case in cases_by_dtype(array).items()}
        return [(flag, converted(self.recorder, whens.get(dtype, False), BOOL)) for dtype, flag in self.flags.items()]


def note_copy(name: str, value: Tensor, copy: Tensor) -> None:
    construct = f"writing in place to `{name}`, which a loop rebinds to or from a view, or to the array of that view,"
    hint = f"Assign to `{name}[:]`, or add .copy()."
    value.recorder.alias(value.storage, copy.storage, construct, hint, is_whole=value.is_whole and value.writeable)
