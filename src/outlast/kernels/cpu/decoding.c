/* Attention over a cache, for generating. The cache is [key heads][room][width], and a sequence is a list of slots in
it, so sequences share a prefix by naming the same slots. No token's result depends on the others in the call. */
#include "words.h"

static inline void turned(float *to, const stored *from, long width, long rotary, const float *cos, const float *sin) {
    long half = rotary / 2;
    for (long i = rotary; i < width; i++) to[i] = load(from[i]);
    SIMD for (long i = 0; i < half; i++) {
        float low = load(from[i]), high = load(from[half + i]);
        to[i] = low * cos[i] - high * sin[i], to[half + i] = high * cos[i] + low * sin[i];
    }
}

INLINE float dot(const float *a, const stored *b, long width) {
    vector sums = {0};
    long at = 0;
    for (; at + LANES <= width; at += LANES) sums += *(const vector *)(a + at) * loaded(b + at);
    float sum = across(sums);
    for (; at < width; at++) sum += a[at] * load(b[at]);
    return sum;
}

#ifndef BF16
/* Adds `count` products to each of 16 rows' sums, in order. Meanwhile as much of the next 16 rows is fetched. */
static inline void add_products(float *sums, const float *matrix, long down, long rows, const float *x, long count) {
    vector own[16 / LANES];
    memcpy(own, sums, sizeof own);
    for (long at = 0; at < count; at += 16) {
        float ALIGNED square[256];
        for (long i = 0; i < 16; i++) __builtin_prefetch(matrix + 16 * (down + at + i), 0, 2);
        if (rows == 16 && at + 16 <= count) transpose_square(square, 16, matrix + at, down);
        else
            for (long i = 0; i < 256; i++)
                square[i] = i % 16 < rows && at + i / 16 < count ? matrix[i % 16 * down + at + i / 16] : 0;
        for (long k = 0; k < least(16, count - at); k++)
            for (int j = 0; j < 16 / LANES; j++)
                own[j] = multiply_add(own[j], x[at + k], ((vector *)(square + 16 * k))[j]);
    }
    memcpy(sums, own, sizeof own);
}

/* out = weight x + up low + bias, for one token. It gives the bits of `matmul`, which sums `part` products at a time. */
void one_token(long threads, long rows, long depth, long part, long rank, const float *weight, const float *x,
               const float *up, const float *low, const float *bias, float *out) {
    PARALLEL for (long first = 0; first < rows; first += 16) {
        long count = least(16, rows - first);
        for (long at = 0; at < depth; at += part) {
            float sums[16] = {0};
            add_products(sums, weight + first * depth + at, depth, count, x + at, least(part, depth - at));
            if (!at) add_products(sums, up + first * rank, rank, count, low, rank);
            for (long i = 0; i < count; i++) out[first + i] = at ? out[first + i] + sums[i] : sums[i];
        }
        for (long i = 0; i < count && bias; i++) out[first + i] += bias[first + i];
    }
}
#endif

/* With a constant width, the loops over it are unrolled, and a head's sums stay in registers. */
INLINE void attend(long width, int is_first, long count, float scale, const float *query, const int32_t *slots,
                   const stored *keys, const stored *values, float *scores, stored *out) {
    float top = -INFINITY, total = 0;
    for (long n = 0; n < count; n++) {
        /* The group's other heads find them in the cache. */
        for (long i = 0, ahead = slots[least(n + 8, count - 1)]; is_first && i < width; i += 64 / sizeof(stored))
            __builtin_prefetch(keys + ahead * width + i), __builtin_prefetch(values + slots[n] * width + i, 0, 2);
        scores[n] = scale * dot(query, keys + slots[n] * width, width);
    }
#pragma omp simd reduction(max : top)
    for (long n = 0; n < count; n++) top = scores[n] > top ? scores[n] : top;
#pragma omp simd reduction(+ : total)
    for (long n = 0; n < count; n++) total += scores[n] = exponential(scores[n] - top);
    long at = 0;
    for (; at + 64 <= width; at += 64) {
        vector sums[64 / LANES] = {0};
        for (long n = 0; n < count; n++)
            for (int j = 0; j < 64 / LANES; j++) sums[j] += scores[n] * loaded(values + slots[n] * width + at + j * LANES);
        for (int j = 0; j < 64 / LANES; j++) {
            vector mean = sums[j] / total;
            for (int i = 0; i < LANES; i++) out[at + j * LANES + i] = store(mean[i]);
        }
    }
    float rest[64] = {0};
    for (long n = 0; n < count && at < width; n++)
        SIMD for (long i = at; i < width; i++) rest[i - at] += scores[n] * load(values[slots[n] * width + i]);
    for (long i = at; i < width; i++) out[i] = store(rest[i - at] / total);
}

/* Token t is at `positions[t]` of the sequence whose slots begin at `slots + starts[t]`. All keys and values are stored
first. Then the `asking` tokens are answered, in that order in `out`. `scratch` has `longest` floats for each thread. */
void cached_attention(long threads, long tokens, long heads, long key_heads, long width, long rotary, long window,
                      long room, long longest, float scale, const int64_t *positions, const int64_t *starts,
                      const int32_t *slots, const float *cos, const float *sin, const stored *q, const stored *k,
                      const stored *v, stored *keys, stored *values, long count, const int64_t *asking, float *scratch,
                      stored *out) {
#pragma omp parallel num_threads(threads)
    {
        float row[width];
#pragma omp for schedule(static)
        for (long at = 0; at < tokens * key_heads; at++) {
            long t = at / key_heads, to = (at % key_heads * room + slots[starts[t] + positions[t]]) * width;
            turned(row, k + at * width, width, rotary, cos + t * rotary, sin + t * rotary);
            for (long i = 0; i < width; i++) keys[to + i] = store(row[i]), values[to + i] = v[at * width + i];
        }
#pragma omp for schedule(dynamic)
        for (long task = 0; task < count * key_heads; task++) {
            long n = task % count, t = asking[n], group = task / count, seen = least(positions[t] + 1, window);
            const int32_t *mine = slots + starts[t] + positions[t] + 1 - seen;
            const stored *own_keys = keys + group * room * width, *own_values = values + group * room * width;
            float *scores = scratch + omp_get_thread_num() * longest;
            for (long first = group * heads / key_heads, head = first; head < first + heads / key_heads; head++) {
                stored *to = out + (n * heads + head) * width;
                turned(row, q + (t * heads + head) * width, width, rotary, cos + t * rotary, sin + t * rotary);
                if (width == 64) attend(64, head == first, seen, scale, row, mine, own_keys, own_values, scores, to);
                else if (width == 128) attend(128, head == first, seen, scale, row, mine, own_keys, own_values, scores, to);
                else attend(width, head == first, seen, scale, row, mine, own_keys, own_values, scores, to);
            }
        }
    }
}
