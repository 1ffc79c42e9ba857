"""The values that a traced function computes with, and the table of what can be done to them.

Anything that is not `Symbolic` is an ordinary Python object, and a constant of the program.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.tracing.magnitudes import require_safe
from polysched.frontend.tracing.record import Recorder, Shape, Storage, axes, axis_names
from polysched.frontend.tracing.subscripts import Subscript, substituted
from polysched.model.dtypes import INT64, NAMES, DType
from polysched.model.expressions import Element, Expression
from polysched.model.index import Index, equal, index, negation

MAX_UNROLLED = 1024
# A loop that cannot be traced as one is unrolled if it has no more iterations than this.
MAX_ITERATIONS = 256
AS_INT = "An argument that is a NumPy integer counts as data: pass int(n)."
GIVE_A_DTYPE = "Give dtype= where the array is made, or convert the number that it is made from."

Handler = Callable[..., Any]
_H = TypeVar("_H", bound=Handler)

# By the function that the user calls, or by ".name" for a method. Each takes the recorder, then the call's arguments.
HANDLERS: dict[object, Handler] = {}
ATTRIBUTES: dict[str, Handler] = {}
# By the type of an object such as `np.mgrid`.
SUBSCRIPTS: dict[type, Handler] = {}
# The functions that are handled even when all of their arguments are constants.
ALWAYS: set[object] = set()


def handles(*functions: object, always: bool = False) -> Callable[[_H], _H]:
    def register(handler: _H) -> _H:
        HANDLERS.update(dict.fromkeys(functions, handler))
        ALWAYS.update(functions if always else ())
        return handler

    return register


def dispatch(handler: Handler, recorder: Recorder, /, *args: Any, **kwargs: Any) -> Any:
    """Call a handler, once for each type that its arguments may have if that can make a difference. See `variants`."""
    if recorder.has_variants and varying_in((args, kwargs)):
        return HANDLERS[Case](recorder, handler, args, kwargs)
    return dispatch_on_numbers(handler, recorder, args, kwargs)


def dispatch_on_numbers(handler: Handler, recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    checkpoint, count = recorder.checkpoint(), len(recorder.presumed)
    result = handler(recorder, *args, **kwargs)
    if len(recorder.presumed) == count or not (numbers := mixed_in((args, kwargs))):
        return result
    presumed, recorder.presumed[count:] = recorder.presumed[count:], []
    numbers = [number for number in numbers if any(number is each for each in presumed)] or numbers
    recorder.roll_back(checkpoint)
    result = HANDLERS[Either](recorder, handler, args, kwargs, numbers)
    del recorder.presumed[count:]
    return result


def presume(value: Any) -> None:
    """Take note that a handler has gone by one type of a value that has several, so that `dispatch` can mend it."""
    value.recorder.presumed.append(value)


def _tensors_in(value: Any) -> list[Tensor]:
    if type(value) in (tuple, list, dict):
        items = value.values() if type(value) is dict else value
        return [array for item in items for array in _tensors_in(item)]
    return [value.values] if isinstance(value, Masked) else [value] if isinstance(value, Tensor) else []


def mixed_in(value: Any) -> list[Tensor]:
    """The numbers of several types that `value` is or holds, each once."""
    return list({id(number): number for number in _tensors_in(value) if number.either}.values())


def varying_in(value: Any) -> list[Tensor]:
    """The arrays with variants that `value` is or holds."""
    return [array for array in _tensors_in(value) if array.variants]


class Symbolic:
    """A value that is known only when the program runs. Its operators record what they would do."""

    recorder: Recorder

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return dispatch(HANDLERS[getattr(np.ufunc, method)], self.recorder, ufunc, *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in HANDLERS:
            raise Unsupported(f"{function.__module__}.{function.__name__}")
        return dispatch(HANDLERS[function], self.recorder, *args, **kwargs)

    def _concrete(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(
            "using a traced value as a Python or NumPy one", hint="Its value is not known until the program runs."
        )

    __array__ = __float__ = __complex__ = _concrete

    def __bool__(self) -> bool:
        raise Unsupported(
            "the truth of a value that depends on data, here",
            hint="Use np.where, or an `if` in a function whose source file can be read.",
        )

    def __index__(self) -> int:
        raise Unsupported("an integer that depends on data, here", hint=f"Sizes and slices must be affine. {AS_INT}")

    def __hash__(self) -> int:
        self._concrete()

    def __str__(self) -> str:
        self._concrete()


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbolic, *others: Any) -> Any:
        return dispatch(HANDLERS[function], self.recorder, *((*others, self) if reflected else (self, *others)))

    return method


_INFIX = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lshift", "rshift", "and", "or", "xor")
for _name in _INFIX:
    setattr(Symbolic, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(Symbolic, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(Symbolic, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__")))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(Symbolic, f"__{_name}__", _operator(getattr(operator, _name)))


@dataclass(frozen=True, eq=False)
class Size(Symbolic):
    """A Python int, or a Python bool if `boolean`, that follows from the sizes and the iterators."""

    recorder: Recorder
    value: Index
    boolean: bool = False

    @property
    def truth(self) -> Index:
        return self.value if self.boolean else negation(equal(self.value, 0))

    def __bool__(self) -> bool:
        return self.recorder.facts.decide("a condition", self.truth)

    def __index__(self) -> int:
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
        require_safe(value.recorder.facts, value.value)
    return exact_index(value)


def exact_index(value: Any) -> Index:
    if isinstance(value, Tensor) and not value.ndim and (known := value.position()) is not None:
        return known
    return value.value if isinstance(value, Size) else index(operator.index(value))


@dataclass(frozen=True, eq=False)
class Tensor(Symbolic):
    """A view: its element at the point `axes(rank)` is `storage[subscripts]`.

    A `scalar` is a NumPy scalar, or if `weak` a Python number. Nothing writes to the storage of one.

    A Python int has a `reach`, if more is known than that it is an int64: see `magnitudes`. If it may not be one, its
    value is in `wide`, or in the whole number `real`, and reading its own storage is a fault where it is not.

    A number whose type depends on the path has an `either`, and such an array has `variants`.
    One that stands for a list of numbers says in `listed`, for
    each type that an item may have, whether any has it.
    """

    recorder: Recorder
    storage: Storage
    extents: Shape
    subscripts: tuple[Subscript, ...]
    scalar: bool = False
    weak: bool = False
    writeable: bool = True
    either: Either | None = None
    reach: Index | None = None
    wide: Wide | None = None
    real: Tensor | None = None
    variants: tuple[Case, ...] = ()
    listed: Mapping[tuple[DType, bool], Any] | None = None

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def is_whole(self) -> bool:
        return self.extents == self.storage.extents and self.subscripts == axes(self.ndim)

    def is_same_view(self, other: object) -> bool:
        return isinstance(other, Tensor) and all(
            getattr(self, part) == getattr(other, part) for part in ("storage", "extents", "subscripts", "scalar")
        )

    def view(self, extents: Sequence[Index], point: Sequence[Subscript]) -> Tensor:
        """The view whose element at `axes(len(extents))` is this one's at `point`."""
        return Tensor(self.recorder, self.storage, tuple(extents), self._subscripts(point), writeable=self.writeable)

    def at(self, point: Sequence[Subscript] | None = None) -> Element:
        subscripts = self.subscripts if point is None else self._subscripts(point)
        if any(isinstance(subscript, Expression) for subscript in subscripts):
            self.storage.pinned = True
        return Element(self.dtype, self.storage.key, subscripts)

    def position(self, point: Sequence[Index] | None = None) -> Index | None:
        """The element at `point` as an index, if it is an integer that no data decides."""
        found = self.recorder.formula_at(self.at(point)) if self.dtype == INT64 else None
        return None if found is None else found.numerator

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
        if name in ATTRIBUTES:
            return dispatch(ATTRIBUTES[name], self.recorder, self)
        if f".{name}" not in HANDLERS:
            raise Unsupported(f"the array attribute .{name}")
        return Method(self, HANDLERS[f".{name}"])

    def __getitem__(self, key: Any) -> Any:
        return dispatch(HANDLERS[operator.getitem], self.recorder, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        dispatch(HANDLERS[operator.setitem], self.recorder, self, key, value)

    def __len__(self) -> int:
        return operator.index(HANDLERS[len](self.recorder, self))

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in unrolled(len(self)))

    def __repr__(self) -> str:
        return f"<traced {NAMES[self.dtype]}{list(self.extents)}>"


