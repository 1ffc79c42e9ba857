"""Work on the GPU by the driver alone, as another library would do it: streams, delays, copies and captures."""

from contextlib import contextmanager
from functools import cache

import numpy as np

from polysched.arguments.buffers import Buffer, describe
from polysched.runtime.cuda.contexts import current_context, made_current, pointer_attribute, primary_context
from polysched.runtime.cuda.driver import DEFAULT_STREAM, bindings, call
from polysched.runtime.cuda.nvrtc import compile_source
from polysched.runtime.targets import default_device

PAUSE = 'extern "C" __global__ void pause() { for (int n = 0; n < 200; ++n) __nanosleep(100000); }'


def on_gpu(number):
    return made_current(primary_context(number))


@contextmanager
def own_context(pycuda):
    """As `import pycuda.autoinit` makes one."""
    context = pycuda.driver.Device(0).make_context()
    try:
        yield context
    finally:
        context.pop()
        context.detach()


def values_of(array):
    """A NumPy copy of any library's array, once all the work of its context is done."""
    buffer = describe(array)
    low, high = buffer.bounds
    span = np.empty(high - low, np.uint8)
    with made_current(pointer_attribute("CONTEXT", buffer.address)):
        call("cuCtxSynchronize")
        call("cuMemcpyDtoH", span.ctypes.data, low, span.size)
    return np.ndarray(buffer.shape, buffer.dtype, span, buffer.address - low, buffer.strides)


@cache
def _pause(context_id):
    module = call("cuModuleLoadData", compile_source(PAUSE, default_device("cuda").architecture).cubin)
    return call("cuModuleGetFunction", module, b"pause")


class Stream:
    """One of the current context that, like PyTorch's, is in no order with the default stream."""

    def __init__(self, handle=None):
        self.context = current_context()
        self.handle = handle or int(call("cuStreamCreate", bindings().CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._pause = _pause(call("cuCtxGetId", self.context))
        self._copies = int(call("cuMemAlloc", 4096))  # Now, since allocating may wait for the GPU.
        self._layouts = []

    @staticmethod
    def default():
        return Stream(DEFAULT_STREAM)

    def pause(self):
        """Keeps the stream busy for some milliseconds, so that on a GPU too whatever does not wait for it is early."""
        self._call("cuLaunchKernel", self._pause, 1, 1, 1, 1, 1, 1, 0, self.handle, 0, 0)

    def fill_late(self, array, value):
        self.pause()
        buffer = describe(array)
        self._call("cuMemsetD32Async", buffer.address, int(np.float32(value).view(np.uint32)), buffer.size, self.handle)

    def copy(self, array):
        """Queues a copy of a short vector of floats, for `copies` to return."""
        buffer = describe(array)
        self._layouts.append(Buffer(self._copies + 256 * len(self._layouts), buffer.dtype, buffer.shape, (4,)))
        self._call("cuMemcpyDtoDAsync", self._layouts[-1].address, buffer.address, 4 * buffer.size, self.handle)

    def copies(self):
        """Waits for this stream alone."""
        found = [np.empty(layout.shape, layout.dtype) for layout in self._layouts]
        for layout, values in zip(self._layouts, found, strict=True):
            self._call("cuMemcpyDtoHAsync", values.ctypes.data, layout.address, values.nbytes, self.handle)
        self._call("cuStreamSynchronize", self.handle)
        return [values.tolist() for values in found]

    @contextmanager
    def captured(self):
        """Yields what launches the graph, once the block has ended."""
        self._call("cuStreamBeginCapture", self.handle, bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield lambda: self._call("cuGraphLaunch", executable, self.handle)
        finally:
            graph = self._call("cuStreamEndCapture", self.handle)
        executable = self._call("cuGraphInstantiate", graph, 0)
        self._call("cuGraphDestroy", graph)

    def _call(self, *arguments):
        with made_current(self.context):
            return call(*arguments)
