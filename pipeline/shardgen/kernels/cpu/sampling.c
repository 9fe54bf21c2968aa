// Choosing tokens, as kernels/sampling.py does, but with no sort, and with random numbers only where they can count.
#include <stdlib.h>

#include "vectors.h"

enum { BLOCK = 256, NO_TOKEN = -1 };

// NaN if the line has one.
static float best_of(const float *line, long size) {
    vec bests = all(-INFINITY);
    ivec is_nan = {0};
    long i = 0;
    for (; i + LANES <= size; i += LANES) bests = larger(AT(line + i), bests), is_nan |= AT(line + i) != AT(line + i);
    for (; i < size; i++) bests = larger(all(line[i]), bests), is_nan[0] |= line[i] != line[i];
    for (int lane = 0; lane < LANES; lane++)
        if (is_nan[lane]) return NAN;
    return largest(bests);
}

void greedy(const real *logits, long stride, long lines, long size, int32_t *tokens) {
#pragma omp parallel for if (lines * size > 16384)
    for (long row = 0; row < lines; row++) {
        float best = -INFINITY, block[BLOCK];
        tokens[row] = NO_TOKEN;
        for (long first = 0; first < size && !isnan(best); first += BLOCK) {
            long count = least(BLOCK, size - first), index = 0;
            for (long i = 0; i < count; i++) block[i] = wide(logits[row * stride + first + i]);
            float top = best_of(block, count);
            if (top <= best) continue;
            while (block[index] < top) index++;
            best = top, tokens[row] = isfinite(top) ? first + index : NO_TOKEN;
        }
    }
}

static float gumbel(uint64_t seed, uint64_t position, uint64_t index) {
    uint64_t x = seed + ((position << 24) + index) * 0x9E3779B97F4A7C15u;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return -log(-log((((x ^ x >> 31) >> 12) + 0.5) * 0x1p-52));
}

// The largest score from `low` up at which those at or above it weigh `target` or more. Without weights each counts 1.
// Each pass halves the range, and then narrows it to scores that occur. `size` is a multiple of LANES.
static float threshold(const float *scores, const float *weights, long size, float low, float target) {
    for (float high = 0; low < high;) {
        float pivot = low / 2 + high / 2 < high ? low / 2 + high / 2 : low;
        vec mass = {0}, above = all(-INFINITY), below = all(low);  // `above` is negated
        for (long i = 0; i < size; i += LANES) {
            ivec is_above = AT(scores + i) > pivot;
            mass += either(is_above, weights ? AT(weights + i) : all(1), all(0));
            above = larger(either(is_above, -AT(scores + i), above), above);
            below = larger(either(is_above, below, AT(scores + i)), below);
        }
        if (summed(mass) >= target) low = -largest(above);
        else high = largest(below);
    }
    return low;
}

// Sets the weights, which are 0 below `floor`, and returns their sum.
static float weigh(const float *scores, float *weights, long size, float floor) {
    vec total = {0};
    for (long i = 0; i < size; i += LANES)
        total += AT(weights + i) = either(AT(scores + i) >= floor, exponential(AT(scores + i)), all(0));
    return summed(total);
}

// places: [2, lines]. filters: [4, lines], as `Filters.by_line`
void sample(const float *logits, long stride, long lines, long size, const uint64_t *places, const double *filters,
            int32_t *tokens) {
    long padded = (size + LANES - 1) / LANES * LANES;
#pragma omp parallel if (lines * size > 4096)
    {
        float *scores = malloc(2 * padded * sizeof *scores), *weights = scores + padded;
#pragma omp for schedule(dynamic, 4)
        for (long row = 0; row < lines; row++) {
            float best = best_of(logits + row * stride, size), floor = -FLT_MAX;
            double temperature = filters[row], top_k = filters[lines + row];
            double top_p = filters[2 * lines + row], min_p = filters[3 * lines + row];
            tokens[row] = NO_TOKEN;
            if (!scores || !isfinite(best)) continue;
            AT(scores + padded - LANES) = all(-INFINITY);
            memcpy(scores, logits + row * stride, size * sizeof *scores);
            for (long i = 0; i < padded; i += LANES) AT(scores + i) = (AT(scores + i) - best) / (float)temperature;

            // Below -88 a weight is 0 in any case.
            if (top_k > 0) floor = threshold(scores, 0, padded, -88, top_k);
            float total = weigh(scores, weights, padded, floor);
            if (top_p < 1)  // all that lie below the start of this search weigh less than 1 - top_p together
                floor = threshold(scores, weights, padded, fmaxf(floor, logf((1 - top_p) / size)), top_p * total);
            if (min_p > 0) floor = fmaxf(floor, log(min_p));

            long chosen = 0;
            float top = -INFINITY;
            for (long first = 0; first < padded; first += BLOCK) {
                vec mass = {0};
                for (long i = first; i < least(first + BLOCK, padded); i += LANES)
                    mass += either(AT(scores + i) >= floor, AT(weights + i), all(0));
                if (!(summed(mass) > 0)) continue;
                float score = logf(summed(mass)) + gumbel(places[row], places[lines + row], BLOCK + first / BLOCK);
                if (score > top) top = score, chosen = first;
            }
            top = -INFINITY;
            for (long i = chosen; i < least(chosen + BLOCK, size); i++) {
                if (scores[i] < floor) continue;
                float score = scores[i] + gumbel(places[row], places[lines + row], i - chosen);
                if (score > top) top = score, tokens[row] = i;
            }
        }
        free(scores);
    }
}
