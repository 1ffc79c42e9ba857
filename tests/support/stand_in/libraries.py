"""Other libraries' device arrays, as far as polysched uses them. The host can read the stand-in's device memory."""

import threading
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import numpy as np

from polysched.model.buffers import Buffer
from tests.support.stand_in import driver, gpuarray, streams


@contextmanager
def on_gpu(number):
    """Always the same object, so that PyCUDA lets its maker's thread free what other threads have allocated."""
    contexts = vars(driver.state).setdefault("libraries_contexts", {})
    contexts.setdefault(number, driver.Device(number).retain_primary_context()).push()
    try:
        yield
    finally:
        driver.Context.pop()


class DeviceArray:
    """`elements` is a NumPy array over its memory, which reads it without waiting for any stream."""

    def __init__(self, owner, address, shape, dtype, strides, gpu):
        self.owner, self.address, self.gpu = owner, address, gpu
        self.elements = Buffer(address, np.dtype(dtype), tuple(shape), tuple(strides)).view()
        self.shape = self.elements.shape

    @classmethod
    def of(cls, values, gpu=0):
        with on_gpu(gpu):
            owner = gpuarray.to_gpu(values)
        array = object.__new__(cls)
        DeviceArray.__init__(array, owner, owner.ptr, values.shape, values.dtype, owner.strides, gpu)
        return array

    def interface(self, **more):
        layout = {"shape": self.shape, "strides": self.elements.strides, "typestr": self.elements.dtype.str}
        return {**layout, "data": (self.address, False), "version": 3, **more}


class Current(threading.local):
    """Each thread's current stream."""

    stream = SimpleNamespace(cuda_stream=0, ptr=0)


current = Current()


@contextmanager
def using(stream):
    current.stream = stream
    try:
        yield stream
    finally:
        del current.stream


class Plain(DeviceArray):
    """Has only `__cuda_array_interface__`."""

    @property
    def __cuda_array_interface__(self):
        return self.interface(stream=current.stream.ptr or None)


class Tensor(DeviceArray):
    __module__ = "torch"
    is_cuda, is_cpu, is_nested, requires_grad, layout, version = True, False, False, False, "strided", 0
    dtype = property(lambda self: f"torch.{self.elements.dtype}")
    device = property(lambda self: SimpleNamespace(index=self.gpu))

    def is_neg(self):
        return False

    def data_ptr(self):
        return self.address

    def stride(self):
        return tuple(stride // self.elements.itemsize for stride in self.elements.strides)


def torch():
    def empty_strided(shape, strides, *, dtype, device):
        layout = Buffer(0, np.dtype(dtype), shape, tuple(stride * np.dtype(dtype).itemsize for stride in strides))
        with on_gpu(device.index):
            memory = driver.mem_alloc(layout.bounds[1])
        return Tensor(memory, int(memory), shape, dtype, layout.strides, device.index)

    module = ModuleType("torch")
    module.Tensor, module.strided, module.float32, module.empty_strided = Tensor, "strided", np.float32, empty_strided
    module.cuda = SimpleNamespace(current_stream=lambda device: current.stream)
    module.autograd = SimpleNamespace(
        forward_ad=SimpleNamespace(unpack_dual=lambda tensor: SimpleNamespace(tangent=None)),
        graph=SimpleNamespace(increment_version=lambda tensor: setattr(tensor, "version", tensor.version + 1)),
    )
    return module


class Pointer(SimpleNamespace):
    def __add__(self, offset):
        return Pointer(**{**vars(self), "ptr": self.ptr + offset})


class CupyArray(Plain):
    __module__ = "cupy"
    data = property(lambda self: Pointer(memory=self.owner, ptr=self.address, gpu=self.gpu))
    device = property(lambda self: SimpleNamespace(id=self.gpu))

    def __init__(self, shape, dtype, memptr, strides):
        super().__init__(memptr.memory, memptr.ptr, shape, dtype, strides, memptr.gpu)


def cupy():
    def alloc(size):
        memory = driver.mem_alloc(size)
        return Pointer(memory=memory, ptr=int(memory), gpu=driver.Context.get_device()._number)

    module = ModuleType("cupy")
    module.ndarray = CupyArray
    module.cuda = SimpleNamespace(alloc=alloc, get_current_stream=lambda device_id: current.stream)
    return module


class Packed(DeviceArray):
    """Has only DLPack and a namespace. NumPy makes and opens its capsules, and knows nothing of the GPU."""

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, *, stream=None, **options):
        assert stream in (None, streams.DEFAULT)
        if current.stream.ptr:
            with on_gpu(self.gpu):
                event = streams.Event()
                event.record(current.stream.ptr)
                event.hold(streams.DEFAULT)
        return self.elements.__dlpack__(**options)

    def __array_namespace__(self):
        def from_dlpack(offer):
            kind, gpu = offer.__dlpack_device__()
            assert kind == 2
            with np.testing.assert_raises_regex((RuntimeError, BufferError), "Unsupported device"):
                np.from_dlpack(offer)
            seen = np.from_dlpack(type(offer)(offer.array, (1, 0), True))
            return Packed(seen, seen.ctypes.data, seen.shape, seen.dtype, seen.strides, gpu)

        return SimpleNamespace(from_dlpack=from_dlpack)
