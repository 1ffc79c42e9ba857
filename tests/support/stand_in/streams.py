"""Streams that do not wait for the default one, and events.

Nothing runs until it is waited for, so work that lacks an event runs in the wrong order.
"""

import itertools

from tests.support.stand_in import driver

DEFAULT = 1
_handles = itertools.count(0x5500)


class Stream:
    """In the primary context of a GPU. Its queue holds Python functions, which may touch the device's memory."""

    def __init__(self, gpu=0):
        self.context, self.queue = driver.Device(gpu).retain_primary_context(), []
        self.cuda_stream = self.ptr = next(_handles)
        driver.state.streams[self.ptr] = self

    def synchronize(self, until=lambda: False):
        with driver.state.lock:
            while self.queue and not until():
                self.queue.pop(0)()


class Event:
    def __init__(self):
        self.context, self._wait = driver.state.context("cuEventCreate"), lambda: None

    def record(self, handle):
        if handle != DEFAULT and _stream(handle).context != self.context:
            raise driver.LogicError("cuEventRecord failed: invalid resource handle")
        reached = []
        _queue(handle).append(lambda: reached.append(True))

        def wait():
            self.context.push()
            if handle == DEFAULT:
                driver.state.finish("cuStreamWaitEvent", until=lambda: reached)
            else:
                _stream(handle).synchronize(until=lambda: reached)
            self.context.pop()

        self._wait = wait

    def hold(self, handle):
        """The stream waits for the latest record, and not for a later one."""
        _queue(handle).append(self._wait)


def _stream(handle):
    if handle not in driver.state.streams:
        raise driver.LogicError("invalid resource handle")
    return driver.state.streams[handle]


def _queue(handle):
    return driver.state.queue if handle == DEFAULT else _stream(handle).queue
