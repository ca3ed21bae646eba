/* What matmuls are made of. They read 32-bit words: one float, or where the processor multiplies in bf16, two bf16
that are neighbours along the dimension that is summed over. */
#include "numbers.h"
#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined __AVX512F__
enum { LANES = 16 };
#elif defined __AVX2__
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define ALIGNED __attribute__((aligned(64)))

static inline long least(long a, long b) { return a < b ? a : b; }
static inline long round_up(long n, long multiple) { return (n + multiple - 1) / multiple * multiple; }

/* `pair_along` and `pair_down` give the words of a matrix of floats, pairing neighbours in a row or in a column. */
#if defined BF16 && defined __AVX512BF16__
enum { PAIR = 2 };
typedef uint32_t __attribute__((may_alias)) word;
static inline word word_of(const stored *x, long step) { return x[0] | (uint32_t)x[step] << 16; }
static inline vector multiply_add(vector sum, word a, vector b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_epi32(a), (__m512bh)b);
}
static inline const word *pair_along(word *out, const float *m, long count) {
    for (long i = 0; i < count; i += 32)
        *(vector *)(out + i / 2) = (vector)_mm512_cvtne2ps_pbh(*(vector *)(m + i + 16), *(vector *)(m + i));
    return out;
}
static inline const word *pair_down(word *out, const float *m, long rows, long columns) {
    __v16si zip = ((__v16si){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}) * 0x10001 + 0x100000;
    for (long row = 0; row < rows; row += 2, m += 2 * columns)
        for (long i = 0; i < columns; i += 16) {
            __m512i both = (__m512i)_mm512_cvtne2ps_pbh(*(vector *)(m + columns + i), *(vector *)(m + i));
            *(vector *)(out + row / 2 * columns + i) = (vector)_mm512_permutexvar_epi16((__m512i)zip, both);
        }
    return out;
}
#else
enum { PAIR = 1 };
typedef float word;
static inline word word_of(const stored *x, long step) { return load(*x); }
static inline vector multiply_add(vector sum, word a, vector b) { return sum + a * b; }
static inline const word *pair_along(word *out, const float *m, long count) { return m; }
static inline const word *pair_down(word *out, const float *m, long rows, long columns) { return m; }
#endif

/* Transposes 16 x 16 words. */
static inline void transpose_square(word *out, long out_step, const word *in, long in_step) {
#ifdef __AVX2__
    for (int j = 0; j < 16; j += 4)
        for (int i = 0; i < 16; i += 8) {
            const float *from = (const float *)in + i * in_step + j;
            float *to = (float *)out + j * out_step + i;
            __m256 rows[4];
            for (int r = 0; r < 4; r++) rows[r] = _mm256_loadu2_m128(from + (r + 4) * in_step, from + r * in_step);
            __m256 low = _mm256_unpacklo_ps(rows[0], rows[1]), next_low = _mm256_unpacklo_ps(rows[2], rows[3]);
            __m256 high = _mm256_unpackhi_ps(rows[0], rows[1]), next_high = _mm256_unpackhi_ps(rows[2], rows[3]);
            _mm256_storeu_ps(to, _mm256_shuffle_ps(low, next_low, 0x44));
            _mm256_storeu_ps(to + out_step, _mm256_shuffle_ps(low, next_low, 0xee));
            _mm256_storeu_ps(to + 2 * out_step, _mm256_shuffle_ps(high, next_high, 0x44));
            _mm256_storeu_ps(to + 3 * out_step, _mm256_shuffle_ps(high, next_high, 0xee));
        }
#else
    for (int i = 0; i < 16; i++)
        for (int j = 0; j < 16; j++) out[j * out_step + i] = in[i * in_step + j];
#endif
}
