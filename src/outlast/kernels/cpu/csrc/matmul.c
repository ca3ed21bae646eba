/* A matmul for the few hundred tokens of a micro-batch, which can add a LoRA adapter's matmul in the same pass.

The result is computed in tiles. A "strip" is the rows of the left side that one tile needs, and a "panel" is the
columns of the right side that it needs. The right side is copied ("packed") into panels, one "block" of panels at a
time, which fits the second-level cache. The strips then stream past the block from where they lie, or with AMX from a
copy. Every sum runs in one order, whatever the number of threads. In bf16 this needs two numbers in a word. */
#include "vectors.h"

/* TILE_ROWS        The rows of a tile, and so of a strip.
   WIDE, NARROW     The vectors across a panel. NARROW is for a result that is as narrow as an adapter.
   DEPTH_MULTIPLE   A panel's depth is padded to a multiple of this many words.
   BLOCK_WORDS      The size of a block of panels.
   TILE_COLUMNS     The columns of a WIDE tile, and the stride of every tile.
   COUNTER_STRIDE   Counters that threads share are two cache lines apart.
   BAND_ROWS        Where the right side's rows are contiguous, this many go into every panel before the next do. */
#ifdef AMX
enum { TILE_ROWS = 32, WIDE = 2, NARROW = 2, DEPTH_MULTIPLE = 16, BLOCK_WORDS = 9 << 15 };
#else
enum { TILE_ROWS = 6, WIDE = REGISTERS / 8, NARROW = 1, DEPTH_MULTIPLE = 1, BLOCK_WORDS = 3 << 15 };
#endif
enum { TILE_COLUMNS = WIDE * LANES, COUNTER_STRIDE = 16, BAND_ROWS = 8 };

/* The product left[m][depth] right[depth][n]. The left side's rows are contiguous, and the right side's rows or its
columns. A matmul is the sum of two terms, of which the second, the adapter's, may have a depth of 0. */
typedef struct {
    const stored *left, *right;
    long depth, left_row_stride, right_row_stride, right_column_stride;
} Term;

/* The result's `layout` is stored[m][n], float[m][n] or float[n][m]. With `add`, it is added to what `data` holds. */
enum { STORED, FLOATS, TRANSPOSED_FLOATS };
typedef struct { void *data; long m, n, layout, add; } Result;

/* One of `thread_count` threads, with its own block of panels. `claimed` counts the tasks that threads have taken. */
typedef struct { word *block; long block_words, thread, thread_count, *claimed; } Worker;

INLINE long padded_words(Term term) { return round_up(term.depth / PER_WORD, DEPTH_MULTIPLE); }

/* Fill words `k` to `end` of the depth of one panel, from `columns` columns of the right side, and pad with zeros. */
INLINE void pack_panel(word *panel, long width, Term term, long first_column, long columns, long k, long end) {
    const stored *from = term.right + first_column * term.right_column_stride;
    long stride = term.right_row_stride;
    long begin = k;
    if (columns == width && term.right_column_stride == 1) {
        /* The right side's rows are contiguous, like the panel's. */
        for (; k < end; k++) {
            for (int i = 0; DEPTH_MULTIPLE > 1 && i < 2; i++)
                __builtin_prefetch(from + ((k + BAND_ROWS) * PER_WORD + i) * stride, 0, 2);
            SIMD for (long j = 0; j < width; j++)
                panel[k * width + j] = word_at(from + k * PER_WORD * stride + j, stride);
        }
    } else if (columns == width && width >= 16 && term.right_column_stride % PER_WORD == 0) {
        /* Its columns are contiguous, so it is transposed in squares. */
        long column_words = term.right_column_stride / PER_WORD;
        for (long j = 0; j < width; j += 16)
            for (k = begin; k + 16 <= end; k += 16) {
                const word *corner = (const word *)from + j * column_words + k;
                for (int i = 16; DEPTH_MULTIPLE > 1 && i < 32; i++) __builtin_prefetch(corner + i * column_words, 0, 2);
                transpose_16x16(panel + k * width + j, width, corner, column_words);
            }
    }
    /* Whatever neither fast way has covered is copied one word at a time. */
    for (; k < end; k++)
        for (long j = 0; j < width; j++)
            panel[k * width + j] =
                j < columns ? word_at(from + k * PER_WORD * stride + j * term.right_column_stride, stride) : 0;
}

