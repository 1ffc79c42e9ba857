"""The stream that a call runs on, and keeping it in order with the other streams that work on its arrays."""

import threading
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from polysched.arguments import dlpack
from polysched.arguments.buffers import library_of
from polysched.runtime.call_plan import CallPlan
from polysched.runtime.cuda.driver import DEFAULT_STREAM, bindings, call


class Streams(NamedTuple):
    """A call runs on its `own` stream, after the work on the `others` and before what they are given next.

    A stream that cannot be made to wait for ours is `hidden`, as that of an array which speaks only DLPack is. A stream
    that is being `captured` runs nothing: its work goes into a graph of the caller's.
    """

    own: int = DEFAULT_STREAM
    others: Collection[int] = ()
    hidden: bool = False
    captured: bool = False


def streams_of(plan: CallPlan, values: Sequence[Any]) -> Streams:
    """If the first device array is PyTorch's or CuPy's, that library's current stream. Else the default one."""
    arrays = [values[operand.position] for operand in plan.on_device]
    current = [_current_stream(array) for array in arrays]
    own, found, hidden = current[0] or DEFAULT_STREAM, set(), False
    for array, stream in zip(arrays, current, strict=True):
        if stream is None:
            stream = getattr(array, "__cuda_array_interface__", {}).get("stream")
            if hasattr(array, "__dlpack__"):
                dlpack.read(array)  # Puts its work before the default stream's. DLPack has nothing for the way back.
                found.add(DEFAULT_STREAM)
                hidden = True
        found.add(stream or DEFAULT_STREAM)
    captured = any(call("cuStreamIsCapturing", stream) for stream in found - {DEFAULT_STREAM})
    return Streams(own, found - {own}, hidden, captured)


def _current_stream(array: Any) -> int | None:
    """Both libraries spell the default stream 0."""
    if torch := library_of(array, "torch"):
        return int(torch.cuda.current_stream(array.device).cuda_stream)
    if cupy := library_of(array, "cupy"):
        return int(cupy.cuda.get_current_stream(array.device.id).ptr)
    return None


class Fence:
    """Serves one context, which must be current. The host does not wait."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._event: Any = None

    def order(self, earlier: Iterable[int], later: Collection[int]) -> None:
        """What is queued on the `later` streams from now on waits for what the `earlier` ones hold now."""
        with self._lock:
            if self._event is None:
                self._event = call("cuEventCreate", bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
            # A wait is for the event's latest record at the time that it is queued, so one event serves for all.
            for first in earlier:
                call("cuEventRecord", self._event, first)
                for second in later:
                    call("cuStreamWaitEvent", second, self._event, 0)
