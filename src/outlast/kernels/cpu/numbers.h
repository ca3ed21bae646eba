/* What the kernels share. Tensors are contiguous arrays of `stored`: bf16 with -DBF16, else fp32. Sums are in fp32. */
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#define SIMD _Pragma("omp simd")
#define PARALLEL _Pragma("omp parallel for num_threads(threads) schedule(static)")

static inline uint32_t bits_of(float x) { return (union { float x; uint32_t bits; }){.x = x}.bits; }
static inline float float_of(uint32_t bits) { return (union { uint32_t bits; float x; }){.bits = bits}.x; }

/* To the nearest bf16, ties to even, in the upper half of the result. */
static inline uint32_t rounded(float x) { return x == x ? bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1) : 0x7fc00000; }

#ifdef BF16
typedef uint16_t stored;
static inline float load(stored x) { return float_of((uint32_t)x << 16); }
static inline stored store(float x) { return rounded(x) >> 16; }
#else
typedef float stored;
static inline float load(stored x) { return x; }
static inline stored store(float x) { return x; }
#endif

/* e^x for x up to 80, to about 2e-7, in a form that vectorizes. Below -60 it is 0, because denormals are slow. */
static inline float exponential(float x) {
    /* Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits. */
    float shifted = x * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720));
    series = 1 + r * (1 + r * (1.0f / 2 + r * (1.0f / 6 + r * series)));
    return x < -60 ? 0 : series * float_of((bits_of(shifted) + 127) << 23);
}
