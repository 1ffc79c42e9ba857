"""What the generator hands to the runtime: source text, and what to launch for given sizes."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple

from polysched.lower.ir import For, If, KernelCall, Node, Pointer, Run
from polysched.model.arrays import Array
from polysched.model.device import Device
from polysched.model.dtypes import DType
from polysched.model.expressions import Element
from polysched.model.index import FALSE, Index, index
from polysched.model.signature import Signature
from polysched.model.sizes import Sizes
from polysched.model.statements import Leave, TensorMap

# By a kernel's number and the values that it is shaped by: its grid and its block, or None if either is empty.
_Shapes = dict[tuple[int, ...], tuple[tuple[int, ...], tuple[int, ...]] | None]


@dataclass(frozen=True)
class Argument:
    """A kernel's parameter, called `name` in C. `source` names where its value comes from:

    - "array": a pointer to element zero of that array;
    - "index": that size or host loop's value, as int32 or int64;
    - "scalar": that `ScalarParameter`, or a `part` of a complex one;
    - "map": a tensor map of that array. These come first, one for each of the kernel's `maps`;
    - "fault": a pointer to a zeroed int32, where a kernel leaves n to report `Executable.faults[n - 1]`.
    """

    name: str
    kind: Literal["array", "index", "scalar", "fault", "map"]
    source: str
    dtype: DType
    part: str = ""


@dataclass(frozen=True, eq=False)
class KernelCode:
    """The IR that a function was printed from, for estimates. It names `arrays`, and the sizes.

    The compiler is to leave registers for so many `resident` blocks, if that is not None.
    """

    body: tuple[Node, ...]
    arrays: Mapping[str, Array]
    resident: int | None = None
    pointers: tuple[Pointer, ...] = ()


@dataclass(frozen=True)
class KernelFunction:
    """An `extern "C" __global__` function. An extent of its grid or block is an expression if sizes decide it.

    Of its `shared_bytes`, the launch has to ask for the `dynamic_bytes`.
    """

    name: str
    arguments: tuple[Argument, ...]
    grid: tuple[int | Index, ...]
    block: tuple[int | Index, ...]
    shared_bytes: int
    dynamic_bytes: int = 0
    maps: tuple[TensorMap, ...] = ()
    code: KernelCode | None = field(default=None, compare=False, repr=False)

    @cached_property
    def shaped_by(self) -> tuple[str, ...]:
        """The sizes and host loops that the grid and the block depend on."""
        return tuple(sorted({x for n in (*self.grid, *self.block) if isinstance(n, Index) for x in n.variables}))


class Launch(NamedTuple):
    """`values` holds every size and the value of each host loop around the launch."""

    kernel: KernelFunction
    grid: tuple[int, ...]
    block: tuple[int, ...]
    values: Mapping[str, int]


class Stretch(NamedTuple):
    """Some of the host's `nodes`, which data does not end, with the `values` of the sizes and of the loops around."""

    nodes: tuple[Node, ...]
    values: Mapping[str, int]


# Waits for what has been launched. Takes an array of bools, the place of an element, and whether to look for a fault.
# True if the element is, and there is no fault.
GoesOn = Callable[[str, int, bool], bool]


