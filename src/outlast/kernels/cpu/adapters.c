/* An adapter's gradients, for a multiple of 8 tokens, of 16 columns and of 4 ranks.

With so little work for each value, the time goes to reading the wide side. It is read once, in order, unpacked. */
#include "words.h"

enum { TOKENS = 8, RANKS = LANES / 4 };

/* sums[width / LANES][rank][LANES] += narrow[TOKENS][rank]^T wide[TOKENS][width] */
INLINE void add_products(float *sums, long rank, long width, const stored *narrow, long down, const stored *wide) {
    float factors[rank][TOKENS];
    for (int i = 0; i < TOKENS; i++)
        for (long r = 0; r < rank; r++) factors[r][i] = load(narrow[i * down + r]);
    for (long j = 0; j < width; j += LANES) {
        vector values[TOKENS], *to = (vector *)(sums + j * rank);
        for (int i = 0; i < TOKENS; i++) {
            values[i] = loaded(wide + i * width + j);
            __builtin_prefetch(wide + TOKENS * (width + j) + i * LANES, 0, 2);
        }
        for (long r = 0; r < rank; r += 2) {
            vector sum = to[r], next = to[r + 1];
            for (int i = 0; i < TOKENS; i++) sum += factors[r][i] * values[i], next += factors[r + 1][i] * values[i];
            to[r] = sum, to[r + 1] = next;
        }
    }
}

/* out[4][RANKS] = wide[4][width] up[RANKS][width]^T */
static inline void dots(stored *out, long down, long width, const stored *wide, const float *up) {
    vector sums[4][RANKS] = {0};
    for (long j = 0; j < width; j += LANES)
        for (int i = 0; i < 4; i++)
            for (int r = 0; r < RANKS; r++)
                sums[i][r] += loaded(wide + i * width + j) * *(const vector *)(up + r * width + j);
    for (int i = 0; i < 4; i++)
        for (int r = 0; r < RANKS; r++) out[i * down + r] = store(across(sums[i][r]));
}

/* out[rank][width] = narrow^T wide. With `up`, that is turned and scaled, and d_narrow = wide up[width][rank]. The
narrow ones are the columns from `first` of [tokens][down]. `scratch` has twice the size of `out` for each thread. */
void adapter_gradients(long threads, long tokens, long rank, long width, long first, long down, float scale,
                       const stored *narrow, const stored *wide, const stored *up, float *scratch, stored *d_narrow,
                       float *out) {
#pragma omp parallel num_threads(threads)
    {
        long size = rank * width, team = omp_get_num_threads();
        float *mine = memset(scratch + omp_get_thread_num() * 2 * size, 0, size * sizeof(float)), *turned = mine + size;
        for (long r = 0; up && r < rank; r++)
            for (long j = 0; j < width; j++) turned[r * width + j] = load(up[j * rank + r]);
#pragma omp for schedule(static)
        for (long k = 0; k < tokens; k += TOKENS) {
            add_products(mine, rank, width, narrow + k * down + first, down, wide + k * width);
            for (long r = 0; up && r < rank; r += RANKS)
                for (long i = k; i < k + TOKENS; i += 4)
                    dots(d_narrow + i * down + first + r, down, width, wide + i * width, turned + r * width);
        }
#pragma omp for schedule(static) nowait
        for (long j = 0; j < width; j += LANES)
            for (long r = 0; r < rank; r++) {
                vector sum = {0};
                for (long n = 0; n < team; n++) sum += *(vector *)(scratch + n * 2 * size + j * rank + r * LANES);
                if (up) for (int i = 0; i < LANES; i++) out[(j + i) * rank + r] = sum[i] * scale;
                else *(vector *)(out + r * width + j) = sum;
            }
    }
}
