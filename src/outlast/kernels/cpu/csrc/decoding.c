/* The kernels for generating: attention over a KV cache, and a linear layer for a single token.

The cache is [key heads][slots][width]. A sequence is a list of slots in it, so sequences share a prefix by naming the
same slots. No token's result depends on which other tokens are in the call. */
#include "vectors.h"

/* Copy one head to floats, and apply the rotary embedding to its first `rotary_width` numbers. */
static inline void load_rotated(float *to, const stored *from, long width, long rotary_width, const float *cos,
                                const float *sin) {
    long half = rotary_width / 2;
    for (long i = rotary_width; i < width; i++) to[i] = load(from[i]);
    SIMD for (long i = 0; i < half; i++) {
        float low = load(from[i]);
        float high = load(from[half + i]);
        to[i] = low * cos[i] - high * sin[i];
        to[half + i] = high * cos[i] + low * sin[i];
    }
}

INLINE float dot(const float *a, const stored *b, long width) {
    vector sums = {0};
    long i = 0;
    for (; i + LANES <= width; i += LANES) sums += *(const vector *)(a + i) * load_vector(b + i);
    float sum = horizontal_sum(sums);
    for (; i < width; i++) sum += a[i] * load(b[i]);
    return sum;
}

#ifndef BF16
/* For up to 16 rows of `matrix`, add the dot product of the row's first `count` numbers and x to the row's sum.

The products are added strictly in order, as matmul.c adds them. Meanwhile the next 16 rows are prefetched. */
static inline void add_row_products(float *sums, const float *matrix, long stride, long rows, const float *x,
                                    long count) {
    vector in_registers[16 / LANES];
    memcpy(in_registers, sums, sizeof in_registers);
    for (long start = 0; start < count; start += 16) {
        float ALIGNED columns[256];
        for (long i = 0; i < 16; i++) __builtin_prefetch(matrix + 16 * (stride + start + i), 0, 2);
        if (rows == 16 && start + 16 <= count)
            transpose_16x16(columns, 16, matrix + start, stride);
        else
            for (long i = 0; i < 256; i++)
                columns[i] = i % 16 < rows && start + i / 16 < count ? matrix[i % 16 * stride + start + i / 16] : 0;
        for (long k = 0; k < min(16, count - start); k++)
            for (int j = 0; j < 16 / LANES; j++)
                in_registers[j] = multiply_add(in_registers[j], x[start + k], ((vector *)(columns + 16 * k))[j]);
    }
    memcpy(sums, in_registers, sizeof in_registers);
}

/* Compute out = weight x + lora_b low_rank + bias for one token. `rank` may be 0, and `bias` may be null.

The result has the same bits as that of `matmul` on many tokens, which sums `depth_chunk` products at a time. */
void linear_one_token(long threads, long rows, long depth, long depth_chunk, long rank, const float *weight,
                      const float *x, const float *lora_b, const float *low_rank, const float *bias, float *out) {
    PARALLEL for (long first = 0; first < rows; first += 16) {
        long count = min(16, rows - first);
        for (long k = 0; k < depth; k += depth_chunk) {
            float sums[16] = {0};
            add_row_products(sums, weight + first * depth + k, depth, count, x + k, min(depth_chunk, depth - k));
            if (!k) add_row_products(sums, lora_b + first * rank, rank, count, low_rank, rank);
            for (long i = 0; i < count; i++) out[first + i] = k ? out[first + i] + sums[i] : sums[i];
        }
        for (long i = 0; i < count && bias; i++) out[first + i] += bias[first + i];
    }
}
#endif

