/* The SIMD building blocks of the matmuls, for AVX2, AVX-512, AVX512-BF16, AMX, NEON and any other processor.

A matmul reads its operands as 32-bit `word`s. A word is one float or, where the processor multiplies in bf16, two bf16
numbers that are neighbours along the dimension that is summed over. PER_WORD is how many numbers a word holds. */
#include "numbers.h"
#ifdef __AVX2__
#include <immintrin.h>
#elif defined __aarch64__
#include <arm_neon.h>
#endif

/* LANES is the number of floats in a vector. REGISTERS is the number of vector registers, which limits a tile. */
#if defined __AVX512F__
enum { LANES = 16, REGISTERS = 32 };
#elif defined __AVX2__
enum { LANES = 8, REGISTERS = 16 };
#elif defined __aarch64__
enum { LANES = 4, REGISTERS = 32 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define ALIGNED __attribute__((aligned(64)))
#define INLINE static inline __attribute__((always_inline))

/* Load LANES stored numbers as floats. */
INLINE vector load_vector(const stored *from) {
#if defined BF16 && defined __AVX512F__
    /* Given the portable form below, gcc 12 would convert each half of the vector separately. */
    return (vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from)), 16);
#elif defined BF16 && defined __aarch64__
    return (vector)vshll_n_u16(vld1_u16(from), 16);
#elif defined BF16
    typedef uint16_t vector_u16 __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    typedef uint32_t vector_u32 __attribute__((vector_size(4 * LANES)));
    return (vector)(__builtin_convertvector(*(const vector_u16 *)from, vector_u32) << 16);
#else
    return *(const vector *)from;
#endif
}

/* Return the sum of the vector's lanes. */
INLINE float horizontal_sum(vector x) {
    typedef float four_floats __attribute__((vector_size(16), aligned(4), may_alias));
    four_floats sum = *(four_floats *)&x;
    for (int i = 1; i < LANES / 4; i++) sum += ((four_floats *)&x)[i];
    return sum[0] + sum[2] + (sum[1] + sum[3]);
}

static inline long min(long a, long b) { return a < b ? a : b; }
static inline long round_up(long n, long multiple) { return (n + multiple - 1) / multiple * multiple; }

/* All branches below define the same four functions.

  word_at(x, stride)        The word that begins at x, whose second number, if it has one, is `stride` further on.
  multiply_add(sum, a, b)   Add to each lane of `sum` the product (or dot product) of word a and that lane's word of b.
  words_along_rows(...)     A matrix of `count` floats as words, in which neighbours in a row are paired.
  words_down_columns(...)   A matrix of floats as words, in which neighbours in a column are paired.

The last two return `space`, which they have filled, or the matrix itself if a word is just a float. */
#if defined BF16 && (defined __AVX512BF16__ || defined __ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
enum { PER_WORD = 2 };
typedef uint32_t __attribute__((may_alias)) word;
static inline word word_at(const stored *x, long stride) { return x[0] | (uint32_t)x[stride] << 16; }
#ifdef __aarch64__
static inline vector multiply_add(vector sum, word a, vector b) {
    return vbfdotq_f32(sum, vreinterpretq_bf16_u32(vdupq_n_u32(a)), vreinterpretq_bf16_f32(b));
}
/* Round the floats of two vectors to bf16, with those of `low` first. */
INLINE uint16x8_t round_both(const float *low, const float *high) {
    return vreinterpretq_u16_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(vld1q_f32(low)), vld1q_f32(high)));
}
static inline const word *words_along_rows(word *space, const float *matrix, long count) {
    for (long i = 0; i < count; i += 8) *(vector *)(space + i / 2) = (vector)round_both(matrix + i, matrix + i + 4);
    return space;
}
static inline const word *words_down_columns(word *space, const float *matrix, long rows, long columns) {
    for (long row = 0; row < rows; row += 2, matrix += 2 * columns)
        for (long i = 0; i < columns; i += 4) {
            uint16x8_t both = round_both(matrix + i, matrix + columns + i);
            *(vector *)(space + row / 2 * columns + i) = (vector)vzip1q_u16(both, vextq_u16(both, both, 4));
        }
    return space;
}
#else
static inline vector multiply_add(vector sum, word a, vector b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_epi32(a), (__m512bh)b);
}
static inline const word *words_along_rows(word *space, const float *matrix, long count) {
    for (long i = 0; i < count; i += 32)
        *(vector *)(space + i / 2) = (vector)_mm512_cvtne2ps_pbh(*(vector *)(matrix + i + 16), *(vector *)(matrix + i));
    return space;
}
static inline const word *words_down_columns(word *space, const float *matrix, long rows, long columns) {
    /* As 16-bit indices these are 0, 16, 1, 17, ..., which interleave the two rows. */
    __v16si interleave = ((__v16si){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}) * 0x10001 + 0x100000;
    for (long row = 0; row < rows; row += 2, matrix += 2 * columns)
        for (long i = 0; i < columns; i += 16) {
            __m512i both = (__m512i)_mm512_cvtne2ps_pbh(*(vector *)(matrix + columns + i), *(vector *)(matrix + i));
            *(vector *)(space + row / 2 * columns + i) = (vector)_mm512_permutexvar_epi16((__m512i)interleave, both);
        }
    return space;
}
#endif
#else
enum { PER_WORD = 1 };
typedef float word;
static inline word word_at(const stored *x, long stride) { return load(*x); }
static inline vector multiply_add(vector sum, word a, vector b) { return sum + a * b; }
static inline const word *words_along_rows(word *space, const float *matrix, long count) { return matrix; }
static inline const word *words_down_columns(word *space, const float *matrix, long rows, long columns) {
    return matrix;
}
#endif

