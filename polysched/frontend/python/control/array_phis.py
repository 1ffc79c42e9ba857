"""Phis for arrays that a loop rebinds: a copy for each dtype that the array may have, and tags for the real one.

Where data decides a length, as in `z = z[abs(z) < 2]`, the copy has room for the longest, and the length is a phi too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from polysched.errors import Unsupported
from polysched.frontend.numpy.result_orders import mark_if_uncertain
from polysched.frontend.python.control.scalar_phis import as_variable, carried_scalar
from polysched.frontend.tracing.conversions import converted, copied, read
from polysched.frontend.tracing.from_data import data_size, most_elements
from polysched.frontend.tracing.memory_order import Order, UncertainOrder, kept_order
from polysched.frontend.tracing.queries import is_union_array
from polysched.frontend.tracing.tracers import Case, Tensor, scalar, whole
from polysched.frontend.tracing.unions import case_in, cases_by_dtype, union_array
from polysched.model.dtypes import BOOL, INT64, DType
from polysched.model.expressions import Expression, IndexValue, unspecified
from polysched.model.index import ZERO, Index, at_least, less


class ArrayPhi:
    """The variable `name`, which starts as `first`. With `unstable_order`, its layout may differ between iterations.

    `capacities` has the bound of each axis whose length changes.
    """

    def __init__(
        self, name: str, first: Tensor, dtypes: Sequence[DType], unstable_order: bool, capacities: Mapping[int, Index]
    ) -> None:
        self.recorder = recorder = first.recorder
        self._name, self._first, self._capacities = name, first, capacities
        self._lengths = {axis: carried_scalar(recorder, f"{name}_length", _length(first, axis)) for axis in capacities}
        self.copies: dict[DType, Tensor] = {}
        self.flags: dict[DType, Tensor] = {}  # None are needed for one dtype.
        for dtype in dtypes:
            when, value = case_in(first, dtype)
            order = kept_order(value.ndim, [value])
            copy = self._with_room(value, UncertainOrder(order) if unstable_order else order)
            mark_if_uncertain(copy, value)
            note_copy(name, value, copy)
            self.copies[dtype] = as_variable(name, copy)
            if len(dtypes) > 1:
                self.flags[dtype] = carried_scalar(recorder, f"{name}_type", read(recorder, when, BOOL))

    def _with_room(self, value: Tensor, order: Order) -> Tensor:
        extents = tuple(self._capacities.get(axis, extent) for axis, extent in enumerate(value.extents))
        if extents == value.extents:
            return copied(value, order)
        copy = whole(self.recorder, self.recorder.define(unspecified(value.dtype), extents, order))
        self.recorder.write("rebind", value.extents, copy.at(), value.at())
        return copy

    def _corner(self, copy: Tensor, lengths: Mapping[int, Index]) -> Tensor:
        return replace(copy, extents=tuple(lengths.get(axis, n) for axis, n in enumerate(copy.extents)))

    def load(self) -> Tensor:
        lengths = {
            axis: data_size(self.recorder, length.at(), ZERO, self._capacities[axis], "count", is_dense=True)
            for axis, length in self._lengths.items()
        }
        copies = {dtype: self._corner(copy, lengths) for dtype, copy in self.copies.items()}
        whens = {dtype: replace(copied(flag), weak=True) for dtype, flag in self.flags.items()}
        return union_array(self.recorder, [Case(whens.get(dtype, True), copy) for dtype, copy in copies.items()])

    def holds(self, array: Tensor) -> bool:
        return any(
            x.storage is copy.storage for _, x in cases_by_dtype(array).values() for copy in self.copies.values()
        )

    def lacks_a_case_of(self, array: Tensor) -> bool:
        return (is_union_array(array) or bool(self.flags)) and not cases_by_dtype(array).keys() <= self.copies.keys()

    def capacities_for(self, array: Tensor, data_ends_loop: bool) -> dict[int, Index] | None:
        """The capacities with which the variable could become `array`, if it cannot with its present ones.

        If `data_ends_loop`, it decides even a length that shrinks by a rule, as in `x = x[1:]`.
        """
        facts, found = self.recorder.facts, dict(self._capacities)
        for axis, (old, new) in enumerate(zip(self._first.extents, array.extents, strict=False)):
            is_by_data = facts.data_sizes.among(old, new) or (data_ends_loop and facts.proves(less(new, old)))
            if axis in found or (is_by_data and not facts.same(old, new)):
                before, after = (most_elements(self.recorder, (extent,)) for extent in (old, new))
                if before is None or after is None or not facts.proves(at_least(found.get(axis, after), after)):
                    hint = "Make an array that is long enough before the loop, and count how much of it is in use."
                    raise Unsupported(f"letting `{self._name}` grow without a bound in a loop", hint=hint)
                found.setdefault(axis, facts.greatest(before, after))
        return None if found == self._capacities else found

    def next_copies(self, array: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each copy that changes if the variable becomes `array`, with its new value."""
        lengths = {axis: extent for axis, extent in enumerate(array.extents) if axis in self._lengths}
        copies = {dtype: self._corner(copy, lengths) for dtype, copy in self.copies.items()}
        pairs = ((copy, case_in(array, dtype).value if self.flags else array) for dtype, copy in copies.items())
        return [(copy, value) for copy, value in pairs if not copy.is_same_view(value)]

    def next_scalars(self, array: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each tag and each length, with its new value."""
        whens = {dtype: case.when for dtype, case in cases_by_dtype(array).items()}
        tags = [(flag, converted(self.recorder, whens.get(dtype, False), BOOL)) for dtype, flag in self.flags.items()]
        return tags + [(length, scalar(self.recorder, _length(array, axis))) for axis, length in self._lengths.items()]


def _length(array: Tensor, axis: int) -> Expression:
    return IndexValue(INT64, array.recorder.facts.length(array.extents[axis]))


def note_copy(name: str, value: Tensor, copy: Tensor) -> None:
    construct = f"writing in place to `{name}`, which a loop rebinds to or from a view, or to the array of that view,"
    hint = f"Assign to `{name}[:]`, or add .copy()."
    value.recorder.alias(value.storage, copy.storage, construct, hint, is_whole=value.is_whole and value.writeable)
