// As much of CUDA as the kernels use, for a host compiler. It includes nothing, so that a kernel
// compiles quickly. A scheduler (fibers.cpp or threads.cpp) defines what scheduler.h declares.

#include "scheduler.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static  // blocks run one after another

#define threadIdx (shim_place().thread)
#define blockIdx (shim_place().block)
#define blockDim (shim_place().block_size)
#define gridDim (shim_place().grid_size)
#define __syncthreads shim_sync_block
#define memcpy __builtin_memcpy

template <class T> T __shfl_xor_sync(unsigned, T x, int distance) {
    unsigned long long word = 0;
    memcpy(&word, &x, sizeof x);
    word = shim_exchange(word, distance);
    memcpy(&x, &word, sizeof x);
    return x;
}

struct __attribute__((aligned(16), may_alias)) uint4 { unsigned x, y, z, w; };
inline void __stcs(uint4* to, uint4 words) { *to = words; }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

// On a GPU these two are PTX instructions.
extern "C" float from_float16(unsigned short bits);
extern "C" unsigned short to_float16(float x);

#define UNARY(name) extern "C" double name(double); extern "C" float name##f(float);
#define BINARY(name) extern "C" double name(double, double); extern "C" float name##f(float, float);
UNARY(fabs) UNARY(sqrt) UNARY(floor) UNARY(rint)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(log2) UNARY(log10)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(sinh) UNARY(cosh) UNARY(tanh)
UNARY(asin) UNARY(acos) UNARY(atan) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(fmod) BINARY(hypot) BINARY(nextafter) BINARY(atan2) BINARY(copysign)
extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);

// Calls a kernel with the bytes that the launcher packed, which must fill its struct exactly.
template <class Arguments> void call(void (*kernel)(Arguments), const void* bytes, long size) {
    Arguments arguments;
    if (size != sizeof arguments) return shim_fail("the arguments do not fit the kernel's struct");
    memcpy(&arguments, bytes, sizeof arguments);
    kernel(arguments);
}
