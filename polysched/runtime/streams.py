"""Where other libraries' device arrays are, and putting a call in order with the streams that they work on.

PyCUDA launches on no stream but its own. So a call stays on the default stream, between two events: it waits for what
the caller's streams hold, and they wait for it. The host waits for neither.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any

from polysched.errors import ArgumentError
from polysched.model import dlpack
from polysched.model.buffers import library_of
from polysched.runtime.bindings import call_driver, the_driver
from polysched.runtime.plan import Plan

# The default stream, as the driver and the protocols spell it.
_NULL, _LEGACY = 0, 1


def gpu_of(plan: Plan, values: Sequence[Any], slots: Sequence[Any]) -> int | None:
    """The number of the GPU that holds the call's device arrays. None if all are empty and none says."""
    first: tuple[str, int] | None = None
    for operand in plan.on_device:
        number = _declared_gpu(values[operand.position])
        if number is None and operand.buffer.size:
            attribute = the_driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            number = int(call_driver("cuPointerGetAttribute", attribute, slots[operand.position]))
        if number is None:
            continue
        first = first or (operand.name, number)
        if first[1] != number:
            message = f"argument {operand.name} is on GPU {number}, but {first[0]} is on GPU {first[1]}"
            raise ArgumentError(message, argument=operand.name)
    return first[1] if first else None


def lie_in(context: int, plan: Plan, slots: Sequence[Any]) -> bool:
    """Whether the context of this handle allocated all of the call's device arrays, and there is one.

    A library that is built on CUDA's runtime works in whichever context it finds current, such as `pycuda.autoinit`'s.
    """
    attribute = the_driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
    addresses = (slots[operand.position] for operand in plan.on_device if operand.buffer.size)
    return {int(call_driver("cuPointerGetAttribute", attribute, address)) for address in addresses} == {context}


def needs_primary_context(array: Any) -> bool:
    """Libraries that number their GPUs are built on CUDA's runtime, which by itself works in that context."""
    return _declared_gpu(array) is not None


def streams_of(arrays: Iterable[Any]) -> tuple[set[int], bool]:
    """The streams other than the default one that work on the arrays, and whether some array has a hidden one."""
    streams, hidden = set(), False
    for array in arrays:
        if torch := library_of(array, "torch"):
            streams.add(torch.cuda.current_stream(array.device).cuda_stream)
        elif cupy := library_of(array, "cupy"):
            streams.add(cupy.cuda.get_current_stream(array.device.id).ptr)
        else:
            streams.add(getattr(array, "__cuda_array_interface__", {}).get("stream") or _NULL)
            if hasattr(array, "__dlpack__"):
                dlpack.read(array)  # Puts its work before ours. DLPack has nothing for the way back.
                hidden = True
    return streams - {_NULL, _LEGACY}, hidden


class Fence:
    """Serves one context, which must be current in each method."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._event: Any = None

    def enter(self, streams: Iterable[int]) -> None:
        """What is queued on the default stream from now on waits for what `streams` hold now."""
        for stream in streams:
            self._order(stream, _LEGACY)

    def leave(self, streams: Iterable[int]) -> None:
        """What is queued on `streams` from now on waits for what the default stream holds now."""
        for stream in streams:
            self._order(_LEGACY, stream)

    def _order(self, earlier: int, later: int) -> None:
        """A wait is for the event's latest record at the time that it is queued, so one event serves for all."""
        with self._lock:
            if self._event is None:
                self._event = call_driver("cuEventCreate", the_driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)
            call_driver("cuEventRecord", self._event, earlier)
            call_driver("cuStreamWaitEvent", later, self._event, 0)


def _declared_gpu(array: Any) -> int | None:
    if library_of(array, "torch"):
        return int(array.device.index)
    if library_of(array, "cupy"):
        return int(array.device.id)
    return int(array.__dlpack_device__()[1]) if hasattr(array, "__dlpack_device__") else None