@dataclass(frozen=True, eq=False)
class Wide:
    """The two words of a Python int of up to 128 bits. If it has more, only reading `high` is a fault.

    A sum that a loop carries also has `coarse` sums: see `words`.
    """

    high: Tensor
    low: Tensor
    coarse: tuple[Tensor, ...] = ()


class Case(NamedTuple):
    """`value` is a number or an array of one type, which means something only `when` that bool is true."""

    when: Any
    value: Any


@dataclass(frozen=True, eq=False)
class Either:
    """A number whose type depends on the path that the program takes, as that of `max(x[i], 0.1)` does.

    One of the `cases` applies at a time. The `carrier` is its value, converted to one dtype as NumPy would convert it,
    and is `exact` if that changes none. Where it does, reading the storage of the tensor that has this is a fault.
    """

    carrier: Tensor
    cases: tuple[Case, ...]
    exact: bool


@dataclass(frozen=True, eq=False)
class Masked(Symbolic):
    """`x[mask]`, whose length is data. `values` has every element. Its last axes are the mask's, and `after` more."""

    recorder: Recorder
    values: Tensor
    mask: Tensor
    after: int

    @staticmethod
    def refusal() -> Unsupported:
        hint = "Its shape depends on data. It can be reduced, or assigned through the same mask. Or use np.where."
        return Unsupported("this use of what is read through a mask", hint=hint)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return HANDLERS[Masked](self.recorder, ufunc if method == "__call__" else None, *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return HANDLERS[Masked](self.recorder, function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "dtype":
            return dispatch(lambda _, array: array.dtype, self.recorder, self.values)
        if name in ("size", "shape"):
            return getattr(np, name)(self)
        return Method(self, lambda recorder, *args, **kwargs: HANDLERS[Masked](recorder, name, *args, **kwargs))


@dataclass(frozen=True, eq=False)
class Method:
    """A method of a traced array."""

    owner: Tensor | Masked
    handler: Handler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return dispatch(self.handler, self.owner.recorder, self.owner, *args, **kwargs)


def unrolled(count: int) -> range:
    """The positions of items that Python is to go through while tracing."""
    if count > MAX_UNROLLED:
        raise Unsupported(f"unrolling more than {MAX_UNROLLED} items", hint="Use a for loop over a range.")
    return range(count)


def whole(recorder: Recorder, storage: Storage, scalar: bool = False, weak: bool = False) -> Tensor:
    storage.unchanging |= scalar
    return Tensor(recorder, storage, storage.extents, axes(len(storage.extents)), scalar, weak)


def scalar(recorder: Recorder, value: Expression, weak: bool = False) -> Tensor:
    """A new NumPy scalar, or Python number."""
    return whole(recorder, recorder.define(value), scalar=True, weak=weak)


def either_of(value: object) -> Either | None:
    return value.either if isinstance(value, Tensor) else None


def is_traced(value: object) -> bool:
    """Whether `value` is symbolic, or holds something that is."""
    if isinstance(value, tuple | list):
        return any(map(is_traced, value))
    if isinstance(value, slice):
        return is_traced((value.start, value.stop, value.step))
    if isinstance(value, dict):
        return any(map(is_traced, value.values()))
    return isinstance(value, Symbolic)


def is_number(value: object) -> bool:
    """Whether `value` is a scalar of Python's or NumPy's, traced or not."""
    if isinstance(value, np.generic):
        return value.dtype in NAMES
    return value.scalar if isinstance(value, Tensor) else isinstance(value, int | float | Size)


def is_python_number(value: object) -> bool:
    return value.weak if isinstance(value, Tensor) else is_number(value) and not isinstance(value, np.generic)


def is_array(value: object) -> bool:
    return isinstance(value, Tensor) and not value.scalar


def normal_axis(axis: Any, rank: int) -> int:
    if not -rank <= (axis := operator.index(axis)) < rank:
        raise ArgumentError(f"axis {axis} is out of bounds for an array of {rank} dimensions")
    return int(axis % rank)


def normal_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """An axis, several, or None for all, as positions from 0 up."""
    listed = range(rank) if axis is None else axis if isinstance(axis, tuple | list | range) else [axis]
    found = tuple(normal_axis(each, rank) for each in listed)
    if len(set(found)) < len(found):
        raise ArgumentError(f"the axes {axis} repeat one")
    return found
