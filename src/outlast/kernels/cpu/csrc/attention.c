/* Causal attention within each sample of a pack, with the rotary embedding applied on the way in.

Scores are made a tile at a time and never kept, as in FlashAttention, and tiles above the diagonal or outside the
window are skipped. A tile is [keys][QUERIES], so the softmax runs down its columns with no sum across a vector. Each
output is written by one task, so the result does not depend on which thread takes the task.

The pack is described in prefixes.py. A name that begins with `d_` is the gradient of the loss for that tensor. */
#include "vectors.h"

/* A tile has up to KEYS keys and always QUERIES queries. `tile_matmul` keeps ROWS_AT_ONCE rows in registers. */
enum { QUERIES = 32, KEYS = 64, ROWS_AT_ONCE = REGISTERS / 4 };

/* Compute c[m][n] = a b or, with `add`, c += a b, for small matrices that are already in the processor's cache.

Word (i, k) of `a` is at i * a_row_stride + k * a_column_stride, and `b` is [depth / PER_WORD][n]. */
static void tile_matmul(float *c, long m, long n, long depth, const word *a, long a_row_stride, long a_column_stride,
                        const word *b, int add) {
#ifdef AMX
    word ALIGNED transposed[QUERIES * KEYS / PER_WORD];
    if (a_column_stride != 1) { /* AMX needs the rows of `a` to be contiguous. */
        for (long k = 0; k < depth / PER_WORD; k += 16)
            for (long i = 0; i < QUERIES; i += 16)
                transpose_16x16(transposed + i * KEYS / PER_WORD + k, KEYS / PER_WORD, a + k * a_column_stride + i,
                                a_column_stride);
        a = transposed;
        a_row_stride = KEYS / PER_WORD;
    }
    for (long j = 0; j < n; j += 32)
        for (long i = 0; i < m; i += 32)
            amx_matmul_32x32(c + i * n + j, n, a + i * a_row_stride, a_row_stride, 16, b + j, n, depth / PER_WORD, add);
#else
    for (long j = 0; j < n; j += 2 * LANES)
        for (long i = 0; i < m; i += ROWS_AT_ONCE) {
            vector left_sums[ROWS_AT_ONCE], right_sums[ROWS_AT_ONCE];
            for (int r = 0; r < ROWS_AT_ONCE; r++) {
                vector *c_row = (vector *)(c + (i + r) * n + j);
                left_sums[r] = add ? c_row[0] : (vector){0};
                right_sums[r] = add ? c_row[1] : (vector){0};
            }
            for (long k = 0; k < depth / PER_WORD; k++) {
                const vector *b_row = (const vector *)(b + k * n + j);
                for (int r = 0; r < ROWS_AT_ONCE; r++) {
                    word factor = a[(i + r) * a_row_stride + k * a_column_stride];
                    left_sums[r] = multiply_add(left_sums[r], factor, b_row[0]);
                    right_sums[r] = multiply_add(right_sums[r], factor, b_row[1]);
                }
            }
            for (int r = 0; r < ROWS_AT_ONCE; r++) {
                vector *c_row = (vector *)(c + (i + r) * n + j);
                c_row[0] = left_sums[r];
                c_row[1] = right_sums[r];
            }
        }
#endif
}

/* One sample of the pack. Its token n is at `slots[n]` in the tensors. Its first `borrowed` tokens belong to another
sample too, which computes their attention. In a tile, a head's `width` is padded with zeros to `padded_width`. */
typedef struct {
    const int64_t *slots;
    long length, borrowed, width, padded_width, window, rotary_width;
    const float *cos, *sin;
} Sample;

/* Return the first key that a query can see through the window, rounded down to where a tile can begin. */
static inline long first_key(Sample sample, long query) {
    return query < sample.window ? 0 : (query - sample.window + 1) / LENGTH_MULTIPLE * LENGTH_MULTIPLE;
}

/* Apply the rotary embedding of the token in `slot` to one head, in place. A `direction` of -1 undoes it. */
static inline void rotate(float *x, Sample sample, long slot, float direction) {
    const float *cos = sample.cos + slot * sample.rotary_width;
    const float *sin = sample.sin + slot * sample.rotary_width;
    long half = sample.rotary_width / 2;
    SIMD for (long i = 0; i < half; i++) {
        float low = x[i];
        float high = x[half + i];
        float signed_sin = sin[i] * direction;
        x[i] = low * cos[i] - high * signed_sin;
        x[half + i] = high * cos[i] + low * signed_sin;
    }
}

