// Conversions of float16 that have the bits of `from_half` and `to_half`, and are faster in vectors. See halves.py.
namespace ps {
__forceinline__ float load_half(ps::Half h) {
  const int shifted = (short)h.bits * 0x2000;  // The sign, the exponent and the fraction, each in a float's place.
#ifdef __aarch64__
  // The processor makes a NaN quiet, which is undone.
  const float x = ps::bit_cast<__fp16>(h.bits);
  return ps::bit_cast<float>(ps::bit_cast<int>(x) & (shifted | ~(x != x ? 0x400000 : 0)));
#else
  // g++ puts no `vcvtph2ps` in a loop, and a call of it takes longer than this. Read as if it had a leading one, a
  // subnormal half is 2^-15 more than half of its value. Of the two readings, the right one is always the smaller.
  const int rest = shifted & 0x0fffe000;
  const float normal = ps::bit_cast<float>(rest + 0x38000000), subnormal = normal + normal - 0x1p-14f;
  const int finite = ps::bit_cast<int>(subnormal < normal ? subnormal : normal);
  const int size = rest >= 0x0f800000 ? finite | 0x7f800000 : finite;
  return ps::bit_cast<float>((size & 0x7fffffff) | (shifted & 0x80000000));
#endif
}

#if defined(__AVX2__) && defined(__F16C__)
// g++ puts no `vcvtps2ph` in a loop either. But it calls a function's forms for vectors, by the symbols of x86-64's
// vector function ABI. Each lane of the result has the bits of a half.
__attribute__((const, simd("notinbranch"), visibility("hidden"))) float half_bits(float) noexcept asm("__ps_half_bits");

template <int Bytes> using Floats __attribute__((vector_size(Bytes))) = float;

template <int Bytes> __forceinline__ Floats<Bytes> narrowed(Floats<Bytes> x) {
  using Bits __attribute__((vector_size(Bytes))) = unsigned;
  x = x != x ? (Floats<Bytes>)((Bits)x & 0xffc00000 | 0x400000) : x;  // A NaN keeps only its sign.
  if constexpr (Bytes == 64) asm("vcvtps2ph $0, %0, %t0\n\tvpmovzxwd %t0, %0" : "+v"(x));
  else asm("vcvtps2ph $0, %0, %x0\n\tvpmovzxwd %x0, %0" : "+x"(x));
  return x;
}

#define __PS_NARROWING(bytes, prefix) \
  __attribute__((visibility("hidden"))) Floats<bytes> narrow(Floats<bytes>) asm(prefix "__ps_half_bits"); \
  Floats<bytes> narrow(Floats<bytes> x) { return narrowed<bytes>(x); }
__PS_NARROWING(16, "_ZGVbN4v_")
__PS_NARROWING(32, "_ZGVdN8v_")
#ifdef __AVX512F__
__PS_NARROWING(64, "_ZGVeN16v_")
#endif
__attribute__((visibility("hidden"))) float narrow(float) asm("__ps_half_bits");
float narrow(float x) { return narrowed<16>(Floats<16>{x})[0]; }

__forceinline__ ps::Half store_half(float x) { return {(unsigned short)ps::bit_cast<unsigned>(half_bits(x))}; }
#else
__forceinline__ ps::Half store_half(float x) { return ps::to_half(x); }
#endif
}  // namespace ps

