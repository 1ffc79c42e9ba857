"""A program's schedule as users hold it: an immutable value, whose methods return new ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import islpy as isl

from polysched.compiling.executables import executable_of
from polysched.errors import ArgumentError, DeviceLimit, IllegalSchedule
from polysched.isl_tree.cursor import Cursor
from polysched.isl_tree.export import export_tree, tree_text
from polysched.isl_tree.identity import identity
from polysched.isl_tree.import_tree import import_order
from polysched.model.arrays import Scope
from polysched.model.device import Device
from polysched.model.numerics import Numerics
from polysched.model.state import State
from polysched.module import Module
from polysched.passes.accuracy.free_products import apply_freeing_products
from polysched.passes.arguments import flag
from polysched.passes.fixes import find_fix
from polysched.passes.mapping.stage import spanned_loops
from polysched.passes.moves import moves
from polysched.passes.step import Step
from polysched.polyhedra.context import locked
from polysched.runtime.targets import resolve_target
from polysched.saved.steps import Steps
from polysched.views.changes import Diff
from polysched.views.footprint import Footprint
from polysched.views.groups import Color
from polysched.views.html import ROOM, beside, page
from polysched.views.outline import Outline
from polysched.views.plot import Plot
from polysched.views.reasons import Explanation
from polysched.views.refusals import drawn
from polysched.views.tables import Dependences, Loops, dependence_table
from polysched.views.text import loop_text

Tree = isl.Schedule | isl.ScheduleNode | isl.UnionMap | Cursor | str
Pass = Callable[[isl.Schedule], Tree]
Factors = int | Sequence[int]
Halo = Sequence[int | Sequence[int]]


class Schedule:
    """Statements under a schedule tree, and the steps that led there. `Program.schedule` and `Program.auto` make one.

    Every step is verified before it is accepted. A refusal is an `IllegalSchedule` or a `DeviceLimit`.
    """

    def __init__(
        self, source: State, state: State, steps: Iterable[Step], notes: Iterable[str], reasons: Iterable[str] = ()
    ) -> None:
        self._source, self._state = source, state
        self._steps, self._notes = Steps(steps, state.device, state.numerics), tuple(notes)
        # Why `auto` took each step. One taken by hand has an empty reason.
        self._reasons = (*reasons, *[""] * len(self._steps))[: len(self._steps)]

    # What it is.

    @property
    def steps(self) -> Steps:
        """What was done, as data. `steps.to_json()` is the text for `Program.replay`."""
        return self._steps

    @property
    def notes(self) -> tuple[str, ...]:
        """What the front end assumed and what `auto` gave up."""
        return self._notes

    @property
    def device(self) -> Device:
        return self._state.device

    @property
    def tree(self) -> isl.Schedule:
        return export_tree(self._state)

    @property
    def text(self) -> str:
        """The tree's one canonical text, which isl reads."""
        return self._identity[0]

    @property
    def root(self) -> Cursor:
        """A typed cursor at the root of `tree`."""
        return Cursor(self.tree)

    def loops(self) -> Loops:
        return Loops(self._state)

    def dependences(self) -> Dependences:
        return dependence_table(self._state)

    def spanned_loops(self, array: str, scope: Scope) -> tuple[str, ...]:
        """The bound loops around the accesses to `array` that its footprint spans when it is held in `scope`."""
        return spanned_loops(self._state, array, scope)

    @locked
    def compile(self, target: str = "auto", device: Device | None = None, *, fastmath: bool | None = None) -> Module:
        """Generate the kernels. The module needs a compiler, and for "cuda" a GPU, only when it is called.

        `fastmath` lets products fuse anywhere and keeps halves in float32. By default it is what `auto` was given.
        """
        state = self._state
        if fastmath is not None and flag(fastmath, "fastmath") != state.fastmath:
            # What is right without it is right with it. The other way, the steps have to make other statements.
            numerics = replace(state.numerics, fastmath=fastmath)
            state = state.on(state.device, numerics) if fastmath else self._replayed(numerics)._state
        state = state if device is None else state.on(checked_device(device))
        return Module(executable_of(state, resolve_target(target) == "cpu"), target)

    # Looking. Each view is text in a terminal and HTML in a notebook.

    def outline(self) -> Outline:
        """The tree, with each loop's extent, flags and binding."""
        return Outline(self._state)

    def diff(self, other: Schedule) -> Diff:
        """What changes in the steps, the tree and the loops, from this schedule to `other`."""
        if not isinstance(other, Schedule):
            raise ArgumentError(f"diff takes another schedule, not {type(other).__name__}", argument="other")
        return Diff(self._state, other._state, self._steps, other._steps)

    def explain(self) -> Explanation:
        """Why `auto` took each step, and what was assumed or given up."""
        return Explanation(self._steps, self._reasons, self._notes)

    def plot(
        self,
        sizes: Mapping[str, int] | None = None,
        *,
        color: Color | None = None,
        statements: str | Sequence[str] | None = None,
        axes: str | Sequence[str] | None = None,
        arrows: bool = True,
        **by_name: int,
    ) -> Plot:
        """The iteration space at small sizes, coloured by "tile", "block", "thread" or "time": `plot(N=8)`.

        `axes` names the iterators that run down and across. Sizes that are not given are chosen.
        """
        if sizes is not None and not isinstance(sizes, Mapping):
            raise ArgumentError(f"expected a dict of sizes, or keywords, not {sizes!r}", argument="sizes")
        return Plot(self._state, _joined(sizes, by_name), color, statements, axes, arrows)

    def footprint(self, array: str, *tiles: str, sizes: Mapping[str, int] | None = None, **by_name: int) -> Footprint:
        """The cells of `array`, coloured by the tile that writes each, with the number of tiles that read it.

        A tile is one iteration of the loops named in `tiles`. Sizes that are not given are chosen.
        """
        if sizes is not None and not isinstance(sizes, Mapping):
            raise ArgumentError(f"expected a dict of sizes, or keywords, not {sizes!r}", argument="sizes")
        return Footprint(self._state, array, tiles, _joined(sizes, by_name))

    def _repr_html_(self) -> str:
        return page(beside({"tree": self.outline(), "loops": self.loops()}, ROOM))

    # Asking.

    def why_not(self, step: Step | Pass | str, /, *args: Any, **options: Any) -> IllegalSchedule | DeviceLimit | None:
        """The refusal that a step would meet, or None. Give a `Step`, a pass, or a method's name and its arguments."""
        if isinstance(step, str) and step in ("tile", "bind") and options:
            args, options = (_joined(args[0] if args else None, options),), {}
        try:
            self.apply(Step(step, *args, **options) if isinstance(step, str) else step)
        except (IllegalSchedule, DeviceLimit) as refusal:
            return drawn(self._state, refusal)
        return None

    @locked
    def moves(self, loop: str) -> list[Step]:
        """The steps that are legal at `loop`, one of each kind, for `apply`."""
        return moves(self._state, loop)

    # Steps.

    def apply(self, *steps: Step | Pass) -> Schedule:
        """Take recorded steps, or adopt what a pass of one's own makes of `tree`."""
        schedule = self
        for step in steps:
            if not isinstance(step, Step) and not callable(step):
                raise ArgumentError(f"expected a Step or a function from tree to tree, not {step!r}")
            schedule = schedule._after(step) if isinstance(step, Step) else schedule.adopt(step(schedule.tree))
        return schedule

    @locked
    def adopt(self, tree: Tree) -> Schedule:
        """Run the statements under a tree or a schedule map that was made elsewhere, if it keeps every dependence."""
        imported = import_order(tree.tree if isinstance(tree, Cursor) else tree, self._state)
        adopted = self._after(Step("adopt", tree_text(imported)))
        if not any(loop.band and loop.band.options for loop in imported.loops.values()):
            return adopted
        note = "The tree's AST options other than unroll stay in its text, but do not shape the kernels."
        return Schedule(self._source, adopted._state, adopted.steps, dict.fromkeys([*self.notes, note]), self._reasons)

    def tile(self, sizes: Mapping[str, int] | None = None, /, **by_name: int) -> Schedule:
        """Tile nested loops: `i` becomes `i.tile` outside all `.point` loops, and `i.point`."""
        return self._after(Step("tile", _joined(sizes, by_name)))

    def split(
        self,
        loop: str | Mapping[str, int] | None = None,
        factor: int | None = None,
        /,
        *,
        names: Sequence[str] | None = None,
        **by_name: int,
    ) -> Schedule:
        """Cut `i` into `i.outer` and `i.inner`, which has `factor` iterations: `split("i", 4)` or `split(i=4)`."""
        if isinstance(loop, str):
            factors = {loop: by_name.pop("factor", factor), **by_name}
        else:
            factors = dict(_joined(loop, by_name))
        if not factors:
            raise ArgumentError("split needs a loop and a factor")
        return self.apply(*(Step("split", name, size, names=names) for name, size in factors.items()))

    def reorder(self, *loops: str) -> Schedule:
        """Put nested loops in this order, outermost first."""
        return self._after(Step("reorder", *loops))

    def skew(self, loop: str, by: str, factor: int = 1) -> Schedule:
        """Let `loop` count `loop + factor*by`."""
        return self._after(Step("skew", loop, by=by, factor=None if factor == 1 else factor))

    def shift(self, loop: str, by: int, *, statements: Sequence[str] | None = None) -> Schedule:
        """Run the loop's statements, or only the named ones, `by` iterations later."""
        return self._after(Step("shift", loop, by, statements=statements))

    def reverse(self, loop: str) -> Schedule:
        return self._after(Step("reverse", loop))

    def merge(self, *loops: str, name: str | None = None) -> Schedule:
        """Make one loop, by default `i*j`, of a perfect nest."""
        return self._after(Step("merge", *loops, name=name))

    def flatten(self, *loops: str, name: str | None = None) -> Schedule:
        """Merge a rectangular nest, and rewrite its statements over the merged count."""
        return self._after(Step("flatten", *loops, name=name))

    def fuse(self, *loops: str) -> Schedule:
        """Run loops that stand side by side as one, which keeps the first name."""
        return self._after(Step("fuse", *loops))

    def distribute(self, loop: str, *, before: Sequence[str] | None = None) -> Schedule:
        """Give each part of a loop's body a loop of its own, or cut the body only `before` these parts."""
        return self._after(Step("distribute", loop, before=before))

    def move(self, item: str, *, before: str | None = None, after: str | None = None) -> Schedule:
        """Move a loop or a statement within its sequence."""
        return self._after(Step("move", item, before=before, after=after))

    def inline(self, *producers: str) -> Schedule:
        """Compute arrays, named by themselves or by their statements, where they are read."""
        return self._after(Step("inline", *producers))

    def compute_at(self, producer: str, at: str) -> Schedule:
        """Compute in each iteration of the loop `at` the part of an array that the iteration reads."""
        return self._after(Step("compute_at", producer, at))

    def privatize(self, *arrays: str) -> Schedule:
        """Give each iteration its own copy of a temporary, along the loops that no value of it outlives."""
        return self._after(Step("privatize", *arrays))

    def snapshot(self, loop: str) -> Schedule:
        """Read the rows and columns that `loop` picks from copies, so that the loops inside it become parallel."""
        return self._after(Step("snapshot", loop))

    def preserve(self, array: str, loop: str) -> Schedule:
        """Read from a copy what `loop` reads of `array` before it overwrites it, so that no iteration need wait."""
        return self._after(Step("preserve", array, loop))

    def unroll(self, loop: str, factor: int | None = None) -> Schedule:
        return self._after(Step("unroll", loop, *([] if factor is None else [factor])))

    def split_tail(self, loop: str, width: int | None = None) -> Schedule:
        """Cut `j` into `j.head`, whole groups `j` of `j.lane`, and `j.tail`. The width follows from the dtypes."""
        return self._after(Step("split_tail", loop, width=width))

    def vectorize(self, loop: str, width: int | None = None) -> Schedule:
        """Run a loop in vectors with no guards, and a tail."""
        return self._after(Step("vectorize", loop, width=width))

    def bind(self, axes: Mapping[str, str] | None = None, /, **by_name: str) -> Schedule:
        """Spread loops over "block.x", "thread.y" and so on, or over "vthread"."""
        return self._after(Step("bind", _joined(axes, by_name)))

    def stage(self, *arrays: str, scope: Scope, at: str | None = None) -> Schedule:
        """Keep what each iteration of `at` touches of `arrays` in "shared", "warp" or "register" storage."""
        return self._after(Step("stage", *arrays, scope=scope, at=at))

    def map_warps(
        self, *loops: str, block: Sequence[int], warp: Sequence[int], lane: Sequence[int], step: Sequence[int]
    ) -> Schedule:
        """Tile the last two loops for blocks, warps and registers. The factors are pairs, for rows and for columns."""
        return self._after(Step("map_warps", *loops, block=block, warp=warp, lane=lane, step=step))

    def pack(self, loop: str) -> Schedule:
        """In each iteration of `loop`, compute the operands that threads share once, into panels in shared memory."""
        return self._after(Step("pack", loop))

    def pipeline(self, loop: str, *, blocks: int = 1) -> Schedule:
        """Load what `loop` packs or stages one iteration ahead. So many `blocks` are to fit a multiprocessor."""
        return self._after(Step("pipeline", loop, blocks=blocks))

    def reduce(self, loop: str) -> Schedule:
        """Declare that `loop` is a reduction or a scan, so that it may be bound to threads."""
        return self._after(Step("reduce", loop))

    def split_reduction(self, loop: str, size: int) -> Schedule:
        """Give each chunk of `size` iterations its own accumulator, and fold those afterwards."""
        return self._after(Step("split_reduction", loop, size))

    def accumulate(self, loop: str) -> Schedule:
        """Keep in a scalar the element that `loop` updates from others of its array, as in `x[i] -= a[j] * x[j]`."""
        return self._after(Step("accumulate", loop))

    def widen(self, loop: str) -> Schedule:
        """Keep the sum that `loop` takes in twice the precision, and round it once at the end."""
        return self._after(Step("widen", loop))

    def write_out(self, loop: str) -> Schedule:
        """Make one expression of a short reduction and the statement that starts it, so that it can be inlined."""
        return self._after(Step("write_out", loop))

    def carry(self, loop: str) -> Schedule:
        """Keep in a scalar what the statement in `loop` wrote last, as in `y[j] = y[j - 1] + x[j]`."""
        return self._after(Step("carry", loop))

    def locate(self, loop: str) -> Schedule:
        """Make two reductions of a loop that keeps an extreme and notes its position."""
        return self._after(Step("locate", loop))

    def fuse_rows(self, statements: Mapping[str, Sequence[str]], *, rows: int) -> Schedule:
        """Gather statements under one loop. Each is given with its loops: `rows` over rows, then those over columns."""
        return self._after(Step("fuse_rows", statements, rows=rows))

    def map_rows(
        self,
        *rows: str,
        block: Factors,
        thread: Factors,
        step: Factors,
        fast: str = "columns",
        align: str | None = None,
    ) -> Schedule:
        """Give each row to a team of threads. The factors are pairs, for the rows and for the innermost loops."""
        along = None if fast == "columns" else fast
        return self._after(Step("map_rows", *rows, block=block, thread=thread, step=step, fast=along, align=align))

    def assume(
        self, loop: str, *, least: int | None = None, most: int | None = None, multiple: int | None = None
    ) -> Schedule:
        """Require of each call that the extent of `loop` has these bounds, and is a `multiple` of a number."""
        return self._after(Step("assume", loop, least=least, most=most, multiple=multiple))

    def branch(self, loop: str, *, by: str, most: int) -> Schedule:
        """Run the nest at `loop` if the extent of `by` is at `most` a number, and else a copy of it."""
        return self._after(Step("branch", loop, by=by, most=most))

    def overlap(self, *statements: str, tile: Sequence[int], halo: Halo | None = None, ahead: int = 0) -> Schedule:
        """Compute a pipeline of stencils tile by tile, each tile with a halo and buffers of its own."""
        return self._after(Step("overlap", *statements, tile=tile, halo=halo, ahead=ahead or None))

    def tile_time(
        self, loop: str, depth: int, *, tile: Sequence[int], halo: Halo | None = None, ahead: int = 0
    ) -> Schedule:
        """Run `depth` iterations of a loop of stencil sweeps in each pass over memory, in overlapped tiles."""
        return self._after(Step("tile_time", loop, depth, tile=tile, halo=halo, ahead=ahead or None))

    def map_tiles(self, *tiles: str, step: Sequence[int], unroll: int = 1) -> Schedule:
        """Bind overlapped tiles to blocks, and give each thread `step` neighbouring cells, in a rolling window."""
        return self._after(Step("map_tiles", *tiles, step=step, unroll=None if unroll == 1 else unroll))

    def tensorize(
        self,
        rows: str,
        columns: str,
        terms: str,
        *,
        warps: Sequence[int] | None = None,
        depth: int | None = None,
        stages: int | None = None,
        instruction: str = "mma",
    ) -> Schedule:
        """Compute a tile of `rows` by `columns` sums over `terms` on the tensor cores, shared out among `warps`."""
        options = {"warps": warps, "depth": depth, "stages": stages, "instruction": instruction}
        return self._after(Step("tensorize", rows, columns, terms, **options))

    def mark_scalars(self, *, coincident: bool = False) -> Schedule:
        """Put an empty permutable band and a kernel mark over a program of loop-free statements."""
        return self._after(Step("mark_scalars", coincident=coincident or None))

    def map_elementwise(self, *, block: Factors, thread: Factors, step: Factors, loop: str | None = None) -> Schedule:
        """Inline producers and map each nest: `block` elements a block, `thread` threads, `step` elements in a row."""
        return self._after(Step("map_elementwise", block=block, thread=thread, step=step, loop=loop))

    @locked
    def _after(self, step: Step) -> Schedule:
        try:
            state = apply_freeing_products(self._state, step)
        except IllegalSchedule as refusal:
            refusal.fix = find_fix(self._state, step, refusal)
            raise refusal.with_traceback(None) from None
        return Schedule(self._source, state, (*self._steps, step), self._notes, self._reasons)

    def _replayed(self, numerics: Numerics) -> Schedule:
        return replayed(self._source, Steps(self._steps, self.device, numerics), self._notes, self._reasons)

    # As a value.

    @cached_property
    @locked
    def _identity(self) -> tuple[str, tuple[object, ...]]:
        return identity(self._state)

    def __eq__(self, other: object) -> bool:
        """Schedules are equal if they have come to the same statements and tree, by whichever steps."""
        return self._identity == other._identity if isinstance(other, Schedule) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.text)

    def __reduce__(self) -> tuple[Any, ...]:
        return replayed, (self._source, self._steps.to_json(), self._notes, self._reasons)

    def __repr__(self) -> str:
        return loop_text(self._state)


@locked
def replayed(source: State, saved: str | bytes | Steps, notes: Iterable[str], reasons: Iterable[str] = ()) -> Schedule:
    steps = saved if isinstance(saved, Steps) else Steps.from_json(saved)
    state = Schedule(source, source.on(steps.device, steps.numerics), (), ()).apply(*steps)._state
    return Schedule(source, state, steps, notes, reasons)


def checked_device(device: Device) -> Device:
    if not isinstance(device, Device):
        raise ArgumentError(f"device must be a polysched.Device, not {device!r}", argument="device")
    return device


def _joined(given: Mapping[str, Any] | None, by_name: Mapping[str, Any]) -> dict[str, Any]:
    """A step's dict and its keywords as one dict."""
    if given is not None and not isinstance(given, Mapping):
        raise ArgumentError(f"expected a dict of loop names, or keywords, not {given!r}")
    return {**(given or {}), **by_name}
