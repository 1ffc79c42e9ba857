"""`jit`: trace, schedule and compile a function for the arguments that it is called with, as seldom as possible."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType, MethodType
from typing import Any, overload
from weakref import WeakSet

from polysched.arguments.buffers import is_array, lies_like
from polysched.errors import ArgumentError, BudgetExceeded, DeviceLimit, Error
from polysched.frontend.parameters import BoundArguments, bind
from polysched.frontend.trace import Traced, name_of, trace_call
from polysched.jitted import pickling
from polysched.jitted.variants import Size, Variant, call_kind, named_sizes, sizes_of
from polysched.model.device import Device
from polysched.model.host import Host
from polysched.model.numerics import Numerics
from polysched.model.signature import ConstantParameter
from polysched.module import Module
from polysched.polyhedra.context import locked
from polysched.process.imports import lazy_imports
from polysched.program import Program, checked_numerics
from polysched.runtime import dynamo
from polysched.runtime.binding import is_float_constant, with_implicit
from polysched.runtime.call_cache import CallCache
from polysched.runtime.call_plan import CallPlan, picker
from polysched.runtime.cuda.devices import expect_call
from polysched.runtime.targets import check_target, default_device, resolve_target, target_of_host
from polysched.saved.records import Record, RecordStore, fingerprint
from polysched.schedule import Schedule

with lazy_imports():
    from polysched.runtime.simulator.engine import with_engine

_MOST_VARIANTS = 64
_CALLED: WeakSet[Jitted] = WeakSet()


# A variant that serves a call, and its plan for that call.
_Match = tuple[Variant, CallPlan]


@dataclass(frozen=True)
class _Dispatch:
    """Unless `order` is None, it picks each parameter's value from the call's values followed by `defaults`.

    There is no `plan` if that also depends on implicit arguments, or on the value of a float.
    """

    variant: Variant
    plan: CallPlan | None
    defaults: tuple[object, ...]
    order: Callable[[Sequence[Any]], tuple[Any, ...]] | None


class Jitted:
    """A function that compiles itself when it is called. See `jit`."""

    def __init__(
        self,
        function: Callable[..., Any],
        target: str,
        device: Device | Host | None,
        numerics: Numerics,
        tensor_cores: str | None,
        varying: frozenset[Size] = frozenset(),
    ) -> None:
        if not callable(function):
            raise ArgumentError(f"jit takes a function, not {function!r}; name its options, as in jit(target='sim')")
        functools.update_wrapper(self, function, updated=())
        self._function, self._target, self._numerics = function, target, numerics
        self._given_device, self._tensor_cores = device, tensor_cores
        self._variants: deque[Variant] = deque(maxlen=_MOST_VARIANTS)
        self._dispatches: CallCache[_Dispatch] = CallCache()
        self._by_leaves: CallCache[Variant] = CallCache()
        self._first_sizes: dict[Size, int] = {}
        self._varying = self._symbolic = varying
        self._is_copy = False

    @property
    def _device(self) -> Device | None:
        """The GPU is not looked for until it is needed, so that a decorated function costs nothing at import."""
        if isinstance(self._given_device, Host):
            return None
        if self._tensor_cores is None:
            return self._given_device
        return replace(self._given_device or default_device(self._target), tensor_cores=self._tensor_cores)

    @property
    def _chosen_for(self) -> Device | Host | None:
        return self._device or self._given_device

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if dynamo.is_tracing():
            return dynamo.untraced(self.__call__, args, kwargs)
        values, names = ((*args, *kwargs.values()), tuple(kwargs)) if kwargs else (args, ())
        dispatch, slots = self._dispatches.get(values, names)
        if dispatch is not None:
            order = dispatch.order
            given = values if order is None else order(values + dispatch.defaults)
            if dispatch.plan is None:
                if run := dispatch.variant.prepared(given):
                    return run()
            elif dispatch.variant.traced.guards.is_current(given):
                slots = slots if order is None else [*order((*slots, *dispatch.defaults))]
                return dispatch.variant.module._run(dispatch.plan, given, slots)
        return self._call_on_leaves(args, kwargs)

    def _call_on_leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A first call, or one that takes arrays from a tree or a default."""
        call = bind(self._function, args, kwargs)
        leaves, trees = call.leaves()
        variant, _ = self._by_leaves.get(leaves, key := (trees, call.positional))
        if variant is not None and (run := variant.prepared(leaves)):
            return variant.finished(call, run)
        expect_call(self._target)
        match = functools.partial(self._match, call.flattened())
        variant, plan = with_engine(match) if self._target == "sim" else match()
        signature = variant.traced.state.signature
        has_default_array = any(is_array(call.values[name]) for name in call.omitted)
        holds_a_float = any(map(is_float_constant, signature.parameters))
        if signature.trees or signature.changed is not None or has_default_array:
            self._by_leaves.put(leaves, variant, key)
        else:
            self._remember(call, args, kwargs, variant, None if signature.implicit or holds_a_float else plan)
        plan, slots = variant.module._plan(values := variant.values(leaves), plan)
        return variant.finished(call, functools.partial(variant.module._run, plan, values, slots))

    def schedule(self, /, *args: Any, **kwargs: Any) -> Schedule:
        """The schedule that a call with these arguments uses. Nothing runs."""
        return self._match(bind(self._function, args, kwargs).flattened())[0].schedule

    def module(self, /, *args: Any, **kwargs: Any) -> Module:
        """The module that a call with these arguments uses. Nothing runs."""
        return self._match(bind(self._function, args, kwargs).flattened())[0].module

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """As a function pickles: by name if it is known by one. What it has compiled is left behind."""
        function = self._function
        if pickling.is_known_by_name(self):
            # A cluster's workers have another `__main__`, and cloudpickle sends only plain functions from it by value.
            if self.__module__ != "__main__" or not isinstance(function, FunctionType):
                return vars(self)["__qualname__"]
            function = self._plain
        options = self._target, self._given_device, self._numerics, self._tensor_cores, self._varying
        return _unpickled, (pickling.sources(function), function, *options)

    @functools.cached_property
    def _plain(self) -> Callable[..., Any]:
        """The function, which has lost its own name to this object, under one that leads to it."""
        assert isinstance(self._function, FunctionType)
        return pickling.renamed(self._function, f"{self._function.__qualname__}._plain")

    def __repr__(self) -> str:
        return f"jit({getattr(self, '__qualname__', self._function)}, target={self._target!r})"

    # Tracing needs isl's lock anyway, and a second one could be taken in either order.
    @locked
    def _match(self, call: BoundArguments) -> _Match:
        _CALLED.add(self)
        return self._tuned(call) or self._known(call) or self._compile(call)

    def _remember(
        self,
        call: BoundArguments,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        variant: Variant,
        plan: CallPlan | None,
    ) -> None:
        """Let a call like this one go straight to its plan."""
        # Binding the positions of the values shows where each one goes.
        count = len(args) + len(kwargs)
        places = bind(self._function, tuple(range(len(args))), {name: n for n, name in enumerate(kwargs, len(args))})
        omitted = [name for name in call.values if name in call.omitted]
        order = tuple(count + omitted.index(name) if name in omitted else n for name, n in places.values.items())
        defaults = tuple(call.values[name] for name in omitted)
        dispatch = _Dispatch(variant, plan, defaults, None if order == tuple(range(count)) else picker(order))
        self._dispatches.put((*args, *kwargs.values()), dispatch, tuple(kwargs))

    def _tuned(self, call: BoundArguments) -> _Match | None:
        """A variant with the steps that tuning has recorded for this function and a call like this one."""
        device, target = self._device or default_device(self._target), resolve_target(self._target)
        store = RecordStore(name_of(self._function), call.values.values(), target, device, self._numerics)
        for record in store.records():
            if known := self._known(call, record):
                return known
            if (traced := self._as_tuned(call, record)) is not None:
                program = Program(traced.state, traced.notes)
                try:
                    return self._build(call, traced, functools.partial(program._recorded, record), record)
                except Error as error:
                    store.reject(record, error)
        return None

    def _as_tuned(self, call: BoundArguments, record: Record) -> Traced | None:
        """The trace of the program that was tuned, unless that was another function of the same name."""
        values = {name: x if name in call.omitted else record.symbols.get(name, x) for name, x in call.values.items()}
        for keeps in False, True:  # If it came from `trace`, it has small arrays from outside as constants.
            try:
                traced = trace_call(
                    self._function, call._replace(values=values), frozenset(), bool(record.symbols), keeps
                )
            except Error:
                return None
            if fingerprint(Program(traced.state)._state) == record.program:
                return traced if traced.guards.is_current(tuple(call.values.values())) else None
            if not traced.state.signature.implicit:
                break
        return None

    def _known(self, call: BoundArguments, record: Record | None = None) -> _Match | None:
        """The oldest variant that serves. A newer one exists because the older ones were too special."""
        kind, values = call_kind(call), tuple(call.values.values())
        for variant in self._variants:
            if variant.record == record and variant.kind == kind and variant.traced.guards.is_current(values):
                try:
                    plan = CallPlan(variant.module.executable, variant.values(values))
                except (ArgumentError, DeviceLimit):
                    continue
                if _is_traced_for(plan):
                    return variant, plan
        return None

    def _compile(self, call: BoundArguments) -> _Match:
        def attempt(symbolic: frozenset[Size]) -> _Match:
            traced = trace_call(self._function, call, symbolic=symbolic, specs=False, keeps=False, ragged=self._varying)
            return self._build(call, traced, functools.partial(self._auto, traced), None)

        sizes = dict(sizes_of(call))
        for name, axis in self._varying - sizes.keys():
            what = "an integer" if axis is None else f"an array with an axis {axis}"
            raise ArgumentError(f"{name} is said to vary, but this call has no {name} that is {what}", argument=name)
        symbolic = self._symbolic | {size for size, n in sizes.items() if self._first_sizes.get(size, n) != n}
        try:
            built = attempt(symbolic)
        except (BudgetExceeded, DeviceLimit):
            if symbolic.isdisjoint(sizes):
                raise
            built = attempt(frozenset())  # What is too much for all sizes may be fine for these.
        self._symbolic, self._first_sizes = symbolic, sizes | self._first_sizes
        return built

    def _auto(self, traced: Traced) -> Schedule:
        program = Program(traced.state, traced.notes)
        return program._auto(resolve_target(self._target), self._chosen_for, self._numerics, traced.examples)

    def _build(
        self, call: BoundArguments, traced: Traced, make: Callable[[], Schedule], record: Record | None
    ) -> _Match:
        """Add a variant with the schedule from `make`, which replays `record` if there is one."""

        def build() -> tuple[Schedule, Module]:
            schedule = make()
            return schedule, schedule.compile(target=self._target)

        # A module insists on the very object of a constant that is not a plain value, and each copy has its own.
        constants = (p.value for p in traced.state.signature.parameters if isinstance(p, ConstantParameter))
        is_plain = all(value is None or isinstance(value, bool | str) for value in constants)
        if self._is_copy and is_plain and not traced.state.signature.implicit:
            options = (
                (self._chosen_for, self._numerics, *traced.examples.items()) if record is None else record.to_json()
            )
            schedule, module = pickling.shared(traced.state, (self._target, options), build)
        else:
            schedule, module = build()
        plan = CallPlan(module.executable, with_implicit(traced.state.signature, call.values.values()))
        self._variants.append(variant := Variant(call_kind(call), traced, schedule, module, record))
        return variant, plan


