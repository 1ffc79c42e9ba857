"""A program: statements, arrays, and the order that its source gives them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from polysched.analysis.liveness import worth_privatizing
from polysched.auto.plan import FAULT, Plan, cause
from polysched.codegen.executable import Executable
from polysched.compiling.executables import executable_of
from polysched.frontend import trace as tracing
from polysched.frontend.limits import LIMITS, check_limit
from polysched.frontend.origin import TracedCall
from polysched.isl_tree.identity import identity, settled
from polysched.model.device import Device
from polysched.model.host import Host
from polysched.model.numerics import DEFAULT, Numerics
from polysched.model.state import State
from polysched.passes.arguments import flag
from polysched.polyhedra.context import DEFAULT_BUDGET, budget, locked
from polysched.process.imports import lazy_imports
from polysched.process.progress import doing
from polysched.runtime.targets import default_device, target_of_host
from polysched.saved.steps import Steps
from polysched.schedule import Schedule, Tree, checked_device, replayed

with lazy_imports():
    from polysched.analysis import halo as halos
    from polysched.auto.cpu.choose import choose_for_host
    from polysched.auto.gpu.choose import choose
    from polysched.auto.plain import map_plainly, share_plainly
    from polysched.auto.repeats import count_without_repeats
    from polysched.cost.shortfall import shortfall
    from polysched.frontend.isl.from_isl import from_isl
    from polysched.saved import schedules
    from polysched.saved.records import Record
    from polysched.views import html
    from polysched.views.tables import LoopTable, StatementTable, statement_table
    from polysched.views.text import loop_text

GENERATING_BUDGET, GENERATING_SECONDS = 18_000_000, 9
PRIVATIZING_BUDGET, PRIVATIZING_SECONDS = 18_000_000, 6


class Program:
    """What `trace` and `Program.from_isl` return. It is immutable, and can be pickled, hashed and compared.

    Scalar temporaries are privatised from the start, so that they hold no loop back.
    """

    _origin: TracedCall | None = None

    @locked
    def __init__(self, state: State, notes: Iterable[str] = (), origin: TracedCall | None = None) -> None:
        self._origin = origin
        if len(state.statements) > LIMITS["statements"]:
            check_limit("statements", count_without_repeats(state))
        scalars = [name for name, array in state.arrays.items() if array.role == "temporary" and not array.shape]
        plan = _privatized(state, scalars)
        self._state, self._notes = settled(plan.state), (*notes, *plan.notes)

    @staticmethod
    def from_isl(statements: Any, arrays: Any, order: Any = None, **options: Any) -> Program:
        """A program from islpy objects or their text. docs/compilers.md lists the forms that each argument takes."""
        return Program(from_isl(statements, arrays, order, **options))

    @property
    def name(self) -> str:
        return self._state.signature.name

    def statements(self) -> StatementTable:
        """Each statement's body, domain, reads and writes."""
        return statement_table(self._state)

    def schedule(
        self,
        tree: Tree | None = None,
        *,
        device: Device | None = None,
        reassociate: bool = True,
        fastmath: bool = False,
    ) -> Schedule:
        """The source's order, or else `tree` if it keeps every dependence of that order.

        Without `reassociate` no sum fuses its products, so a loop has Python's bits until a step reorders it.
        """
        state = self._for("auto", device, checked_numerics(reassociate, fastmath))
        start = Schedule(self._state, state, (), self._notes)
        return start if tree is None else start.adopt(tree)

    @locked
    def auto(
        self,
        target: str = "auto",
        device: Device | Host | None = None,
        *,
        reassociate: bool = True,
        fastmath: bool = False,
        tensor_cores: str | None = None,
    ) -> Schedule:
        """What `jit` uses for a call that is not tuned. It is made of public steps, and its notes say what it gave up.

        Without `reassociate`, floating-point sums and products keep the source's order, and so one thread for each.
        `fastmath` gives up NumPy's bits for speed. `tensor_cores` replaces that field of the device.
        With no target or device it is the GPU's schedule, but `compile` takes the host's own for the host.
        That is for this machine, unless `device` is a `Host`.
        """
        if isinstance(device, Host):
            target = target_of_host(target)
        elif tensor_cores is not None:
            device = replace(self._for(target, device).device, tensor_cores=tensor_cores)
        schedule = self._auto(target, device, checked_numerics(reassociate, fastmath), {})
        if target == "auto" and device is None:
            schedule._for_host = partial(self.auto, "cpu", reassociate=reassociate, fastmath=fastmath)
        return schedule

    @locked
    def _auto(
        self, target: str, device: Device | Host | None, numerics: Numerics, examples: Mapping[str, int]
    ) -> Schedule:
        schedule = self._chosen_or_cached(target, device, numerics, examples)
        schedule._is_for_host = target == "cpu"
        schedule._host = device if isinstance(device, Host) else None
        return schedule

    def _chosen_or_cached(
        self, target: str, device: Device | Host | None, numerics: Numerics, examples: Mapping[str, int]
    ) -> Schedule:
        if os.environ.get("POLYSCHED_CACHE_SCHEDULES") == "0":
            return self._planned(self._plan(target, device, numerics, examples, {}))
        on_host = target == "cpu"
        key = schedules.key_of(self._for(target, device, numerics), _host(device) if on_host else None, examples)
        if entry := schedules.load(key, self._state.signature):
            return _FromCache(self._state, self._notes, entry, on_host)
        plan = self._plan(target, device, numerics, examples, {})
        schedule, executable = self._planned(plan), executable_of(plan.state, on_host)
        if not any(FAULT in note for note in plan.notes):  # That is to be logged each time, and may not come again.
            steps, is_native = schedule.steps.to_json(), executable.for_gpu is not None
            schedules.save(key, schedules.Entry(steps, tuple(plan.notes), tuple(plan.reasons), executable, is_native))
        return schedule

    @locked
    def _plan(
        self,
        target: str,
        device: Device | Host | None,
        numerics: Numerics,
        examples: Mapping[str, int],
        choices: dict[str, int],
    ) -> Plan:
        strategies = partial(choose_for_host, host=_host(device)) if target == "cpu" else choose
        state = self._for(target, device, numerics)
        with doing("choosing a schedule", self.name):
            plan = strategies(state, examples, choices)
        if choices:
            return plan  # Tuning drops a candidate that fails.
        plan = _generated(plan, state, target == "cpu")
        if target != "cpu":
            with plan.trying("The schedule has no estimate"), budget("the estimate"):
                plan.note(*filter(None, [shortfall(self._state, executable_of(plan.state, False), examples)]))
        return plan

    def _planned(self, plan: Plan) -> Schedule:
        return Schedule(self._state, plan.state, plan.steps, (*self._notes, *plan.notes), plan.reasons)

    def _recorded(self, record: Record) -> Schedule:
        schedule = replayed(self._state, record.steps, (*self._notes, *record.notes), record.reasons)
        schedule._is_for_host = record.target == "cpu"
        return schedule

    def replay(self, steps: str | bytes | Steps) -> Schedule:
        """The schedule that `steps`, or the text of `steps.to_json()`, lead to. Each is verified again."""
        return replayed(self._state, steps, self._notes)

    @locked
    def halo(self, *arguments: str, axes: Sequence[int] | None = None) -> dict[int, halos.Depth]:
        """By axis, how far blocks of `arguments` must overlap: the `depth` for Dask's `map_overlap`.

        They default to the first array and all of its shape. Raises `Unsupported` for an axis that cannot be cut.
        """
        depths = _halo(self._state, arguments, axes)
        if self._origin is None:
            return depths
        # In a trace at a fixed length, a number that came from it, as in `x / len(x)`, looks like any other.
        arrays = halos.cut_arguments(self._state, arguments)
        for axis in depths:
            if general := self._origin.at_any_length(self._state, arrays, axis):
                _halo(general, arguments, [axis])
        return depths

    def _for(self, target: str, device: Device | Host | None, numerics: Numerics = DEFAULT) -> State:
        present = default_device(target)
        return self._state.on(
            present if device is None or isinstance(device, Host) else checked_device(device), numerics
        )

    @cached_property
    @locked
    def _identity(self) -> tuple[str, tuple[object, ...]]:
        return identity(self._state)

    def __eq__(self, other: object) -> bool:
        return self._identity == other._identity if isinstance(other, Program) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity[0])

    def __getstate__(self) -> dict[str, object]:
        return {"_state": self._state, "_notes": self._notes, "_origin": self._origin}

    def _title(self) -> str:
        return f"{self.name}({', '.join(str(array) for array in self._state.arrays.values())})"

    def __repr__(self) -> str:
        return f"{self._title()}\n{loop_text(self._state)}"

    def _repr_html_(self) -> str:
        loops = html.folded("loops", LoopTable(self._state)._html(html.ROOM // 3), is_open=True)
        return html.page(html.heading(self._title()), self.statements()._html(html.ROOM * 2 // 3), loops)


class _FromCache(Schedule):
    """A schedule that an earlier `auto` chose. Its steps are taken again only when more than its code is wanted."""

    def __init__(self, source: State, notes: Iterable[str], entry: schedules.Entry, on_host: bool) -> None:
        self._source, self._steps, self._made = source, Steps.from_json(entry.steps), {}
        self._notes, self._reasons = (*notes, *entry.notes), entry.reasons
        self._entry, self._on_host = entry, on_host

    @cached_property
    def _state(self) -> State:  # type: ignore[override]
        return replayed(self._source, self._steps, ())._state

    def _executable(self, on_host: bool, device: Device | None, fastmath: bool | None) -> Executable:
        if on_host != self._on_host or device is not None or fastmath is not None:
            return super()._executable(on_host, device, fastmath)
        for_gpu = partial(_as_cuda, self._source, self._entry.steps) if self._entry.is_native else None
        return replace(self._entry.executable, for_gpu=for_gpu)


def _as_cuda(source: State, steps: str) -> Executable:
    for_gpu = executable_of(replayed(source, steps, ())._state, True).for_gpu
    assert for_gpu is not None
    return for_gpu()


def trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Program:
    """Model a NumPy function or a loop nest. Give each argument as an example, or as text such as "f32[M,N]"."""
    traced = tracing.trace(function, args, kwargs)
    return Program(traced.state, traced.notes, TracedCall.of(function, args, kwargs, traced.state))


def _generated(plan: Plan, source: State, on_host: bool) -> Plan:
    """`plan` if it yields code, else one with only threads, else the source's order. `compile` keeps the code."""
    notes: list[str] = []
    for plainer in share_plainly if on_host else map_plainly, None:
        if not plan.steps:
            break
        try:
            with budget("generating the code", GENERATING_BUDGET, GENERATING_SECONDS / (1 + 2 * len(notes))):
                executable_of(plan.state, on_host)
            return plan
        except Exception as error:
            notes.append(f"A plainer schedule takes the place of one that yields no code: {cause(error)}")
        plan = Plan(source, plan.examples, host=plan.host, notes=list(notes))
        if plainer:
            plainer(plan)
    with budget("generating the code", DEFAULT_BUDGET):
        executable_of(plan.state, on_host)
    return plan


def _host(device: Device | Host | None) -> Host:
    return device if isinstance(device, Host) else Host.present()


def checked_numerics(reassociate: bool, fastmath: bool) -> Numerics:
    return Numerics(flag(reassociate, "reassociate"), flag(fastmath, "fastmath"))


def _halo(state: State, arguments: Sequence[str], axes: Sequence[int] | None) -> dict[int, halos.Depth]:
    with budget("deriving the halo"):
        return halos.halo(_privatized(state, state.arrays).state, arguments, axes)


def _privatized(state: State, arrays: Iterable[str]) -> Plan:
    plan = Plan(state, {})
    with (
        plan.trying("Iterations share their temporaries"),
        budget("privatising the temporaries", PRIVATIZING_BUDGET, PRIVATIZING_SECONDS),
    ):
        if reused := [name for name in arrays if worth_privatizing(state, state.arrays[name])]:
            plan.take("privatize", *reused, why="")
    return plan
