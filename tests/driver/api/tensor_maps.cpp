// Tensor maps, with the limits that cuda.h states.
#include <cstring>

#include "driver.h"

CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  return serve(__func__, [&] {
    current_context();
    const bool of_halves = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 || type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    const bool swizzled = swizzle == CU_TENSOR_MAP_SWIZZLE_128B;
    if (!of_halves || interleave || fill || (swizzle && !swizzled)) throw Lacking{"this kind of tensor map"};

    ptx::TensorMap map{ptx::TensorMap::MAGIC, u64(address), {}, {}, {}, rank, 2, swizzled};
    require(u64(encoded) % 64 == 0 && map.address % 16 == 0 && 1 <= rank && rank <= 5);
    const u32 row_bytes = box[0] * map.item_bytes;
    require(row_bytes % 16 == 0 && (!swizzled || row_bytes <= 128));
    for (u32 axis = 0; axis < rank; ++axis) {
      if (steps[axis] != 1) throw Lacking{"a tensor map that skips elements"};
      require(0 < extents[axis] && extents[axis] <= UINT32_MAX && 0 < box[axis] && box[axis] <= 256);
      map.extents[axis] = extents[axis];
      map.box[axis] = box[axis];
      map.strides[axis] = axis ? strides[axis - 1] : map.item_bytes;
      require(!axis || (map.strides[axis] % 16 == 0 && map.strides[axis] < 1ull << 40));
    }
    static_assert(sizeof map <= sizeof *encoded);
    *encoded = {};
    std::memcpy(encoded, &map, sizeof map);
  });
}
