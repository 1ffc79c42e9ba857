// A complex number in memory. Its arithmetic is spelled out on the parts, by codegen/c/complex_parts.py.

template <class T> struct Complex {
  alignas(sizeof(T) == 4 ? 8 : 16) T real;
  T imag;
};
