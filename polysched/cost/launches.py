"""The launches of each kernel, from the host's loops.

The iterations of a loop are laid side by side in arrays, so the count is exact and costs no Python for each launch. A
loop that changes neither a grid nor another loop only multiplies the count.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from polysched.codegen.executable import Executable, KernelFunction
from polysched.cost.sampling import Numbers, evaluate, fractions, spread
from polysched.lower.ir import For, If, KernelCall, Node
from polysched.model.index import index

# Past so many iterations that differ from one another, each that is kept stands for several.
_MOST_ITERATIONS = 1 << 19


@dataclass(frozen=True)
class Launches:
    """`count` launches of a kernel. `values` has the sizes and the host's loops at one of them for each sampled warp.

    They are `awaited` if the host reads a flag between them, and so cannot run ahead.
    """

    kernel: KernelFunction
    count: int
    values: Mapping[str, Numbers]
    awaited: bool
    dimension: int


@dataclass(frozen=True)
class _Iterations:
    """Each entry of the arrays stands for `counts` iterations. The `alike` loops are those that only multiply it."""

    values: Mapping[str, Numbers]
    counts: Numbers
    alike: tuple[For, ...] = ()
    awaited: bool = False

    def at(self, positions: Numbers) -> dict[str, Numbers]:
        return {name: value[positions] if np.ndim(value) else value for name, value in self.values.items()}

    def where(self, holds: Numbers) -> "_Iterations":
        return _Iterations(self.values, self.counts * np.asarray(holds, bool), self.alike, self.awaited)


def launches(executable: Executable, sizes: Mapping[str, int]) -> Iterator[Launches]:
    """For each place that launches a kernel, in order. A loop that data may end runs to its bound."""
    return _launches(executable, executable.host, _Iterations(sizes, np.ones(1)))


def _launches(executable: Executable, nodes: Iterable[Node], around: _Iterations) -> Iterator[Launches]:
    for node in nodes if around.counts.any() else ():
        match node:
            case For():
                yield from _launches(executable, node.body, _inside(executable, node, around))
            case If():
                holds = evaluate(node.condition, around.values)
                yield from _launches(executable, node.then, around.where(holds))
                yield from _launches(executable, node.otherwise, around.where(np.logical_not(holds)))
            case KernelCall():
                if found := _called(executable.kernels[node.kernel], node, around):
                    yield found


def _inside(executable: Executable, loop: For, around: _Iterations) -> _Iterations:
    first, last = evaluate(loop.first, around.values), evaluate(loop.last, around.values)
    trips = np.maximum((last - first) // loop.step + 1, 0) * (around.counts > 0)
    awaited = around.awaited or loop.may_leave
    if loop.variable not in _shaping(executable, loop.body):
        return _Iterations(
            {**around.values, loop.variable: first}, around.counts * trips, (*around.alike, loop), awaited
        )
    stride = max(int(np.ceil(trips.sum(dtype=float) / _MOST_ITERATIONS)), 1)
    kept = -(-trips // stride)
    outer = np.repeat(np.arange(len(kept)), kept)
    number = (np.arange(len(outer)) - (np.cumsum(kept) - kept)[outer]) * stride
    values = around.at(outer)
    values[loop.variable] = evaluate(loop.first, values) + loop.step * number
    counts = around.counts[outer] * np.minimum(trips[outer] - number, stride)
    return _Iterations(values, counts, around.alike, awaited)


def _shaping(executable: Executable, nodes: Iterable[Node]) -> set[str]:
    """The variables on which it depends what `nodes` launch, and on which grids."""
    found: set[str] = set()
    for node in nodes:
        match node:
            case For():
                found |= node.first.variables | node.last.variables | _shaping(executable, node.body)
            case If():
                found |= node.condition.variables | _shaping(executable, (*node.then, *node.otherwise))
            case KernelCall():
                passed = dict(node.values)
                for name in executable.kernels[node.kernel].shaped_by:
                    found |= passed.get(name, index(name)).variables
    return found


def _called(kernel: KernelFunction, call: KernelCall, around: _Iterations) -> Launches | None:
    values = _passed(call, around.values)
    has_threads = prod(evaluate(index(extent), values) > 0 for extent in (*kernel.grid, *kernel.block))
    ends = np.cumsum(around.counts * has_threads)
    if not ends[-1]:
        return None
    sampled = around.at(np.searchsorted(ends, fractions(0) * ends[-1]))
    for dimension, loop in enumerate(around.alike, 1):
        first, last = evaluate(loop.first, sampled), evaluate(loop.last, sampled)
        sampled[loop.variable] = first + loop.step * spread((last - first) // loop.step + 1, dimension)
    return Launches(kernel, round(ends[-1]), _passed(call, sampled), around.awaited, len(around.alike) + 1)


def _passed(call: KernelCall, values: Mapping[str, Numbers]) -> dict[str, Numbers]:
    return {**values, **{name: evaluate(value, values) for name, value in call.values}}
