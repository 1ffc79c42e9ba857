import argparse
import ast
import copy
import ctypes
import functools
import inspect
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda
from cuda.bindings import nvrtc
from pycuda import driver, gpuarray

_Shape = tuple[int, ...]


def _div(a: int, b: int) -> int:
    return a // b if b else 0


def _mod(a: int, b: int) -> int:
    return a % b if b else 0


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _integer(name: str, value: Any) -> int:
    _require(isinstance(value, int | np.integer), f"{name} must be an integer")
    return int(value)


def _number(piece: Any) -> int:
    return int(piece.get() if hasattr(piece, "get") else piece)


def _as(value: Any, dtype: str) -> Any:
    return np.asarray(value).astype(dtype)[()]


def _scalar(name: str, value: Any, dtype: str) -> Any:
    """What a kernel takes for it, which for a half is its bits."""
    _require(isinstance(value, int | float | complex | np.generic), f"{name} must be a number")
    with np.errstate(all="ignore"):
        number = np.array(value).astype(dtype)
    is_rounded = "complex" in dtype or ("float" in dtype and not np.iscomplexobj(value))
    _require(is_rounded or number == value, f"{name} is {value}, which is no {dtype}")
    return (number.view(np.uint16) if dtype.endswith("float16") else number).item()


def _size(name: str, value: Any, field: str, axis: int) -> int:
    """An extent, or a stride in elements."""
    _require(len(getattr(value, field, ())) > axis, f"{name} must be an array with an axis {axis}")
    return int(getattr(value, field)[axis]) // (value.dtype.itemsize if field == "strides" else 1)


