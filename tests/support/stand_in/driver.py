"""`pycuda.driver`, as far as polysched uses it, on the simulator. It refuses whatever PyCUDA 2026.1 refuses.

Launches wait in a queue until something synchronises, and touch only memory of their own context. Where PyCUDA would
abort or warn from a destructor, a line is added to `State.complaints`.
"""

import ctypes
import itertools
import math
import operator
import struct
import threading
import weakref

import numpy as np

from polysched.errors import SimulationError
from polysched.model.buffers import Buffer
from polysched.runtime.simulator import Region, load_library


class Error(Exception):
    pass


class LogicError(Error):
    pass


class LaunchError(Error):
    pass


class MemoryError(Error):
    pass


class State:
    def __init__(self):
        self.initialised = False
        self.capacity = 1 << 30
        self.memory = {}  # address -> the bytes there
        self.homes = {}  # address -> the context that allocated it
        self.streams = {}  # handle -> a stream other than the default one
        self.stacks = {}  # thread -> its contexts
        self.sources = {}  # (cubin, architecture) -> source
        self.queue = []
        self.complaints = []
        self.allocations = self.loads = self.launches = self.graph_launches = self.copied_back = 0
        self.clock = 0  # What events read, in nanoseconds: one for each thread that has run, and 1000 for a launch.
        self.modules = weakref.WeakSet()  # Those that are loaded.
        self.handles = {}  # (type, number) -> what `bindings` has made
        self.graph_capacity = 1 << 20
        self.lock = threading.RLock()

    def stack(self):
        return self.stacks.setdefault(threading.current_thread(), [])

    def context(self, call):
        if not self.stack():
            raise LogicError(f"{call} failed: invalid device context")
        return self.stack()[-1]

    def bytes_at(self, call, pointer, count):
        """Boost.Python converts a Python integer or an allocation, and no NumPy integer."""
        if not isinstance(pointer, int | DeviceAllocation):
            raise TypeError(f"{call} takes no {type(pointer)}")
        self.finish(call)
        for start, memory in list(self.memory.items()):
            if start <= int(pointer) <= start + len(memory) - count:
                return memory[int(pointer) - start :][:count]
        raise LogicError(f"{call} failed: invalid argument")

    def finish(self, call, until=lambda: False):
        self.context(call)
        with self.lock:
            while self.queue and not until():
                if callable(self.queue[0]):  # An event, or a wait for one
                    self.queue.pop(0)()
                    continue
                function, grid, block, parameters = self.queue.pop(0)
                self.clock += 1000 + math.prod(grid) * math.prod(block)
                memory = {a: m for a, m in dict(self.memory).items() if self.homes[a] == function.module.context}
                # A GPU lets threads race, as they do to report a fault. Target "sim" is what looks for races.
                regions = [Region("memory", Buffer(a, m.dtype, m.shape, (1,)), "report") for a, m in memory.items()]
                try:
                    function.library.bind(function.name, regions).run(grid, block, parameters)
                except SimulationError as error:
                    raise LaunchError(f"{call} failed: {error}") from error


state = State()
_handles = itertools.count(0x100)


def init():
    state.initialised = True


class Device:
    def __init__(self, number):
        if not state.initialised:
            raise LogicError("cuDeviceGet failed: initialization error")
        if number not in (0, 1):
            raise LogicError("cuDeviceGet failed: invalid device ordinal")
        self._number = number

    def __eq__(self, other):
        return self._number == other._number

    def compute_capability(self):
        return 9, 0

    def retain_primary_context(self):
        return Context(self, handle=1 + self._number)

    def make_context(self):
        state.stack().append(Context(self, handle=next(_handles)))
        return state.stack()[-1]


class Context:
    def __init__(self, device, handle):
        self._device, self.handle, self._thread = device, handle, threading.current_thread()

    def __eq__(self, other):
        return self.handle == other.handle

    __hash__ = object.__hash__

    def push(self):
        state.stack().append(self)

    def detach(self):
        self.handle = None

    @staticmethod
    def pop():
        state.context("context::pop")
        state.stack().pop()

    @staticmethod
    def get_current():
        return state.stack()[-1] if state.stack() else None

    @staticmethod
    def get_device():
        return state.context("cuCtxGetDevice")._device

    @staticmethod
    def synchronize():
        state.finish("cuCtxSynchronize")
        for stream in list(state.streams.values()):
            stream.synchronize()


class Event:
    def __init__(self):
        self._context, self._time, self._reached = state.context("cuEventCreate"), None, False

    def record(self):
        state.finish("cuEventRecord")
        self._time, self._reached = state.clock, False
        return self

    def synchronize(self):
        self._reached = True

    def time_since(self, start):
        """In milliseconds."""
        if None in (start._time, self._time) or not self._reached:
            raise Error("cuEventElapsedTime failed: device not ready")
        return (self._time - start._time) / 1e6


