/* Causal attention within each row of a pack, with rotary positions applied on the way in.

Scores are made a tile at a time and never kept, as in FlashAttention, and tiles above the diagonal or outside the
window are skipped. A tile is [keys][QUERIES], so the softmax runs down its columns with no sum across a vector. Each
output is written by one task, so the result does not depend on which thread takes it. */
#include "words.h"

enum { QUERIES = 32, KEYS = 64, ROWS = LANES == 16 ? 8 : 4 };

/* c[m][n] = a b, or with `add`, c += a b. Word (i, k) of a is at i * a_down + k * a_along; b is [depth / PAIR][n]. */
static void matmul(float *c, long m, long n, long depth, const word *a, long a_down, long a_along, const word *b,
                    int add) {
#ifdef AMX
    word ALIGNED turned[QUERIES * KEYS / PAIR];
    if (a_along != 1) {
        for (long k = 0; k < depth / PAIR; k += 16)
            for (long i = 0; i < QUERIES; i += 16)
                transpose_square(turned + i * KEYS / PAIR + k, KEYS / PAIR, a + k * a_along + i, a_along);
        a = turned, a_down = KEYS / PAIR;
    }
    for (long j = 0; j < n; j += 32)
        for (long i = 0; i < m; i += 32)
            square(c + i * n + j, n, a + i * a_down, a_down, 16, b + j, n, depth / PAIR, add);
#else
    for (long j = 0; j < n; j += 2 * LANES)
        for (long i = 0; i < m; i += ROWS) {
            vector left[ROWS], right[ROWS];
            for (int r = 0; r < ROWS; r++) {
                vector *old = (vector *)(c + (i + r) * n + j);
                left[r] = add ? old[0] : (vector){0}, right[r] = add ? old[1] : (vector){0};
            }
            for (long k = 0; k < depth / PAIR; k++) {
                const vector *from = (const vector *)(b + k * n + j);
                for (int r = 0; r < ROWS; r++) {
                    word factor = a[(i + r) * a_down + k * a_along];
                    left[r] = multiply_add(left[r], factor, from[0]);
                    right[r] = multiply_add(right[r], factor, from[1]);
                }
            }
            for (int r = 0; r < ROWS; r++) {
                vector *new = (vector *)(c + (i + r) * n + j);
                new[0] = left[r], new[1] = right[r];
            }
        }
#endif
}

/* One row of the pack. Its token n is at `slots[n]` in the tensors, and the first `borrowed` are another row's, which
answers their queries. Tiles are `wide`: the head's `width`, padded with zeros. */
typedef struct {
    const int64_t *slots;
    long length, borrowed, width, wide, window, rotary;
    const float *cos, *sin;
} Row;

static inline long first_key(Row row, long query) {
    return query < row.window ? 0 : (query - row.window + 1) / GRAIN * GRAIN;
}

static inline void rotate(float *x, Row row, long token, float direction) {
    const float *cos = row.cos + token * row.rotary, *sin = row.sin + token * row.rotary;
    long half = row.rotary / 2;
    SIMD for (long i = 0; i < half; i++) {
        float low = x[i], high = x[half + i], turn = sin[i] * direction;
        x[i] = low * cos[i] - high * turn, x[half + i] = high * cos[i] + low * turn;
    }
}

/* Copies `count` tokens of one head out of [tokens][heads][width]. Past the row's end they are zero. */
static void gather(float *tile, Row row, long first, long count, const stored *from, long heads, long head,
                   int turned) {
    for (long at = first; at < first + count; at++, tile += row.wide) {
        long width = at < row.length ? row.width : 0, token = width ? row.slots[at] : 0;
        SIMD for (long i = 0; i < width; i++) tile[i] = load(from[(token * heads + head) * row.width + i]);
        for (long i = width; i < row.wide; i++) tile[i] = 0;
        if (turned && width) rotate(tile, row, token, 1);
    }
}

/* The reverse of `gather`, but token n goes to `places[n]`. */
static void scatter(float *tile, Row row, long first, long count, const int64_t *places, stored *to, long heads,
                    long head, int turned) {
    for (long at = first; at < least(first + count, row.length); at++, tile += row.wide) {
        long token = places[at];
        if (turned) rotate(tile, row, row.slots[at], -1);
        SIMD for (long i = 0; i < row.width; i++) to[(token * heads + head) * row.width + i] = store(tile[i]);
    }
}

