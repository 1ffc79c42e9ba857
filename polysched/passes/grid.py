"""What the `map_` steps share: cutting loops into parts for blocks, threads and vectors, and binding those."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from polysched.errors import ArgumentError
from polysched.model.state import State
from polysched.model.tree import NOTHING, VIRTUAL, Loop, Values
from polysched.passes import arguments
from polysched.passes.declaration import Outcome
from polysched.passes.edits import swapped
from polysched.passes.loops.merge import as_one_loop
from polysched.passes.loops.split import cut, subindex
from polysched.passes.mapping.bind import bind
from polysched.polyhedra.names import fresh

# For one axis, the extent of each part of a block's loop, innermost first.
Factors = Mapping[str, int]


def factors_of(block: object, thread: object, step: object) -> list[Factors]:
    """For each axis: consecutive elements a thread, threads, and virtual threads."""
    columns = []
    for what, given in ("block", block), ("thread", thread), ("step", step):
        columns.append([arguments.whole(n, what, 1) for n in (given if isinstance(given, list | tuple) else [given])])
    if not columns[0] or len({len(column) for column in columns}) > 1:
        raise ArgumentError(f"block, thread and step need one factor for each axis, not {block}, {thread} and {step}")
    factors: list[Factors] = []
    for elements, threads, steps in zip(*columns, strict=True):
        if elements % (threads * steps):
            raise ArgumentError(f"a block of {elements} is no multiple of {threads} threads times a step of {steps}")
        factors.append({"step": steps, "thread": threads, "vthread": elements // (threads * steps)})
    return factors


def cut_axes(state: State, loops: Sequence[str], factors: Sequence[Factors]) -> tuple[State, dict[str, list[str]]]:
    """Cut each loop into its parts, and a "block" loop around those. Returns each part's loops, one for each axis."""
    parts: dict[str, list[str]] = {}
    for loop, sizes in zip(loops, factors, strict=True):
        block = arguments.new_name(state, None, f"{loop}.block")
        parts.setdefault("block", []).append(block)
        for n, (part, size) in enumerate(sizes.items()):
            parts.setdefault(part, []).append(arguments.new_name(state, None, f"{loop}.{part}"))
            state = cut(state, block if n else loop, size, block, parts[part][-1])
    return state, parts


def bind_grid(state: State, blocks: list[str], threads: list[str], virtual: list[str], steps: list[str]) -> Outcome:
    """Merge and bind the `blocks` and the `threads`. The last of `steps` is a vector, and the others unroll."""
    state, block = as_one_loop(state, blocks)
    state, thread = as_one_loop(state, threads)
    for name in steps:
        loop = state.loop(name)
        state = swapped(state, loop, replace(loop, vector=name == steps[-1], unroll=name != steps[-1]))
    state = bind(state, dict.fromkeys(virtual, VIRTUAL) | {block: "block.x", thread: "thread.x"})
    return Outcome(state, {"block": [block], "vthread": virtual, "thread": [thread], "step": steps})


class Subloop(NamedTuple):
    name: str
    extent: int = 0
    binding: str | None = None
    vector: bool = False
    unroll: bool = False


def subloops(name: str, counts: Values, parts: Sequence[Subloop], taken: set[str]) -> list[Loop]:
    """Loops with no body yet that together run through `counts`, outermost first. Their names are added to `taken`.

    `parts` lists them innermost first. One of a single iteration is left out, and the outermost takes what is left.
    """
    loops, below = list[Loop](), 1
    parts = [part for part in parts if part.extent != 1]
    for part in parts:
        values = subindex(counts, below, 0 if part is parts[-1] else part.extent)
        taken.add(own := fresh(f"{name}.{part.name}", taken))
        loops.insert(0, Loop(own, (values,), NOTHING, part.binding, part.vector, part.unroll))
        below *= part.extent
    return loops
