// Compiled for the machine that runs it. kernels/portable.py says what each operation computes.
#include <math.h>
#include <stdint.h>

#if defined(__AVX512F__)
enum { LANES = 16, ACROSS = 4 };  // ACROSS vectors by ROWS, and their inputs, fill the registers
#elif defined(__aarch64__)
enum { LANES = 4, ACROSS = 4 };
#else
enum { LANES = 8, ACROSS = 2 };
#endif
enum { ROWS = 6, PANEL = LANES * ACROSS, DEPTH = 768, ROW_BLOCK = 32 * ROWS, PAGE = 32, HEADS = 4, LINE = 16 };

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4)));
#define AT(pointer) (*(vec *)(pointer))
#define INLINE static inline __attribute__((always_inline))
#define EACH(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < (count); index++)
// Calls with a constant count, so that the callee's loops unroll into registers.
#define CASE(count, call, ...) case count: call(count, __VA_ARGS__); break;

INLINE long least(long a, long b) { return a < b ? a : b; }

long lanes(void) { return LANES; }
long panel(void) { return PANEL; }

// `ahead` is a part of the next panel, which is fetched from memory while this one is multiplied.
INLINE void product(int rows, const float *x, long x_stride, const float *w, long depth, const float *start,
                    long start_stride, float *out, long out_stride, const float *ahead, long ahead_step) {
    vec sums[ROWS][ACROSS];
    EACH(r, rows) EACH(v, ACROSS) sums[r][v] = AT(start + r * start_stride + v * LANES);
#pragma GCC unroll 4
    for (long k = 0; k < depth; k++, w += PANEL, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        EACH(r, rows) EACH(v, ACROSS) sums[r][v] += x[r * x_stride + k] * AT(w + v * LANES);
    }
    EACH(r, rows) EACH(v, ACROSS) AT(out + r * out_stride + v * LANES) = sums[r][v];
}

// weight: [width / PANEL, depth, PANEL]
void linear(const float *x, long x_stride, long rows, long depth, const float *weight, const float *bias, long width,
            float *out) {
#pragma omp parallel
    for (long first = 0; first < rows; first += ROW_BLOCK) {
        long count = least(ROW_BLOCK, rows - first), passes = (count + ROWS - 1) / ROWS;
        long step = least(LINE, (PANEL + passes - 1) / passes);
        for (long k = 0; k < depth; k += DEPTH) {
            long deep = least(DEPTH, depth - k);
#pragma omp for schedule(static) nowait  // a thread keeps its columns from one k to the next
            for (long column = 0; column < width; column += PANEL) {
                const float *w = weight + column * depth + k * PANEL;
                for (long pass = 0, row = first; pass < passes; pass++) {
                    long some = (count + pass) / passes;  // as even as can be
                    float *own = out + row * width + column;
#define ARGUMENTS x + row * x_stride + k, x_stride, w, deep, k ? own : bias + column, k ? width : 0, own, width, \
                  w + depth * PANEL + pass * deep * step, step
                    switch (some) {
                        CASE(1, product, ARGUMENTS) CASE(2, product, ARGUMENTS) CASE(3, product, ARGUMENTS)
                        CASE(4, product, ARGUMENTS) CASE(5, product, ARGUMENTS) CASE(6, product, ARGUMENTS)
                    }
                    row += some;
                }
            }
        }
    }
}

void norm(float *x, long stride, long rows, long size, const float *weight, const float *update, long update_stride,
          float *out, double epsilon, double scale) {
#pragma omp parallel for if (rows * size > 16384)
    for (long row = 0; row < rows; row++) {
        float *own = x + row * stride, squares = 0;
        if (update)
            for (long i = 0; i < size; i++) own[i] = (own[i] + update[row * update_stride + i]) * (float)scale;
#pragma omp simd reduction(+ : squares)
        for (long i = 0; i < size; i++) squares += own[i] * own[i];
        float factor = 1 / sqrtf(squares / size + (float)epsilon);
        for (long i = 0; i < size; i++) out[row * size + i] = own[i] * factor * (weight ? weight[i] : 1);
    }
}