static void transpose(word *out, const float *tile, long wide) {
    word ALIGNED space[QUERIES * wide];
    const word *words = pair_along(space, tile, QUERIES * wide);
    for (long k = 0; k < wide / PAIR; k += 16)
        for (long i = 0; i < QUERIES; i += 16)
            transpose_square(out + k * QUERIES + i, QUERIES, words + i * wide / PAIR + k, wide / PAIR);
}

/* The tile of scores from key `j` and query `i`, with -inf where the query may not look. */
static void score(float *tile, Row row, const word *keys, long j, long count, const word *queries, long i) {
    matmul(tile, count, QUERIES, row.wide, keys + j * row.wide / PAIR, row.wide / PAIR, 1, queries, 0);
    for (long key = j; key < j + count; key++, tile += QUERIES) {
        int from = key - i, to = least(key - i + row.window, QUERIES);
        if (from <= 0 && to == QUERIES) continue;
        SIMD for (int n = 0; n < QUERIES; n++) tile[n] = n < from || n >= to ? -INFINITY : tile[n];
    }
}

#define ATTENTION_INPUTS \
    long threads, long rows, long heads, long key_heads, long width, long rotary, long window, long room, float scale, \
    const int64_t *starts, const int64_t *borrowed, const int64_t *slots, const float *cos, const float *sin, \
    const stored *q, const stored *k, const stored *v, float *scratch
#define ROW(n) \
    (Row){slots + starts[n], starts[n + 1] - starts[n], borrowed[n], \
          width, round_up(width, 32), window, rotary, cos, sin}

/* `scratch` has 4 x `room` floats for each thread. `totals` gets the log of each softmax's denominator. */
void attention_forward(ATTENTION_INPUTS, stored *out, float *totals) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long task = 0; task < rows * heads; task++) {
        Row row = ROW(task / heads);
        long head = task % heads, shared = head / (heads / key_heads), wide = row.wide;
        long padded = round_up(row.length, GRAIN);
        begin_squares();
        float *mine = scratch + omp_get_thread_num() * 4 * room;
        gather(mine, row, 0, padded, k, key_heads, shared, 1);
        gather(mine + room, row, 0, padded, v, key_heads, shared, 0);
        const word *keys = pair_along((word *)mine + 2 * room, mine, padded * wide);
        const word *values = pair_down((word *)mine + 3 * room, mine + room, padded, wide);

        for (long i = row.borrowed; i < row.length; i += QUERIES) {
            float ALIGNED sums[QUERIES * wide], tile[KEYS * QUERIES], top[QUERIES], total[QUERIES], higher[QUERIES];
            word ALIGNED queries[QUERIES * wide], space[KEYS * QUERIES];
            gather(sums, row, i, QUERIES, q, heads, head, 1);
            transpose(queries, sums, wide);
            memset(sums, 0, sizeof sums);
            for (int n = 0; n < QUERIES; n++) top[n] = higher[n] = -1e30f, total[n] = 0;
            for (long j = first_key(row, i), end = least(round_up(i + QUERIES, GRAIN), padded); j < end; j += KEYS) {
                long count = least(KEYS, end - j);
                score(tile, row, keys, j, count, queries, i);
                for (float *s = tile; s < tile + count * QUERIES; s += QUERIES)
                    SIMD for (int n = 0; n < QUERIES; n++) higher[n] = s[n] > higher[n] ? s[n] : higher[n];
                float ALIGNED fade[QUERIES];
                SIMD for (int n = 0; n < QUERIES; n++)
                    fade[n] = exponential((top[n] - higher[n]) * scale), top[n] = higher[n], total[n] *= fade[n];
                for (float *s = tile; s < tile + count * QUERIES; s += QUERIES)
                    SIMD for (int n = 0; n < QUERIES; n++) total[n] += s[n] = exponential((s[n] - top[n]) * scale);
                for (int n = 0; n < QUERIES; n++)
                    for (long d = 0; d < wide; d += LANES) *(vector *)(sums + n * wide + d) *= fade[n];
                const word *shares = pair_down(space, tile, count, QUERIES);
                matmul(sums, QUERIES, wide, count, shares, 1, QUERIES, values + j / PAIR * wide, 1);
            }
            for (long n = 0; n < least(QUERIES, row.length - i); n++) {
                totals[row.slots[i + n] * heads + head] = top[n] * scale + logf(total[n]);
                for (long d = 0; d < wide; d += LANES) *(vector *)(sums + n * wide + d) *= 1 / total[n];
            }
            scatter(sums, row, i, QUERIES, row.slots, out, heads, head, 0);
        }
    }
}

