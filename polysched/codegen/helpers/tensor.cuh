// One instruction each, from sm_80 on. The other bodies call the simulator's model of that instruction.

// Starts to copy 4, 8 or 16 bytes from global to shared memory. Unless it is valid, zeros arrive and nothing is read.
template <int Bytes, class T> __device__ __forceinline__ void copy_async(T* shared, const T* global, bool valid) {
#ifdef __CUDA_ARCH__
  const unsigned to = ps::shared_address(shared), read = valid ? Bytes : 0;
  if constexpr (Bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(global), "r"(read) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(global), "n"(Bytes), "r"(read)
                 : "memory");
#else
  __sim::copy_async(shared, global, Bytes, valid);
#endif
}

// Closes a group of this thread's copies, which may be empty.
__device__ __forceinline__ void commit_copies() {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.commit_group;" ::: "memory");
#else
  __sim::commit_copies();
#endif
}

// Waits for all of this thread's groups but the latest N.
template <int N> __device__ __forceinline__ void await_copies() {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.wait_group %0;" ::"n"(N) : "memory");
#else
  __sim::await_copies(N);
#endif
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
#ifdef __CUDA_ARCH__
  return __cvta_generic_to_shared(pointer);
#else
  return __sim::shared_address(pointer);
#endif
}

// A byte of so many, which start at a multiple of 1024 as a swizzle's pattern does. The launch gives 1024 more.
template <int Bytes> __device__ __forceinline__ void* dynamic_shared(int byte) {
#ifdef __CUDA_ARCH__
  extern __shared__ char pool[];
  return pool + (-ps::shared_address(pool) & 1023) + byte;
#else
  __shared__ __align__(1024) char pool[Bytes];
  __sim::use_pool(pool, Bytes);
  return pool + byte;
#endif
}

// Two floats as float16 in one word, the first in its low bits.
__device__ __forceinline__ void round_to_f16_pair(unsigned* word, const float* x) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(*word) : "f"(x[1]), "f"(x[0]));
#else
  *word = ps::to_half(x[0]).bits | unsigned(ps::to_half(x[1]).bits) << 16;
#endif
}

// Two floats as bfloat16 in one word, the first in its low bits.
__device__ __forceinline__ void round_to_bf16_pair(unsigned* word, const float* x) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(*word) : "f"(x[1]), "f"(x[0]));
#else
  *word = ps::to_bfloat16(x[0]).bits | unsigned(ps::to_bfloat16(x[1]).bits) << 16;
#endif
}

// Each of two floats as the sum of two bfloat16 of its sign. The high one is finite, and stays short of it.
__device__ __forceinline__ void split_to_bf16_pair(unsigned* high, unsigned* low, const float* x) {
  unsigned bits[2];
  float rest[2];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    bits[n] = (ps::bit_cast<unsigned>(x[n]) - (x[n] != 0)) & 0xffff0000;
    rest[n] = x[n] - ps::bit_cast<float>(bits[n]);
  }
  *high = bits[0] >> 16 | bits[1];
  ps::round_to_bf16_pair(low, rest);
}

// Each of four neighbouring threads has four pairs of halves. Thread t gets pair t of each.
template <class H> __device__ __forceinline__ void transpose_pairs(H* halves) {
  unsigned words[4];
#pragma unroll
  for (int n = 0; n < 4; ++n) words[n] = halves[2 * n].bits | unsigned(halves[2 * n + 1].bits) << 16;
#pragma unroll
  for (int round = 0; round < 4; ++round) {
    const int bit = 1 + round / 2, low = round % 2 * (3 - bit), high = low + bit;
    const bool is_second = threadIdx.x & bit;
    const unsigned got = __shfl_xor_sync(~0u, is_second ? words[low] : words[high], bit);
    words[low] = is_second ? got : words[low];
    words[high] = is_second ? words[high] : got;
  }
#pragma unroll
  for (int n = 0; n < 8; ++n) halves[n].bits = words[n / 2] >> n % 2 * 16;
}

// A warp loads N matrices of 8 rows of 16 bytes. Each thread names one row, and gets one word of each matrix.
template <int N, bool Transposed> __device__ __forceinline__ void load_matrices(unsigned* r, const void* row) {
#ifdef __CUDA_ARCH__
  const unsigned at = ps::shared_address(row);
  if constexpr (N == 2 && Transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(r[0]), "=r"(r[1]) : "r"(at) : "memory");
  else if constexpr (N == 2)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(r[0]), "=r"(r[1]) : "r"(at) : "memory");
  else if constexpr (Transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(at) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(at) : "memory");
#else
  __sim::load_matrices(r, row, N, Transposed);
#endif
}

// A warp adds a 16x16 by 16x8 product to d.
__device__ __forceinline__ void mma_f16(float* d, const unsigned* a, const unsigned* b) {
#ifdef __CUDA_ARCH__
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
  __sim::mma(__sim::F16, d, a, b);
#endif
}

// A warp adds a 16x16 by 16x8 product to d.
__device__ __forceinline__ void mma_bf16(float* d, const unsigned* a, const unsigned* b) {
#ifdef __CUDA_ARCH__
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
  __sim::mma(__sim::BF16, d, a, b);
#endif
}

// A warp adds a 16x8 by 8x8 product to d. The factors are floats, which are rounded first.
template <class A, class B> __device__ __forceinline__ void mma_tf32(float* d, const A* x, const B* y) {
  const unsigned a[] = {ps::to_tf32(x[0]), ps::to_tf32(x[1]), ps::to_tf32(x[2]), ps::to_tf32(x[3])};
  const unsigned b[] = {ps::to_tf32(y[0]), ps::to_tf32(y[1])};
#ifdef __CUDA_ARCH__
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
  __sim::mma(__sim::TF32, d, a, b);
#endif
}

// A float, or its bits, rounded to 10 bits of mantissa. Ties go away from zero.
template <class T> __device__ __forceinline__ unsigned to_tf32(T word) {
  const float x = ps::bit_cast<float>(word);
  unsigned bits;
#ifdef __CUDA_ARCH__
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
  bits = x != x ? 0x7fffe000 : (ps::bit_cast<unsigned>(x) + 0x1000) & ~0x1fffu;
#endif
  return bits;
}
