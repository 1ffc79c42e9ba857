"""What a native call and one on the simulator have in common. Kernels work on the arguments where they lie."""

from polysched.errors import ArgumentError, data_error
from polysched.runtime.call_plan import CallPlan


def require_host_arrays(plan: CallPlan) -> None:
    for operand in plan.on_device:
        name = plan.executable.signature.parameters[operand.position].name
        raise ArgumentError(f"argument {name} is on a GPU, but this run is on the host", argument=name)


def raise_fault(plan: CallPlan, fault: int) -> None:
    """If the fault word of a call is not zero."""
    if fault:
        raise data_error(plan.executable.faults[fault - 1])