/* Copy one head of `count` of the sample's tokens out of from[slots][heads][width], and rotate it if `rotates`.

Tokens past the sample's end are zero. */
static void gather(float *tile, Sample sample, long first, long count, const stored *from, long heads, long head,
                   int rotates) {
    for (long n = first; n < first + count; n++, tile += sample.padded_width) {
        long width = n < sample.length ? sample.width : 0;
        long slot = width ? sample.slots[n] : 0;
        SIMD for (long i = 0; i < width; i++) tile[i] = load(from[(slot * heads + head) * sample.width + i]);
        for (long i = width; i < sample.padded_width; i++) tile[i] = 0;
        if (rotates && width) rotate(tile, sample, slot, 1);
    }
}

/* Do the reverse of `gather`, but put the sample's token n in row `destinations[n]` of `to`. */
static void scatter(float *tile, Sample sample, long first, long count, const int64_t *destinations, stored *to,
                    long heads, long head, int rotates) {
    for (long n = first; n < min(first + count, sample.length); n++, tile += sample.padded_width) {
        long row = destinations[n];
        if (rotates) rotate(tile, sample, sample.slots[n], -1);
        SIMD for (long i = 0; i < sample.width; i++) to[(row * heads + head) * sample.width + i] = store(tile[i]);
    }
}

/* Turn tile[QUERIES][padded_width] into words and transpose it, so that it can be the right side of `tile_matmul`. */
static void transpose_queries(word *out, const float *tile, long padded_width) {
    word ALIGNED space[QUERIES * padded_width];
    const word *words = words_along_rows(space, tile, QUERIES * padded_width);
    for (long k = 0; k < padded_width / PER_WORD; k += 16)
        for (long i = 0; i < QUERIES; i += 16)
            transpose_16x16(out + k * QUERIES + i, QUERIES, words + i * padded_width / PER_WORD + k,
                            padded_width / PER_WORD);
}

/* Compute the unscaled scores of `count` keys from j and QUERIES queries from i, with -inf where a key is not seen. */
static void compute_scores(float *tile, Sample sample, const word *keys, long j, long count, const word *queries,
                           long i) {
    tile_matmul(tile, count, QUERIES, sample.padded_width, keys + j * sample.padded_width / PER_WORD,
                sample.padded_width / PER_WORD, 1, queries, 0);
    for (long key = j; key < j + count; key++, tile += QUERIES) {
        /* The tile's queries from `begin` up to `end` see this key. */
        int begin = key - i;
        int end = min(key - i + sample.window, QUERIES);
        if (begin <= 0 && end == QUERIES) continue;
        SIMD for (int n = 0; n < QUERIES; n++) tile[n] = n < begin || n >= end ? -INFINITY : tile[n];
    }
}

/* `buffer_size` is the number of floats that hold one head of the longest sample, with its padding. */
#define ATTENTION_INPUTS \
    long threads, long samples, long heads, long key_heads, long width, long rotary_width, long window, \
    long buffer_size, float scale, const int64_t *starts, const int64_t *borrowed, const int64_t *slots, \
    const float *cos, const float *sin, const stored *q, const stored *k, const stored *v, float *scratch
#define SAMPLE(n) \
    (Sample){slots + starts[n], starts[n + 1] - starts[n], borrowed[n], \
             width, round_up(width, 32), window, rotary_width, cos, sin}

