// Conditions that a thread keeps as the bits of a mask.

// In assembly, or the compiler would share each bit's test among distant uses, and run out of predicate registers.
__device__ __forceinline__ bool bit(unsigned mask, int position) {
#ifdef __CUDA_ARCH__
  asm("and.b32 %0, %0, %1;" : "+r"(mask) : "r"(1u << position));
  return mask;
#else
  return mask >> position & 1;
#endif
}

// A choice that stays one instruction. The compiler would make a branch of `?:`, around the arithmetic of one side.
__device__ __forceinline__ float pick(bool test, float then, float otherwise) {
#ifdef __CUDA_ARCH__
  float picked;
  asm("{ .reg .pred p; setp.ne.s32 p, %1, 0; selp.f32 %0, %2, %3, p; }"
      : "=f"(picked) : "r"(int(test)), "f"(then), "f"(otherwise));
  return picked;
#else
  return test ? then : otherwise;
#endif
}
