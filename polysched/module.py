"""A compiled program, as users hold it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from polysched.arguments.snapshots import frozen, unchanged
from polysched.codegen.executable import Executable, KernelFunction
from polysched.errors import ArgumentError
from polysched.model.signature import ConstantParameter
from polysched.process.imports import lazy_imports
from polysched.runtime import dynamo
from polysched.runtime.argument_parts import with_parts
from polysched.runtime.binding import by_position, in_order, is_float_constant
from polysched.runtime.call_cache import CallCache
from polysched.runtime.targets import resolve_target

with lazy_imports():
    from polysched.runtime.call_plan import CallPlan
    from polysched.runtime.cuda import nvrtc
    from polysched.runtime.cuda.gpu_call import run_on_gpu
    from polysched.runtime.export import export
    from polysched.runtime.host import native
    from polysched.runtime.host.support import build_support
    from polysched.runtime.realignment import on_copies
    from polysched.runtime.simulator.build import build_program
    from polysched.runtime.simulator.simulation import simulate
    from polysched.runtime.simulator.traffic import Traffic, count
    from polysched.views.kernels import Summary

_Runner = Callable[["CallPlan", Sequence[object], list[Any]], Any]


class Module:
    """CUDA source and the launches that go with it. Call it as you would the function that it came from.

    Nothing is compiled, and no GPU is needed, until the first call. A module pickles, and threads may share it.
    It shows as its kernels' launch shapes and resources; printed, or in a notebook, with the source too.
    """

    def __init__(self, executable: Executable, target: str) -> None:
        self.executable = executable
        self.target = resolve_target(target)
        self._plans: CallCache[CallPlan] = CallCache()
        self._objects = [p for p in executable.signature.parameters if isinstance(p, ConstantParameter) and p.reads]
        self._floats = [n for n, p in enumerate(executable.signature.parameters) if is_float_constant(p)]

    @property
    def source(self) -> str:
        """Self-contained CUDA C++, or for a schedule that target "cpu" runs natively, C++ with OpenMP."""
        return self.executable.source

    @property
    def kernels(self) -> tuple[KernelFunction, ...]:
        """Each has a name, arguments, a grid, a block and shared_bytes."""
        return self.executable.kernels

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Raises `ArgumentError` or `DeviceLimit`, before anything is written, if the arguments do not fit."""
        if dynamo.is_tracing():
            return dynamo.untraced(self.__call__, args, kwargs)
        signature = self.executable.signature
        values = in_order(signature, args, kwargs)
        if signature.changed is None:
            return self._call(*values)
        return with_parts(signature, by_position(signature, args, kwargs), lambda: self._call(*values))

    def traffic(self, /, *args: object, edge_blocks: int | None = None, **kwargs: object) -> Traffic:
        """Call the program on the simulator, whatever the target, and count its accesses.

        With `edge_blocks=n` only the first and last n blocks of each launch run, and only they write anything.
        """
        if edge_blocks is not None and (type(edge_blocks) is not int or edge_blocks < 1):
            raise ArgumentError(f"edge_blocks must be a positive integer, not {edge_blocks!r}", argument="edge_blocks")
        values = in_order(self.executable.signature, args, kwargs)
        plan, slots = self._as_cuda()._checked_plan(values)
        with on_copies(list(plan.moves.values()), slots):
            return count(plan, values, slots, edge_blocks)

    def resources(self) -> tuple[nvrtc.Resources, ...]:
        """What NVRTC makes of each kernel, for the device that the program was scheduled for. Needs no GPU."""
        if self.executable.for_gpu:
            return self._as_cuda().resources()
        if not self.kernels:
            return ()
        compiled = nvrtc.compile_source(self.source, self.executable.device.architecture)
        return tuple(nvrtc.resources(compiled, kernel.name) for kernel in self.kernels)

    def export(self, directory: str | os.PathLike[str]) -> tuple[Path, ...]:
        """Write the source, a C header with a launcher and a PyCUDA script, which need no polysched. Returns them."""
        return export(self._as_cuda().executable, directory)

    def __reduce__(self) -> tuple[Any, ...]:
        return Module, (self.executable, self.target)

    def __repr__(self) -> str:
        return repr(self._summary())

    def __str__(self) -> str:
        return f"{self!r}\n\n{self.source}"

    def _repr_html_(self) -> str:
        return self._summary()._repr_html_()

    def _summary(self) -> Summary:
        return Summary(self.executable, self.target, self.resources)

    def _build(self) -> None:
        """Put what the first call would compile into the cache. Nothing is loaded, and no GPU is needed."""
        if self.kernels and self.target == "cuda":
            nvrtc.compile_source(self.source, self.executable.device.architecture)
        elif self.kernels and self.executable.for_gpu:
            native.build(self.source)
            build_support()
        elif self.kernels:
            names = dict.fromkeys(kernel.name for kernel in self.kernels)
            build_program(self.source, list(names), checked=self.target == "sim")

    def _as_cuda(self) -> Module:
        return self._cuda_module or self

    @cached_property
    def _cuda_module(self) -> Module | None:
        return Module(self.executable.for_gpu(), "sim") if self.executable.for_gpu else None

    def _call(self, *values: object) -> Any:
        """Call it with one value for each parameter."""
        plan, slots = self._checked_plan(values)
        return self._run(plan, values, slots)

    def _checked_plan(self, values: Sequence[object]) -> tuple[CallPlan, list[Any]]:
        for parameter in self._objects:
            if not unchanged(parameter.reads):
                message = f"argument {parameter.name} has changed since the program was specialised on it"
                raise ArgumentError(message, argument=parameter.name)
        return self._plan(values)

    def _plan(self, values: Sequence[object], made: CallPlan | None = None) -> tuple[CallPlan, list[Any]]:
        """The plan and the slots of a call. One that has been `made` for these values spares making it again."""
        floats = frozen([values[position] for position in self._floats]) if self._floats else ()
        plan, slots = self._plans.get(values, floats)
        if plan is None:
            plan = made or CallPlan(self.executable, values)
            if plan.reusable:
                self._plans.put(values, plan, floats)
        return plan, slots

    def _run(self, plan: CallPlan, values: Sequence[object], slots: list[Any]) -> Any:
        """Carry out the plan of a call that is like this one."""
        if plan.run is None:
            plan.run = self._runner(plan)
        return plan.run(plan, values, slots)

    def _runner(self, plan: CallPlan) -> _Runner:
        run: _Runner
        moves = list(plan.moves.values())
        if self.target == "cuda":
            run, moves = run_on_gpu, [move for move in moves if move.given.is_packed]
        elif self.executable.for_gpu:
            run, moves = native.NativeCalls(plan).run, plan.moves_for_native_loops
        else:
            run = partial(simulate, checked=self.target == "sim")
        if not moves:
            return run

        def run_on_copies(plan: CallPlan, values: Sequence[object], slots: list[Any]) -> Any:
            with on_copies(moves, slots):
                return run(plan, values, slots)

        return run_on_copies
