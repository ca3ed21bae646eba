/* A matmul for the few hundred tokens of a micro-batch, which takes an adapter's matmul in the same pass.

The right side is copied into panels, a block that fits the second-level cache at a time, and the left side streams
past it where it lies, or with AMX from a copy of a few rows.
Every sum runs in one order, whatever the number of threads. Not for bf16 without AVX512-BF16. */
#include "words.h"

/* A panel is WIDE vectors across, or NARROW where the result is as narrow as an adapter. Inlining compiles each apart.
Its depth is padded to a multiple of STEP words. A BLOCK of panels is in words. Counters are two cache lines APART.
Where rows lie in order, a BAND of them is packed into every panel before the next. */
#ifdef AMX
enum { TALL = 32, WIDE = 2, NARROW = 2, STEP = 16, BLOCK = 9 << 15 };
#else
enum { TALL = 6, WIDE = LANES == 16 ? 4 : 2, NARROW = 1, STEP = 1, BLOCK = 3 << 15 };
#endif
enum { WIDEST = WIDE * LANES, APART = 16, BAND = 8 };

/* left[m][depth] right[depth][n]. The left side's rows are contiguous, and the right side's rows or columns. */
typedef struct { const stored *left, *right; long depth, left_down, right_down, right_along; } Term;

/* The result is stored[m][n], float[m][n] or float[n][m]. With `add`, it is added to what is there. */
enum { STORED, FLOATS, TURNED_FLOATS };
typedef struct { void *to; long m, n, form, add; } Result;

/* Thread `me` of a `team` has a block with `room` for panels. */
typedef struct { word *block; long room, me, team, *taken; } Share;

INLINE long padded(Term term) { return round_up(term.depth / PAIR, STEP); }

/* Words `k` to `end` of one panel's depth. */
INLINE void pack_part(word *panel, long width, Term term, long first, long columns, long k, long end) {
    const stored *from = term.right + first * term.right_along;
    long down = term.right_down, begin = k;
    if (columns == width && term.right_along == 1)
        for (; k < end; k++) {
            for (int i = 0; STEP > 1 && i < 2; i++) __builtin_prefetch(from + ((k + BAND) * PAIR + i) * down, 0, 2);
            SIMD for (long j = 0; j < width; j++) panel[k * width + j] = word_of(from + k * PAIR * down + j, down);
        }
    else if (columns == width && width >= 16 && term.right_along % PAIR == 0) {
        long step = term.right_along / PAIR;
        for (long j = 0; j < width; j += 16)
            for (k = begin; k + 16 <= end; k += 16) {
                const word *corner = (const word *)from + j * step + k;
                for (int i = 16; STEP > 1 && i < 32; i++) __builtin_prefetch(corner + i * step, 0, 2);
                transpose_square(panel + k * width + j, width, corner, step);
            }
    }
    for (; k < end; k++)
        for (long j = 0; j < width; j++)
            panel[k * width + j] = j < columns ? word_of(from + k * PAIR * down + j * term.right_along, down) : 0;
}

/* The columns from `first` to `last` into panels that are `size` apart, in about the order in which they lie. */
INLINE void pack(word *block, long size, long width, Term term, long first, long last) {
    long words = term.depth / PAIR, band = term.right_along == 1 ? BAND : words;
    for (long k = 0; k < words; k += band)
        for (long j = first; j < last; j += width) {
            word *panel = block + (j - first) / width * size;
            pack_part(panel, width, term, j, least(width, last - j), k, least(k + band, words));
            if (k + band >= words) memset(panel + words * width, 0, (padded(term) - words) * width * sizeof(word));
        }
}

