#include <cuda.h>
#include <stddef.h>
#include <stdint.h>

#ifndef POLYSCHED_SUPPORT_1
#define POLYSCHED_SUPPORT_1
// Division rounds down, and dividing by zero gives zero.
static inline int64_t polysched_div(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
static inline int64_t polysched_mod(int64_t a, int64_t b) { return b ? a - b * polysched_div(a, b) : 0; }
static inline int64_t polysched_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t polysched_max(int64_t a, int64_t b) { return a < b ? b : a; }
#endif

#ifndef POLYSCHED_START_1
#define POLYSCHED_START_1
// `shape` is the grid and then the block, and `shared` the bytes that it asks for. An empty launch is left out.
static inline CUresult polysched_start(
    CUfunction kernel, const int64_t *shape, int shared, CUstream stream, void **parameters) {
  unsigned n[6];
  for (int axis = 0; axis < 6; ++axis)
    if (shape[axis] <= 0) return CUDA_SUCCESS;
  for (int axis = 0; axis < 6; ++axis)
    if ((n[axis] = (unsigned)shape[axis]) != shape[axis]) return CUDA_ERROR_INVALID_VALUE;
  const CUresult status =
      shared ? cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared) : CUDA_SUCCESS;
  return status ? status : cuLaunchKernel(kernel, n[0], n[1], n[2], n[3], n[4], n[5], shared, stream, parameters, NULL);
}
#endif
