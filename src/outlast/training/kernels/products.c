/* A matrix product for the few hundred tokens of a micro-batch, which takes an adapter's product in the same pass.

The right side is copied into panels, a block that fits the second-level cache at a time, and the left side streams
past it where it lies. Every sum runs in one order, whatever the number of threads. Not for bf16 without AVX512-BF16. */
#include "words.h"

enum { TALL = 6, WIDE = LANES == 16 ? 4 : 2, PANEL = WIDE * LANES };

/* left[m][depth] right[depth][n]. The left side's rows are contiguous, and the right side's rows or columns. */
typedef struct { const stored *left, *right; long depth, left_down, right_down, right_along; } Term;

static void pack(word *panel, Term term, long first, long columns) {
    const stored *from = term.right + first * term.right_along;
    long words = term.depth / PAIR, down = term.right_down, k = 0;
    if (columns == PANEL && term.right_along == 1)
        for (; k < words; k++) {
            SIMD for (long j = 0; j < PANEL; j++) panel[k * PANEL + j] = word_of(from + k * PAIR * down + j, down);
        }
    else if (columns == PANEL && term.right_along % PAIR == 0) {
        long step = term.right_along / PAIR;
        for (long j = 0; j < PANEL; j += 16)
            for (k = 0; k + 16 <= words; k += 16)
                transpose_square(panel + k * PANEL + j, PANEL, (const word *)from + j * step + k, step);
    }
    for (; k < words; k++)
        for (long j = 0; j < PANEL; j++)
            panel[k * PANEL + j] = j < columns ? word_of(from + k * PAIR * down + j * term.right_along, down) : 0;
}

static inline void multiply(float *tile, const Term terms[2], const word *panel, long first, long rows) {
    vector sums[TALL][WIDE] = {0};
    const vector *right = (const vector *)panel;
    for (const Term *term = terms; term < terms + 2 && term->depth; term++) {
        const word *left[TALL];
        for (int i = 0; i < TALL; i++)
            left[i] = (const word *)(term->left + (first + least(i, rows - 1)) * term->left_down);
#pragma GCC unroll 4
        for (long k = 0, words = term->depth / PAIR; k < words; k++, right += WIDE)
            for (int i = 0; i < TALL; i++)
                for (int j = 0; j < WIDE; j++) sums[i][j] = multiply_add(sums[i][j], left[i][k], right[j]);
    }
    for (int i = 0; i < TALL; i++)
        for (int j = 0; j < WIDE; j++) ((vector *)tile)[i * WIDE + j] = sums[i][j];
}

static inline void finish(stored *out, float *sums, long columns, long add) {
    word ALIGNED space[PANEL];
    if (add) SIMD for (long j = 0; j < columns; j++) sums[j] += load(out[j]);
    memcpy(out, pair_along(space, sums, PANEL), columns * sizeof(stored));
}

/* out[m][n] = the sum of both terms, or with `add`, that plus out. `scratch` has `room` words for each thread. */
void product(long threads, long m, long n, long add, stored *out, word *scratch, long room,
             const stored *left, const stored *right, long depth, long left_down, long right_down, long right_along,
             const stored *low, const stored *up, long rank, long low_down, long up_down, long up_along) {
    const Term terms[2] = {{left, right, depth, left_down, right_down, right_along},
                           {low, up, rank, low_down, up_down, up_along}};
    long size = (depth + rank) / PAIR * PANEL, panels = round_up(n, PANEL) / PANEL, strips = round_up(m, TALL) / TALL;
#pragma omp parallel num_threads(threads)
    {
        /* Each thread takes an equal run of tiles, so that few blocks are packed twice. */
        long me = omp_get_thread_num(), team = omp_get_num_threads();
        long begin = panels * strips * me / team, end = panels * strips * (me + 1) / team;
        word *block = scratch + me * room;
        for (long first = 0; first < panels; first += room / size) {
            long count = least(room / size, panels - first), before = first * strips;
            long strip = begin > before ? (begin - before + count - 1) / count : 0;
            long last = least(strips, (end - before + count - 1) / count);
            for (long p = 0; p < count && strip < last; p++) {
                long j = (first + p) * PANEL;
                pack(block + p * size, terms[0], j, least(PANEL, n - j));
                if (rank) pack(block + p * size + depth / PAIR * PANEL, terms[1], j, least(PANEL, n - j));
            }
            for (; strip < last; strip++)
                for (long p = 0; p < count; p++) {
                    long i = strip * TALL, j = (first + p) * PANEL, rows = least(TALL, m - i);
                    float ALIGNED tile[TALL * PANEL];
                    for (long row = i; row < i + rows; row++)
                        for (long at = 0; at < PANEL; at += 64 / sizeof(stored))
                            __builtin_prefetch(out + row * n + j + at, 1);
                    multiply(tile, terms, block + p * size, i, rows);
                    for (long row = 0; row < rows; row++) {
                        /* With a constant width, the common case compiles to a few vector instructions. */
                        if (j + PANEL <= n) finish(out + (i + row) * n + j, tile + row * PANEL, PANEL, add);
                        else finish(out + (i + row) * n + j, tile + row * PANEL, n - j, add);
                    }
                }
        }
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