#ifdef AMX
/* The left side's rows as [words / 16][TALL][16], padded with zeros. */
INLINE void copy_strip(word *strip, const Term terms[2], long first, long rows) {
    for (const Term *term = terms; term < terms + 2; strip += padded(*term++) * TALL)
        for (long i = 0, words = term->depth / PAIR; i < TALL; i++) {
            const word *from = (const word *)(term->left + (first + least(i, rows - 1)) * term->left_down);
            for (long k = 0; k < words; k += 16) {
                __mmask16 real = (1 << least(words - k, 16)) - 1;
                *(vector *)(strip + k * TALL + i * 16) = _mm512_maskz_loadu_ps(real, from + k);
            }
        }
}
#endif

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

/* A tile's place in the result comes from memory while the tile is summed. */
INLINE void fetch_result(Result out, long i, long rows, long j, long columns) {
    long turned = out.form == TURNED_FLOATS, size = out.form == STORED ? sizeof(stored) : sizeof(float);
    char *to = (char *)out.to + (turned ? j * out.m + i : i * out.n + j) * size;
    for (long row = 0; row < (turned ? columns : rows); row++, to += (turned ? out.m : out.n) * size)
        for (long at = 0; at < (turned ? rows : columns) * size; at += 64) __builtin_prefetch(to + at, 1);
}

INLINE void finish(Result out, float *tile, long i, long rows, long j, long columns) {
#ifdef AMX
    float ALIGNED turned[TALL * WIDEST];
    if (out.form == TURNED_FLOATS) {
        for (long y = 0; y < 32; y += 16)
            for (long x = 0; x < 32; x += 16)
                transpose_square((word *)turned + x * 32 + y, 32, (word *)tile + y * 32 + x, 32);
        long first = j, count = columns;
        out = (Result){out.to, out.n, out.m, FLOATS, out.add};
        tile = turned, j = i, columns = rows, i = first, rows = count;
    }
#endif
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
INLINE void my_share(int wide, int fetches, Result out, const Term terms[2], Share share) {
    word *block = share.block;
    long room = share.room, me = share.me, team = share.team, *taken = share.taken;
    long width = wide * LANES, words = padded(terms[0]) + padded(terms[1]), size = words * width;
    long panels = round_up(out.n, width) / width, strips = round_up(out.m, TALL) / TALL;
    long blocks = round_up(panels, room / size) / (room / size), packed = -1;
#ifdef AMX
    /* Copying is much of the work here, so threads divide the longer side between them. */
    word ALIGNED strip[words * TALL];
    if (out.m <= out.n) blocks = least(round_up(blocks, team), panels);
    begin_squares();
#endif
    long begin = blocks * strips * (me & ~1) / team, end = blocks * strips * least((me | 1) + 1, team) / team;
    long step = me % 2 ? -1 : 1, next = me % 2 ? end - 1 : begin;
    for (; __atomic_fetch_add(taken + me / 2 * APART, 1, __ATOMIC_RELAXED) < end - begin; next += step) {
        long first = next / strips * panels / blocks, count = (next / strips + 1) * panels / blocks - first;
        for (long t = 0; t < 2 && packed != first; t++) {
            long last = least((first + count) * width, out.n);
            pack(block + t * padded(terms[0]) * width, size, width, terms[t], first * width, last);
        }
        packed = first;
        long i = next % strips * TALL, rows = least(TALL, out.m - i);
#ifdef AMX
        copy_strip(strip, terms, i, rows);
#endif
        for (long p = 0; p < count; p++) {
            long j = (first + p) * width;
            float ALIGNED tile[TALL * WIDEST];
            fetch_result(out, i, rows, j, width);
#ifdef AMX
            square(tile, WIDEST, strip, 16, 16 * TALL, block + p * size, width, words, 0);
#else
            multiply(tile, wide, fetches, terms, block + p * size, i, rows);
#endif
            /* With a constant width, the common case compiles to a few vector instructions. */
            if (j + width <= out.n) finish(out, tile, i, rows, j, width);
            else finish(out, tile, i, rows, j, out.n - j);
        }
    }
}

/* One thread's part of the sum of both terms. */
static void work(Result out, const Term terms[2], long me, long team, long *taken) {
    long panel = (padded(terms[0]) + padded(terms[1])) * WIDEST, room = panel < BLOCK ? BLOCK : panel;
    word ALIGNED block[room];  /* With a strip, it must fit the 2 MB that a thread gets under `ulimit -s unlimited`. */
    Share share = {block, room, me, team, taken};
    if (NARROW == WIDE) my_share(WIDE, 0, out, terms, share);
    else if (out.form == TURNED_FLOATS && out.n <= WIDEST / 2) my_share(NARROW, 1, out, terms, share);
    else if (out.form == TURNED_FLOATS && out.n <= 64) my_share(WIDE, 1, out, terms, share);
    else if (out.n <= WIDEST / 2) my_share(NARROW, 0, out, terms, share);
    else my_share(WIDE, 0, out, terms, share);
}

#define TERMS \
    const stored *left, const stored *right, long depth, long left_down, long right_down, long right_along, \
    const stored *low, const stored *up, long rank, long low_down, long up_down, long up_along

void matmul(long threads, long m, long n, long form, long add, void *to, TERMS) {
    const Term terms[2] = {{left, right, depth, left_down, right_down, right_along},
                           {low, up, rank, low_down, up_down, up_along}};
    long taken[threads * APART];
    memset(taken, 0, sizeof taken);
#pragma omp parallel num_threads(threads)
    work((Result){to, m, n, form, add}, terms, omp_get_thread_num(), omp_get_num_threads(), taken);
}

/* The rows up to `ends[g]` are multiplied by right sides of their own, each `next` after the last. */
void grouped_matmul(long threads, long groups, const int32_t *ends, long n, stored *to, TERMS, long next,
                    long up_next) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long g = 0; g < groups; g++) {
        long first = g ? ends[g - 1] : 0, taken = 0;
        const Term terms[2] = {{left + first * left_down, right + g * next, depth, left_down, right_down, right_along},
                               {low + first * low_down, up + g * up_next, rank, low_down, up_down, up_along}};
        work((Result){to + first * n, ends[g] - first, n, STORED, 0}, terms, 0, 1, &taken);
    }
}

