"""Other libraries' device arrays, behind one face.

PyTorch and CuPy are the real ones where they are installed and have a GPU. They cannot run over the mock, so elsewhere
look-alikes have as much of their interfaces as polysched uses, on the same driver.
"""

import sys
import threading
import weakref
from collections import defaultdict
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace

import numpy as np

from polysched.arguments.buffers import Buffer
from polysched.runtime.cuda.contexts import current_context, primary_context
from polysched.runtime.cuda.driver import DEFAULT_STREAM, DriverError, call
from tests.driver import control
from tests.support.device import on_gpu


def library(name, monkeypatch):
    """For "torch", "cupy", "interface", "dlpack" or "dense"."""
    if name in ("torch", "cupy") and not control.library() and find_spec(name):
        module = import_module(name)
        if module.cuda.is_available():
            return Torch(module) if name == "torch" else Cupy(module)
    alike = LookAlike({"torch": Tensor, "cupy": CupyArray, "interface": Plain, "dlpack": Packed, "dense": Dense}[name])
    if name in ("torch", "cupy"):
        monkeypatch.setitem(sys.modules, name, alike.as_torch() if name == "torch" else alike.as_cupy())
    return alike


class Torch:
    def __init__(self, torch):
        self._torch, self.kind = torch, torch.Tensor

    def array(self, values):
        return self._torch.from_numpy(values).cuda()

    def using(self, stream):
        return self._torch.cuda.stream(self._torch.cuda.ExternalStream(stream.handle))

    @contextmanager
    def captured(self, stream):
        graph = self._torch.cuda.CUDAGraph()
        with self._torch.cuda.graph(graph, stream=self._torch.cuda.ExternalStream(stream.handle)):
            yield graph.replay


class Cupy:
    def __init__(self, cupy):
        self._cupy, self.kind = cupy, cupy.ndarray

    def array(self, values):
        return self._cupy.asarray(values, blocking=True)

    def using(self, stream):
        return self._cupy.cuda.ExternalStream(stream.handle)

    def captured(self, stream):
        return stream.captured()


class Block:
    def __init__(self, address, gpu):
        self.ptr, self.gpu = address, gpu

    def __add__(self, offset):
        return SimpleNamespace(ptr=self.ptr + offset, gpu=self.gpu, block=self)


class LookAlike:
    """Like both libraries, it works in the current context if that is on the right GPU, and keeps a dropped block for
    the next request on its stream. Like PyTorch alone, it does not reuse a block that was allocated in a capture.
    """

    def __init__(self, kind):
        self.kind, self._thread = kind, threading.local()
        self._spare, self._is_capturing = defaultdict(list), False

    @property
    def stream(self):
        return getattr(self._thread, "stream", 0)

    @contextmanager
    def using(self, stream):
        self._thread.stream = stream.handle
        try:
            yield
        finally:
            del self._thread.stream

    @contextmanager
    def captured(self, stream):
        self._is_capturing = True
        try:
            with stream.captured() as launch:
                yield launch
        finally:
            self._is_capturing = False

    def array(self, values):
        """On the current context's GPU."""
        block = self.allocate(values.nbytes)
        call("cuMemcpyHtoD", block.ptr, values.ctypes.data, values.nbytes)
        call("cuStreamSynchronize", DEFAULT_STREAM)
        return self.kind(self, block, values.shape, values.dtype, values.strides)

    def allocate(self, nbytes):
        size = max(nbytes, 512)
        spare = self._spare[current_context(), self.stream, size]
        try:
            # A few at a time, since the mock allows no allocation in a capture.
            spare += [] if spare else [int(call("cuMemAlloc", size)) for _ in range(8 if size == 512 else 1)]
        except DriverError as error:
            raise MemoryError from error
        block = Block(spare.pop(), int(call("cuCtxGetDevice")))
        if not (self._is_capturing and self.kind is Tensor):
            weakref.finalize(block, spare.append, block.ptr)
        return block

    def as_torch(self):
        def empty_strided(shape, strides, *, dtype, device):
            assert device.index == int(call("cuCtxGetDevice"))
            layout = Buffer(0, np.dtype(dtype), shape, tuple(stride * np.dtype(dtype).itemsize for stride in strides))
            return Tensor(self, self.allocate(layout.bounds[1]), shape, dtype, layout.strides)

        torch = ModuleType("torch")
        torch.Tensor, torch.strided, torch.empty_strided = Tensor, "strided", empty_strided
        torch.float32, torch.uint8 = np.float32, np.uint8
        torch.cuda = SimpleNamespace(
            current_stream=lambda device: SimpleNamespace(cuda_stream=self.stream), OutOfMemoryError=MemoryError
        )
        torch.autograd = SimpleNamespace(
            forward_ad=SimpleNamespace(unpack_dual=lambda tensor: SimpleNamespace(tangent=None)),
            graph=SimpleNamespace(increment_version=lambda tensor: setattr(tensor, "_version", tensor._version + 1)),
        )
        return torch

    def as_cupy(self):
        cupy = ModuleType("cupy")
        cupy.ndarray = lambda shape, dtype, memory, strides: CupyArray(self, memory, shape, dtype, strides)
        cupy.cuda = SimpleNamespace(
            alloc=self.allocate, get_current_stream=lambda device_id: SimpleNamespace(ptr=self.stream)
        )
        return cupy