/* Pack the right side's columns from `first` up to `last` into panels, reading memory about in its own order. */
INLINE void pack_block(word *block, long panel_words, long width, Term term, long first, long last) {
    long words = term.depth / PER_WORD;
    long band = term.right_column_stride == 1 ? BAND_ROWS : words;
    for (long k = 0; k < words; k += band)
        for (long j = first; j < last; j += width) {
            word *panel = block + (j - first) / width * panel_words;
            pack_panel(panel, width, term, j, min(width, last - j), k, min(k + band, words));
            if (k + band >= words)
                memset(panel + words * width, 0, (padded_words(term) - words) * width * sizeof(word));
        }
}

#ifdef AMX
/* Copy `rows` rows of both terms' left sides as [words / 16][TILE_ROWS][16], with the depth padded by zeros. */
INLINE void copy_strip(word *strip, const Term terms[2], long first_row, long rows) {
    for (const Term *term = terms; term < terms + 2; strip += padded_words(*term++) * TILE_ROWS)
        for (long i = 0, words = term->depth / PER_WORD; i < TILE_ROWS; i++) {
            const word *from = (const word *)(term->left + (first_row + min(i, rows - 1)) * term->left_row_stride);
            for (long k = 0; k < words; k += 16) {
                __mmask16 within_depth = (1 << min(words - k, 16)) - 1;
                *(vector *)(strip + k * TILE_ROWS + i * 16) = _mm512_maskz_loadu_ps(within_depth, from + k);
            }
        }
}
#endif

/* Compute one tile: the strip from `first_row` times one panel, which is `vectors` across. A short strip repeats its
last row. With `prefetches`, the left side is a weight that comes from main memory, so its next strip is prefetched. */
INLINE void compute_tile(float *tile, int vectors, int prefetches, const Term terms[2], const word *panel,
                         long first_row, long rows) {
    vector sums[TILE_ROWS][WIDE] = {0};
    const vector *right = (const vector *)panel;
    for (const Term *term = terms; term < terms + 2 && term->depth; term++) {
        const word *left[TILE_ROWS];
        for (int i = 0; i < TILE_ROWS; i++)
            left[i] = (const word *)(term->left + (first_row + min(i, rows - 1)) * term->left_row_stride);
#pragma GCC unroll 4
        for (long k = 0, words = term->depth / PER_WORD; k < words; k++, right += vectors) {
            if (prefetches) __builtin_prefetch(left[TILE_ROWS - 1] + words + k * TILE_ROWS, 0, 2);
            for (int i = 0; i < TILE_ROWS; i++)
                for (int j = 0; j < vectors; j++) sums[i][j] = multiply_add(sums[i][j], left[i][k], right[j]);
        }
    }
    for (int i = 0; i < TILE_ROWS; i++)
        for (int j = 0; j < WIDE; j++) ((vector *)tile)[i * WIDE + j] = sums[i][j];
}

/* Prefetch the part of the result at row i and column j, so that it arrives while its tile is being computed. */
INLINE void prefetch_result(Result out, long i, long rows, long j, long columns) {
    long transposed = out.layout == TRANSPOSED_FLOATS;
    long itemsize = out.layout == STORED ? sizeof(stored) : sizeof(float);
    char *to = (char *)out.data + (transposed ? j * out.m + i : i * out.n + j) * itemsize;
    for (long row = 0; row < (transposed ? columns : rows); row++, to += (transposed ? out.m : out.n) * itemsize)
        for (long byte = 0; byte < (transposed ? rows : columns) * itemsize; byte += 64)
            __builtin_prefetch(to + byte, 1);
}

/* Write or add a finished tile to the result at row i and column j, in the result's layout. */
INLINE void store_tile(Result out, float *tile, long i, long rows, long j, long columns) {
#ifdef AMX
    /* AMX's tiles are square, so the tile is transposed here and then stored like any other. */
    float ALIGNED transposed[TILE_ROWS * TILE_COLUMNS];
    if (out.layout == TRANSPOSED_FLOATS) {
        for (long y = 0; y < 32; y += 16)
            for (long x = 0; x < 32; x += 16)
                transpose_16x16((word *)transposed + x * 32 + y, 32, (word *)tile + y * 32 + x, 32);
        long old_j = j;
        long old_columns = columns;
        out = (Result){out.data, out.n, out.m, FLOATS, out.add};
        tile = transposed;
        j = i;
        columns = rows;
        i = old_j;
        rows = old_columns;
    }
#endif
    for (long row = i; row < i + rows; row++, tile += TILE_COLUMNS) {
        if (out.layout == STORED) {
            word ALIGNED space[TILE_COLUMNS];
            stored *to = (stored *)out.data + row * out.n + j;
            if (out.add) SIMD for (long c = 0; c < columns; c++) tile[c] += load(to[c]);
            memcpy(to, words_along_rows(space, tile, TILE_COLUMNS), columns * sizeof(stored));
        } else if (out.layout == FLOATS) {
            float *to = (float *)out.data + row * out.n + j;
            SIMD for (long c = 0; c < columns; c++) to[c] = out.add ? to[c] + tile[c] : tile[c];
        } else {
            float *to = (float *)out.data + j * out.m + row;
            for (long c = 0; c < columns; c++, to += out.m) *to = out.add ? *to + tile[c] : tile[c];
        }
    }
}

