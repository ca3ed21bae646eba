/* The number types that all kernels share.

A tensor is a contiguous array of `stored`, which is bf16 when compiled with -DBF16 and fp32 otherwise. All arithmetic
and all sums are in fp32: `load` converts a stored number to a float, and `store` converts it back.

Every exported function takes the number of threads as its first argument, and is called from native.py. */
#include <math.h>
#include <stdint.h>
#include <string.h>

/* These are all that we need of omp.h, which Apple's clang lacks. */
int omp_get_num_threads(void);
int omp_get_thread_num(void);

#define SIMD _Pragma("omp simd")
#define PARALLEL _Pragma("omp parallel for num_threads(threads) schedule(static)")

static inline uint32_t bits_of(float x) { return (union { float x; uint32_t bits; }){.x = x}.bits; }
static inline float float_of(uint32_t bits) { return (union { uint32_t bits; float x; }){.bits = bits}.x; }

/* Round x to the nearest bf16, with ties to even. The bf16 is the upper half of the result. A NaN stays a NaN. */
static inline uint32_t round_to_bf16(float x) {
    return x == x ? bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1) : 0x7fc00000;
}

#ifdef BF16
typedef uint16_t stored;
static inline float load(stored x) { return float_of((uint32_t)x << 16); }
static inline stored store(float x) { return round_to_bf16(x) >> 16; }
#else
typedef float stored;
static inline float load(stored x) { return x; }
static inline stored store(float x) { return x; }
#endif

/* Return e^x for x up to 80, with a relative error of about 2e-7, in a form that the compiler can vectorize.

It writes x as n ln 2 + r, and returns 2^n times the series of e^r. Below -60 the result is 0, because arithmetic on
denormal numbers is slow. */
static inline float fast_exp(float x) {
    /* Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits. */
    float shifted = x * 1.44269504f + 12582912.0f;
    float n = shifted - 12582912.0f;
    /* ln 2 is split in two, so that the first product is exact. */
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720));
    series = 1 + r * (1 + r * (1.0f / 2 + r * (1.0f / 6 + r * series)));
    return x < -60 ? 0 : series * float_of((bits_of(shifted) + 127) << 23);
}
