"""The context that a call runs in.

Only the driver knows which context is current. PyCUDA keeps a stack of its own, and does not see what
`torch.cuda.set_device` or CuPy does. So every question here goes to the driver, and a context is its handle.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from polysched.arguments.buffers import library_of
from polysched.errors import ArgumentError
from polysched.runtime.call_plan import ArraySlot, CallPlan
from polysched.runtime.cuda.driver import INVALID_VALUE, DriverError, bindings, call

_primaries: dict[int, int] = {}


def current_context() -> int:
    """0 if the thread has none."""
    return int(call("cuCtxGetCurrent"))


@contextmanager
def made_current(context: int) -> Iterator[None]:
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        bindings().cuCtxPopCurrent()


def primary_context(gpu: int) -> int:
    """The one that PyTorch, CuPy and JAX use. It is kept until the process ends."""
    if gpu not in _primaries:
        _primaries[gpu] = int(call("cuDevicePrimaryCtxRetain", gpu))
    return _primaries[gpu]


def number_of(context: int) -> int:
    """Unlike its handle, it is never used again: not even by a primary context that `cudaDeviceReset` has emptied."""
    status, number = bindings().cuCtxGetId(context)
    if status:
        for gpu in [gpu for gpu, primary in _primaries.items() if primary == context]:
            call("cuDevicePrimaryCtxRetain", gpu)  # Brings it back after a reset.
        number = call("cuCtxGetId", context)
    return int(number)


def is_primary(context: int, gpu: int) -> bool:
    """Asking for the primary context would make it, which takes hundreds of megabytes, so first see if it is there."""
    if not call("cuDevicePrimaryCtxGetState", gpu):
        return False
    found = int(call("cuDevicePrimaryCtxRetain", gpu))
    call("cuDevicePrimaryCtxRelease", gpu)
    return found == context


def place(current: int, plan: CallPlan, values: Sequence[Any], slots: Sequence[Any]) -> tuple[int, Collection[int]]:
    """The context for a call, and the other contexts that some of its arrays belong to.

    It is that of the first device array that has elements. With none, it is the `current` one.
    """
    owners = [_owner(current, one, values[one.position], slots) for one in plan.on_device if one.buffer.size]
    if owners and owners[0] and owners.count(owners[0]) == len(plan.on_device):
        return owners[0], ()

    gpu = _one_gpu(plan, values, slots)
    # Memory from a stream-ordered pool, or mapped by hand, belongs to a GPU but to no context.
    if owners and owners[0]:
        context = owners[0]
    elif current and gpu in (None, int(call("cuCtxGetDevice"))):
        context = current
    else:
        context = primary_context(gpu or 0)
    return context, set(owners) - {0, context}


def pointer_attribute(name: str, address: int) -> int:
    return int(call("cuPointerGetAttribute", _attribute(name), address))


@cache
def _attribute(name: str) -> Any:
    return getattr(bindings().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")


def _owner(current: int, operand: ArraySlot, array: Any, slots: Sequence[Any]) -> int:
    """Asking takes a fair part of a short call's time, so a GPUArray's allocation keeps the answer.

    That is believed only if it is the current context, since any other may have been destroyed.
    """
    notes = getattr(getattr(array, "gpudata", None), "__dict__", {})
    if not current or notes.get("polysched_context") != current:
        notes["polysched_context"] = _ask("CONTEXT", operand, slots)
    return int(notes["polysched_context"])


def _ask(attribute: str, operand: ArraySlot, slots: Sequence[Any]) -> int:
    try:
        return pointer_attribute(attribute, slots[operand.position])
    except DriverError as error:
        if error.status != INVALID_VALUE:
            raise
    message = f"argument {operand.name} lies in no GPU's memory: it was freed, or its context was destroyed"
    raise ArgumentError(message, argument=operand.name)


def _one_gpu(plan: CallPlan, values: Sequence[Any], slots: Sequence[Any]) -> int | None:
    """The number of the GPU that holds the call's device arrays. None if all are empty and none says."""
    first_name, first_gpu = "", None
    for operand in plan.on_device:
        gpu = _ask("DEVICE_ORDINAL", operand, slots) if operand.buffer.size else _declared_gpu(values[operand.position])
        if first_gpu is None:
            first_name, first_gpu = operand.name, gpu
        elif gpu not in (None, first_gpu):
            message = f"argument {operand.name} is on GPU {gpu}, but {first_name} is on GPU {first_gpu}"
            raise ArgumentError(message, argument=operand.name)
    return first_gpu


def _declared_gpu(array: Any) -> int | None:
    if library_of(array, "torch"):
        return int(array.device.index)
    if library_of(array, "cupy"):
        return int(array.device.id)
    return int(array.__dlpack_device__()[1]) if hasattr(array, "__dlpack_device__") else None
