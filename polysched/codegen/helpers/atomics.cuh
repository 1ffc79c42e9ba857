// Updates that no other thread can come between. None of them orders any other access.

template <class T, int Bytes = sizeof(T)> struct AtomicWord { using Type = unsigned; };
template <class T> struct AtomicWord<T, 8> { using Type = unsigned long long; };

// `*address = change(*address)`, for an integer. One of 8 or 16 bits is swapped with the word that holds it.
template <class T, class F> __device__ __forceinline__ void atomic_change(T* address, F change) {
#ifdef __CUDA_ARCH__
  using Word = typename ps::AtomicWord<T>::Type;
  const unsigned offset = sizeof(T) < 4 ? (unsigned long long)address % 4 : 0, shift = 8 * offset;
  const Word mask = ~Word() >> 8 * (sizeof(Word) - sizeof(T)) << shift;
  Word* const word = (Word*)((char*)address - offset);
  for (Word seen = *(volatile Word*)word;;) {
    const Word old = seen, wanted = (old & ~mask) | (Word(T(change(T(old >> shift)))) << shift & mask);
    if (wanted == old || (seen = ::atomicCAS(word, old, wanted)) == old) return;
  }
#else
  __sim::atomic_change(address, change);
#endif
}

template <class T> __device__ __forceinline__ void atomic_add(T* address, T term) {
  using Word = typename ps::AtomicWord<T>::Type;
  if constexpr (sizeof(T) < 4) ps::atomic_change(address, [=](T old) { return old + term; });
  else if constexpr (T(0.5) != T(0)) ::atomicAdd(address, term);
  else ::atomicAdd((Word*)address, Word(term));
}

// Shared memory adds only 32 bits at a time. The thread that makes the low word wrap takes the carry to the high one.
template <class T> __device__ __forceinline__ void atomic_add_by_words(T* address, T term) {
  const unsigned low = unsigned(term), old = ::atomicAdd((unsigned*)address, low);
  const unsigned high = unsigned(term >> 32) + (old + low < old);
  if (high) ::atomicAdd((unsigned*)address + 1, high);
}

template <class T> __device__ __forceinline__ void atomic_multiply(T* address, T term) {
  using Word = typename ps::AtomicWord<T>::Type;
  ps::atomic_change(address, [=](T old) { return Word(old) * Word(term); });
}

template <class T> __device__ __forceinline__ void atomic_maximum(T* address, T term) {
  if constexpr (sizeof(T) < 4) ps::atomic_change(address, [=](T old) { return term > old ? term : old; });
  else ::atomicMax(address, term);
}

template <class T> __device__ __forceinline__ void atomic_minimum(T* address, T term) {
  if constexpr (sizeof(T) < 4) ps::atomic_change(address, [=](T old) { return term < old ? term : old; });
  else ::atomicMin(address, term);
}

template <class T> __device__ __forceinline__ void atomic_bitwise_and(T* address, T term) {
  using Word = typename ps::AtomicWord<T>::Type;
  if constexpr (sizeof(T) < 4) ps::atomic_change(address, [=](T old) { return old & term; });
  else ::atomicAnd((Word*)address, Word(term));
}

template <class T> __device__ __forceinline__ void atomic_bitwise_or(T* address, T term) {
  using Word = typename ps::AtomicWord<T>::Type;
  if constexpr (sizeof(T) < 4) ps::atomic_change(address, [=](T old) { return old | term; });
  else ::atomicOr((Word*)address, Word(term));
}

template <class T> __device__ __forceinline__ void atomic_bitwise_xor(T* address, T term) {
  using Word = typename ps::AtomicWord<T>::Type;
  if constexpr (sizeof(T) < 4) ps::atomic_change(address, [=](T old) { return old ^ term; });
  else ::atomicXor((Word*)address, Word(term));
}

// The larger or the smaller of two floats, by their bits. So that no order shows, -0.0 is below 0.0, and a term that
// is a NaN becomes one fixed NaN. The last two parameters say whether a NaN that is there stays, and a new one enters.
template <class Bits, Bits Infinity, bool Larger, bool NaNStays, bool NaNEnters, class T>
__device__ __forceinline__ void atomic_extreme(T* address, T term) {
  ps::atomic_change((Bits*)address, [bits = ps::bit_cast<Bits>(term)](Bits old) -> Bits {
    constexpr Bits sign = Bits(1) << (8 * sizeof(Bits) - 1);
    const bool was_nan = Bits(old & ~sign) > Infinity;
    if (Bits(bits & ~sign) > Infinity) return NaNEnters && !was_nan ? Bits(~sign) : old;
    if (was_nan) return NaNStays ? old : bits;
    const Bits rank = bits & sign ? ~bits : bits | sign, old_rank = old & sign ? ~old : old | sign;
    return (rank > old_rank) == Larger ? bits : old;
  });
}

// Every thread that stores here stores the same, so a plain store will do.
template <class T, class V> __device__ __forceinline__ void atomic_store(T* address, V value) {
#ifdef __CUDA_ARCH__
  *address = value;
#else
  __sim::atomic_store(address, value);
#endif
}