/* Run one thread's tasks. A task is one strip times one block of panels, and tasks are numbered block by block.

Each pair of threads takes an equal run of tasks, so that few blocks are packed twice. The two work towards each other
from the ends of the run and count what they have claimed, so neither waits when the other wakes late or shares its
core. This is inlined for each constant `vectors` and `prefetches`, so that each case is compiled separately. */
INLINE void run_tasks(int vectors, int prefetches, Result out, const Term terms[2], Worker worker) {
    word *block = worker.block;
    long block_words = worker.block_words;
    long thread = worker.thread;
    long thread_count = worker.thread_count;
    long *claimed = worker.claimed;
    long width = vectors * LANES;
    long words = padded_words(terms[0]) + padded_words(terms[1]);
    long panel_words = words * width;
    long panels = round_up(out.n, width) / width;
    long strips = round_up(out.m, TILE_ROWS) / TILE_ROWS;
    long blocks = round_up(panels, block_words / panel_words) / (block_words / panel_words);
    long packed_panel = -1; /* The first panel of the block that is packed now. */
#ifdef AMX
    /* Copying is much of the work here, so the threads divide the longer side between them. */
    word ALIGNED strip[words * TILE_ROWS];
    if (out.m <= out.n) blocks = min(round_up(blocks, thread_count), panels);
    configure_amx();
#endif
    long begin = blocks * strips * (thread & ~1) / thread_count;
    long end = blocks * strips * min((thread | 1) + 1, thread_count) / thread_count;
    long direction = thread % 2 ? -1 : 1;
    long task = thread % 2 ? end - 1 : begin;
    for (; __atomic_fetch_add(claimed + thread / 2 * COUNTER_STRIDE, 1, __ATOMIC_RELAXED) < end - begin;
         task += direction) {
        long first_panel = task / strips * panels / blocks;
        long panel_count = (task / strips + 1) * panels / blocks - first_panel;
        for (long t = 0; t < 2 && packed_panel != first_panel; t++) {
            long last_column = min((first_panel + panel_count) * width, out.n);
            pack_block(block + t * padded_words(terms[0]) * width, panel_words, width, terms[t], first_panel * width,
                       last_column);
        }
        packed_panel = first_panel;
        long i = task % strips * TILE_ROWS;
        long rows = min(TILE_ROWS, out.m - i);
#ifdef AMX
        copy_strip(strip, terms, i, rows);
#endif
        for (long p = 0; p < panel_count; p++) {
            long j = (first_panel + p) * width;
            float ALIGNED tile[TILE_ROWS * TILE_COLUMNS];
            prefetch_result(out, i, rows, j, width);
#ifdef AMX
            amx_matmul_32x32(tile, TILE_COLUMNS, strip, 16, 16 * TILE_ROWS, block + p * panel_words, width, words, 0);
#else
            compute_tile(tile, vectors, prefetches, terms, block + p * panel_words, i, rows);
#endif
            /* With a constant width, the common case compiles to a few vector instructions. */
            if (j + width <= out.n) store_tile(out, tile, i, rows, j, width);
            else store_tile(out, tile, i, rows, j, out.n - j);
        }
    }
}