void rotate(const float *x, long token_stride, long head_stride, long tokens, long heads, long size, const float *cos,
            const float *sin, long rotary, float *restrict out) {
#pragma omp parallel for if (tokens * heads * size > 16384)
    for (long token = 0; token < tokens; token++)
        for (long head = 0, half = rotary / 2; head < heads; head++) {
            const float *own = x + token * token_stride + head * head_stride;
            const float *c = cos + token * rotary, *s = sin + token * rotary;
            float *turned = out + (token * heads + head) * size;
            for (long i = 0; i < half; i++) turned[i] = own[i] * c[i] - own[i + half] * s[i];
            for (long i = half; i < rotary; i++) turned[i] = own[i] * c[i] + own[i - half] * s[i];
            for (long i = rotary; i < size; i++) turned[i] = own[i];
        }
}

// keys: [pages, heads, size, PAGE]; values: [pages, heads, PAGE, size]
void store(const float *k, const float *v, long v_token_stride, long v_head_stride, const int32_t *cells, long tokens,
           long heads, long size, float *restrict keys, float *restrict values) {
#pragma omp parallel for if (tokens > 4)
    for (long token = 0; token < tokens; token++)
        for (long head = 0; head < heads; head++) {
            long block = (cells[token] / PAGE * heads + head) * PAGE * size, offset = cells[token] % PAGE;
            for (long i = 0; i < size; i++) keys[block + i * PAGE + offset] = k[(token * heads + head) * size + i];
            for (long i = 0; i < size; i++)
                values[block + offset * size + i] = v[token * v_token_stride + head * v_head_stride + i];
        }
}

// For x <= 0, to float32's precision: 2^n times a series in the remainder. It gives 0 far below, and keeps NaN.
INLINE vec exponential(vec x) {
    vec n = (x * 1.44269504f + 12582912.f) - 12582912.f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)))))));
    return (vec)((ivec)(series * (vec)((__builtin_convertvector(n, ivec) + 127) << 23)) & ~(x < -87.f));
}

// Both are g times the sigmoid of something. Without x it is the activation alone. `size` is a multiple of LANES.
void gate(const float *g, long g_stride, const float *x, long x_stride, long rows, long size, long is_gelu, float *out) {
#pragma omp parallel for if (rows * size > 16384)
    for (long row = 0; row < rows; row++)
        for (long i = 0; i < size; i += LANES) {
            vec own = AT(g + row * g_stride + i), z = is_gelu ? own * (1.595769122f + 0.0713548163f * own * own) : own;
            vec small = exponential((vec)((ivec)z | INT32_MIN));
            ivec is_negative = z < 0;
            own *= (vec)(((ivec)small & is_negative) | ((ivec)(1 + (vec){0}) & ~is_negative)) / (1 + small);
            AT(out + row * size + i) = x ? own * AT(x + row * x_stride + i) : own;
        }
}

typedef struct {
    const float *keys, *values;  // at one KV head of page 0
    const int32_t *table;
    long first, last, page_stride, size;
    float scale;
} Row;

INLINE void mix(int across, int heads, Row row, const float *weights, long length, long column, const float *totals,
                float *out) {
    vec sums[HEADS][ACROSS] = {0};
    for (long page = row.first / PAGE; page <= row.last / PAGE; page++) {
        const float *own = row.values + row.table[page] * row.page_stride + column;
        const float *next = row.values + row.table[least(page + 1, row.last / PAGE)] * row.page_stride + column;
        // The page's other places hold stale data, which a zero weight would not cancel.
        for (long at = row.first > page * PAGE ? row.first % PAGE : 0; at < least(PAGE, row.last + 1 - page * PAGE); at++) {
            EACH(line, (across * LANES + LINE - 1) / LINE) __builtin_prefetch(next + at * row.size + line * LINE, 0, 2);
            long place = (page - row.first / PAGE) * PAGE + at;
            EACH(h, heads) EACH(v, across) sums[h][v] += weights[h * length + place] * AT(own + at * row.size + v * LANES);
        }
    }
    EACH(h, heads) EACH(v, across) AT(out + h * row.size + column + v * LANES) = sums[h][v] / totals[h];
}