def set_device(gpu):
    """What `torch.cuda.set_device` and CuPy's `Device.use` do to the driver."""
    call("cuCtxSetCurrent", primary_context(gpu))


class DeviceArray:
    def __init__(self, library, data, shape, dtype, strides):
        self.library, self.data, self.shape = library, data, tuple(shape)
        self.layout = Buffer(data.ptr, np.dtype(dtype), self.shape, tuple(strides))


class Plain(DeviceArray):
    """Has only `__cuda_array_interface__`."""

    @property
    def __cuda_array_interface__(self):
        layout = {"shape": self.shape, "strides": self.layout.strides, "typestr": self.layout.dtype.str}
        return {**layout, "data": (self.data.ptr, False), "version": 3, "stream": self.library.stream or None}


class CupyArray(Plain):
    __module__ = "cupy"
    device = property(lambda self: SimpleNamespace(id=self.data.gpu))


class Tensor(DeviceArray):
    __module__ = "torch"
    is_cuda, is_cpu, is_nested, requires_grad, layout, _version = True, False, False, False, "strided", 0
    device = property(lambda self: SimpleNamespace(index=self.data.gpu))

    def __init__(self, library, data, shape, dtype, strides):
        self.data, self.shape, self.dtype = data, tuple(shape), f"torch.{np.dtype(dtype)}"
        self._strides = tuple(stride // np.dtype(dtype).itemsize for stride in strides)

    def is_conj(self):
        return False

    def is_neg(self):
        return False

    def data_ptr(self):
        return self.data.ptr

    def stride(self):
        return self._strides


class Packed(DeviceArray):
    """Has only DLPack and a namespace. NumPy makes and opens its capsules, and knows nothing of the GPU."""

    def __dlpack_device__(self):
        return 2, self.data.gpu

    def __dlpack__(self, *, stream=None, **options):
        assert stream in (None, DEFAULT_STREAM)
        if self.library.stream:
            with on_gpu(self.data.gpu):
                event = call("cuEventCreate", 0)
                call("cuEventRecord", event, self.library.stream)
                call("cuStreamWaitEvent", DEFAULT_STREAM, event, 0)
                call("cuEventDestroy", event)
        return self.layout.view().__dlpack__(**options)

    def __array_namespace__(self):
        def from_dlpack(offer):
            kind, gpu = offer.__dlpack_device__()
            assert kind == 2
            with np.testing.assert_raises_regex((RuntimeError, BufferError), "Unsupported device"):
                np.from_dlpack(offer)
            seen = np.from_dlpack(type(offer)(offer.array, (1, 0), True))
            self.check(seen)
            data = SimpleNamespace(ptr=seen.ctypes.data, gpu=gpu, owner=seen)
            return type(self)(self.library, data, seen.shape, seen.dtype, seen.strides)

        return SimpleNamespace(from_dlpack=from_dlpack)

    def check(self, offered):
        pass


class Dense(Packed):
    """Like JAX, it takes an array only if that is aligned and lies in C's order."""

    def check(self, offered):
        if not offered.flags.c_contiguous or offered.ctypes.data % 16:
            raise RuntimeError("UNIMPLEMENTED: this layout")
