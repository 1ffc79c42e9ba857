"""The kernel IR: loops, branches and statements, with every index in normal form. The host's loops use it too."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from polysched.model.arrays import Array
from polysched.model.expressions import Element, Expression
from polysched.model.index import Call, Index, at_least
from polysched.model.statements import Body, Leave


@dataclass(frozen=True)
class For:
    """`variable` runs from `first` to `last`, both included. An `unroll` of None is left to the compiler."""

    variable: str
    first: Index
    last: Index
    step: int
    body: tuple[Node, ...]
    unroll: bool | None = None

    @property
    def starts(self) -> list[Index]:
        """The lower bounds. A strided loop has only one, from which it counts."""
        return _operands(self.first, "max") if self.step == 1 else [self.first]

    @property
    def ends(self) -> list[Index]:
        return _operands(self.last, "min")

    @property
    def spans(self) -> list[Index]:
        """The distance from each lower bound to each upper bound."""
        return [end - start for start in self.starts for end in self.ends]

    @property
    def may_leave(self) -> bool:
        return leaves(self.body)

    @property
    def has_iterations(self) -> Index:
        return at_least(self.last, self.first)


def _operands(bound: Index, operator: str) -> list[Index]:
    """What `bound` is the least, or the greatest, of."""
    match bound:
        case Index(((Call() as call, 1),), constant) if call.operator == operator:
            return [operand + constant for operand in call.operands]
    return [bound]


@dataclass(frozen=True)
class GridLoop:
    """`variable` counts up to `extent` along a block axis, such as "x": each block takes every grid's-length-th."""

    variable: str
    axis: str
    extent: Index
    body: tuple[Node, ...]


@dataclass(frozen=True)
class If:
    condition: Index
    then: tuple[Node, ...]
    otherwise: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Run:
    """One instance of each of some statements. An element's one subscript is its address."""

    bodies: tuple[Body, ...]


@dataclass(frozen=True)
class KernelCall:
    """On the host: launch a kernel, with the values of the host loops that it knows by these names."""

    kernel: int
    values: tuple[tuple[str, Index], ...]


@dataclass(frozen=True)
class Let:
    variable: str
    value: Index


@dataclass(frozen=True)
class Mask:
    """`variable` has so many `bits`. Bit `n` tells whether the `condition` holds where the variable `CELL` is `n`."""

    CELL: ClassVar[str] = "@cell"

    variable: str
    bits: int
    condition: Index


@dataclass(frozen=True)
class LetValue:
    """On the host: `variable` is an integer that comes from data."""

    variable: str
    value: Expression


@dataclass(frozen=True)
class Declare:
    """A `dynamic` array lies in the shared memory that the launch asks for: from this byte on, of so many."""

    array: Array
    dynamic: tuple[int, int] | None = None


@dataclass(frozen=True)
class Pointer:
    """`name` is the array `first` where `condition` holds, and else the array `second`."""

    name: str
    condition: Index
    first: str
    second: str
    is_written: bool = False


@dataclass(frozen=True)
class Move:
    """Copy `width` consecutive elements in one access, starting at `registers` and at `memory`.

    Unless it is known to be `aligned`, the address is tested first, and failing that the elements go one by one.
    """

    registers: Element
    memory: Element
    width: int
    stores: bool
    aligned: bool


@dataclass(frozen=True)
class Comment:
    text: str


@dataclass(frozen=True)
class Poll:
    """On the host: count so much `work`, and end the call here if it has been interrupted."""

    work: Index


@dataclass(frozen=True)
class Prefetch:
    """On the host: start to fetch so many `rows` of `nbytes` each, `stride` elements apart from `first` on."""

    first: Element
    nbytes: int
    rows: int
    stride: Index


Node = (
    For
    | GridLoop
    | If
    | Run
    | KernelCall
    | Let
    | Mask
    | LetValue
    | Declare
    | Pointer
    | Move
    | Comment
    | Poll
    | Prefetch
)


def leaves(nodes: Iterable[Node]) -> bool:
    """Whether `nodes` may end the loop around them."""
    for node in nodes:
        if isinstance(node, Run) and any(isinstance(body, Leave) for body in node.bodies):
            return True
        if isinstance(node, If) and leaves((*node.then, *node.otherwise)):
            return True
    return False
