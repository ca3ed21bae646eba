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
#define INLINE static inline __attribute__((always_inline))

INLINE vector loaded(const stored *from) {
#if defined BF16 && defined __AVX512F__
    /* gcc 12 would convert each half apart. */
    return (vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from)), 16);
#elif defined BF16
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    typedef uint32_t wholes __attribute__((vector_size(4 * LANES)));
    return (vector)(__builtin_convertvector(*(const halves *)from, wholes) << 16);
#else
    return *(const vector *)from;
#endif
}

INLINE float across(vector x) {
    typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
    four sum = *(four *)&x;
    for (int i = 1; i < LANES / 4; i++) sum += ((four *)&x)[i];
    return sum[0] + sum[2] + (sum[1] + sum[3]);
}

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
#if defined __AVX512F__
    /* Four times, row i is interleaved with row i + 8. */
    const __v16si low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + 8;
    vector rows[16], next[16];
    for (int i = 0; i < 16; i++) rows[i] = *(const vector *)(in + i * in_step);
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < 16; i++)
            next[i] = _mm512_permutex2var_ps(rows[i / 2], (__m512i)(i % 2 ? high : low), rows[i / 2 + 8]);
        for (int i = 0; i < 16; i++) rows[i] = next[i];
    }
    for (int i = 0; i < 16; i++) *(vector *)(out + i * out_step) = rows[i];
#elif defined __AVX2__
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

/* With AMX a matmul is made of squares of 32 x 32 sums, 16 words deep, so sizes are rounded up to a GRAIN. */
#if defined BF16 && defined __AMX_BF16__
#define AMX
enum { GRAIN = 32 };

/* Each thread does this in each kernel, because oneDNN sets the registers' shapes too. */
static inline void begin_squares(void) {
    static const struct { uint8_t palette[16]; uint16_t bytes[16]; uint8_t rows[16]; } ALIGNED shapes = {
        {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

/* c = a b, or with `add`, c += a b. Rows are `down` apart, and the next 16 words of a row of `a` are `a_next` on. */
static inline void square(float *c, long c_down, const word *a, long a_down, long a_next, const word *b, long b_down,
                          long words, int add) {
    /* gcc does not know that a tile's load reads memory. */
    __asm__ volatile("" : : "r"(a), "r"(b), "r"(c) : "memory");
    float *lower = c + 16 * c_down;
    if (add) {
        _tile_loadd(0, c, 4 * c_down); _tile_loadd(1, c + 16, 4 * c_down);
        _tile_loadd(2, lower, 4 * c_down); _tile_loadd(3, lower + 16, 4 * c_down);
    } else {
        _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
    }
    for (long k = 0; k < words; k += 16, a += a_next, b += 16 * b_down) {
        _tile_stream_loadd(6, b, 4 * b_down); _tile_loadd(4, a, 4 * a_down); _tile_dpbf16ps(0, 4, 6);
        _tile_stream_loadd(7, b + 16, 4 * b_down); _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, a + 16 * a_down, 4 * a_down); _tile_dpbf16ps(2, 5, 6); _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, c, 4 * c_down); _tile_stored(1, c + 16, 4 * c_down);
    _tile_stored(2, lower, 4 * c_down); _tile_stored(3, lower + 16, 4 * c_down);
    __asm__ volatile("" : : : "memory");
}
#else
enum { GRAIN = 8 };
static inline void begin_squares(void) {}
#endif