// A few query heads that share a KV head, in one reading of its pages.
INLINE void attend_heads(int heads, Row row, const float *q, float *scores, float *out) {
    long first = row.first / PAGE, pages = row.last / PAGE + 1 - first, length = pages * PAGE;
    for (long page = 0; page < pages; page++) {
        const float *own = row.keys + row.table[first + page] * row.page_stride;
        const float *next = page + 1 < pages ? row.keys + row.table[first + page + 1] * row.page_stride
                                             : row.values + row.table[first] * row.page_stride;
        vec sums[HEADS][PAGE / LANES] = {0};
        for (long i = 0; i < row.size; i++) {
            EACH(line, PAGE / LINE) __builtin_prefetch(next + i * PAGE + line * LINE, 0, 2);
            EACH(h, heads) EACH(v, PAGE / LANES) sums[h][v] += q[h * row.size + i] * AT(own + i * PAGE + v * LANES);
        }
        EACH(h, heads) EACH(v, PAGE / LANES) AT(scores + h * length + page * PAGE + v * LANES) = sums[h][v] * row.scale;
    }
    float totals[HEADS] = {0};
    for (int h = 0; h < heads; h++) {
        float *own = scores + h * length, best = -INFINITY;
        for (long i = 0; i < row.first % PAGE; i++) own[i] = -INFINITY;
        for (long i = row.last + 1 - first * PAGE; i < length; i++) own[i] = -INFINITY;
        vec bests = AT(own), sum = {0};
        for (long i = 0; i < length; i += LANES) {
            ivec is_more = AT(own + i) > bests;
            bests = (vec)(((ivec)AT(own + i) & is_more) | ((ivec)bests & ~is_more));
        }
        for (int lane = 0; lane < LANES; lane++) best = bests[lane] > best ? bests[lane] : best;
        for (long i = 0; i < length; i += LANES) sum += AT(own + i) = exponential(AT(own + i) - best);
        for (int lane = 0; lane < LANES; lane++) totals[h] += sum[lane];
    }
    long column = 0;
    for (; column + PANEL <= row.size; column += PANEL) mix(ACROSS, heads, row, scores, length, column, totals, out);
    for (; column < row.size; column += LANES) mix(1, heads, row, scores, length, column, totals, out);
}

// By KV head first, so that pages which neighbouring rows share are still in the cache. `size` is a multiple of LANES.
// scratch: [threads, HEADS, longest], where `longest` covers any query's pages.
void attend(const float *q, const float *keys, const float *values, const int32_t *tables, const int32_t *table_starts,
            const int32_t *newest, long queries, long kv_heads, long group, long size, long reach, float *scratch,
            long threads, long longest, float *out, double scale) {
    long taken = 0;
#pragma omp parallel num_threads(threads)
    {
        float *scores = scratch + __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED) * HEADS * longest;
#pragma omp for schedule(dynamic, 2)
        for (long task = 0; task < kv_heads * queries; task++) {
            long head = task / queries, query = task % queries, last = newest[query];
            Row row = {keys + head * PAGE * size, values + head * PAGE * size, tables + table_starts[query],
                       last < reach ? 0 : last + 1 - reach, last, kv_heads * PAGE * size, size, scale};
            for (long member = 0; member < group; member += HEADS) {
                long at = ((query * kv_heads + head) * group + member) * size;
                switch (least(HEADS, group - member)) {
                    CASE(1, attend_heads, row, q + at, scores, out + at) CASE(2, attend_heads, row, q + at, scores, out + at)
                    CASE(3, attend_heads, row, q + at, scores, out + at) CASE(4, attend_heads, row, q + at, scores, out + at)
                }
            }
        }
    }
}
