"""A schedule after `lower`: host loops around kernels, each written from the point of view of one thread.

Here every loop and every hardware index is a named variable, and every set holds its variables as isl parameters.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import islpy as isl

from polysched.analysis.progressions import Lane
from polysched.model.affine import to_sizes, with_sizes
from polysched.model.arrays import Array
from polysched.model.expressions import Shuffle, postorder
from polysched.model.index import TRUE, ZERO, Index, at_least, index, less, product
from polysched.model.ranges import Ranges
from polysched.model.state import State
from polysched.model.statements import Assign, Barrier, Body, Instruction, Leave
from polysched.polyhedra.names import escape
from polysched.polyhedra.sets import PARAM, SET, one_piece


@dataclass(frozen=True, eq=False)
class Work:
    """`bodies` run in order wherever `where` holds, for each value of `lanes` that meets `guard`.

    Where `full` holds, every value of the lanes meets the guard. Where `whole` does, all of one vector's lanes do.
    Work that `is_async` only starts its copy from global to shared memory.
    """

    bodies: tuple[Body, ...]
    where: isl.Set
    lanes: tuple[Lane, ...] = ()
    guard: Index = TRUE
    full: Index = TRUE
    whole: Index | None = None
    is_async: bool = False

    @property
    def assignment(self) -> Assign:
        """The body of work that has only one, which assigns."""
        (body,) = self.bodies
        assert isinstance(body, Assign)
        return body

    @cached_property
    def is_collective(self) -> bool:
        """Whether all threads of a block must come to it together. Its `where` then depends on no thread."""
        values = (body.value for body in self.bodies if isinstance(body, Assign))
        waits = any(isinstance(body, Barrier) for body in self.bodies)
        waits |= any(isinstance(body, Instruction | Leave) and body.collective for body in self.bodies)
        return waits or any(isinstance(node, Shuffle) for node in postorder(values))


@dataclass(frozen=True, eq=False)
class SerialLoop:
    """A serial loop. It runs over the values of `variable` for which its body has something to do.

    With collective work anywhere inside, all of a block runs it `together`: over a set that depends on no thread.
    """

    variable: str
    body: tuple[Item, ...]
    unroll: bool = False
    together: isl.Set | None = None

    @property
    def exit(self) -> Work | None:
        """The work that may end the loop. It runs in each iteration that has any other."""
        return next((x for x in self.body if isinstance(x, Work) and x.bodies and isinstance(x.bodies[0], Leave)), None)


@dataclass(frozen=True)
class HardwareAxis:
    """One axis of the grid or of the block, such as "block.x". Its index is made of `dims`, slowest first."""

    name: str
    dims: tuple[tuple[str, Index], ...]
    loops: tuple[str, ...]

    @property
    def extent(self) -> Index:
        return product(extent for _, extent in self.dims)

    @property
    def variables(self) -> list[str]:
        return [variable for variable, _ in self.dims]

    @property
    def is_block(self) -> bool:
        return self.name.startswith("block")

    @property
    def dimension(self) -> int:
        return "xyz".index(self.name[-1])


@dataclass(frozen=True)
class Team:
    """Some `warps` of a block, which go their own way from their `opening` on. Only their `threads` have work."""

    warps: Index
    threads: Index
    opening: tuple[Body, ...] = ()


@dataclass(frozen=True, eq=False)
class LoweredKernel:
    """A kernel. The host launches it wherever `where` holds. A `strided` axis may have more blocks than a grid.

    `starts` names sums of indices, such as the part of a statement's iterator that the hardware indices decide.
    A block that meets the condition of the `interior` runs that simpler body instead. The compiler is to leave
    registers for so many blocks to be `resident` on a multiprocessor. The launch asks for the `dynamic` buffers.
    A kernel that `streams` keeps rolling windows of rows in registers.

    No more than so many `blocks` are launched along x, which is then strided. Each runs the `opening` once. With two
    `teams`, the first has the work that only its threads do, and the second all the rest.
    """

    body: tuple[Item, ...]
    where: isl.Set
    host_variables: tuple[str, ...]
    axes: tuple[HardwareAxis, ...]
    buffers: tuple[Array, ...] = ()
    strided: frozenset[str] = frozenset()
    starts: tuple[tuple[str, Index], ...] = ()
    interior: tuple[Index, tuple[Item, ...]] | None = None
    resident: int | None = None
    dynamic: tuple[str, ...] = ()
    streams: bool = False
    blocks: int | None = None
    opening: tuple[Item, ...] = ()
    teams: tuple[Team, Team] | None = None


Item: TypeAlias = Work | SerialLoop | LoweredKernel
Items: TypeAlias = tuple[Item, ...]


@dataclass(frozen=True, eq=False)
class Lowered:
    """`lifetimes` gives the numbers of the kernels during which each temporary in global memory is needed."""

    state: State
    host: tuple[Item, ...]
    lifetimes: Mapping[str, range]


def serial_nest(variables: Sequence[str], body: Items, unroll: bool = False) -> Items:
    """`body` in a serial loop for each of `variables`, outermost first."""
    for variable in reversed(variables):
        body = (SerialLoop(variable, body, unroll),)
    return body


def works(items: Iterable[Item], loops: tuple[SerialLoop, ...] = ()) -> Iterator[tuple[Work, tuple[SerialLoop, ...]]]:
    """Each piece of work in order, with the serial loops around it."""
    for item in items:
        if isinstance(item, Work):
            yield item, loops
        else:
            yield from works(item.body, (*loops, item) if isinstance(item, SerialLoop) else loops)


def kernels_in(items: Iterable[Item]) -> Iterator[LoweredKernel]:
    for item in items:
        if isinstance(item, SerialLoop):
            yield from kernels_in(item.body)
        elif isinstance(item, LoweredKernel):
            yield item


def with_works(items: Iterable[Item], new: Mapping[Work, Iterable[Item]]) -> tuple[Item, ...]:
    """`items` with some pieces of work replaced. A loop goes with the last of its work."""
    found: list[Item] = []
    for item in items:
        if isinstance(item, Work):
            found += new.get(item, [item])
        elif body := with_works(item.body, new):
            found.append(replace(item, body=body))
    return tuple(found)


def over(where: isl.Set, name: str, variables: Sequence[str]) -> isl.Set:
    """`{ name[variables] : where }`"""
    points = where.align_params(with_sizes(where.get_space(), variables)).from_params()
    for position, variable in enumerate(variables):
        points = points.move_dims(SET, position, PARAM, points.find_dim_by_name(PARAM, escape(variable)), 1)
    return points.set_tuple_name(name)


def box(extents: Iterable[tuple[str, Index | int]]) -> isl.Set:
    """`{ : 0 <= variable < extent }` for each variable. A bound that would split isl's work into cases is left out."""
    region = to_sizes(TRUE)
    for variable, extent in extents:
        region = region.intersect(to_sizes(at_least(index(variable), 0)))
        if (below := to_sizes(less(index(variable), extent))).n_basic_set() == 1:
            region = region.intersect(below)
    return region


def numbered(extents: Iterable[tuple[str, int]]) -> tuple[Index, Ranges]:
    """The number that has the variables as its dimensions, slowest first, and their ranges."""
    number, ranges = ZERO, Ranges()
    for variable, extent in extents:
        number, ranges = number * extent + index(variable), ranges.between(variable, 0, extent - 1)
    return number, ranges


def kernel_context(state: State, kernel: LoweredKernel) -> isl.Set:
    """What holds of the sizes, the host's loops and the hardware indices whenever the kernel runs."""
    known = one_piece(kernel.where).intersect(box(dim for axis in kernel.axes for dim in axis.dims))
    return state.sizes.given(known)
