"""Tensor maps: what each describes in a call, and launches that take them.

PyCUDA has no tensor maps, and would pack them without the alignment that they need. So `cuda.bindings` loads the cubin
of such a program again, and launches all of it.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from polysched.codegen.executable import Executable, Kernel
from polysched.model.dtypes import BFLOAT16
from polysched.runtime import targets
from polysched.runtime.bindings import Functions, call_driver, check_status, the_driver
from polysched.runtime.boxes import MAP_BYTES, Geometry
from polysched.runtime.plan import Plan, parameter_format


class MapLauncher:
    """Serves one context, which must be current in each method. `cubin` compiles a program for it."""

    def __init__(self, cubin: Callable[[Executable], bytes]) -> None:
        self._functions = Functions(cubin, _allow_shared_memory)
        self._map = lru_cache(1024)(_encoded)

    def launch(self, plan: Plan, slots: Sequence[Any]) -> None:
        """Queue the plan's launches on the default stream. The driver copies their arguments at once."""
        functions = self._functions.of(plan.executable)
        for kernel, grid, block, positions in plan.steps:
            values, count = [slots[n] for n in positions], len(kernel.maps)
            parts = [self._map(plan.geometries[one], int(at)) for one, at in zip(kernel.maps, values, strict=False)]
            parts += map(struct.pack, parameter_format(kernel)[count:], values[count:])
            buffers = [ctypes.create_string_buffer(part) for part in parts]
            pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
            launch = *grid, *block, kernel.dynamic_bytes, the_driver().CU_STREAM_LEGACY
            call_driver("cuLaunchKernel", functions[kernel.name], *launch, ctypes.addressof(pointers), 0)


def _allow_shared_memory(function: Any, kernel: Kernel) -> None:
    if kernel.dynamic_bytes:
        attribute = the_driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call_driver("cuFuncSetAttribute", function, attribute, kernel.dynamic_bytes)


def _encoded(geometry: Geometry, address: int) -> bytes:
    """The driver describes no empty array, and no kernel copies from one.

    It is called directly, since `cuda.bindings` gives it a map that lies anywhere, and it asks for an aligned one.
    """
    if not all(geometry.extents):
        return bytes(MAP_BYTES)
    cuda, kind = the_driver(), "BFLOAT16" if geometry.dtype == BFLOAT16 else "FLOAT16"
    room, rank = ctypes.create_string_buffer(2 * MAP_BYTES), len(geometry.extents)
    made = ctypes.addressof(room) + -ctypes.addressof(room) % MAP_BYTES
    status = targets.load_driver().cuTensorMapEncodeTiled(
        ctypes.c_void_p(made),
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        rank,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * rank)(*geometry.extents),
        (ctypes.c_uint64 * (rank - 1))(*geometry.strides),
        (ctypes.c_uint32 * rank)(*geometry.box),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    check_status("cuTensorMapEncodeTiled", cuda.CUresult(status))
    return ctypes.string_at(made, MAP_BYTES)
