"""Tracers: the values that a traced function computes with. An operation on one calls its handler.

A `Size` is an integer that follows from sizes and iterators, a `Tensor` any other number or an array, and `Masked` is
`x[mask]`. Anything that is not a `Tracer` is an ordinary Python object, and a constant of the program.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.limits import unrolled
from polysched.frontend.tracing.builders import Subscript, substituted
from polysched.frontend.tracing.facts import NeedsCompaction
from polysched.frontend.tracing.handlers import ATTRIBUTES, HANDLERS, Handler, handler_of
from polysched.frontend.tracing.int_bounds import require_index_fits
from polysched.frontend.tracing.lenses import Lens
from polysched.frontend.tracing.recorder import Recorder, Shape, TensorStorage, axes, axis_names
from polysched.frontend.tracing.refusals import Outright, way_round_call
from polysched.model.dtypes import INT64, NAMES, DType
from polysched.model.expressions import Element, Expression
from polysched.model.index import ONE, ZERO, Index, equal, index, negation

# The keys of the handlers that make an index, and if they can a size, of a traced integer. See `from_data`.
AS_INDEX, WITHOUT_DATA = "as index", "without data"
# The keys of the handlers that call another once for each case of a union type.
SPLIT_NUMBERS, SPLIT_ARRAYS = "union numbers", "union arrays"
INFIX = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lshift", "rshift", "and", "or", "xor")


def dispatch(handler: Handler, recorder: Recorder, /, *args: Any, **kwargs: Any) -> Any:
    """Call a handler, once for each case of a union type if that makes a difference. See `union_calls`."""
    if recorder.has_union_arrays and union_arrays_in((args, kwargs)):
        return HANDLERS[SPLIT_ARRAYS](recorder, handler, args, kwargs)
    return dispatch_on_numbers(handler, recorder, args, kwargs)


def dispatch_on_numbers(handler: Handler, recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a handler. If it has assumed one type for a union number, undo that and call it for each case."""
    checkpoint, count = recorder.checkpoint(), len(recorder.assumed_types)
    result = handler(recorder, *args, **kwargs)
    if len(recorder.assumed_types) == count or not (numbers := union_numbers_in((args, kwargs))):
        return result
    presumed, recorder.assumed_types[count:] = recorder.assumed_types[count:], []
    numbers = [number for number in numbers if any(number is each for each in presumed)] or numbers
    recorder.roll_back(checkpoint)
    result = HANDLERS[SPLIT_NUMBERS](recorder, handler, args, kwargs, numbers)
    del recorder.assumed_types[count:]
    return result


def assume_type(value: Any) -> None:
    """Note that a handler has used one type for a value of a union type, so that `dispatch` splits the call."""
    value.recorder.assumed_types.append(value)


def _tensors_in(value: Any) -> list[Tensor]:
    if type(value) in (tuple, list, dict):
        items = value.values() if type(value) is dict else value
        return [array for item in items for array in _tensors_in(item)]
    return [value.values] if isinstance(value, Masked) else [value] if isinstance(value, Tensor) else []


def union_numbers_in(value: Any) -> list[Tensor]:
    """The union numbers that `value` is or holds, each once."""
    return list({id(number): number for number in _tensors_in(value) if number.unified is not None}.values())


def union_arrays_in(value: Any) -> list[Tensor]:
    """The union arrays that `value` is or holds."""
    return [array for array in _tensors_in(value) if array.cases and array.unified is None]