/* Compute one thread's share of the sum of both terms, with the width of panel that suits the result. */
static void matmul_share(Result out, const Term terms[2], long thread, long thread_count, long *claimed) {
    long panel_words = (padded_words(terms[0]) + padded_words(terms[1])) * TILE_COLUMNS;
    long block_words = panel_words < BLOCK_WORDS ? BLOCK_WORDS : panel_words;
    /* With a strip, the block must fit the 2 MB of stack that a thread gets under `ulimit -s unlimited`. */
    word ALIGNED block[block_words];
    Worker worker = {block, block_words, thread, thread_count, claimed};
    if (NARROW == WIDE) run_tasks(WIDE, 0, out, terms, worker);
    else if (out.layout == TRANSPOSED_FLOATS && out.n <= TILE_COLUMNS / 2) run_tasks(NARROW, 1, out, terms, worker);
    else if (out.layout == TRANSPOSED_FLOATS && out.n <= 64) run_tasks(WIDE, 1, out, terms, worker);
    else if (out.n <= TILE_COLUMNS / 2) run_tasks(NARROW, 0, out, terms, worker);
    else run_tasks(WIDE, 0, out, terms, worker);
}

/* The fields of two Terms, as parameters. The second is an adapter's. */
#define TWO_TERMS \
    const stored *left, const stored *right, long depth, long left_row_stride, long right_row_stride, \
    long right_column_stride, const stored *left2, const stored *right2, long depth2, long left2_row_stride, \
    long right2_row_stride, long right2_column_stride

/* Compute out[m][n] = left right + left2 right2 or, with `add`, add that to `out`. */
void matmul(long threads, long m, long n, long layout, long add, void *out, TWO_TERMS) {
    const Term terms[2] = {{left, right, depth, left_row_stride, right_row_stride, right_column_stride},
                           {left2, right2, depth2, left2_row_stride, right2_row_stride, right2_column_stride}};
    long claimed[threads * COUNTER_STRIDE];
    memset(claimed, 0, sizeof claimed);
#pragma omp parallel num_threads(threads)
    matmul_share((Result){out, m, n, layout, add}, terms, omp_get_thread_num(), omp_get_num_threads(), claimed);
}

/* Do a matmul for each group of rows, as for the experts of a mixture. Group g has the rows up to `ends[g]`, and right
sides of its own, which lie one group stride after those of the group before. */
void grouped_matmul(long threads, long groups, const int32_t *ends, long n, stored *out, TWO_TERMS,
                    long right_group_stride, long right2_group_stride) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long g = 0; g < groups; g++) {
        long first = g ? ends[g - 1] : 0;
        long claimed = 0;
        const Term terms[2] = {{left + first * left_row_stride, right + g * right_group_stride, depth, left_row_stride,
                                right_row_stride, right_column_stride},
                               {left2 + first * left2_row_stride, right2 + g * right2_group_stride, depth2,
                                left2_row_stride, right2_row_stride, right2_column_stride}};
        matmul_share((Result){out + first * n, ends[g] - first, n, STORED, 0}, terms, 0, 1, &claimed);
    }
}

/* For each group g of tokens, add left[m][its tokens] right[its tokens][n] to out[g], `depth_chunk` tokens at a time.

Group g has the tokens up to `ends[g]`, which must be even. */
void grouped_gradient(long threads, long groups, const int32_t *ends, long depth_chunk, long m, long n, long layout,
                      float *out, const stored *left, long left_row_stride, const stored *right) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long g = 0; g < groups; g++)
        for (long first = g ? ends[g - 1] : 0; first < ends[g]; first += depth_chunk) {
            const Term terms[2] = {
                {left + first, right + first * n, min(depth_chunk, ends[g] - first), left_row_stride, n, 1}};
            matmul_share((Result){out + g * m * n, m, n, layout, 1}, terms, 0, 1, &(long){0});
        }
}

/* Transpose in[rows][columns] into `out`. The rows must be even and at least 32, and the columns a multiple of 16. */
void transpose(long threads, long rows, long columns, const stored *in, word *out) {
    long band = 64 * PER_WORD;
    PARALLEL for (long first = 0; first < rows; first += band)
        for (long j = 0; j < columns; j += 16)
            for (long next = first; next < min(first + band, rows); next += 16 * PER_WORD) {
                /* The last square is moved up to end with the matrix, and so overlaps the one before it. */
                long i = min(next, rows - 16 * PER_WORD);
                word ALIGNED square[256];
                for (long k = 0; k < 16; k++) {
                    const stored *from = in + (i + k * PER_WORD) * columns + j;
                    for (int n = 0; n < PER_WORD; n++) __builtin_prefetch(from + n * columns + 64, 0, 2);
                    __builtin_prefetch(out + ((j + 16 + k) * rows + i) / PER_WORD, 1);
                    SIMD for (long n = 0; n < 16; n++) square[16 * k + n] = word_at(from + n, columns);
                }
                transpose_16x16(out + (j * rows + i) / PER_WORD, rows / PER_WORD, square, 16);
            }
}