/* `scratch` has 7 x `room` floats for each thread. A task takes `together` query heads that share their keys, and
writes one head of `d_k` and `d_v` at the places `apart`, where each borrower of a token has a place of its own. */
void attention_backward(ATTENTION_INPUTS, const stored *out, const float *totals, const stored *d_out, long together,
                        const int64_t *apart, stored *d_q, stored *d_k, stored *d_v) {
    long groups = heads / together;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long task = 0; task < rows * groups; task++) {
        Row row = ROW(task / groups);
        long group = task % groups, shared = group / (groups / key_heads), wide = row.wide;
        long padded = round_up(row.length, GRAIN);
        begin_squares();
        float *mine = scratch + omp_get_thread_num() * 7 * room, *d_keys = mine + 5 * room, *d_values = mine + 6 * room;
        gather(mine, row, 0, padded, k, key_heads, shared, 1);
        gather(mine + room, row, 0, padded, v, key_heads, shared, 0);
        const word *keys = pair_along((word *)mine + 2 * room, mine, padded * wide);
        const word *keys_down = pair_down((word *)mine + 3 * room, mine, padded, wide);
        const word *values = pair_along((word *)mine + 4 * room, mine + room, padded * wide);
        memset(d_keys, 0, padded * wide * sizeof(float));
        memset(d_values, 0, padded * wide * sizeof(float));

        for (long head = group * together; head < (group + 1) * together; head++)
            for (long i = row.borrowed; i < row.length; i += QUERIES) {
                float ALIGNED asked[QUERIES * wide], given[QUERIES * wide], d_queries[QUERIES * wide];
                float ALIGNED tile[KEYS * QUERIES], d_tile[KEYS * QUERIES], total[QUERIES], mean[QUERIES];
                word ALIGNED queries[QUERIES * wide], d_sums[QUERIES * wide], spaces[2][QUERIES * wide];
                word ALIGNED space[KEYS * QUERIES];
                gather(asked, row, i, QUERIES, q, heads, head, 1);
                gather(given, row, i, QUERIES, d_out, heads, head, 0);
                transpose(queries, asked, wide);
                transpose(d_sums, given, wide);
                const word *queries_down = pair_down(spaces[0], asked, QUERIES, wide);
                const word *d_sums_down = pair_down(spaces[1], given, QUERIES, wide);
                memset(d_queries, 0, sizeof d_queries);
                for (long n = 0; n < QUERIES; n++) {
                    long real = i + n < row.length ? width : 0, at = real ? row.slots[i + n] * heads + head : 0;
                    float dot = 0;
#pragma omp simd reduction(+ : dot)
                    for (long d = 0; d < real; d++) dot += given[n * wide + d] * load(out[at * width + d]);
                    mean[n] = dot, total[n] = real ? totals[at] : 0;
                }
                for (long j = first_key(row, i), end = least(round_up(i + QUERIES, GRAIN), padded); j < end; j += KEYS) {
                    long count = least(KEYS, end - j), size = count * QUERIES;
                    score(tile, row, keys, j, count, queries, i);
                    matmul(d_tile, count, QUERIES, wide, values + j * wide / PAIR, wide / PAIR, 1, d_sums, 0);
                    for (long at = 0; at < size; at += QUERIES)
                        SIMD for (int n = 0; n < QUERIES; n++) {
                            tile[at + n] = exponential(tile[at + n] * scale - total[n]);
                            d_tile[at + n] = tile[at + n] * (d_tile[at + n] - mean[n]) * scale;
                        }
                    const word *a = pair_along(space, tile, size);
                    matmul(d_values + j * wide, count, wide, QUERIES, a, QUERIES / PAIR, 1, d_sums_down, 1);
                    a = pair_along(space, d_tile, size);
                    matmul(d_keys + j * wide, count, wide, QUERIES, a, QUERIES / PAIR, 1, queries_down, 1);
                    a = pair_down(space, d_tile, count, QUERIES);
                    matmul(d_queries, QUERIES, wide, count, a, 1, QUERIES, keys_down + j / PAIR * wide, 1);
                }
                scatter(d_queries, row, i, QUERIES, row.slots, d_q, heads, head, 1);
            }
        scatter(d_keys, row, 0, padded, apart + starts[task / groups], d_k, groups, group, 1);
        scatter(d_values, row, 0, padded, apart + starts[task / groups], d_v, groups, group, 0);
    }
}
