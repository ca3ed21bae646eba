/* The gradients of a LoRA adapter. The tokens must be a multiple of 8, the width of 16, and the rank of 4.

Each is a product of a narrow matrix [tokens][rank] and a wide one [tokens][width]. With so little arithmetic for each
number, the time goes to reading the wide matrix. So it is read once, in order, and is not packed as in matmul.c. */
#include "vectors.h"

enum { TOKENS_AT_ONCE = 8, RANKS_AT_ONCE = REGISTERS == 32 ? 4 : LANES / 4 };

/* Add narrow^T wide, over TOKENS_AT_ONCE tokens, to `sums`, which is laid out as [width / LANES][rank][LANES]. */
INLINE void add_outer_products(float *sums, long rank, long width, const stored *narrow, long narrow_stride,
                               const stored *wide) {
    float factors[rank][TOKENS_AT_ONCE];
    for (int i = 0; i < TOKENS_AT_ONCE; i++)
        for (long r = 0; r < rank; r++) factors[r][i] = load(narrow[i * narrow_stride + r]);
    for (long j = 0; j < width; j += LANES) {
        vector values[TOKENS_AT_ONCE];
        vector *column_sums = (vector *)(sums + j * rank);
        for (int i = 0; i < TOKENS_AT_ONCE; i++) {
            values[i] = load_vector(wide + i * width + j);
            __builtin_prefetch(wide + TOKENS_AT_ONCE * (width + j) + i * LANES, 0, 2);
        }
        for (long r = 0; r < rank; r += 2) {
            vector sum = column_sums[r];
            vector next_sum = column_sums[r + 1];
            for (int i = 0; i < TOKENS_AT_ONCE; i++) {
                sum += factors[r][i] * values[i];
                next_sum += factors[r + 1][i] * values[i];
            }
            column_sums[r] = sum;
            column_sums[r + 1] = next_sum;
        }
    }
}

/* Compute out[4][RANKS_AT_ONCE] = wide[4][width] times the transpose of b_transposed[RANKS_AT_ONCE][width]. */
static inline void dot_products(stored *out, long out_stride, long width, const stored *wide,
                                const float *b_transposed) {
    vector sums[4][RANKS_AT_ONCE] = {0};
    for (long j = 0; j < width; j += LANES)
        for (int i = 0; i < 4; i++)
            for (int r = 0; r < RANKS_AT_ONCE; r++)
                sums[i][r] += load_vector(wide + i * width + j) * *(const vector *)(b_transposed + r * width + j);
    for (int i = 0; i < 4; i++)
        for (int r = 0; r < RANKS_AT_ONCE; r++) out[i * out_stride + r] = store(horizontal_sum(sums[i][r]));
}

/* Compute the gradient of one of an adapter's two matrices.

For A, `lora_b` is null, and out[rank][width] = narrow^T wide.
For B, out[width][rank] = scale * wide^T narrow, and in the same pass d_narrow = wide lora_b[width][rank].

`narrow` and `d_narrow` are [tokens][narrow_stride], of which the `rank` columns from `first_column` are used.
`scratch` has twice the size of `out` for each thread. */
void adapter_gradients(long threads, long tokens, long rank, long width, long first_column, long narrow_stride,
                       float scale, const stored *narrow, const stored *wide, const stored *lora_b, float *scratch,
                       stored *d_narrow, float *out) {
#pragma omp parallel num_threads(threads)
    {
        long size = rank * width;
        long thread_count = omp_get_num_threads();
        float *thread_sums = memset(scratch + omp_get_thread_num() * 2 * size, 0, size * sizeof(float));
        float *b_transposed = thread_sums + size;
        for (long r = 0; lora_b && r < rank; r++)
            for (long j = 0; j < width; j++) b_transposed[r * width + j] = load(lora_b[j * rank + r]);

        /* Each thread sums over its own tokens. */
#pragma omp for schedule(static)
        for (long k = 0; k < tokens; k += TOKENS_AT_ONCE) {
            add_outer_products(thread_sums, rank, width, narrow + k * narrow_stride + first_column, narrow_stride,
                               wide + k * width);
            for (long r = 0; lora_b && r < rank; r += RANKS_AT_ONCE)
                for (long i = k; i < k + TOKENS_AT_ONCE; i += 4)
                    dot_products(d_narrow + i * narrow_stride + first_column + r, narrow_stride, width,
                                 wide + i * width, b_transposed + r * width);
        }

        /* Then each adds up all threads' sums for its own columns. */
#pragma omp for schedule(static) nowait
        for (long j = 0; j < width; j += LANES)
            for (long r = 0; r < rank; r++) {
                vector sum = {0};
                for (long n = 0; n < thread_count; n++)
                    sum += *(vector *)(scratch + n * 2 * size + j * rank + r * LANES);
                if (lora_b)
                    for (int i = 0; i < LANES; i++) out[(j + i) * rank + r] = sum[i] * scale;
                else
                    *(vector *)(out + r * width + j) = sum;
            }
    }
}
