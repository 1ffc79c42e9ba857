// Vector loads and stores, and the report of a fault.

// What one access of so many bytes moves. On the host it is volatile, so that the access stays whole.
template <int Bytes> struct Word;
#ifdef __CUDA_ARCH__
template <> struct Word<2> { using Type = unsigned short; };
template <> struct Word<4> { using Type = unsigned; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };
#else
template <> struct Word<2> { using Type = volatile unsigned short; };
template <> struct Word<4> { using Type = volatile unsigned; };
template <> struct Word<8> { using Type = volatile unsigned long long; };
template <> struct Word<16> { using Type = volatile unsigned __int128; };
#endif

template <int N, class T> __device__ __forceinline__ void load(T* registers, const T* memory) {
  const auto word = *(const typename ps::Word<N * sizeof(T)>::Type*)memory;
  ps::copy_bytes<sizeof word>(registers, &word);
}

template <int N, class T> __device__ __forceinline__ void store(T* memory, const T* registers) {
  using Word = typename ps::Word<N * sizeof(T)>::Type;
  auto word = Word();
  ps::copy_bytes<sizeof word>(&word, registers);
  *(Word*)memory = word;
}

template <int Bytes> __device__ __forceinline__ void copy_bytes(void* to, const void* from) {
#ifdef __CUDA_ARCH__
  memcpy(to, from, Bytes);
#else
  __builtin_memcpy(to, from, Bytes);
#endif
}

template <int N, class T> __device__ __forceinline__ void load_if_aligned(T* registers, const T* memory) {
  if ((unsigned long long)memory % (N * sizeof(T)) == 0) return ps::load<N>(registers, memory);
#pragma unroll
  for (int i = 0; i < N; ++i) registers[i] = memory[i];
}

template <int N, class T> __device__ __forceinline__ void store_if_aligned(T* memory, const T* registers) {
  if ((unsigned long long)memory % (N * sizeof(T)) == 0) return ps::store<N>(memory, registers);
#pragma unroll
  for (int i = 0; i < N; ++i) memory[i] = registers[i];
}

// The first fault stays: later ones may only follow from it.
template <class T> __device__ __forceinline__ T checked(T value, bool valid, int* fault, int number) {
  if (valid) return value;
#ifdef __CUDA_ARCH__
  atomicCAS(fault, 0, number);
#else
  if (!*fault) *fault = number;  // The simulator lets any thread write this word.
#endif
  return T();
}

__device__ __forceinline__ bool sees_fault(const int* fault) { return *(const volatile int*)fault != 0; }

// Another block may report a fault at any time, so one thread looks for all.
__device__ __forceinline__ bool block_sees_fault(const int* fault) {
  __shared__ int seen[1];
  __syncthreads();
  if (!(threadIdx.x | threadIdx.y | threadIdx.z)) seen[0] = ps::sees_fault(fault);
  __syncthreads();
  return seen[0];
}

// A bool in memory may be any byte, as in a view of uint8. C++ would take it for 0 or 1.
__device__ __forceinline__ bool is_set(const bool& flag) { return *(const unsigned char*)&flag != 0; }
