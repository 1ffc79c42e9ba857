"""One call on a GPU: choose its context and its stream, allocate, launch, and hand back the results."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from polysched.arguments.buffers import library_of
from polysched.arguments.trees import map_leaves
from polysched.errors import ArgumentError, ToolError
from polysched.process.imports import lazy_imports
from polysched.runtime.array_libraries import exported, like
from polysched.runtime.call_plan import Allocation, CallPlan
from polysched.runtime.cuda import faults
from polysched.runtime.cuda.allocators import LibraryMemory, Memory, PoolMemory
from polysched.runtime.cuda.context_state import ContextState, state_of
from polysched.runtime.cuda.contexts import current_context, made_current, place
from polysched.runtime.cuda.contiguous import needs_copy, plan_of_copy
from polysched.runtime.cuda.driver import DEFAULT_STREAM, call, start
from polysched.runtime.cuda.staging import Staging, download
from polysched.runtime.cuda.streams import Streams, streams_of

with lazy_imports():
    from polysched.runtime.cuda.gpuarrays import context_owner, gpuarray_at

_ON_THE_DEFAULT_STREAM = Streams()


def run_on_gpu(plan: CallPlan, values: Sequence[object], slots: list[Any], within: _GpuCall | None = None) -> Any:
    """Returns once the launches are queued, unless a NumPy array has to come back. Leaves the context as it was.

    A call that is made `within` another one is in the same order with the caller's streams as that one.
    """
    start()
    current = current_context()
    context, other_contexts = place(current, plan, values, slots)
    if context == current:
        return _GpuCall(state_of(context), other_contexts, plan, values, slots, within).run()
    with made_current(context):
        return _GpuCall(state_of(context), other_contexts, plan, values, slots, within).run()


class _GpuCall:
    """It runs with the context of `state` current. The `other_contexts` own some of its arrays."""

    def __init__(
        self,
        state: ContextState,
        other_contexts: Collection[int],
        plan: CallPlan,
        values: Sequence[object],
        slots: list[Any],
        within: _GpuCall | None,
    ) -> None:
        self._state, self._other_contexts = state, other_contexts
        self._plan, self._values, self._slots = plan, values, slots
        # Results go to the library of the first device array.
        self._example = values[plan.on_device[0].position] if plan.on_device else None
        self._uses_library = bool(plan.foreign_on_device) and any(
            library_of(self._example, name) for name in ("torch", "cupy")
        )
        streams = streams_of(plan, values) if plan.foreign_on_device else _ON_THE_DEFAULT_STREAM
        if within and within._state is state:
            streams = Streams(others={within._streams.own, *within._streams.others} - {DEFAULT_STREAM})
        # No event orders a stream of another context, so the host waits for those, before the call and after it.
        self._streams: Streams = streams._replace(others=(), hidden=True) if other_contexts else streams
        self._waits: bool = plan.returns_to_host or self._streams.hidden or bool(within and within._waits)
        # A fault ends a loop that has no bound, so no other call's may be in the word.
        self._waits |= plan.executable.reads_flags or bool(plan.executable.faults and plan.executable.waits_for_data)

    def run(self) -> Any:
        self._prepare()
        pool, streams = self._state.pool, self._streams
        memory = LibraryMemory(pool, streams, self._example) if self._uses_library else PoolMemory(pool, streams)
        try:
            made = self._execute(memory)
        finally:
            memory.close()

        objects = list(self._values)
        for allocation, array in zip(self._plan.allocations, made, strict=True):
            objects.append(self._array(allocation) if allocation.is_result and array is None else array)
        result = self._plan.result(objects)
        if self._plan.on_device and (self._plan.foreign or self._plan.has_strided_result):
            return map_leaves(self._finished, result)
        return result

    def _finished(self, result: Any) -> Any:
        result = exported(result, self._copy)
        return self._copy(result) if self._plan.has_strided_result and needs_copy(result, self._values) else result

    def _copy(self, view: Any) -> Any:
        assert self._plan.executable.copier is not None
        plan, slots = plan_of_copy(view, self._plan.executable.copier)
        return run_on_gpu(plan, [view], slots, within=self)

    def _prepare(self) -> None:
        """All that has to wait for the GPU before the launches, which a capture does not allow."""
        state, executable = self._state, self._plan.executable
        if self._streams.captured:
            if executable.waits_for_data and (executable.reads_flags or executable.faults):
                raise ArgumentError(f"{executable.signature.name} waits for a loop to end, which a capture forbids")
            if self._plan.staged or self._streams.others or self._waits:
                raise ArgumentError("a call that is captured into a graph takes only arrays of the capturing stream")
            lacks_word = executable.faults and not state.faults.has_word(executable.faults)
            if lacks_word or (self._plan.launches and not state.by_driver.loaded.pin(executable)):
                message = f"the first call of {executable.signature.name} waits for the GPU, which a capture forbids."
                raise ToolError("CUDA driver", f"{message} Call it once before the capture, with arrays like these.")
        for check in executable.trials if self._plan.launches else ():
            if check not in state.passed_checks:
                check()
                state.passed_checks.add(check)
        if self._other_contexts:
            for context in state.context, *self._other_contexts:
                with made_current(context):
                    call("cuCtxSynchronize")

    def _execute(self, memory: Memory) -> list[Any]:
        """For each of the plan's allocations, its array if `memory` has made one."""
        state, plan, slots = self._state, self._plan, self._slots
        stream, others, messages = self._streams.own, self._streams.others, plan.executable.faults
        made = []
        for allocation in plan.allocations:
            if allocation.is_result:
                array, address = memory.result(allocation)
            else:
                array, address = None, memory.scratch(allocation.nbytes, allocation.name)
            made.append(array)
            slots.append(address)
        if others:
            state.fence.order(others, [stream])
        staging = Staging(memory, stream, plan.staged, slots) if plan.staged else None
        slots.append(fault_word := self._fault_word(memory) if messages else 0)
        plan.finish(slots)

        for part, part_slots in plan.parts(slots, partial(self._goes_on, fault_word)):
            if part.launches:
                self._launch(part, part_slots)
        if others:
            state.fence.order([stream], others)

        if self._waits:
            self._wait(fault_word)
        elif messages:
            state.faults.expect(messages, self._streams.captured)
        if staging:
            staging.copy_back()
        return made

    def _fault_word(self, memory: Memory) -> int:
        """A call that waits has a word of its own, so that no other thread's call can take its fault."""
        if not self._waits:
            return self._state.faults.word(self._plan.executable.faults)
        word = memory.scratch(faults.WORD_BYTES, "the fault word")
        faults.clear(word, self._streams.own)
        return word

    def _goes_on(self, fault_word: int, array: str, position: int, is_polled: bool) -> bool:
        flag, fault, stream = ctypes.c_uint8(), ctypes.c_int32(), self._streams.own
        if is_polled and fault_word:
            download(ctypes.addressof(fault), fault_word, faults.WORD_BYTES, stream)
        download(ctypes.addressof(flag), int(self._slots[self._plan.operands[array].position]) + position, 1, stream)
        return bool(flag.value) and not fault.value

    def _launch(self, plan: CallPlan, slots: list[Any]) -> None:
        state, streams = self._state, self._streams
        if not streams.captured and state.graphs.launch(plan, slots, streams.own):
            return
        if state.by_pycuda and not self._uses_library and not plan.tensor_maps:
            state.by_pycuda.launch(plan, slots)
        else:
            state.by_driver.launch(plan, slots, streams.own)

    def _wait(self, fault_word: int) -> None:
        """Raises `DataError` for a fault of an earlier call that did not wait, or else of this one."""
        if self._state.faults.are_unread:
            self._state.faults.synchronize()
        if fault_word:
            faults.check(fault_word, self._plan.executable.faults, self._streams.own)
        else:
            call("cuStreamSynchronize", self._streams.own)

    def _array(self, allocation: Allocation) -> Any:
        """The result that lies in a block of the pool."""
        lease = self._slots[allocation.position]
        if self._example is None:
            array = allocation.on_host()
            if allocation.buffer.size:
                download(array.ctypes.data, lease, allocation.nbytes, self._streams.own)
            return array
        owner = lease if self._state.is_primary else (lease, context_owner(self._state.context))
        array = gpuarray_at(lease, allocation.buffer, owner)
        return like(self._example, array) if self._streams.hidden else array
