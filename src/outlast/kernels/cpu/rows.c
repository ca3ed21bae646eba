/* Kernels that work on one token at a time. Each is one pass over memory, where torch takes one for every step. */
#include "numbers.h"

static inline float inverse_rms(const stored *x, long width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (long i = 0; i < width; i++) squares += load(x[i]) * load(x[i]);
    return 1 / sqrtf(squares / width + eps);
}

/* y = RMSNorm(sum), where sum = x + branch. Without a branch, `sum` is x itself. */
void norm_forward(long threads, long rows, long width, float eps, const stored *x, const stored *branch,
                  const float *weight, stored *sum, stored *y) {
    PARALLEL for (long at = 0; at < rows * width; at += width) {
        if (branch) SIMD for (long i = at; i < at + width; i++) sum[i] = store(load(x[i]) + load(branch[i]));
        float scale = inverse_rms(sum + at, width, eps);
        SIMD for (long i = 0; i < width; i++) y[at + i] = store(load(sum[at + i]) * scale * weight[i]);
    }
}

/* `d_sum` is the gradient that came by the residual stream, if any. `d_weight`, if wanted, has a row a thread. */
void norm_backward(long threads, long rows, long width, float eps, const stored *sum, const float *weight,
                   const stored *d_y, const stored *d_sum, stored *d_x, float *d_weight) {
    PARALLEL for (long at = 0; at < rows * width; at += width) {
        const stored *x = sum + at, *d = d_y + at;
        float scale = inverse_rms(x, width, eps), along = 0, through[width];
#pragma omp simd reduction(+ : along)
        for (long i = 0; i < width; i++) along += load(d[i]) * weight[i] * load(x[i]);
        along *= scale * scale / width;
        SIMD for (long i = 0; i < width; i++) through[i] = scale * (load(d[i]) * weight[i] - load(x[i]) * along);
        if (d_sum) SIMD for (long i = 0; i < width; i++) through[i] += load(d_sum[at + i]);
        SIMD for (long i = 0; i < width; i++) d_x[at + i] = store(through[i]);
        if (d_weight) {
            float *mine = d_weight + omp_get_thread_num() * width;
            SIMD for (long i = 0; i < width; i++) mine[i] += load(d[i]) * load(x[i]) * scale;
        }
    }
}

static inline float sigmoid(float x) { return 1 / (1 + exponential(x < -60 ? 60 : -x)); }

void swiglu_forward(long threads, long rows, long width, const stored *gate, const stored *up, stored *y) {
    PARALLEL for (long at = 0; at < rows * width; at += width) {
        SIMD for (long i = at; i < at + width; i++) y[i] = store(load(gate[i]) * sigmoid(load(gate[i])) * load(up[i]));
    }
}

void swiglu_backward(long threads, long rows, long width, const stored *gate, const stored *up, const stored *d_y,
                     stored *d_gate, stored *d_up) {
    PARALLEL for (long at = 0; at < rows * width; at += width) {
        SIMD for (long i = at; i < at + width; i++) {
            float x = load(gate[i]), open = sigmoid(x), d = load(d_y[i]) * open;
            d_gate[i] = store(d * load(up[i]) * (1 + x * (1 - open)));
            d_up[i] = store(d * x);
        }
    }
}

/* Each row's loss. With `gradient`, the logits are replaced by that loss's gradient. `scratch` has a row a thread. */
void cross_entropy(long threads, long rows, long width, long gradient, stored *logits, const int64_t *targets,
                   float *losses, float *scratch) {
    PARALLEL for (long row = 0; row < rows; row++) {
        stored *x = logits + row * width;
        float *powers = scratch + omp_get_thread_num() * width;
        float top = -INFINITY, total = 0, chosen = load(x[targets[row]]);
#pragma omp simd reduction(max : top)
        for (long i = 0; i < width; i++) top = load(x[i]) > top ? load(x[i]) : top;
#pragma omp simd reduction(+ : total)
        for (long i = 0; i < width; i++) total += powers[i] = exponential(load(x[i]) - top);
        losses[row] = top - chosen + logf(total);
        if (!gradient) continue;
        float share = 1 / total;
        SIMD for (long i = 0; i < width; i++) x[i] = store(powers[i] * share);
        x[targets[row]] = store(exponential(chosen - top) * share - 1);
    }
}

/* Dropout, without its scale: out = x where it is kept, or with `add`, out += that. A hash of the seed and the place
decides, so the mask is never stored. torch's generator would take a third of the step. */
void masked(long threads, long rows, long width, long add, long seed, float rate, const stored *x, stored *out) {
    uint32_t threshold = rate * 0x1p24f;
    PARALLEL for (long row = 0; row < rows; row++)
        SIMD for (long i = row * width; i < (row + 1) * width; i++) {
            uint32_t hash = (uint32_t)i * 0x9e3779b1u + (uint32_t)seed;
            hash = (hash ^ hash >> 16) * 0x85ebca6bu + (uint32_t)(seed >> 32);
            hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
            out[i] = store(load(x[i]) * (float)(hash >> 8 >= threshold) + (add ? load(out[i]) : 0));
        }
}
