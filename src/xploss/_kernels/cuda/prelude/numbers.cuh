// ---- Numbers as they are stored, and as they are computed with. No header is needed. ----

#define DEVICE __device__ __forceinline__
#define INF __uint_as_float(0x7f800000u)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000u)

using Index = long long;

struct Flag { unsigned char bits; };
struct Float16 { unsigned short bits; };
struct BFloat16 { unsigned short bits; };

#ifdef __CUDA_ARCH__
DEVICE float from_float16(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

DEVICE unsigned short to_float16(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
#endif

DEVICE unsigned short to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    const unsigned bits = __float_as_uint(x != x ? NOT_A_NUMBER : x);
    return (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;  // to nearest, ties to even
#endif
}

template <class T> DEVICE T widen(T x) { return x; }
DEVICE bool widen(Flag x) { return x.bits != 0; }
DEVICE float widen(Float16 x) { return from_float16(x.bits); }
DEVICE float widen(BFloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }

template <class T, class V> DEVICE void put(T& to, V x) { to = (T)x; }
template <class V> DEVICE void put(Flag& to, V x) { to.bits = x; }
template <class V> DEVICE void put(Float16& to, V x) { to.bits = to_float16((float)x); }
template <class V> DEVICE void put(BFloat16& to, V x) { to.bits = to_bfloat16((float)x); }

// The maximum, or NaN if either is.
template <class T> DEVICE T larger(T x, T y) { return x < y || y != y ? y : x; }
#if __CUDA_ARCH__ >= 800
DEVICE float larger(float x, float y) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
}
#endif

DEVICE float exponential(float x) { return expf(x); }
DEVICE double exponential(double x) { return exp(x); }
DEVICE float exponential_less_one(float x) { return expm1f(x); }
DEVICE double exponential_less_one(double x) { return expm1(x); }

// It has three instructions fewer than expf. Rounding the product costs no more accuracy than
// rounding the difference already has.
DEVICE float exponential_of_difference(float x) { return exp2f(x * 1.44269504f); }
DEVICE double exponential_of_difference(double x) { return exp(x); }
