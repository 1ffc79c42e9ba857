"""How a program is called: its parameters, and the shape of what it returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from polysched.model.dtypes import DType
from polysched.model.index import Index


@dataclass(frozen=True)
class ArrayParameter:
    """Parameters that were given the same view name the same `array`, and must be given the same view again."""

    name: str
    array: str


@dataclass(frozen=True)
class SizeParameter:
    """An integer: a symbol, or the constant that the program is specialised on."""

    name: str
    value: Index


@dataclass(frozen=True)
class ScalarParameter:
    """A number that kernels read as `Scalar(dtype, name)`. A `weak` one is a Python float, else a NumPy scalar."""

    name: str
    dtype: DType
    weak: bool


class Reads(tuple[tuple[Callable[[], object], object], ...]):
    """Ways to read from opaque objects, each with a snapshot of what it gave. They are not pickled."""

    def __reduce__(self) -> tuple[type[Reads], tuple[()]]:
        return Reads, ()


@dataclass(frozen=True)
class ConstantParameter:
    """Any other value, such as a flag, an axis tuple or a dtype. The program is specialised on it.

    `reads` has what the function took from the objects in it, such as their attributes.
    """

    name: str
    value: object
    reads: Reads = field(default_factory=Reads, repr=False, compare=False)


Parameter = ArrayParameter | SizeParameter | ScalarParameter | ConstantParameter


@dataclass(frozen=True)
class ArrayResult:
    """A view of an argument or of a result array, in elements. With no `shape` it is that array itself.

    NumPy returns a `scalar` in place of a 0-d array from its operations, and so does a call on NumPy arrays.
    """

    array: str
    shape: tuple[Index, ...] | None = None
    strides: tuple[Index, ...] = ()
    offset: Index | None = None
    scalar: bool = False


@dataclass(frozen=True)
class SizeResult:
    value: Index


@dataclass(frozen=True)
class ConstantResult:
    value: object


@dataclass(frozen=True)
class Results:
    """A tuple, a list, a dict with `keys`, or one number that the host puts together from several.

    A "wide" one is the Python int with a high and a low word. A "choice" is the second item if the first is true, and
    else the third. A "cut" is the corner of the first item, an array, whose extents are the other items.
    """

    kind: Literal["tuple", "list", "dict", "wide", "choice", "cut"]
    items: tuple[Result, ...]
    keys: tuple[object, ...] = ()


Result = ArrayResult | SizeResult | ConstantResult | Results


@dataclass(frozen=True)
class Signature:
    """`parameters` are in the function's order. `defaults` holds values for those that a call may leave out.

    Each symbol of the program is the whole of some argument's extent or stride, or of a `SizeParameter`.
    """

    name: str
    parameters: tuple[Parameter, ...]
    result: Result
    defaults: tuple[tuple[str, object], ...] = ()
