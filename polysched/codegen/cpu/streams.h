// Stores that go past the caches. See lower/cpu/streams.py. The runtime fences them where threads meet.
namespace ps {
// The elements from `to` on that a strip takes, so that the next starts on a cache line.
template <int Bytes, class T> __forceinline__ long long strip_length(const T* to) {
  return (Bytes - (unsigned long long)to % 64) / sizeof(T);
}

template <class T> __forceinline__ void stream(T* to, const T* from, long long count) {
  long long done = 0;
#ifdef __x86_64__
#if defined(__AVX512F__)
  using Piece __attribute__((vector_size(64), may_alias)) = long long;
#define __PS_STREAM __builtin_ia32_movntdq512
#elif defined(__AVX__)
  using Piece __attribute__((vector_size(32), may_alias)) = long long;
#define __PS_STREAM __builtin_ia32_movntdq256
#else
  using Piece __attribute__((vector_size(16), may_alias)) = long long;
#define __PS_STREAM __builtin_ia32_movntdq
#endif
  constexpr int step = sizeof(Piece) / sizeof(T);
  for (; done < count && (unsigned long long)(to + done) % 64; ++done) to[done] = from[done];
  for (Piece piece; done + step <= count; done += step) {
    __builtin_memcpy(&piece, from + done, sizeof piece);
    __PS_STREAM((Piece*)(to + done), piece);
  }
#endif
  for (; done < count; ++done) to[done] = from[done];
}
}  // namespace ps

