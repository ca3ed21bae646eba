/* A matmul for the few hundred tokens of a micro-batch, which takes an adapter's matmul in the same pass.

The right side is copied into panels, a block that fits the second-level cache at a time, and the left side streams
past it where it lies. Every sum runs in one order, whatever the number of threads. Not for bf16 without AVX512-BF16. */
#include "words.h"

/* A panel is WIDE vectors across, or one where the result is as narrow as an adapter. Inlining compiles each apart. */
enum { TALL = 6, WIDE = LANES == 16 ? 4 : 2, WIDEST = WIDE * LANES };
/* The words in a block of panels, and the counters in two cache lines. */
enum { BLOCK = 3 << 15, APART = 16 };
#define INLINE static inline __attribute__((always_inline))

/* left[m][depth] right[depth][n]. The left side's rows are contiguous, and the right side's rows or columns. */
typedef struct { const stored *left, *right; long depth, left_down, right_down, right_along; } Term;

/* The result is stored[m][n], float[m][n] or float[n][m]. With `add`, it is added to what is there. */
enum { STORED, FLOATS, TURNED_FLOATS };
typedef struct { void *to; long m, n, form, add; } Result;

INLINE void pack(word *panel, long width, Term term, long first, long columns) {
    const stored *from = term.right + first * term.right_along;
    long words = term.depth / PAIR, down = term.right_down, k = 0;
    if (columns == width && term.right_along == 1)
        for (; k < words; k++) {
            SIMD for (long j = 0; j < width; j++) panel[k * width + j] = word_of(from + k * PAIR * down + j, down);
        }
    else if (columns == width && width >= 16 && term.right_along % PAIR == 0) {
        long step = term.right_along / PAIR;
        for (long j = 0; j < width; j += 16)
            for (k = 0; k + 16 <= words; k += 16)
                transpose_square(panel + k * width + j, width, (const word *)from + j * step + k, step);
    }
    for (; k < words; k++)
        for (long j = 0; j < width; j++)
            panel[k * width + j] = j < columns ? word_of(from + k * PAIR * down + j * term.right_along, down) : 0;
}

/* With `fetches`, the left side is a weight that comes from main memory, and its next rows are asked for meanwhile. */
INLINE void multiply(float *tile, int wide, int fetches, const Term terms[2], const word *panel, long first,
                     long rows) {
    vector sums[TALL][WIDE] = {0};
    const vector *right = (const vector *)panel;
    for (const Term *term = terms; term < terms + 2 && term->depth; term++) {
        const word *left[TALL];
        for (int i = 0; i < TALL; i++)
            left[i] = (const word *)(term->left + (first + least(i, rows - 1)) * term->left_down);
#pragma GCC unroll 4
        for (long k = 0, words = term->depth / PAIR; k < words; k++, right += wide) {
            if (fetches) __builtin_prefetch(left[TALL - 1] + words + k * TALL, 0, 2);
            for (int i = 0; i < TALL; i++)
                for (int j = 0; j < wide; j++) sums[i][j] = multiply_add(sums[i][j], left[i][k], right[j]);
        }
    }
    for (int i = 0; i < TALL; i++)
        for (int j = 0; j < WIDE; j++) ((vector *)tile)[i * WIDE + j] = sums[i][j];
}

INLINE void finish(Result out, float *tile, long i, long rows, long j, long columns) {
    for (long row = i; row < i + rows; row++, tile += WIDEST) {
        if (out.form == STORED) {
            word ALIGNED space[WIDEST];
            stored *to = (stored *)out.to + row * out.n + j;
            if (out.add) SIMD for (long at = 0; at < columns; at++) tile[at] += load(to[at]);
            memcpy(to, pair_along(space, tile, WIDEST), columns * sizeof(stored));
        } else if (out.form == FLOATS) {
            float *to = (float *)out.to + row * out.n + j;
            SIMD for (long at = 0; at < columns; at++) to[at] = out.add ? to[at] + tile[at] : tile[at];
        } else {
            float *to = (float *)out.to + j * out.m + row;
            for (long at = 0; at < columns; at++, to += out.m) *to = out.add ? *to + tile[at] : tile[at];
        }
    }
}