/* Compute attention. `log_totals` gets the logarithm of each softmax's denominator, for the backward pass.

A task is one head of one sample. `scratch` has 4 buffers for each thread. */
void attention_forward(ATTENTION_INPUTS, stored *out, float *log_totals) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long task = 0; task < samples * heads; task++) {
        Sample sample = SAMPLE(task / heads);
        long head = task % heads;
        long key_head = head / (heads / key_heads);
        long padded_width = sample.padded_width;
        long padded_length = round_up(sample.length, LENGTH_MULTIPLE);
        configure_amx();
        float *buffers = scratch + omp_get_thread_num() * 4 * buffer_size;
        gather(buffers, sample, 0, padded_length, k, key_heads, key_head, 1);
        gather(buffers + buffer_size, sample, 0, padded_length, v, key_heads, key_head, 0);
        const word *keys = words_along_rows((word *)buffers + 2 * buffer_size, buffers, padded_length * padded_width);
        const word *values =
            words_down_columns((word *)buffers + 3 * buffer_size, buffers + buffer_size, padded_length, padded_width);

        for (long i = sample.borrowed; i < sample.length; i += QUERIES) {
            /* For each query, over the keys so far: the weighted sum of values, top score and sum of weights. */
            float ALIGNED sums[QUERIES * padded_width], tile[KEYS * QUERIES], max[QUERIES], total[QUERIES];
            float ALIGNED new_max[QUERIES];
            word ALIGNED queries[QUERIES * padded_width], space[KEYS * QUERIES];
            gather(sums, sample, i, QUERIES, q, heads, head, 1); /* `sums` is only a buffer until it is zeroed. */
            transpose_queries(queries, sums, padded_width);
            memset(sums, 0, sizeof sums);
            for (int n = 0; n < QUERIES; n++) {
                max[n] = new_max[n] = -1e30f;
                total[n] = 0;
            }
            for (long j = first_key(sample, i), end = min(round_up(i + QUERIES, LENGTH_MULTIPLE), padded_length);
                 j < end; j += KEYS) {
                long count = min(KEYS, end - j);
                compute_scores(tile, sample, keys, j, count, queries, i);
                for (float *s = tile; s < tile + count * QUERIES; s += QUERIES)
                    SIMD for (int n = 0; n < QUERIES; n++) new_max[n] = s[n] > new_max[n] ? s[n] : new_max[n];

                /* Weights are relative to the top score, so a new top score shrinks all that has been summed. */
                float ALIGNED rescale[QUERIES];
                SIMD for (int n = 0; n < QUERIES; n++) {
                    rescale[n] = fast_exp((max[n] - new_max[n]) * scale);
                    max[n] = new_max[n];
                    total[n] *= rescale[n];
                }
                for (float *s = tile; s < tile + count * QUERIES; s += QUERIES)
                    SIMD for (int n = 0; n < QUERIES; n++) total[n] += s[n] = fast_exp((s[n] - max[n]) * scale);
                for (int n = 0; n < QUERIES; n++)
                    for (long d = 0; d < padded_width; d += LANES)
                        *(vector *)(sums + n * padded_width + d) *= rescale[n];
                const word *weights = words_down_columns(space, tile, count, QUERIES);
                tile_matmul(sums, QUERIES, padded_width, count, weights, 1, QUERIES,
                            values + j / PER_WORD * padded_width, 1);
            }
            for (long n = 0; n < min(QUERIES, sample.length - i); n++) {
                log_totals[sample.slots[i + n] * heads + head] = max[n] * scale + logf(total[n]);
                for (long d = 0; d < padded_width; d += LANES) *(vector *)(sums + n * padded_width + d) *= 1 / total[n];
            }
            scatter(sums, sample, i, QUERIES, sample.slots, out, heads, head, 0);
        }
    }
}