@overload
def jit(
    function: Callable[..., Any],
    *,
    target: str = "auto",
    device: Device | Host | None = None,
    reassociate: bool = True,
    fastmath: bool = False,
    tensor_cores: str | None = None,
    varying: Mapping[str, Sequence[int] | None] | None = None,
) -> Jitted: ...
@overload
def jit(
    *,
    target: str = "auto",
    device: Device | Host | None = None,
    reassociate: bool = True,
    fastmath: bool = False,
    tensor_cores: str | None = None,
    varying: Mapping[str, Sequence[int] | None] | None = None,
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    function: Callable[..., Any] | None = None,
    *,
    target: str = "auto",
    device: Device | Host | None = None,
    reassociate: bool = True,
    fastmath: bool = False,
    tensor_cores: str | None = None,
    varying: Mapping[str, Sequence[int] | None] | None = None,
) -> Any:
    """Compile a function of arrays when it is called. Use it as `@jit`, as `@jit(target="sim")`, or as `jit(f)`.

    The first call is compiled for its exact shapes. An extent or an integer that then changes becomes a symbol.
    Another dtype, layout or constant, or a new value in a global that the function reads, compiles it again. Arrays
    in globals, closures and attributes are read at each call, like arguments.
    `target` is "auto", "cuda", "sim" or "cpu". `device` defaults to the GPU present, else to sm_80, and for "cpu" to
    `Host.present()`. Without `reassociate`, floating-point sums and products keep the source's order.
    `fastmath` gives up NumPy's bits for speed: see docs/numerics.md. `tensor_cores` replaces that field of the device:
    "tf32" lets products of float32 use them too, "wgmma" allows Hopper's own instructions, and "none" keeps all
    products off them. `varying` names sizes that are symbols from the first call: the axes of each array, and None for
    an integer.
    """
    sizes = named_sizes({} if varying is None else varying)
    check_target(target)
    numerics = checked_numerics(reassociate, fastmath)
    if isinstance(device, Host):
        target = target_of_host(target)
    elif device is not None and not isinstance(device, Device):
        raise ArgumentError(f"device must be a Device or a Host, not {device!r}", argument="device")
    if tensor_cores is not None:
        Device(tensor_cores=tensor_cores)  # Refuses a bad one now.
    if function is None:
        return lambda function: Jitted(function, target, device, numerics, tensor_cores, sizes)
    return Jitted(function, target, device, numerics, tensor_cores, sizes)


@locked
def recheck_records(name: str) -> None:
    """Make the functions of this name look for tuning records, which a repeated call does not."""
    for jitted in _CALLED:
        if name_of(jitted._function) == name:
            jitted._dispatches, jitted._by_leaves = CallCache(), CallCache()


def _unpickled(sources: pickling.Sources, *arguments: Any) -> Jitted:
    jitted = Jitted(*arguments)
    pickling.restore_sources(jitted._function, sources)
    jitted._is_copy = True
    return jitted


def _is_traced_for(plan: CallPlan) -> bool:
    """Whether each argument that has to move goes to the layout that a new trace would be made for.

    Otherwise a new trace could spare a copy, or find that a reshape is a view where this one copies.
    """
    moves = plan.moves_for_native_loops if plan.executable.for_gpu else plan.moves.values()
    return all(lies_like(move.given.realigned, move.needed) for move in moves)
