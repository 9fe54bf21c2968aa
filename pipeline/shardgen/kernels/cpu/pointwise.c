// Norms, rotary embedding and gated activations.
#include "vectors.h"

void norm(real *x, long stride, long rows, long size, const float *weight, const float *bias, const real *update,
          long update_stride, real *out, double epsilon, double scale) {
#pragma omp parallel for if (rows * size > 16384)
    for (long row = 0; row < rows; row++) {
        real *restrict stored = x + row * stride, *restrict normed = out + row * size;
        float values[size], squares = 0, mean = 0;
        if (update)
            for (long i = 0; i < size; i++)
                stored[i] = narrow((wide(stored[i]) + wide(update[row * update_stride + i])) * (float)scale);
        for (long i = 0; i < size; i++) values[i] = wide(stored[i]);
        if (bias) {
#pragma omp simd reduction(+ : mean)
            for (long i = 0; i < size; i++) mean += values[i];
            mean /= size;
        }
#pragma omp simd reduction(+ : squares)
        for (long i = 0; i < size; i++) squares += (values[i] - mean) * (values[i] - mean);
        float factor = 1 / sqrtf(squares / size + (float)epsilon);
        for (long i = 0; i < size; i++) values[i] = (values[i] - mean) * factor;
        if (weight)
            for (long i = 0; i < size; i++) values[i] *= weight[i];
        if (bias)
            for (long i = 0; i < size; i++) values[i] += bias[i];
        for (long i = 0; i < size; i++) normed[i] = narrow(values[i]);
    }
}

void rotate(const real *x, long token_stride, long head_stride, long tokens, long heads, long size, const real *cos,
            const real *sin, long rotary, long sections, real *restrict out) {
#pragma omp parallel for if (tokens * heads * size > 16384)
    for (long token = 0; token < tokens; token++)
        for (long head = 0, half = rotary / sections / 2; head < heads; head++) {
            const real *values = x + token * token_stride + head * head_stride;
            const real *c = cos + token * rotary, *s = sin + token * rotary;
            real *turned = out + (token * heads + head) * size;
            for (long low = 0, high = half; low < rotary; low += 2 * half, high += 2 * half) {
                for (long i = low; i < high; i++)
                    turned[i] = narrow(wide(values[i]) * wide(c[i]) - wide(values[i + half]) * wide(s[i]));
                for (long i = high; i < high + half; i++)
                    turned[i] = narrow(wide(values[i]) * wide(c[i]) + wide(values[i - half]) * wide(s[i]));
            }
            for (long i = rotary; i < size; i++) turned[i] = values[i];
        }
}

// Both are g times the sigmoid of something. Without x it is the activation alone. `size` is a multiple of LANES.
void gate(const real *g, long g_stride, const real *x, long x_stride, long rows, long size, long is_gelu, real *out) {
#pragma omp parallel for if (rows * size > 16384)
    for (long row = 0; row < rows; row++)
        for (long i = 0; i < size; i += LANES) {
            vec value = load(g + row * g_stride + i);
            vec z = is_gelu ? value * (1.595769122f + 0.0713548163f * value * value) : value;
            vec small = exponential_for_real((vec)((ivec)z | INT32_MIN));
            value *= either(z < 0, small, all(1)) / (1 + small);
            put(out + row * size + i, x ? value * load(x + row * x_stride + i) : value);
        }
}
