// Matrix products over weights that were packed once.
#include <stdlib.h>

#include "vectors.h"

long lanes(void) { return LANES; }
long panel(void) { return PANEL; }

// A float32 weight's low 16 bits are zero if it came from a bfloat16 checkpoint. Two vectors of those are stored as
// one, which halves what a step reads from memory and changes no bit. Only the first pass over a panel takes them apart.
enum { WHOLE, HALVES, HALVES_KEPT };
enum { MANY_PASSES = 5 };

// How many words one step of the depth takes in a panel. Here a depth is in words too.
int words_for(const uint32_t *weight, long count) {
    if (BFLOAT16) return PANEL;
    uint32_t used = 0;
#pragma omp parallel for reduction(| : used)
    for (long i = 0; i < count; i++) used |= weight[i];
    return used & 0xffff ? PANEL : PANEL / 2;
}

// weight: [width, depth], with a multiple of PANEL as its width; panels: [width / PANEL, depth, words]
void pack(const uint32_t *weight, long width, long depth, long words, uint32_t *panels) {
#pragma omp parallel for
    for (long column = 0; column < width; column += PANEL)
        for (long k = 0; k < depth; k++) {
            const uint32_t *from = weight + column * depth + k;
            uint32_t *to = panels + (column / PANEL * depth + k) * words;
            for (long i = 0; i < words; i++) {
                long high = i + i / LANES * LANES;
                to[i] = words == PANEL ? from[i * depth] : from[high * depth] | from[(high + LANES) * depth] >> 16;
            }
        }
}

// Where a product's sums start, and where they go: to `out` once they are whole, and else to `partial`.
typedef struct {
    const float *start;
    long start_stride, width;
    float *partial;
    real *out;
} Sums;

// `ahead` is a part of the next panel, which is fetched from memory while this one is multiplied.
INLINE void product(int rows, int form, const real *x, long x_stride, const float *w, long depth, Sums where,
                    const float *ahead, long ahead_step, float *kept) {
    vec sums[ROWS][ACROSS], weights[ACROSS];
    EACH(r, rows) EACH(v, ACROSS) sums[r][v] = AT(where.start + r * where.start_stride + v * LANES);
#pragma GCC unroll 4
    for (long k = 0; k < depth; k++, w += form == WHOLE ? PANEL : PANEL / 2, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        EACH(v, ACROSS) {
            uvec both = (uvec)AT(w + (form == WHOLE ? v : v / 2) * LANES);
            weights[v] = (vec)(form == WHOLE ? both : v % 2 ? both << 16 : both & 0xffff0000);
            if (form == HALVES_KEPT) AT(kept + k * PANEL + v * LANES) = weights[v];
        }
        EACH(r, rows) EACH(v, ACROSS) sums[r][v] = multiply_add(sums[r][v], x + r * x_stride + k * PER_WORD, weights[v]);
    }
    if (where.out) EACH(r, rows) EACH(v, ACROSS) put(where.out + r * where.width + v * LANES, sums[r][v]);
    else EACH(r, rows) EACH(v, ACROSS) AT(where.partial + r * where.width + v * LANES) = sums[r][v];
}

// Returns 1 if memory ran out.
int linear(const real *x, long x_stride, long rows, long depth, const float *panels, long words, const float *bias,
           long width, real *out) {
    int needs_room = BFLOAT16 && depth > DEPTH && rows;
    float *partial = needs_room ? malloc(rows * width * sizeof *partial) : (float *)out;
    if (needs_room && !partial) return 1;
#pragma omp parallel
    for (long first = 0; first < rows; first += ROW_BLOCK) {
        long count = least(ROW_BLOCK, rows - first), passes = (count + ROWS - 1) / ROWS;
        long step = least(LINE, (words + passes - 1) / passes);
        float kept[DEPTH * PANEL] __attribute__((aligned(64)));
        for (long k = 0; k < depth; k += DEPTH) {
            long deep = least(DEPTH, depth - k), kept_column = -1;
#pragma omp for collapse(2) schedule(static) nowait  // a thread keeps its share from one k to the next
            for (long column = 0; column < width; column += PANEL) {
                for (long pass = 0; pass < passes; pass++) {
                    long row = first + count * pass / passes, height = first + count * (pass + 1) / passes - row;
                    long at = row * width + column;
                    const float *w = panels + (column / PANEL * depth + k) * words;
                    Sums where = {k ? partial + at : bias + column, k ? width : 0, width, partial + at,
                                  k + deep == depth ? out + at : 0};
#define PRODUCT(form, from) UP_TO_ROWS(height, product, form, x + row * x_stride + k * PER_WORD, x_stride, from, deep, \
                                       where, w + depth * words + pass * deep * step, step, kept)
                    if (BFLOAT16 || words == PANEL || kept_column == column) PRODUCT(WHOLE, words == PANEL ? w : kept)
                    else if (passes < MANY_PASSES) PRODUCT(HALVES, w)
                    else { PRODUCT(HALVES_KEPT, w) kept_column = column; }
                }
            }
        }
    }
    if (needs_room) free(partial);
    return 0;
}