@dataclass(frozen=True)
class Executable:
    """`arrays` holds those in global memory: the arguments, the results, and the temporaries that are still needed.

    Temporaries may share memory if their `lifetimes`, which count positions in `kernels`, do not meet. Each of the
    `trials` must have returned on a GPU before any kernel runs there. A routine's function is among the `kernels` once
    for each call, with that call's arrays.
    """

    source: str
    kernels: tuple[KernelFunction, ...]
    host: tuple[Node, ...]
    signature: Signature
    sizes: Sizes
    arrays: Mapping[str, Array]
    written: frozenset[str]
    faults: tuple[str, ...]
    device: Device
    lifetimes: Mapping[str, range] = field(default_factory=dict)
    trials: tuple[Callable[[], None], ...] = ()
    # Makes the program that copies one of the results into C's order, which a GPUArray has to be in.
    copier: Callable[[Any], Executable] | None = None
    # Set if the source is C++ for the host, and not CUDA: generates the same schedule as CUDA.
    for_gpu: Callable[[], Executable] | None = None
    # What lowering made of the host's loops, a sentence each.
    remarks: tuple[str, ...] = ()

    @cached_property
    def reads_flags(self) -> bool:
        """Whether data ends a loop on the host."""
        return any(map(_has_exit, self.host))

    @property
    def waits_for_data(self) -> bool:
        """Whether only the right data lets the program end."""
        return self.reads_flags or bool(self.sizes.unbounded)

    def launches(self, sizes: Mapping[str, int], nodes: tuple[Node, ...] | None = None) -> Iterator[Launch]:
        """The launches in order, none of them empty. A block whose shape depends on sizes may exceed the device.

        They are those of `nodes`, by default of the whole program. Of a loop that data ends, it takes one iteration.
        """
        return self._run(self.host if nodes is None else nodes, sizes, {})

    def stretches(self, sizes: Mapping[str, int], goes_on: GoesOn) -> Iterator[Stretch]:
        """The program in parts that read no flag. The caller runs each before it asks for the next."""
        yield from _stretches(self.host, sizes, goes_on)

    def variables_of(self, nodes: Iterable[Node]) -> set[str]:
        """The sizes and loops on which the launches of `nodes` depend."""
        found: set[str] = set()
        for node in nodes:
            match node:
                case For():
                    found |= node.first.variables | node.last.variables | self.variables_of(node.body)
                case If():
                    found |= node.condition.variables | self.variables_of((*node.then, *node.otherwise))
                case KernelCall():
                    kernel, values = self.kernels[node.kernel], dict(node.values)
                    taken = [*kernel.shaped_by, *(one.source for one in kernel.arguments if one.kind == "index")]
                    found.update(*(values.get(name, index(name)).variables for name in taken))
        return found

    def _run(self, nodes: tuple[Node, ...], values: Mapping[str, int], shapes: _Shapes) -> Iterator[Launch]:
        for node in nodes:
            match node:
                case For():
                    for value in _values(node, values)[: 1 if node.may_leave else None]:
                        yield from self._run(node.body, {**values, node.variable: value}, shapes)
                case If():
                    taken = node.then if node.condition.evaluate(values) else node.otherwise
                    yield from self._run(taken, values, shapes)
                case KernelCall():
                    kernel = self.kernels[node.kernel]
                    inner = dict(values)
                    for name, expression in node.values:
                        inner[name] = expression.evaluate(values)
                    if (key := (node.kernel, *map(inner.__getitem__, kernel.shaped_by))) not in shapes:
                        grid, block = _evaluated(kernel.grid, inner), _evaluated(kernel.block, inner)
                        shapes[key] = (grid, block) if min(*grid, *block) > 0 else None
                    if shape := shapes[key]:
                        yield Launch(kernel, *shape, inner)


def _values(loop: For, values: Mapping[str, int]) -> range:
    return range(loop.first.evaluate(values), loop.last.evaluate(values) + 1, loop.step)


def _has_exit(node: Node) -> bool:
    if isinstance(node, If):
        return any(map(_has_exit, (*node.then, *node.otherwise)))
    return any(map(_has_exit, node.body)) if isinstance(node, For) else isinstance(node, Run)


def _is_time_to_ask(done: int) -> bool:
    """The device idles while the host reads a flag. So after many iterations, it reads an optional one only in some.

    At most three iterations then run idle, and at most one for every eight that were needed.
    """
    return done % (1 if done < 8 else 2 if done < 24 else 4) == 0


def _stretches(
    nodes: tuple[Node, ...], values: Mapping[str, int], goes_on: GoesOn, done: int = 0
) -> Generator[Stretch, None, bool]:
    """Returns whether the loop around `nodes` goes on, of which so many iterations are `done`."""
    for has_exit, group in groupby(nodes, _has_exit):
        if not has_exit:
            yield Stretch(tuple(group), values)
            continue
        for node in group:
            match node:
                case For():
                    for count, value in enumerate(_values(node, values)):
                        if not (yield from _stretches(node.body, {**values, node.variable: value}, goes_on, count)):
                            break
                case If():
                    taken = node.then if node.condition.evaluate(values) else node.otherwise
                    if not (yield from _stretches(taken, values, goes_on, done)):
                        return False
                case Run((Leave(Element(_, array, (Index() as address,))) as leave,)):
                    is_due = not leave.optional or _is_time_to_ask(done)
                    if is_due and not goes_on(array, address.evaluate(values), leave.polled != FALSE):
                        return False
    return True


def _evaluated(shape: tuple[int | Index, ...], values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(n if isinstance(n, int) else n.evaluate(values) for n in shape)