/* to[g] += left[m][those up to ends[g]] right[those][n], at most `part` of them at a time. Each end is even. */
void grouped_gradient(long threads, long groups, const int32_t *ends, long part, long m, long n, long form, float *to,
                      const stored *left, long left_down, const stored *right) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long g = 0; g < groups; g++)
        for (long first = g ? ends[g - 1] : 0; first < ends[g]; first += part) {
            const Term terms[2] = {{left + first, right + first * n, least(part, ends[g] - first), left_down, n, 1}};
            work((Result){to + g * m * n, m, n, form, 1}, terms, 0, 1, &(long){0});
        }
}

/* out[columns][rows] from in[rows][columns], for at least 32 rows, an even number, and a multiple of 16 columns. */
void transpose(long threads, long rows, long columns, const stored *in, word *out) {
    long band = 64 * PAIR;
    PARALLEL for (long first = 0; first < rows; first += band)
        for (long j = 0; j < columns; j += 16)
            for (long next = first; next < least(first + band, rows); next += 16 * PAIR) {
                long i = least(next, rows - 16 * PAIR);
                word ALIGNED square[256];
                for (long k = 0; k < 16; k++) {
                    const stored *from = in + (i + k * PAIR) * columns + j;
                    for (int n = 0; n < PAIR; n++) __builtin_prefetch(from + n * columns + 64, 0, 2);
                    __builtin_prefetch(out + ((j + 16 + k) * rows + i) / PAIR, 1);
                    SIMD for (long n = 0; n < 16; n++) square[16 * k + n] = word_of(from + n, columns);
                }
                transpose_square(out + (j * rows + i) / PAIR, rows / PAIR, square, 16);
            }
}