/* Compute the attention of one query head over the keys and values in `count` slots of the cache.

Only the first of the query heads that share a key head needs `prefetches`: the others find the keys in the processor's
cache. Inlined with a constant width, the loops over the width are unrolled and the sums stay in registers. */
INLINE void attend(long width, int prefetches, long count, float scale, const float *query, const int32_t *slots,
                   const stored *keys, const stored *values, float *scores, stored *out) {
    float max_score = -INFINITY;
    float total = 0;
    for (long n = 0; n < count; n++) {
        for (long i = 0, ahead = slots[min(n + 8, count - 1)]; prefetches && i < width; i += 64 / sizeof(stored)) {
            __builtin_prefetch(keys + ahead * width + i);
            __builtin_prefetch(values + slots[n] * width + i, 0, 2);
        }
        scores[n] = scale * dot(query, keys + slots[n] * width, width);
    }
#pragma omp simd reduction(max : max_score)
    for (long n = 0; n < count; n++) max_score = scores[n] > max_score ? scores[n] : max_score;
#pragma omp simd reduction(+ : total)
    for (long n = 0; n < count; n++) total += scores[n] = fast_exp(scores[n] - max_score);

    /* The weighted mean of the values is made 64 columns at a time, and then for the columns that remain. */
    long start = 0;
    for (; start + 64 <= width; start += 64) {
        vector sums[64 / LANES] = {0};
        for (long n = 0; n < count; n++)
            for (int j = 0; j < 64 / LANES; j++)
                sums[j] += scores[n] * load_vector(values + slots[n] * width + start + j * LANES);
        for (int j = 0; j < 64 / LANES; j++) {
            vector mean = sums[j] / total;
            for (int i = 0; i < LANES; i++) out[start + j * LANES + i] = store(mean[i]);
        }
    }
    float remaining[64] = {0};
    for (long n = 0; n < count && start < width; n++)
        SIMD for (long i = start; i < width; i++)
            remaining[i - start] += scores[n] * load(values[slots[n] * width + i]);
    for (long i = start; i < width; i++) out[i] = store(remaining[i - start] / total);
}

/* Put the keys and values of all `tokens` into the cache, then compute attention for those listed in `query_tokens`.

Token t is at `positions[t]` of the sequence whose slots begin at `slots + starts[t]`. `out` has a row for each of the
`query_count` listed tokens, in their order. `scratch` has `max_length` floats for each thread. */
void cached_attention(long threads, long tokens, long heads, long key_heads, long width, long rotary_width, long window,
                      long cache_slots, long max_length, float scale, const int64_t *positions, const int64_t *starts,
                      const int32_t *slots, const float *cos, const float *sin, const stored *q, const stored *k,
                      const stored *v, stored *key_cache, stored *value_cache, long query_count,
                      const int64_t *query_tokens, float *scratch, stored *out) {
#pragma omp parallel num_threads(threads)
    {
        float rotated[width];
#pragma omp for schedule(static)
        for (long task = 0; task < tokens * key_heads; task++) {
            long t = task / key_heads;
            long to = (task % key_heads * cache_slots + slots[starts[t] + positions[t]]) * width;
            load_rotated(rotated, k + task * width, width, rotary_width, cos + t * rotary_width,
                         sin + t * rotary_width);
            for (long i = 0; i < width; i++) {
                key_cache[to + i] = store(rotated[i]);
                value_cache[to + i] = v[task * width + i];
            }
        }
#pragma omp for schedule(dynamic)
        for (long task = 0; task < query_count * key_heads; task++) {
            long n = task % query_count;
            long t = query_tokens[n];
            long key_head = task / query_count;
            long visible = min(positions[t] + 1, window);
            const int32_t *visible_slots = slots + starts[t] + positions[t] + 1 - visible;
            const stored *keys = key_cache + key_head * cache_slots * width;
            const stored *values = value_cache + key_head * cache_slots * width;
            float *scores = scratch + omp_get_thread_num() * max_length;
            for (long first = key_head * heads / key_heads, head = first; head < first + heads / key_heads; head++) {
                stored *to = out + (n * heads + head) * width;
                load_rotated(rotated, q + (t * heads + head) * width, width, rotary_width, cos + t * rotary_width,
                             sin + t * rotary_width);
                if (width == 64)
                    attend(64, head == first, visible, scale, rotated, visible_slots, keys, values, scores, to);
                else if (width == 128)
                    attend(128, head == first, visible, scale, rotated, visible_slots, keys, values, scores, to);
                else
                    attend(width, head == first, visible, scale, rotated, visible_slots, keys, values, scores, to);
            }
        }
    }
}
