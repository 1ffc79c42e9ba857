// The loops that measure the roofline. Each is one core's work, and returns something so that it is not left out.
#if defined(__AVX512F__)
constexpr int BYTES = 64, SUMS = 16;
#elif defined(__AVX__)
constexpr int BYTES = 32, SUMS = 12;
#else
constexpr int BYTES = 16, SUMS = 12;
#endif
constexpr int LANES = BYTES / sizeof(float);
// A core fetches more from several places at once than from one.
constexpr int STREAMS = 4;
using Vector __attribute__((vector_size(BYTES), aligned(4))) = float;

#define EXPORTED extern "C" __attribute__((visibility("default")))

// `count` multiply-adds of floats, in enough sums that none waits for its last.
EXPORTED float multiply_add(const float* from, float*, long count) {
  const Vector* const given = (const Vector*)from;
  const Vector scale = given[SUMS], term = given[SUMS + 1];
  Vector sums[SUMS], total = {};
  for (int n = 0; n < SUMS; ++n) sums[n] = given[n];
  for (long done = 0; done < count; done += SUMS * LANES) {
#pragma GCC unroll 16
    for (int n = 0; n < SUMS; ++n) sums[n] = sums[n] * scale + term;
  }
  for (int n = 0; n < SUMS; ++n) total += sums[n];
  return total[0] + total[LANES - 1];
}

EXPORTED float read_floats(const float* from, float*, long count) {
  const long length = count / LANES / STREAMS;
  Vector sums[STREAMS] = {}, total = {};
  for (long i = 0; i < length; ++i) {
    for (int n = 0; n < STREAMS; ++n) sums[n] += ((const Vector*)from)[n * length + i];
  }
  for (int n = 0; n < STREAMS; ++n) total += sums[n];
  return total[0] + total[LANES - 1];
}

EXPORTED float copy_in_order(const float* from, float* to, long count) {
  for (long i = 0; i < count / LANES; ++i) ((Vector*)to)[i] = ((const Vector*)from)[i] + 1;
  return 0;
}

EXPORTED float copy_in_streams(const float* from, float* to, long count) {
  const long length = count / LANES / STREAMS;
  for (long i = 0; i < length; ++i) {
    for (int n = 0; n < STREAMS; ++n) ((Vector*)to)[n * length + i] = ((const Vector*)from)[n * length + i] + 1;
  }
  return 0;
}

// The C library may store past the caches, which saves reading the lines that it overwrites.
EXPORTED float copy_by_library(const float* from, float* to, long count) {
  __builtin_memcpy(to, from, count * sizeof(float));
  return 0;
}
