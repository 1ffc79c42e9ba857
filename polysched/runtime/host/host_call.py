"""One call on the host, natively or on the simulator. Kernels work on the arguments where they lie."""

from collections.abc import Sequence
from ctypes import addressof, c_int32
from typing import Any

from polysched.errors import ArgumentError, data_error
from polysched.runtime.call_plan import CallPlan


class HostCall:
    """Making one allocates the results, the temporaries and the fault word, and completes the `slots`."""

    def __init__(self, plan: CallPlan, values: Sequence[object], slots: list[Any]) -> None:
        for operand in plan.on_device:
            name = plan.executable.signature.parameters[operand.position].name
            raise ArgumentError(f"argument {name} is on a GPU, but this run is on the host", argument=name)
        self.plan, self.values, self.slots = plan, values, slots
        self.allocated, self.fault = [allocation.on_host() for allocation in plan.allocations], c_int32()
        slots += [array.ctypes.data for array in self.allocated]
        slots.append(addressof(self.fault))
        plan.finish(slots)

    def raise_fault(self) -> None:
        if self.fault.value:
            raise data_error(self.plan.executable.faults[self.fault.value - 1])

    def result(self) -> Any:
        return self.plan.result([*self.values, *self.allocated])