@functools.cache
def _cubin(source: Path, architecture: str) -> bytes:
    options = [
        f"--gpu-architecture=sm_{architecture}".encode(),
        b"--std=c++17",
        b"--fmad=false",
        b"--generate-line-info",
    ]
    _, program = nvrtc.nvrtcCreateProgram(source.read_bytes(), b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    part = "ProgramLog" if status else "CUBIN"
    data = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
    getattr(nvrtc, f"nvrtcGet{part}")(program, data)
    nvrtc.nvrtcDestroyProgram(program)
    if status:
        raise RuntimeError(f"NVRTC refused {source}:\n{data.decode(errors='replace')}")
    return bytes(data)


def _bounds(shape: _Shape, strides: _Shape, itemsize: int) -> tuple[int, int]:
    """From element zero to the first byte, and to the one past the last."""
    steps = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return (sum(min(n, 0) for n in steps), sum(max(n, 0) for n in steps) + itemsize) if all(shape) else (0, 0)


def _at(address: int, dtype: Any, shape: _Shape, strides: _Shape, owner: object = None) -> Any:
    """A NumPy array over addresses. If they are the device's, its elements cannot be read."""
    if not all(shape):
        return np.empty(shape, dtype)
    layout = {"data": (address, False), "typestr": f"|V{dtype.itemsize}", "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, **layout}, owner=owner)).view(dtype)


class _DevicePointer(driver.PointerHolderBase):  # type: ignore[misc]
    """An address as PyCUDA takes one, which keeps its owner alive."""

    def __init__(self, address: int, owner: object) -> None:
        super().__init__()
        self.gpudata, self.owner = address, owner

    def get_pointer(self) -> int:
        return self.gpudata

    __int__ = __index__ = get_pointer


class _Operand:
    """Memory on the device, and the argument that it is or mirrors. Strides are in bytes."""

    def __init__(self, dtype: str, shape: _Shape, strides: _Shape, misalignment: int = 0, given: Any = None) -> None:
        self.dtype, self.shape, self.given = np.dtype(dtype), shape, given
        self.strides = tuple(stride * self.dtype.itemsize for stride in strides)
        self.low, self.high = _bounds(shape, self.strides, self.dtype.itemsize)
        if isinstance(given, gpuarray.GPUArray):
            self.owner, self.address = given, int(given.gpudata or 0)
        else:
            self.owner = driver.mem_alloc(self.high - self.low + 16)
            self.address = int(self.owner) + (misalignment + self.low) % 16 - self.low

    def view(self, on_host: bool, shape: _Shape, strides: _Shape, offset: int = 0) -> Any:
        if not on_host and _at(16, self.dtype, shape, strides).flags.c_contiguous:
            memory = _DevicePointer(self.address + offset, self.owner)
            return gpuarray.GPUArray(shape, self.dtype, gpudata=memory, strides=strides)
        data = np.empty(self.high - self.low, np.uint8)
        if data.size:
            driver.memcpy_dtoh(data, self.address + self.low)
        found = _at(data.ctypes.data - self.low + offset, self.dtype, shape, strides, data)
        # PyCUDA handles only arrays in C's order rightly.
        return found if on_host else gpuarray.to_gpu(np.ascontiguousarray(found))


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise RuntimeError(f"the CUDA driver failed with {returned[0].name}")
    return returned[-1]


def _tensor_map(array: _Operand, dtype: int, extents: list[int], strides: list[int], box: _Shape) -> bytes:
    """No kernel copies from an empty array. The driver wants an aligned map, so it is called directly."""
    if not all(extents):
        return bytes(128)
    room, rank = ctypes.create_string_buffer(256), len(extents)
    made = ctypes.addressof(room) + -ctypes.addressof(room) % 128
    wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    layout = rank, ctypes.c_void_p(array.address), wide(*extents), wide(*strides), narrow(*box), narrow(*[1] * rank)
    options = 0, 3, 2, 0  # No interleaving, a swizzle and a fetch of 128 bytes, and zeros past the edges.
    status = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled(ctypes.c_void_p(made), dtype, *layout, *options)
    _require(not status, f"the driver has no tensor map of extents {extents} and strides {strides}")
    return ctypes.string_at(made, 128)


class _Invocation:
    """One call, in PyCUDA's current context. Results are NumPy arrays, unless an argument is a GPUArray."""

    def __init__(self, source: str) -> None:
        self.source, self.on_host = Path(__file__).with_name(source), True
        self.module: Any = None  # Not kept between calls, since it would keep its context alive.
        self.handle: Any = None  # The same module for the driver, if a kernel takes tensor maps.
        self.arguments: list[tuple[str, _Operand, bool, str | None]] = []

    def argument(self, name: str, value: Any, layout: tuple[Any, ...], written: bool, overlap: str | None) -> _Operand:
        """`layout` is the dtype, the shape, the strides in elements, and the address modulo 16."""
        dtype, shape, strides, misalignment = layout
        _require(isinstance(value, np.ndarray | gpuarray.GPUArray), f"{name} must be a NumPy array or a GPUArray")
        _require(value.dtype == dtype, f"{name} has dtype {value.dtype}, but the kernels take {dtype}")
        _require(value.shape == shape, f"{name} has shape {value.shape}, but the kernels take {shape}")
        array = _Operand(dtype, shape, strides, misalignment, value)
        if math.prod(shape):
            fits = all(n == 1 or a == b for n, a, b in zip(shape, value.strides, array.strides, strict=True))
            _require(fits, f"{name} has strides {value.strides}, but the kernels take {array.strides}")
            _require(array.address % 16 == misalignment, f"{name} must start {misalignment} past a multiple of 16")
        if isinstance(value, np.ndarray):
            _require(value.flags.writeable or not written, f"{name} is read-only, but is written")
            data = _at(value.ctypes.data + array.low, np.dtype(np.uint8), (array.high - array.low,), (1,))
            if data.size:
                driver.memcpy_htod(array.address + array.low, data)
        else:
            self.on_host = False
        self.arguments.append((name, array, written, overlap))
        return array

    def check_overlap(self) -> None:
        """NumPy arrays are copied one by one, so only GPUArrays may overlap as the traced arguments did."""
        for (first, a, a_written, label), (second, b, b_written, other) in itertools.combinations(self.arguments, 2):
            on_host = [isinstance(x.given, np.ndarray) for x in (a, b)]
            if (a_written or b_written) and on_host[0] == on_host[1] and (on_host[0] or not label or label != other):
                views = [x.given if on_host[0] else _at(x.address, x.dtype, x.shape, x.strides) for x in (a, b)]
                _require(not np.shares_memory(*views), f"{first} and {second} share memory, and one is written")

    def fault_word(self) -> _Operand:
        word = _Operand("int32", (), ())
        driver.memset_d32(word.address, 0, 1)
        return word

    def launch(self, kernel: str, codes: str, shape: _Shape, *values: Any, shared: int = 0) -> None:
        """`shape` is the grid and then the block, and `shared` the bytes to ask for. An empty launch is left out."""
        if min(shape) <= 0:
            return
        if self.module is None:
            architecture = "{}{}".format(*driver.Context.get_device().compute_capability())
            architecture += "a" * (b"wgmma.mma_async" in self.source.read_bytes())
            self.module = driver.module_from_buffer(_cubin(self.source, architecture))
        function = self.module.get_function(kernel).prepare(codes)
        if shared:
            function.set_attribute(driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
        addresses = (value.address if isinstance(value, _Operand) else value for value in values)
        function.prepared_call(tuple(map(int, shape[:3])), tuple(map(int, shape[3:])), *addresses, shared_size=shared)

    def launch_with_maps(self, kernel: str, codes: Sequence[str], shape: _Shape, shared: int, *values: Any) -> None:
        """PyCUDA packs the arguments side by side, but only the driver knows where an aligned tensor map goes."""
        if min(shape) <= 0:
            return
        if self.handle is None:
            self.handle = _checked(cuda.cuModuleLoadData(_cubin(self.source, "90a")))
        function = _checked(cuda.cuModuleGetFunction(self.handle, kernel.encode()))
        most_shared = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cuda.cuFuncSetAttribute(function, most_shared, shared))
        numbers = (value.address if isinstance(value, _Operand) else value for value in values)
        packed = [ctypes.create_string_buffer(struct.pack(*pair)) for pair in zip(codes, numbers, strict=True)]
        pointers = (ctypes.c_void_p * len(packed))(*map(ctypes.addressof, packed))
        _checked(cuda.cuLaunchKernel(function, *map(int, shape), shared, 0, ctypes.addressof(pointers), 0))

    def goes_on(self, flags: _Operand, position: int, fault: _Operand | None = None) -> bool:
        """Waits for the GPU. Whether a bool is true there, and there is no fault."""
        flag = np.empty(1, np.uint8)
        driver.memcpy_dtoh(flag, flags.address + position)
        return bool(flag[0]) and not (fault and int(fault.view(True, (), ())))

    def finish(self, fault: _Operand | None = None, messages: Sequence[str] = ()) -> None:
        driver.Context.synchronize()
        if self.handle is not None:
            _checked(cuda.cuModuleUnload(self.handle))
        if fault and (number := int(fault.view(True, (), ()))):
            raise IndexError(messages[number - 1])
        for _, array, written, _ in self.arguments:
            if written and isinstance(array.given, np.ndarray):
                array.given[...] = array.view(True, array.shape, array.strides)

    def result(
        self, array: _Operand, view: tuple[_Shape, _Shape, int] | None = None, scalar: bool = False, dtype: str = ""
    ) -> Any:
        """`view` is a shape, strides and an offset, in elements of the array's dtype or of another."""
        if dtype:
            array = copy.copy(array)
            array.dtype = np.dtype(dtype)
        size, given = array.dtype.itemsize, array.given
        if view is None:
            found = array.view(self.on_host, array.shape, array.strides) if given is None else given
        elif isinstance(given, np.ndarray):
            found = _at(
                given.ctypes.data + view[2] * size, array.dtype, view[0], tuple(n * size for n in view[1]), given
            )
        else:
            found = array.view(self.on_host, view[0], tuple(n * size for n in view[1]), view[2] * size)
        return found[()] if scalar and isinstance(found, np.ndarray) else found


def _stored(file: str, offset: int, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """An array whose memory is in a file beside this one."""
    memory = np.fromfile(Path(__file__).with_name(file), np.uint8)
    return np.ndarray(shape, dtype, memory, offset, [stride * np.dtype(dtype).itemsize for stride in strides])


def _value(text: str) -> Any:
    if text.endswith(".npy"):
        return np.load(text)
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text


def _main(function: Callable[..., Any], written: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description="Run the kernels on the first GPU, and print what they give.")
    for name, parameter in inspect.signature(function).parameters.items():
        count = None if parameter.default is parameter.empty else "?"
        parser.add_argument(name, nargs=count, help="a .npy file or a literal")
    texts = vars(parser.parse_args())
    driver.init()
    driver.Device(0).retain_primary_context().push()
    try:
        values = {name: _value(text) for name, text in texts.items() if text is not None}
        print(function(**values))
        for name in written:
            print(f"{name} = {values[name]}")
    except (EOFError, IndexError, OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    finally:
        driver.Context.pop()
