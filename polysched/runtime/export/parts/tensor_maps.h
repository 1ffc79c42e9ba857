#ifndef POLYSCHED_TENSOR_MAPS_1
#define POLYSCHED_TENSOR_MAPS_1
// `layout` has the extents, the strides of all axes but the first, and the box. No kernel copies from an empty array.
static inline CUresult polysched_map(CUtensorMap *map, int dtype, CUdeviceptr address, int rank, const int64_t *layout) {
  cuuint64_t extents[5], strides[5];
  cuuint32_t box[5], steps[5] = {1, 1, 1, 1, 1};
  for (int axis = 0; axis < rank; ++axis) {
    if (!layout[axis]) return CUDA_SUCCESS;
    if (layout[axis] > INT32_MAX - 511) return CUDA_ERROR_INVALID_VALUE;
    extents[axis] = (cuuint64_t)layout[axis];
    strides[axis] = (cuuint64_t)layout[rank + axis];
    box[axis] = (cuuint32_t)layout[2 * rank - 1 + axis];
  }
  return cuTensorMapEncodeTiled(
      map, (CUtensorMapDataType)dtype, (cuuint32_t)rank, (void *)(uintptr_t)address, extents, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}
#endif
