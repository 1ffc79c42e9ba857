"""Carrying out a plan on the host, and counting what it moves."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from ctypes import addressof, c_int32, c_uint64
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from polysched.codegen.executable import KernelFunction
from polysched.errors import ArgumentError, DataError, InternalError
from polysched.model.arguments.buffers import Buffer
from polysched.model.dtypes import INT32
from polysched.runtime.boxes import MAP_BYTES
from polysched.runtime.host import native
from polysched.runtime.kinds import host_bytes
from polysched.runtime.plan import Operand, Plan, Step, parameter_format
from polysched.runtime.simulator.library import BoundKernel, Counts, Library, Region, load_library

# NaN in every floating-point type.
_POISON = 0xFF
# A plan keeps its code loaded.
_LIBRARIES: WeakKeyDictionary[Plan, Library] = WeakKeyDictionary()


@dataclass(frozen=True)
class Traffic:
    """What a call would move on a GPU, before any cache. The figures are estimates unless they are `exact`.

    `load_widths` and `store_widths` map bytes to the number of global accesses of that width. `transactions` counts
    the 32-byte sectors that each warp's requests touch, and `bank_conflicts` the extra passes over shared memory.
    `temporary_bytes` is the memory that the call takes beyond its arguments and results.
    """

    launches: int
    loaded_bytes: int
    stored_bytes: int
    load_widths: Mapping[int, int]
    store_widths: Mapping[int, int]
    transactions: int
    shared_bytes: int
    bank_conflicts: int
    temporary_bytes: int
    bytes_by_array: Mapping[str, int]
    transactions_by_array: Mapping[str, int]
    exact: bool
    result: Any = field(repr=False, compare=False)

    @property
    def global_bytes(self) -> int:
        return self.loaded_bytes + self.stored_bytes


def run_on_host(plan: Plan, values: Sequence[object], slots: list[Any], checked: bool) -> Any:
    if plan.executable.for_gpu:
        return _run_natively(plan, values, slots)
    call = _Call(plan, values, slots, checked, poison=checked)
    for step in plan.steps:
        call.launch(step)
        call.raise_fault()
    return plan.result(call.objects)


def _run_natively(plan: Plan, values: Sequence[object], slots: list[Any]) -> Any:
    _require_host(plan)
    fresh, fault = [allocation.on_host() for allocation in plan.allocations], c_int32()
    slots += [array.ctypes.data for array in fresh]
    slots.append(addressof(fault))
    plan.finish(slots)
    for step in plan.steps:
        native.call(plan.executable, plan.formats[step.kernel.name], [slots[n] for n in step.slots])
    if fault.value:
        raise DataError(plan.executable.faults[fault.value - 1])
    return plan.result([*values, *fresh])


def _require_host(plan: Plan) -> None:
    for operand in plan.on_device:
        name = plan.executable.signature.parameters[operand.position].name
        raise ArgumentError(f"argument {name} is on a GPU, but this run is on the host", argument=name)


def count(plan: Plan, values: Sequence[object], slots: list[Any], edge_blocks: int | None) -> Traffic:
    """A checked run. With `edge_blocks`, the blocks between the edges of a grid count as much as its first ones."""
    sampled = [edge_blocks is not None and math.prod(step.grid) > 2 * edge_blocks for step in plan.steps]
    call = _Call(plan, values, slots, checked=True, poison=not any(sampled))
    total = Counts()
    for step, skips in zip(plan.steps, sampled, strict=True):
        if edge_blocks is None or not skips:
            call.launch(step, counts=total)
        else:
            blocks, first = range(math.prod(step.grid)), Counts()
            times = (len(blocks) - edge_blocks) / edge_blocks
            before = {name: tally[:] for name, tally in call.tallies.items()}
            call.launch(step, blocks[:edge_blocks], first)
            for name, tally in call.tallies.items():
                tally[:] = [old + round((new - old) * times) for old, new in zip(before[name], tally, strict=True)]
            call.launch(step, blocks[-edge_blocks:], total)
            total.add(first, times)
        if not any(sampled):
            call.raise_fault()
    loads, stores = ({2**power: n for power, n in enumerate(row) if n} for row in total.accesses)
    loaded, stored = (sum(width * n for width, n in widths.items()) for widths in (loads, stores))
    temporaries = sum(allocation.nbytes for allocation in plan.allocations if not allocation.is_result)
    costs = sum(total.sectors), total.shared_bytes, total.bank_conflicts, temporaries
    asked, sectors = ({name: tally[n] for name, tally in call.tallies.items() if tally[n]} for n in (0, 1))
    exact, result = not any(sampled), plan.result(call.objects)
    return Traffic(len(plan.steps), loaded, stored, loads, stores, *costs, asked, sectors, exact, result)


class _Call:
    """Kernels work on the arguments where they lie."""

    def __init__(self, plan: Plan, values: Sequence[object], slots: list[Any], checked: bool, poison: bool) -> None:
        _require_host(plan)
        self._plan, self._slots, self._poison = plan, slots, poison
        self._tenants = {allocation.position: allocation.name for allocation in plan.allocations}
        self.tallies = {name: (c_uint64 * 2)() for name in plan.operands}
        self._fault = np.zeros(1, INT32)
        fresh = [allocation.on_host() for allocation in plan.allocations]
        for array in fresh if poison else ():
            host_bytes(array.ctypes.data, array.nbytes).fill(_POISON)
        self.objects = [*values, *fresh]
        slots += [array.ctypes.data for array in (*fresh, self._fault)]
        plan.finish(slots)
        kernels = {step.kernel.name: step.kernel for step in plan.steps}
        if kernels:
            library = _LIBRARIES[plan] = load_library(plan.executable.source, checked)
        self._kernels = {name: self._bind(library, kernel) for name, kernel in kernels.items()}

    def launch(self, step: Step, blocks: range | None = None, counts: Counts | None = None) -> None:
        for argument in step.kernel.arguments if self._poison else ():
            if argument.kind == "array" and argument.source in self._plan.executable.lifetimes:
                self._move_in(self._plan.operands[argument.source])
        kernel, layout = self._kernels[step.kernel.name]
        values = [self._slots[n] for n in step.slots]
        for n, one in enumerate(step.kernel.maps):
            values[n] = self._plan.geometries[one].simulated(values[n])
        kernel.run(step.grid, step.block, layout.pack(*values), blocks, counts)

    def raise_fault(self) -> None:
        if number := int(self._fault[0]):
            raise DataError(self._plan.executable.faults[number - 1])

    def _move_in(self, temporary: Operand) -> None:
        """A temporary that takes over a buffer finds it poisoned, as if it were new."""
        if self._tenants[temporary.position] != temporary.name:
            self._tenants[temporary.position] = temporary.name
            host_bytes(self._slots[temporary.position], temporary.buffer.bounds[1]).fill(_POISON)

    def _bind(self, library: Library, kernel: KernelFunction) -> tuple[BoundKernel, struct.Struct]:
        layout = [f"{MAP_BYTES}s"] * len(kernel.maps) + list(parameter_format(kernel)[len(kernel.maps) :])
        if library.parameter_sizes(kernel.name) != [struct.calcsize(code) for code in layout]:
            raise InternalError(f"the parameters of {kernel.name} are not those that its source declares")
        operands = [self._plan.operands[argument.source] for argument in kernel.arguments if argument.kind == "array"]
        regions = [
            Region(
                o.name, o.at(self._slots[o.position]), "writable" if o.written else "read-only", self.tallies[o.name]
            )
            for o in operands
        ]
        fault = Region("the fault word", Buffer(self._fault.ctypes.data, INT32, (), ()), "report")
        reports = any(argument.kind == "fault" for argument in kernel.arguments)
        return library.bind(kernel.name, [*regions, fault] if reports else regions), struct.Struct("".join(layout))