/* Compute the gradients of attention, making each tile of scores again.

A task takes `heads_per_task` query heads of one sample that share a key head, and writes one head of `d_k` and `d_v`.
It writes them to the rows `gradient_rows`, in which each borrower of a token has a row of its own, so that no two tasks
write the same memory. The caller adds those up. `scratch` has 7 buffers for each thread. */
void attention_backward(ATTENTION_INPUTS, const stored *out, const float *log_totals, const stored *d_out,
                        long heads_per_task, const int64_t *gradient_rows, stored *d_q, stored *d_k, stored *d_v) {
    long groups = heads / heads_per_task;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long task = 0; task < samples * groups; task++) {
        Sample sample = SAMPLE(task / groups);
        long group = task % groups;
        long key_head = group / (groups / key_heads);
        long padded_width = sample.padded_width;
        long padded_length = round_up(sample.length, LENGTH_MULTIPLE);
        configure_amx();
        float *buffers = scratch + omp_get_thread_num() * 7 * buffer_size;
        float *d_keys = buffers + 5 * buffer_size;
        float *d_values = buffers + 6 * buffer_size;
        gather(buffers, sample, 0, padded_length, k, key_heads, key_head, 1);
        gather(buffers + buffer_size, sample, 0, padded_length, v, key_heads, key_head, 0);
        /* A matrix that is summed over tokens needs its words paired down its columns, and is named `..._down`. */
        const word *keys = words_along_rows((word *)buffers + 2 * buffer_size, buffers, padded_length * padded_width);
        const word *keys_down =
            words_down_columns((word *)buffers + 3 * buffer_size, buffers, padded_length, padded_width);
        const word *values =
            words_along_rows((word *)buffers + 4 * buffer_size, buffers + buffer_size, padded_length * padded_width);
        memset(d_keys, 0, padded_length * padded_width * sizeof(float));
        memset(d_values, 0, padded_length * padded_width * sizeof(float));

        for (long head = group * heads_per_task; head < (group + 1) * heads_per_task; head++)
            for (long i = sample.borrowed; i < sample.length; i += QUERIES) {
                float ALIGNED query_rows[QUERIES * padded_width], d_out_rows[QUERIES * padded_width];
                float ALIGNED d_queries[QUERIES * padded_width];
                float ALIGNED tile[KEYS * QUERIES], d_tile[KEYS * QUERIES], log_total[QUERIES], mean_d_weight[QUERIES];
                word ALIGNED queries[QUERIES * padded_width], d_outs[QUERIES * padded_width];
                word ALIGNED spaces[2][QUERIES * padded_width], space[KEYS * QUERIES];
                gather(query_rows, sample, i, QUERIES, q, heads, head, 1);
                gather(d_out_rows, sample, i, QUERIES, d_out, heads, head, 0);
                transpose_queries(queries, query_rows, padded_width);
                transpose_queries(d_outs, d_out_rows, padded_width);
                const word *queries_down = words_down_columns(spaces[0], query_rows, QUERIES, padded_width);
                const word *d_outs_down = words_down_columns(spaces[1], d_out_rows, QUERIES, padded_width);
                memset(d_queries, 0, sizeof d_queries);

                /* The softmax's gradient needs the weighted mean of its weights' gradients, which is d_out . out. */
                for (long n = 0; n < QUERIES; n++) {
                    long real_width = i + n < sample.length ? width : 0;
                    long row = real_width ? sample.slots[i + n] * heads + head : 0;
                    float dot = 0;
#pragma omp simd reduction(+ : dot)
                    for (long d = 0; d < real_width; d++)
                        dot += d_out_rows[n * padded_width + d] * load(out[row * width + d]);
                    mean_d_weight[n] = dot;
                    log_total[n] = real_width ? log_totals[row] : 0;
                }
                for (long j = first_key(sample, i), end = min(round_up(i + QUERIES, LENGTH_MULTIPLE), padded_length);
                     j < end; j += KEYS) {
                    long count = min(KEYS, end - j);
                    long size = count * QUERIES;
                    compute_scores(tile, sample, keys, j, count, queries, i);
                    tile_matmul(d_tile, count, QUERIES, padded_width, values + j * padded_width / PER_WORD,
                                padded_width / PER_WORD, 1, d_outs, 0);
                    /* `tile` goes from scores to softmax weights, and `d_tile` from their gradients to the scores'. */
                    for (long start = 0; start < size; start += QUERIES)
                        SIMD for (int n = 0; n < QUERIES; n++) {
                            tile[start + n] = fast_exp(tile[start + n] * scale - log_total[n]);
                            d_tile[start + n] = tile[start + n] * (d_tile[start + n] - mean_d_weight[n]) * scale;
                        }
                    const word *left = words_along_rows(space, tile, size);
                    tile_matmul(d_values + j * padded_width, count, padded_width, QUERIES, left, QUERIES / PER_WORD, 1,
                                d_outs_down, 1);
                    left = words_along_rows(space, d_tile, size);
                    tile_matmul(d_keys + j * padded_width, count, padded_width, QUERIES, left, QUERIES / PER_WORD, 1,
                                queries_down, 1);
                    left = words_down_columns(space, d_tile, count, QUERIES);
                    tile_matmul(d_queries, QUERIES, padded_width, count, left, 1, QUERIES,
                                keys_down + j / PER_WORD * padded_width, 1);
                }
                scatter(d_queries, sample, i, QUERIES, sample.slots, d_q, heads, head, 1);
            }
        scatter(d_keys, sample, 0, padded_length, gradient_rows + starts[task / groups], d_k, groups, group, 1);
        scatter(d_values, sample, 0, padded_length, gradient_rows + starts[task / groups], d_v, groups, group, 0);
    }
}
