"""The bytes of a tensor map, which only the driver can make."""

import ctypes
from functools import lru_cache

from polysched.model.dtypes import BFLOAT16
from polysched.runtime import targets
from polysched.runtime.boxes import MAP_BYTES, Geometry
from polysched.runtime.cuda.driver import DriverError, bindings


@lru_cache(1024)
def encoded(geometry: Geometry, address: int) -> bytes:
    """The driver describes no empty array, and no kernel copies from one.

    It is called directly, since `cuda.bindings` gives it a map that lies anywhere, and it asks for an aligned one.
    """
    if not all(geometry.extents):
        return bytes(MAP_BYTES)
    cuda, kind = bindings(), "BFLOAT16" if geometry.dtype == BFLOAT16 else "FLOAT16"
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
    if status:
        raise DriverError("cuTensorMapEncodeTiled", status)
    return ctypes.string_at(made, MAP_BYTES)
