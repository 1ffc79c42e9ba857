#ifndef POLYSCHED_COMPLEX_1
#define POLYSCHED_COMPLEX_1
typedef struct { float real, imag; } polysched_complex64;
typedef struct { double real, imag; } polysched_complex128;
#endif
