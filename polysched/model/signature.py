"""How a program is called: its parameters, and the shape of what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from polysched.model.dtypes import DType
from polysched.model.index import Index


class Container(NamedTuple):
    """A tuple, list, dict, named tuple or dataclass, less its items. `keys` are those of a dict, or names of fields.

    `key_types` tell 1 from 1.0, and `factory` is that of a `defaultdict`.
    """

    kind: type
    keys: tuple[object, ...] = ()
    key_types: tuple[type, ...] = ()
    factory: object = None


TUPLE, LIST = Container(tuple), Container(list)


class Structure(NamedTuple):
    """The containers of a tree. A child that is None is a leaf."""

    container: Container
    children: tuple[Structure | None, ...]


@dataclass(frozen=True)
class ArrayParameter:
    """Parameters that were given the same view name the same `array`, and must be given the same view again."""

    name: str
    array: str


@dataclass(frozen=True)
class ImplicitParameter(ArrayParameter):
    """An array that the caller does not pass, such as a global. These come last: see `Signature`."""


@dataclass(frozen=True)
class SizeParameter:
    """An integer: a symbol, or the constant that the program is specialised on."""

    name: str
    value: Index


@dataclass(frozen=True)
class ScalarParameter:
    """A number that kernels read as `Scalar(dtype, name)`. A `weak` one is Python's, else a NumPy scalar."""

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

    NumPy returns a `scalar` in place of a 0-d array from its operations, and so does a call on NumPy arrays. A view
    with a `dtype` of its own counts elements of that.
    """

    array: str
    shape: tuple[Index, ...] | None = None
    strides: tuple[Index, ...] = ()
    offset: Index | None = None
    scalar: bool = False
    dtype: DType | None = None


@dataclass(frozen=True)
class SizeResult:
    value: Index


@dataclass(frozen=True)
class ArgumentPart:
    """As a constant in a result, it stands for the container or the leaf of the arguments that has this `number`."""

    number: int


@dataclass(frozen=True)
class ConstantResult:
    value: object


@dataclass(frozen=True)
class Results:
    """A container of results, or one number that the host puts together from several.

    A "wide" one is the Python int with a high and a low word. A "choice" is the second item if the first is true, and
    else the third. A "cut" is the corner of the first item, an array, whose extents are the other items. "rows" is
    the list of the rows of its one item. The other kinds make a Python number of their one item.
    """

    kind: Container | Literal["wide", "choice", "cut", "rows", "bool", "int", "float", "complex"]
    items: tuple[Result, ...]


Result = ArrayResult | SizeResult | ConstantResult | Results


@dataclass(frozen=True)
class Signature:
    """`parameters` are in the function's order. `defaults` holds values for those that a call may leave out.

    Each symbol of the program is the whole of some argument's extent or stride, or of a `SizeParameter`.
    If the function takes a tree, `trees` has the structure of each of its arguments, and `parameters` are their leaves.
    `implicit` gives the array for each `ImplicitParameter`.

    Unless `changed` is None, `result` may have `ArgumentPart`s. It is then a tuple of what the function returns, and of
    the new entries of each container that the function changes, which `changed` has the numbers of. Each of
    the `identities` of such a program has the numbers of two parts, and whether they must be one object or two.
    """

    name: str
    parameters: tuple[Parameter, ...]
    result: Result
    defaults: tuple[tuple[str, object], ...] = ()
    trees: tuple[tuple[str, Structure | None], ...] = ()
    implicit: Callable[[], Sequence[object]] | None = field(default=None, repr=False)
    changed: tuple[int, ...] | None = None
    identities: tuple[tuple[int, int, bool], ...] = ()

    @property
    def arguments(self) -> tuple[tuple[str, Structure | None], ...]:
        """What a caller passes, by name."""
        return self.trees or tuple((p.name, None) for p in self.parameters if not isinstance(p, ImplicitParameter))