def _clean_up(owner, context, what):
    if context is not (owner.stack() or [None])[-1] and context._thread is not threading.current_thread():
        owner.complaints.append(f"{what} in out-of-thread context could not be cleaned up")


def _free(owner, context, address):
    _clean_up(owner, context, "device_allocation")
    if owner is state:
        context.push()
        state.finish("cuMemFree")
        context.pop()
    del owner.memory[address]


class DeviceAllocation:
    def __init__(self, size):
        context = state.context("cuMemAlloc")
        if size <= 0:
            raise LogicError("cuMemAlloc failed: invalid argument")
        if size > mem_get_info()[0]:
            raise MemoryError("cuMemAlloc failed: out of memory")
        memory = np.full(size + 512, 0xFF, np.uint8)
        memory = memory[-memory.ctypes.data % 256 :][:size]
        self._address = memory.ctypes.data
        state.homes[self._address] = context
        state.memory[self._address] = memory
        state.allocations += 1
        weakref.finalize(self, _free, state, context, self._address).atexit = False

    def __int__(self):
        return self._address

    __index__ = __int__


mem_alloc = DeviceAllocation


def mem_get_info():
    state.context("cuMemGetInfo")
    return state.capacity - sum(map(len, list(state.memory.values()))), state.capacity


def _contiguous(array):
    view = memoryview(array)  # Fails for bfloat16, as PyCUDA does.
    if not view.contiguous:
        raise ValueError("ndarray is not contiguous")
    return view


def memcpy_htod(destination, source):
    data = _contiguous(source).tobytes("A")
    state.bytes_at("cuMemcpyHtoD", destination, len(data))[:] = np.frombuffer(data, np.uint8)


def memcpy_dtoh(destination, source):
    if _contiguous(destination).readonly:
        raise ValueError("buffer source array is read-only")
    data = state.bytes_at("cuMemcpyDtoH", source, destination.nbytes)
    ctypes.memmove(destination.ctypes.data, data.ctypes.data, len(data))
    state.copied_back += len(data)


def memset_d32(destination, value, count):
    state.bytes_at("cuMemsetD32", destination, 4 * count).view(np.uint32)[:] = value


def module_from_buffer(cubin):
    return Module(cubin)


class Module:
    def __init__(self, cubin):
        self.context = state.context("cuModuleLoadDataEx")
        if (cubin, 90) not in state.sources:
            raise LogicError("cuModuleLoadDataEx failed: no kernel image is available for execution on the device")
        self.source = state.sources[cubin, 90]
        self.library = load_library(self.source, True)
        state.loads += 1
        state.modules.add(self)
        weakref.finalize(self, _clean_up, state, self.context, "module").atexit = False

    def get_function(self, name):
        if name not in self.library.launch_bounds:
            raise LogicError("cuModuleGetFunction failed: named symbol not found")
        return Function(self, name)


class Function:
    def __init__(self, module, name):
        self.module, self.library, self.name = module, module.library, name

    def prepare(self, arg_types):
        self.arg_format = "".join(arg_types)
        return self

    def prepared_call(self, grid, block, *args):
        if type(grid) is not tuple or type(block) is not tuple or len(block) != 3 or len(grid) > 3:
            raise TypeError("the grid and the block are tuples, the block of three")
        if any(type(extent) is not int for extent in (*grid, *block)):
            raise TypeError("No registered converter was able to produce a C++ rvalue of type unsigned int")
        if not set(self.arg_format) <= set("bBhHiIlLqQ?fdP"):
            raise struct.error("bad char in struct format")
        state.queue.append(self.launch(grid, block, struct.pack(self.arg_format, *args)))
        state.launches += 1

    @property
    def layout(self):
        return "".join(
            {1: "b", 2: "h", 4: "i", 8: "q", 128: "128s"}[size] for size in self.library.parameter_sizes(self.name)
        )

    def launch(self, grid, block, parameters):
        """An entry for the queue, if the driver accepts it."""
        if state.context("cuLaunchKernel") != self.module.context:
            raise LogicError("cuLaunchKernel failed: invalid resource handle")
        grid = (*grid, 1, 1)[:3]
        fits = all(map(operator.le, (*grid, *block), (2**31 - 1, 65535, 65535, 1024, 1024, 64)))
        fits = fits and math.prod(grid) and 0 < math.prod(block) <= self.library.launch_bounds[self.name]
        if not fits or len(parameters) != struct.calcsize(self.layout):
            raise LogicError("cuLaunchKernel failed: invalid argument")
        return self, grid, block, parameters