class Tracer:
    """A value that is known only when the program runs. Its operators record what they would do."""

    recorder: Recorder

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return dispatch(HANDLERS[getattr(np.ufunc, method)], self.recorder, ufunc, *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (handler := handler_of(function)) is None:
            name = f"{function.__module__}.{function.__name__}"
            raise Unsupported(name, hint=way_round_call(name))
        return dispatch(handler, self.recorder, *args, **kwargs)

    def _concrete(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(
            "using a traced value as a Python or NumPy one",
            hint="Its value is not known until the program runs. In place of a dict that it keys, use an array.",
        )

    __array__ = __float__ = __complex__ = _concrete

    def __bool__(self) -> bool:
        raise Unsupported(
            "the truth of a value that depends on data, here",
            hint="Use np.where, a mask as in `x[x > 0]`, or an `if` statement in a function with a source file.",
        )

    def __index__(self) -> int:
        raise Unsupported(
            "an integer that depends on data, here", hint="It can be a subscript or a bound, but no axis or key."
        )

    def __hash__(self) -> int:
        self._concrete()

    def __str__(self) -> str:
        self._concrete()


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Tracer, *others: Any) -> Any:
        return dispatch(HANDLERS[function], self.recorder, *((*others, self) if reflected else (self, *others)))

    return method


for _name in INFIX:
    setattr(Tracer, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(Tracer, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(Tracer, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__")))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(Tracer, f"__{_name}__", _operator(getattr(operator, _name)))


@dataclass(frozen=True, eq=False)
class Size(Tracer):
    """A Python int, or a Python bool if `boolean`, that follows from sizes, data sizes and iterators."""

    recorder: Recorder
    value: Index
    boolean: bool = False

    @property
    def truth(self) -> Index:
        return self.value if self.boolean else negation(equal(self.value, 0))

    def __bool__(self) -> bool:
        return self.recorder.facts.decide("a condition", self.truth)

    def __index__(self) -> int:
        if self.recorder.facts.data_sizes.among(self.value):
            hint = "Work on all the elements, with a mask or np.where, or do that part outside the function."
            raise Unsupported("a length that comes from data, where Python needs its value,", hint=hint)
        if not self.recorder.facts.varies(self.value):
            self.recorder.facts.specialise(self.value, "an integer that Python needs")
        hint = "It cannot count or index a list, nor bound a loop in a function whose source file cannot be read."
        raise Unsupported(f"a symbolic integer ({self.value}) where Python needs its value", hint=hint)

    def __repr__(self) -> str:
        return f"<traced {self.value}>"


def size(recorder: Recorder, value: Index, boolean: bool = False) -> Size | int:
    """`value` as the function sees it: a plain int or bool if it is constant."""
    if value.is_constant:
        return bool(value.constant) if boolean else int(value.constant)
    return Size(recorder, value, boolean)


def as_index(value: Any) -> Index:
    """An integer as a subscript, an extent or a bound, which kernels compute in 64 bits."""
    if isinstance(value, Size):
        require_index_fits(value.recorder.facts, value.value)
    return exact_index(value)


def exact_index(value: Any) -> Index:
    if isinstance(value, Tensor) and not value.ndim:
        return value.position() or HANDLERS[AS_INDEX](value.recorder, value)
    return value.value if isinstance(value, Size) else index(operator.index(value))


@dataclass(frozen=True, eq=False)
class Tensor(Tracer):
    """A view: its element at the point `axes(rank)` is `storage[subscripts]`, or what a `lens` makes of that.

    A `scalar` is a NumPy scalar, or if `weak` a Python number. Nothing writes to the storage of one.

    Some values are more than their own storage. Reading that alone is a fault wherever it would be wrong:

    - A value of a union type has `cases`. A number also has a `unified` value, which may be `exact`. See `unions`.
    - A Python int that may not fit int64 has two limbs in `wide`, or is held `as_float`. See `python_ints`.

    A Python int may have an `abs_bound`: see `int_bounds`. An array that stands for a list of numbers has `item_kinds`:
    for each type that an item may have, whether any item has it.
    """

    recorder: Recorder
    storage: TensorStorage
    extents: Shape
    subscripts: tuple[Subscript, ...]
    scalar: bool = False
    weak: bool = False
    writeable: bool = True
    cases: tuple[Case, ...] = ()
    unified: Tensor | None = None
    exact: bool = True
    abs_bound: Index | None = None
    wide: Wide | None = None
    as_float: Tensor | None = None
    item_kinds: Mapping[tuple[DType, bool], Any] | None = None
    lens: Lens | None = None

    @property
    def dtype(self) -> DType:
        return self.storage.dtype if self.lens is None else self.lens.value.dtype

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def is_whole(self) -> bool:
        return self.extents == self.storage.extents and self.subscripts == axes(self.ndim) and self.lens is None

    def is_same_view(self, other: object) -> bool:
        return isinstance(other, Tensor) and all(
            getattr(self, part) == getattr(other, part)
            for part in ("storage", "extents", "subscripts", "scalar", "lens")
        )

    def view(self, extents: Sequence[Index], point: Sequence[Subscript]) -> Tensor:
        """The view whose element at `axes(len(extents))` is this one's at `point`."""
        subscripts, lens = self._subscripts(point), self._lens(point)
        return Tensor(self.recorder, self.storage, tuple(extents), subscripts, writeable=self.writeable, lens=lens)

    def arranged(self, sources: Sequence[int | None]) -> Tensor:
        """The view whose axes are these of its own, or for None a new one of extent 1. Any other is read at zero."""
        point = [axes(len(sources))[sources.index(axis)] if axis in sources else ZERO for axis in range(self.ndim)]
        return self.view([ONE if axis is None else self.extents[axis] for axis in sources], point)

    def at(self, point: Sequence[Subscript] | None = None) -> Expression:
        """The view's element, to read or to write."""
        element, lens = self.element(point), self.lens if point is None else self._lens(point)
        return element if lens is None else lens.value

    def element(self, point: Sequence[Subscript] | None = None) -> Element:
        """The storage's element. It is the view's, unless that has a lens."""
        subscripts = self.subscripts if point is None else self._subscripts(point)
        if any(isinstance(subscript, Expression) for subscript in subscripts):
            self.storage.pinned = True
        return Element(self.storage.dtype, self.storage.key, subscripts)

    def position(self, point: Sequence[Index] | None = None) -> Index | None:
        """The element at `point` as an index, if it is an integer that no data decides."""
        found = self.recorder.closed_form_at(self.element(point)) if self.dtype == INT64 and not self.lens else None
        return None if found is None else found.numerator

    def _lens(self, point: Sequence[Subscript]) -> Lens | None:
        return self.lens and self.lens.moved(dict(zip(axis_names(self.ndim), point, strict=True)))

    def _subscripts(self, point: Sequence[Subscript]) -> tuple[Subscript, ...]:
        if tuple(point) == axes(self.ndim):
            return self.subscripts
        if self.subscripts == axes(self.ndim):
            return tuple(point)
        values = dict(zip(axis_names(self.ndim), point, strict=True))
        return tuple(substituted(subscript, values) for subscript in self.subscripts)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if (handler := handler_of(key := f".{name}")) is None:
            raise missing_attribute(name)
        return dispatch(handler, self.recorder, self) if key in ATTRIBUTES else Method(self, handler)

    def __getitem__(self, key: Any) -> Any:
        return dispatch(HANDLERS[operator.getitem], self.recorder, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        dispatch(HANDLERS[operator.setitem], self.recorder, self, key, value)

    def __index__(self) -> int:
        known = HANDLERS[WITHOUT_DATA](self.recorder, self)
        return operator.index(size(self.recorder, known.value)) if isinstance(known, Size) else super().__index__()

    def __len__(self) -> int:
        return operator.index(HANDLERS[len](self.recorder, self))

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in unrolled(len(self)))

    def __repr__(self) -> str:
        return f"<traced {NAMES[self.dtype]}{list(self.extents)}>"


@dataclass(frozen=True, eq=False)
class Wide:
    """The two limbs of a Python int of up to 128 bits. If it has more, only reading `high` is a fault.

    A sum that a loop carries also has `coarse` sums: see `python_ints`.
    """

    high: Tensor
    low: Tensor
    coarse: tuple[Tensor, ...] = ()


class Case(NamedTuple):
    """One member of a union type: a `value` of one type, which is the real one `when` that bool is true."""

    when: Any
    value: Any


@dataclass(frozen=True, eq=False)
class Masked(Tracer):
    """`x[mask]`, not compacted. `values` has every element. Its last axes are the mask's, and `after` more.

    `places` are the lines where it was read through the mask.
    """

    recorder: Recorder
    values: Tensor
    mask: Tensor
    after: int
    places: frozenset[str] = frozenset()

    def compact(self, *_: Any) -> NoReturn:
        """Start again with an array in place of this."""
        raise NeedsCompaction(self.places)

    __getitem__ = __setitem__ = __iter__ = __len__ = __index__ = __bool__ = compact

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return HANDLERS[Masked](self.recorder, ufunc if method == "__call__" else None, *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return HANDLERS[Masked](self.recorder, function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "dtype":
            return dispatch(lambda _, array: array.dtype, self.recorder, self.values)
        if name in ("size", "shape", "real", "imag"):
            return getattr(np, name)(self)
        if handler_of(key := f".{name}") is None or key in ATTRIBUTES:
            self.compact()
        return Method(self, lambda recorder, *args, **kwargs: HANDLERS[Masked](recorder, name, *args, **kwargs))


@dataclass(frozen=True, eq=False)
class Method:
    """A method of a traced array."""

    owner: Tensor | Masked
    handler: Handler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return dispatch(self.handler, self.owner.recorder, self.owner, *args, **kwargs)


def missing_attribute(name: str) -> Unsupported:
    return Outright(f"the array attribute .{name}", hint=way_round_call(f"numpy.ndarray.{name}"))


def whole(recorder: Recorder, storage: TensorStorage, scalar: bool = False, weak: bool = False) -> Tensor:
    """The view of all of `storage`."""
    storage.immutable |= scalar
    return Tensor(recorder, storage, storage.extents, axes(len(storage.extents)), scalar, weak)


def new_array(recorder: Recorder, value: Expression, extents: Shape, order: tuple[int, ...] | None = None) -> Tensor:
    return whole(recorder, recorder.define(value, extents, order))


def scalar(recorder: Recorder, value: Expression, weak: bool = False) -> Tensor:
    """A new NumPy scalar, or Python number."""
    return whole(recorder, recorder.define(value), scalar=True, weak=weak)


def without_cases(number: Tensor) -> Tensor:
    """A number of a union type as one of the type of its own storage."""
    return replace(number, cases=(), unified=None, exact=True)


class Closure(ABC):
    """A function that the traced code has defined."""

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
