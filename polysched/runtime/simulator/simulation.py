"""One call on the simulator."""

import struct
from collections.abc import Iterator, Sequence
from ctypes import addressof, c_int32, c_uint8, c_uint64, memset
from typing import Any
from weakref import WeakKeyDictionary

from polysched.arguments.buffers import Buffer, address_of
from polysched.codegen.executable import KernelFunction
from polysched.errors import InternalError
from polysched.model.dtypes import INT32
from polysched.runtime.call_plan import ArraySlot, CallPlan, PlannedLaunch, parameter_codes
from polysched.runtime.host.host_call import raise_fault, require_host_arrays
from polysched.runtime.simulator.engine import AllowedBuffer, BoundKernel, Counts, SimulatedProgram, Space, load_program
from polysched.runtime.tensor_maps import TensorMapLayout

# NaN in every floating-point type.
_POISON = 0xFF
# A plan keeps its code loaded.
_PROGRAMS: WeakKeyDictionary[CallPlan, SimulatedProgram] = WeakKeyDictionary()


def simulate(plan: CallPlan, values: Sequence[object], slots: list[Any], checked: bool) -> Any:
    call = Simulation(plan, values, slots, checked, poison=checked)
    for launch in call.launches():
        call.run(launch)
        call.raise_fault()
    return call.result()


class Simulation:
    """Making one allocates the results, the temporaries and the fault word, and completes the `slots`.

    Counted runs add to an array's `counters` the bytes that are asked of it, and their sectors.
    """

    def __init__(self, plan: CallPlan, values: Sequence[object], slots: list[Any], checked: bool, poison: bool) -> None:
        require_host_arrays(plan)
        self.plan, self.values, self.slots = plan, values, slots
        self.allocated, self.fault = [allocation.on_host() for allocation in plan.allocations], c_int32()
        slots += [*map(address_of, self.allocated), addressof(self.fault)]
        plan.finish(slots)

        self.counters = {name: (c_uint64 * 2)() for name in plan.operands}
        self._poisons = poison
        self._last_users: dict[int, str] = {}  # By the slot of the buffer.
        for allocation in plan.allocations if poison else ():
            self._poison(allocation)
        launched = plan.executable.kernels if plan.executable.reads_flags else (x.kernel for x in plan.launches)
        kernels = {id(kernel): kernel for kernel in launched}
        if kernels:
            program = _PROGRAMS[plan] = load_program(plan.executable.source, checked)
        self._kernels = {key: self._bind(program, kernel) for key, kernel in kernels.items()}

    def raise_fault(self) -> None:
        raise_fault(self.plan, self.fault.value)

    def result(self) -> Any:
        return self.plan.result([*self.values, *self.allocated])

    def launches(self) -> Iterator[PlannedLaunch]:
        """Those of the call. Each has to be run before the next is asked for."""
        for part, slots in self.plan.parts(list(self.slots), self._goes_on):
            self.slots = slots
            yield from part.launches

    def _goes_on(self, array: str, position: int, _: bool) -> bool:
        return bool(c_uint8.from_address(self.slots[self.plan.operands[array].position] + position).value)

    def run(self, launch: PlannedLaunch, blocks: range | None = None, counts: Counts | None = None) -> None:
        for argument in launch.kernel.arguments if self._poisons else ():
            if argument.kind == "array" and argument.source in self.plan.executable.lifetimes:
                self._poison(self.plan.operands[argument.source])
        kernel, layout = self._kernels[id(launch.kernel)]
        values = [self.slots[n] for n in launch.slots]
        for n, tensor_map in enumerate(launch.kernel.maps):
            values[n] = _encoded(self.plan.tensor_maps[tensor_map], values[n])
        kernel.run(launch.grid, launch.block, layout.pack(*values), blocks, counts)

    def _poison(self, array: ArraySlot) -> None:
        """An array finds its buffer poisoned when it is new, and when it takes it over from another."""
        if self._last_users.get(array.position) != array.name:
            self._last_users[array.position] = array.name
            memset(self.slots[array.position], _POISON, array.buffer.bounds[1])

    def _bind(self, program: SimulatedProgram, kernel: KernelFunction) -> tuple[BoundKernel, struct.Struct]:
        codes = parameter_codes(kernel)
        if program.parameter_sizes(kernel.name) != [struct.calcsize(code) for code in codes]:
            raise InternalError(f"the parameters of {kernel.name} are not those that its source declares")
        allowed = []
        for argument in kernel.arguments:
            if argument.kind == "array":
                array = self.plan.operands[argument.source]
                buffer = array.at(self.slots[array.position])
                space: Space = "writable" if array.written else "read-only"
                allowed.append(AllowedBuffer(array.name, buffer, space, self.counters[array.name]))
            elif argument.kind == "fault":
                allowed.append(AllowedBuffer("the fault word", Buffer(addressof(self.fault), INT32, (), ()), "report"))
        return program.bind(kernel.name, allowed), struct.Struct("".join(codes))


def _encoded(layout: TensorMapLayout, address: int) -> bytes:
    """The `TensorMap` of port.h, which has room for five axes."""
    extents, strides, box = ((*part, 1, 1, 1, 1)[:5] for part in (layout.extents, (0, *layout.strides), layout.box))
    return struct.pack("11Q7I", address, *extents, *strides, *box, len(layout.extents), layout.dtype.itemsize)