/* Each pair of threads takes an equal run of strips, so that few blocks are packed twice. The two work towards each
other from its ends, and count what is `taken`, so neither waits when the other wakes late or shares its core. */
INLINE void my_share(int wide, int fetches, Result out, const Term terms[2], word *block, long room, long *taken) {
    long width = wide * LANES, size = (terms[0].depth + terms[1].depth) / PAIR * width;
    long panels = round_up(out.n, width) / width, strips = round_up(out.m, TALL) / TALL;
    long blocks = round_up(panels, room / size) / (room / size), packed = -1;
    long me = omp_get_thread_num(), team = omp_get_num_threads();
    long begin = blocks * strips * (me & ~1) / team, end = blocks * strips * least((me | 1) + 1, team) / team;
    long step = me % 2 ? -1 : 1, next = me % 2 ? end - 1 : begin;
    for (; __atomic_fetch_add(taken + me / 2 * APART, 1, __ATOMIC_RELAXED) < end - begin; next += step) {
        long first = next / strips * panels / blocks, count = (next / strips + 1) * panels / blocks - first;
        for (long p = 0; p < count && packed != first; p++) {
            long j = (first + p) * width, columns = least(width, out.n - j);
            pack(block + p * size, width, terms[0], j, columns);
            if (terms[1].depth) pack(block + p * size + terms[0].depth / PAIR * width, width, terms[1], j, columns);
        }
        packed = first;
        for (long p = 0; p < count; p++) {
            long i = next % strips * TALL, j = (first + p) * width, rows = least(TALL, out.m - i);
            float ALIGNED tile[TALL * WIDEST];
            for (long row = i; row < i + rows && out.form == STORED; row++)
                for (long at = 0; at < width; at += 64 / sizeof(stored))
                    __builtin_prefetch((stored *)out.to + row * out.n + j + at, 1);
            multiply(tile, wide, fetches, terms, block + p * size, i, rows);
            /* With a constant width, the common case compiles to a few vector instructions. */
            if (j + width <= out.n) finish(out, tile, i, rows, j, width);
            else finish(out, tile, i, rows, j, out.n - j);
        }
    }
}

/* The sum of both terms. */
void matmul(long threads, long m, long n, long form, long add, void *to,
             const stored *left, const stored *right, long depth, long left_down, long right_down, long right_along,
             const stored *low, const stored *up, long rank, long low_down, long up_down, long up_along) {
    const Term terms[2] = {{left, right, depth, left_down, right_down, right_along},
                           {low, up, rank, low_down, up_down, up_along}};
    long room = (depth + rank) / PAIR * WIDEST < BLOCK ? BLOCK : (depth + rank) / PAIR * WIDEST, taken[threads * APART];
    memset(taken, 0, sizeof taken);
#pragma omp parallel num_threads(threads)
    {
        Result out = {to, m, n, form, add};
        word ALIGNED block[room];
        if (form == TURNED_FLOATS && n <= WIDEST / 2) my_share(1, 1, out, terms, block, room, taken);
        else if (form == TURNED_FLOATS && n <= 64) my_share(WIDE, 1, out, terms, block, room, taken);
        else if (n <= WIDEST / 2) my_share(1, 0, out, terms, block, room, taken);
        else my_share(WIDE, 0, out, terms, block, room, taken);
    }
}

/* out[columns][rows] from in[rows][columns], for at least 32 rows, an even number, and a multiple of 16 columns. */
void transpose(long threads, long rows, long columns, const stored *in, word *out) {
    PARALLEL for (long first = 0; first < columns; first += 128)
        for (long next = 0; next < rows; next += 16 * PAIR)
            for (long j = first, i = least(next, rows - 16 * PAIR); j < least(first + 128, columns); j += 16) {
                word ALIGNED square[256];
                for (long k = 0; k < 16; k++) {
                    const stored *from = in + (i + k * PAIR) * columns + j;
                    SIMD for (long n = 0; n < 16; n++) square[16 * k + n] = word_of(from + n, columns);
                }
                transpose_square(out + (j * rows + i) / PAIR, rows / PAIR, square, 16);
            }
}
