"""A program's schedule as users hold it: an immutable value, whose methods return new ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import islpy as isl

from polysched.codegen.executable import Executable
from polysched.compiling.executables import executable_of
from polysched.errors import ArgumentError, DeviceLimit, IllegalSchedule
from polysched.isl_tree.cursor import Cursor
from polysched.isl_tree.export import export_tree, tree_text
from polysched.isl_tree.identity import identity
from polysched.model.arrays import Scope
from polysched.model.device import Device
from polysched.model.host import Host
from polysched.model.numerics import Numerics
from polysched.model.state import State
from polysched.module import Module
from polysched.passes.accuracy.free_products import apply_freeing_products
from polysched.passes.arguments import flag
from polysched.passes.declaration import Made, declaration
from polysched.passes.methods import StepMethods
from polysched.passes.step import Step
from polysched.polyhedra.context import locked
from polysched.process.imports import lazy_imports
from polysched.runtime.targets import resolve_target
from polysched.saved.steps import Steps

with lazy_imports():
    from polysched.cost.estimate import figures
    from polysched.isl_tree.import_tree import import_order
    from polysched.passes.fixes import find_fix
    from polysched.passes.mapping.stage import spanned_loops
    from polysched.passes.moves import moves
    from polysched.views import html
    from polysched.views.changes import Diff
    from polysched.views.colorings import Color
    from polysched.views.estimates import Estimate
    from polysched.views.footprint import Footprint
    from polysched.views.outline import Outline
    from polysched.views.plot import Plot
    from polysched.views.reasons import Explanation
    from polysched.views.refusals import drawn
    from polysched.views.sample import check_size
    from polysched.views.tables import DependenceTable, LoopTable, dependence_table
    from polysched.views.text import loop_text

Tree = isl.Schedule | isl.ScheduleNode | isl.UnionMap | Cursor | str
Pass = Callable[[isl.Schedule], Tree]


class Schedule(StepMethods):
    """Statements under a schedule tree, and the steps that led there. `Program.schedule` and `Program.auto` make one.

    Every step is verified before it is accepted. A refusal is an `IllegalSchedule` or a `DeviceLimit`.
    Each step is a method, which follows from its file in `passes/`.
    """

    # Where `auto` was given no target, this chooses the host's schedule. It does not outlast a further step.
    _for_host: Callable[[], Schedule] | None = None
    # Whether `auto` was asked for the host's schedule. It outlasts further steps.
    _is_for_host = False
    # The one that `auto` was given, if any.
    _host: Host | None = None

    def __init__(
        self,
        source: State,
        state: State,
        steps: Iterable[Step],
        notes: Iterable[str],
        reasons: Iterable[str] = (),
        made: Made | None = None,
    ) -> None:
        self._source, self._state, self._made = source, state, made or {}
        self._steps, self._notes = Steps(steps, state.device, state.numerics), tuple(notes)
        # Why `auto` took each step. One taken by hand has an empty reason.
        self._reasons = (*reasons, *[""] * len(self._steps))[: len(self._steps)]

    # What it is.

    @property
    def steps(self) -> Steps:
        """What was done, as data. `steps.to_json()` is the text for `Program.replay`."""
        return self._steps

    @property
    def made(self) -> dict[str, tuple[str, ...]]:
        """The loops that the step which gave this schedule made, by role: after `split`, "outer" and "inner"."""
        return {role: tuple(names) for role, names in self._made.items()}

    @property
    def notes(self) -> tuple[str, ...]:
        """What the front end assumed and what `auto` gave up."""
        return self._notes

    @property
    def routines(self) -> tuple[Schedule, ...]:
        """Those that `extract` has made, each to be looked at with the views below, which show one tree."""
        return tuple(Schedule(one.source, one, (), ()) for one in self._state.routines)

    @property
    def device(self) -> Device:
        return self._steps.device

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

    def loops(self) -> LoopTable:
        return LoopTable(self._state)

    def dependences(self) -> DependenceTable:
        return dependence_table(self._state)

    def spanned_loops(self, array: str, scope: Scope) -> tuple[str, ...]:
        """The bound loops around the accesses to `array` that its footprint spans when it is held in `scope`."""
        return spanned_loops(self._state, array, scope)

    @locked
    def compile(self, target: str = "auto", device: Device | None = None, *, fastmath: bool | None = None) -> Module:
        """Generate the kernels. The module needs a compiler, and for "cuda" a GPU, only when it is called.

        `fastmath` lets products fuse anywhere and keeps halves in float32. By default it is what `auto` was given.
        For the host, the schedule of an `auto` that had no target gives way to that of `auto(target="cpu")`.
        """
        running = self._running_on(target)
        if running is not self and (own := running._executable(True, device, fastmath)).for_gpu:
            # What the module exports, and the traffic that it counts, stay those of the GPU's schedule.
            return Module(replace(own, for_gpu=partial(self._executable, False, device, fastmath)), target)
        return Module(self._executable(resolve_target(target) == "cpu", device, fastmath), target)

    def _running_on(self, target: str) -> Schedule:
        return self._host_schedule if self._for_host and resolve_target(target) == "cpu" else self

    @locked
    def _executable(self, on_host: bool, device: Device | None, fastmath: bool | None) -> Executable:
        state = self._state
        if fastmath is not None and flag(fastmath, "fastmath") != state.fastmath:
            # What is right without it is right with it. The other way, the steps have to make other statements.
            numerics = replace(state.numerics, fastmath=fastmath)
            state = state.on(state.device, numerics) if fastmath else self._replayed(numerics)._state
        state = state if device is None else state.on(checked_device(device))
        return executable_of(state, on_host)

    @cached_property
    def _host_schedule(self) -> Schedule:
        assert self._for_host is not None
        return self._for_host()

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

    @locked
    def estimate(
        self, sizes: Mapping[str, int] | None = None, *, target: str | None = None, **by_name: int
    ) -> Estimate:
        """What a model expects of a call at these sizes: `estimate(N=4096).seconds`. Nothing is compiled or run.

        It is for the host if `target` is "cpu", and else for `device`. By default it is for what `auto` was given.
        """
        if sizes is not None and not isinstance(sizes, Mapping):
            raise ArgumentError(f"expected a dict of sizes, or keywords, not {sizes!r}", argument="sizes")
        given = {name: check_size(self._source, name, value) for name, value in {**(sizes or {}), **by_name}.items()}
        if missing := [name for name in self._source.sizes.symbols if name not in given]:
            raise ArgumentError(f"an estimate needs a value for {', '.join(missing)}", argument="sizes")
        target = ("cpu" if self._is_for_host else "sim") if target is None else target
        executable = executable_of(self._running_on(target)._state, resolve_target(target) == "cpu")
        return Estimate(**vars(figures(self._source, executable, given, self._host)))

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
        return Plot(self._state, {**(sizes or {}), **by_name}, color, statements, axes, arrows)

    def footprint(self, array: str, *tiles: str, sizes: Mapping[str, int] | None = None, **by_name: int) -> Footprint:
        """The cells of `array`, coloured by the tile that writes each, with the number of tiles that read it.

        A tile is one iteration of the loops named in `tiles`. Sizes that are not given are chosen.
        """
        if sizes is not None and not isinstance(sizes, Mapping):
            raise ArgumentError(f"expected a dict of sizes, or keywords, not {sizes!r}", argument="sizes")
        return Footprint(self._state, array, tiles, {**(sizes or {}), **by_name})

    def _repr_html_(self) -> str:
        return html.page(html.beside({"tree": self.outline(), "loops": self.loops()}, html.ROOM))

    # Asking.

    def why_not(self, step: Step | Pass | str, /, *args: Any, **options: Any) -> IllegalSchedule | DeviceLimit | None:
        """The refusal that a step would meet, or None. Give a `Step`, a pass, or a method's name and its arguments."""
        try:
            self.apply(Step(step, *args, **options) if isinstance(step, str) else step)
        except (IllegalSchedule, DeviceLimit) as refusal:
            return drawn(self._state, refusal)
        return None

    @locked
    def moves(self, loop: str | None = None) -> list[Step]:
        """Steps that are legal at `loop`, with example factors, for `apply`. Without one, those that need no loop."""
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

    @locked
    def _after(self, *steps: Step) -> Schedule:
        """Steps of one name. Each may have any of the forms that its method takes, such as `Step("tile", i=4)`."""
        declared, plain = declaration(steps[0].name), list[Step]()
        try:
            for step in steps:
                plain += declared.steps_for(step.args, step.options) if declared.per_loop else [step]
        except TypeError as error:
            raise ArgumentError(str(error)) from None
        state = self._state
        made: dict[str, tuple[str, ...]] = dict.fromkeys(declared.makes, ())
        for one in plain:
            try:
                state, new = apply_freeing_products(state, one)
            except IllegalSchedule as refusal:
                refusal.fix = find_fix(state, one, refusal)
                raise refusal.with_traceback(None) from None
            made = {role: (*made[role], *new[role]) for role in made}
        after = Schedule(self._source, state, (*self._steps, *steps), self._notes, self._reasons, made)
        after._is_for_host, after._host = self._is_for_host, self._host
        return after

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
        return (
            replayed,
            (self._source, self._steps.to_json(), self._notes, self._reasons),
            {"_for_host": self._for_host, "_is_for_host": self._is_for_host, "_host": self._host},
        )

    def __repr__(self) -> str:
        return loop_text(self._state)


@locked
def replayed(source: State, saved: str | bytes | Steps, notes: Iterable[str], reasons: Iterable[str] = ()) -> Schedule:
    steps = saved if isinstance(saved, Steps) else Steps.from_json(saved)
    last = Schedule(source, source.on(steps.device, steps.numerics), (), ()).apply(*steps)
    return Schedule(source, last._state, steps, notes, reasons, last._made)


def checked_device(device: Device) -> Device:
    if not isinstance(device, Device):
        raise ArgumentError(f"device must be a polysched.Device, not {device!r}", argument="device")
    return device