/* Transpose a square of 16 x 16 words. Each stride is the number of words from one row to the next. */
static inline void transpose_16x16(word *out, long out_stride, const word *in, long in_stride) {
#if defined __AVX512F__
    /* Interleaving row i with row i + 8, four times over, transposes the square. */
    const __v16si low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    const __v16si high = low + 8;
    vector rows[16], next[16];
    for (int i = 0; i < 16; i++) rows[i] = *(const vector *)(in + i * in_stride);
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < 16; i++)
            next[i] = _mm512_permutex2var_ps(rows[i / 2], (__m512i)(i % 2 ? high : low), rows[i / 2 + 8]);
        for (int i = 0; i < 16; i++) rows[i] = next[i];
    }
    for (int i = 0; i < 16; i++) *(vector *)(out + i * out_stride) = rows[i];
#elif defined __AVX2__
    /* Each step transposes 8 rows of 4 words, as two squares of 4 x 4 in the halves of four vectors. */
    for (int j = 0; j < 16; j += 4)
        for (int i = 0; i < 16; i += 8) {
            const float *from = (const float *)in + i * in_stride + j;
            float *to = (float *)out + j * out_stride + i;
            __m256 rows[4];
            for (int r = 0; r < 4; r++) rows[r] = _mm256_loadu2_m128(from + (r + 4) * in_stride, from + r * in_stride);
            __m256 low = _mm256_unpacklo_ps(rows[0], rows[1]), next_low = _mm256_unpacklo_ps(rows[2], rows[3]);
            __m256 high = _mm256_unpackhi_ps(rows[0], rows[1]), next_high = _mm256_unpackhi_ps(rows[2], rows[3]);
            _mm256_storeu_ps(to, _mm256_shuffle_ps(low, next_low, 0x44));
            _mm256_storeu_ps(to + out_stride, _mm256_shuffle_ps(low, next_low, 0xee));
            _mm256_storeu_ps(to + 2 * out_stride, _mm256_shuffle_ps(high, next_high, 0x44));
            _mm256_storeu_ps(to + 3 * out_stride, _mm256_shuffle_ps(high, next_high, 0xee));
        }
#elif defined __aarch64__
    /* Each step transposes a square of 4 x 4, by interleaving row r with row r + 2 twice over. */
    for (int j = 0; j < 16; j += 4)
        for (int i = 0; i < 16; i += 4) {
            vector rows[4];
            for (int r = 0; r < 4; r++) rows[r] = *(const vector *)(in + (i + r) * in_stride + j);
            float32x4x2_t even = vzipq_f32(rows[0], rows[2]), odd = vzipq_f32(rows[1], rows[3]);
            for (int half = 0; half < 2; half++) {
                word *to = out + (j + 2 * half) * out_stride + i;
                *(vector *)to = vzip1q_f32(even.val[half], odd.val[half]);
                *(vector *)(to + out_stride) = vzip2q_f32(even.val[half], odd.val[half]);
            }
        }
#else
    for (int i = 0; i < 16; i++)
        for (int j = 0; j < 16; j++) out[j * out_stride + i] = in[i * in_stride + j];
#endif
}

/* Attention pads its lengths to a LENGTH_MULTIPLE. With AMX, a matmul is made of squares of 32 x 32 sums. */
#if defined BF16 && defined __AMX_BF16__
#define AMX
enum { LENGTH_MULTIPLE = 32 };

/* Make all eight AMX tile registers 16 rows of 64 bytes.

Each thread must do this in each kernel, because oneDNN configures the registers too. */
static inline void configure_amx(void) {
    static const struct { uint8_t palette[16]; uint16_t bytes[16]; uint8_t rows[16]; } ALIGNED shapes = {
        {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

/* Compute 32 x 32 sums: c = a b or, with `add`, c += a b. The sums run over `words` words, a multiple of 16.

Each stride is from one row to the next. The next 16 words of a row of `a` begin `a_chunk_stride` further on.
Tile registers 0 to 3 hold the quarters of c, 4 and 5 the halves of a, and 6 and 7 the halves of b. */
static inline void amx_matmul_32x32(float *c, long c_stride, const word *a, long a_stride, long a_chunk_stride,
                                    const word *b, long b_stride, long words, int add) {
    /* gcc does not know that loading a tile reads memory. */
    __asm__ volatile("" : : "r"(a), "r"(b), "r"(c) : "memory");
    float *c_lower = c + 16 * c_stride;
    if (add) {
        _tile_loadd(0, c, 4 * c_stride);
        _tile_loadd(1, c + 16, 4 * c_stride);
        _tile_loadd(2, c_lower, 4 * c_stride);
        _tile_loadd(3, c_lower + 16, 4 * c_stride);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }
    for (long k = 0; k < words; k += 16, a += a_chunk_stride, b += 16 * b_stride) {
        _tile_stream_loadd(6, b, 4 * b_stride);
        _tile_loadd(4, a, 4 * a_stride);
        _tile_dpbf16ps(0, 4, 6);
        _tile_stream_loadd(7, b + 16, 4 * b_stride);
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, a + 16 * a_stride, 4 * a_stride);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, c, 4 * c_stride);
    _tile_stored(1, c + 16, 4 * c_stride);
    _tile_stored(2, c_lower, 4 * c_stride);
    _tile_stored(3, c_lower + 16, 4 * c_stride);
    __asm__ volatile("" : : : "memory");
}
#else
enum { LENGTH_MULTIPLE = 8 };
static inline void configure_amx(void) {}
#endif
