/* Kernels that work on each token alone: RMSNorm, SwiGLU, cross-entropy and dropout.

Their tensors are [rows][width], with a row for each token. Each kernel makes one pass over memory, where torch would
make one for every operation. A name that begins with `d_` is the gradient of the loss with respect to that tensor. */
#include "numbers.h"

static inline float inverse_rms(const stored *x, long width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (long i = 0; i < width; i++) squares += load(x[i]) * load(x[i]);
    return 1 / sqrtf(squares / width + eps);
}

/* Compute sum = x + branch and y = RMSNorm(sum). If `branch` is null, `sum` must be x itself. */
void norm_forward(long threads, long rows, long width, float eps, const stored *x, const stored *branch,
                  const float *weight, stored *sum, stored *y) {
    PARALLEL for (long start = 0; start < rows * width; start += width) {
        if (branch) SIMD for (long i = start; i < start + width; i++) sum[i] = store(load(x[i]) + load(branch[i]));
        float scale = inverse_rms(sum + start, width, eps);
        SIMD for (long i = 0; i < width; i++) y[start + i] = store(load(sum[start + i]) * scale * weight[i]);
    }
}

/* Compute the gradients of `norm_forward`. `d_x` is the gradient of both x and the branch.

`d_sum` is the gradient that came back along the residual stream, or null. `d_weight` is null, or has a row for each
thread, which the thread adds to. */
void norm_backward(long threads, long rows, long width, float eps, const stored *sum, const float *weight,
                   const stored *d_y, const stored *d_sum, stored *d_x, float *d_weight) {
    PARALLEL for (long start = 0; start < rows * width; start += width) {
        const stored *x = sum + start;
        const stored *d = d_y + start;
        float scale = inverse_rms(x, width, eps);
        /* The norm ignores the length of x, so the part of the gradient that points along x is removed. */
        float along_x = 0;
        float gradient[width];
#pragma omp simd reduction(+ : along_x)
        for (long i = 0; i < width; i++) along_x += load(d[i]) * weight[i] * load(x[i]);
        along_x *= scale * scale / width;
        SIMD for (long i = 0; i < width; i++) gradient[i] = scale * (load(d[i]) * weight[i] - load(x[i]) * along_x);
        if (d_sum) SIMD for (long i = 0; i < width; i++) gradient[i] += load(d_sum[start + i]);
        SIMD for (long i = 0; i < width; i++) d_x[start + i] = store(gradient[i]);
        if (d_weight) {
            float *thread_d_weight = d_weight + omp_get_thread_num() * width;
            SIMD for (long i = 0; i < width; i++) thread_d_weight[i] += load(d[i]) * load(x[i]) * scale;
        }
    }
}

static inline float sigmoid(float x) { return 1 / (1 + fast_exp(x < -60 ? 60 : -x)); }

/* Compute y = silu(gate) * up. `y` may be `gate` itself. */
void swiglu_forward(long threads, long rows, long width, const stored *gate, const stored *up, stored *y) {
    PARALLEL for (long start = 0; start < rows * width; start += width) {
        SIMD for (long i = start; i < start + width; i++)
            y[i] = store(load(gate[i]) * sigmoid(load(gate[i])) * load(up[i]));
    }
}

void swiglu_backward(long threads, long rows, long width, const stored *gate, const stored *up, const stored *d_y,
                     stored *d_gate, stored *d_up) {
    PARALLEL for (long start = 0; start < rows * width; start += width) {
        SIMD for (long i = start; i < start + width; i++) {
            float x = load(gate[i]);
            float sigmoid_x = sigmoid(x);
            float d = load(d_y[i]) * sigmoid_x;
            d_gate[i] = store(d * load(up[i]) * (1 + x * (1 - sigmoid_x)));
            d_up[i] = store(d * x);
        }
    }
}

/* Compute each row's cross-entropy. With `wants_gradient`, replace the row's logits by the gradient of that loss.

`scratch` has `width` floats for each thread. */
void cross_entropy(long threads, long rows, long width, long wants_gradient, stored *logits, const int64_t *targets,
                   float *losses, float *scratch) {
    PARALLEL for (long row = 0; row < rows; row++) {
        stored *x = logits + row * width;
        float *exps = scratch + omp_get_thread_num() * width;
        float max_logit = -INFINITY;
        float total = 0;
        float target_logit = load(x[targets[row]]);
#pragma omp simd reduction(max : max_logit)
        for (long i = 0; i < width; i++) max_logit = load(x[i]) > max_logit ? load(x[i]) : max_logit;
#pragma omp simd reduction(+ : total)
        for (long i = 0; i < width; i++) total += exps[i] = fast_exp(load(x[i]) - max_logit);
        losses[row] = max_logit - target_logit + logf(total);
        if (!wants_gradient) continue;
        float inverse_total = 1 / total;
        SIMD for (long i = 0; i < width; i++) x[i] = store(exps[i] * inverse_total);
        x[targets[row]] = store(fast_exp(target_logit - max_logit) * inverse_total - 1);
    }
}

/* Apply dropout without its rescaling: out = x where x is kept and 0 elsewhere or, with `add`, out += that.

A hash of the seed and the index decides what is kept, so the mask is never stored and the same seed gives it again.
torch's own generator would take a third of the step. */
void dropout(long threads, long rows, long width, long add, long seed, float rate, const stored *x, stored *out) {
    uint32_t threshold = rate * 0x1p24f;
    PARALLEL for (long row = 0; row < rows; row++)
        SIMD for (long i = row * width; i < (row + 1) * width; i++) {
            uint32_t hash = (uint32_t)i * 0x9e3779b1u + (uint32_t)seed;
            hash = (hash ^ hash >> 16) * 0x85ebca6bu + (uint32_t)(seed >> 32);
            hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
            out[i] = store(load(x[i]) * (float)(hash >> 8 >= threshold) + (add ? load(out[i]) : 0));
        }
}
