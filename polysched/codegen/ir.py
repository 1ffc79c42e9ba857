"""The kernel IR: loops, branches and statements, with every index in normal form. The host's loops use it too."""

from __future__ import annotations

from dataclasses import dataclass

from polysched.model.arrays import Array
from polysched.model.expressions import Element
from polysched.model.index import TRUE, Index
from polysched.model.statements import Body


@dataclass(frozen=True)
class For:
    """`variable` runs from `first` to `last`, both included. The iterations of a `parallel` loop are independent."""

    variable: str
    first: Index
    last: Index
    step: int
    body: tuple[Node, ...]
    unroll: bool = False
    vector: bool = False
    parallel: bool = False


@dataclass(frozen=True)
class If:
    condition: Index
    then: tuple[Node, ...]
    otherwise: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Run:
    """One instance of a statement, in terms of the variables in scope."""

    body: Body


@dataclass(frozen=True)
class Call:
    """On the host: launch a kernel, with the values of the host loops that it knows by these names."""

    kernel: int
    values: tuple[tuple[str, Index], ...]


@dataclass(frozen=True)
class Let:
    variable: str
    value: Index


@dataclass(frozen=True)
class Declare:
    array: Array


@dataclass(frozen=True)
class Move:
    """Copy `width` consecutive elements in one access, between `registers` and `array[address]`.

    Where `aligned` turns out false, the elements go one by one.
    """

    registers: Element
    array: str
    address: Index
    width: int
    stores: bool
    aligned: Index = TRUE


@dataclass(frozen=True)
class Comment:
    text: str


Node = For | If | Run | Call | Let | Declare | Move | Comment
