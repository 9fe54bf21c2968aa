// Compiled for the machine that runs it. kernels/portable.py says what each operation computes.
// PAGE comes from the command line.
#include "vectors.h"

long lanes(void) { return LANES; }
long panel(void) { return PANEL; }

// A weight's low 16 bits are zero if it came from a bfloat16 checkpoint. Two vectors of those are stored as one, which
// halves what a step reads from memory and changes no bit. Only the first pass over a panel takes them apart.
enum { WHOLE, HALVES, HALVES_KEPT };
enum { MANY_PASSES = 5 };

// How many words one input's weights take in a panel.
int words_for(const uint32_t *weight, long count) {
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

// `ahead` is a part of the next panel, which is fetched from memory while this one is multiplied.
INLINE void product(int rows, int form, const float *x, long x_stride, const float *w, long depth, const float *start,
                    long start_stride, float *out, long out_stride, const float *ahead, long ahead_step, float *kept) {
    vec sums[ROWS][ACROSS], weights[ACROSS];
    EACH(r, rows) EACH(v, ACROSS) sums[r][v] = AT(start + r * start_stride + v * LANES);
#pragma GCC unroll 4
    for (long k = 0; k < depth; k++, w += form == WHOLE ? PANEL : PANEL / 2, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        EACH(v, ACROSS) {
            uvec both = (uvec)AT(w + (form == WHOLE ? v : v / 2) * LANES);
            weights[v] = (vec)(form == WHOLE ? both : v % 2 ? both << 16 : both & 0xffff0000);
            if (form == HALVES_KEPT) AT(kept + k * PANEL + v * LANES) = weights[v];
        }
        EACH(r, rows) EACH(v, ACROSS) sums[r][v] += x[r * x_stride + k] * weights[v];
    }
    EACH(r, rows) EACH(v, ACROSS) AT(out + r * out_stride + v * LANES) = sums[r][v];
}

void linear(const float *x, long x_stride, long rows, long depth, const float *panels, long words, const float *bias,
            long width, float *out) {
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
                    const float *w = panels + (column / PANEL * depth + k) * words;
                    float *sums = out + row * width + column;
#define PRODUCT(form, from) UP_TO_ROWS(height, product, form, x + row * x_stride + k, x_stride, from, deep, \
            k ? sums : bias + column, k ? width : 0, sums, width, w + depth * words + pass * deep * step, step, kept)
                    if (words == PANEL || kept_column == column) PRODUCT(WHOLE, words == PANEL ? w : kept)
                    else if (passes < MANY_PASSES) PRODUCT(HALVES, w)
                    else { PRODUCT(HALVES_KEPT, w) kept_column = column; }
                }
            }
        }
    }
}

void norm(float *x, long stride, long rows, long size, const float *weight, const float *bias, const float *update,
          long update_stride, float *out, double epsilon, double scale) {
#pragma omp parallel for if (rows * size > 16384)
    for (long row = 0; row < rows; row++) {
        float *values = x + row * stride, squares = 0, mean = 0;
        if (update)
            for (long i = 0; i < size; i++) values[i] = (values[i] + update[row * update_stride + i]) * (float)scale;
        if (bias) {
#pragma omp simd reduction(+ : mean)
            for (long i = 0; i < size; i++) mean += values[i];
            mean /= size;
        }
#pragma omp simd reduction(+ : squares)
        for (long i = 0; i < size; i++) squares += (values[i] - mean) * (values[i] - mean);
        float factor = 1 / sqrtf(squares / size + (float)epsilon);
        float *restrict normed = out + row * size;
        for (long i = 0; i < size; i++) normed[i] = (values[i] - mean) * factor;
        if (weight)
            for (long i = 0; i < size; i++) normed[i] *= weight[i];
        if (bias)
            for (long i = 0; i < size; i++) normed[i] += bias[i];
    }
}

void rotate(const float *x, long token_stride, long head_stride, long tokens, long heads, long size, const float *cos,
            const float *sin, long rotary, long sections, float *restrict out) {
#pragma omp parallel for if (tokens * heads * size > 16384)
    for (long token = 0; token < tokens; token++)
        for (long head = 0, half = rotary / sections / 2; head < heads; head++) {
            const float *values = x + token * token_stride + head * head_stride;
            const float *c = cos + token * rotary, *s = sin + token * rotary;
            float *turned = out + (token * heads + head) * size;
            for (long low = 0, high = half; low < rotary; low += 2 * half, high += 2 * half) {
                for (long i = low; i < high; i++) turned[i] = values[i] * c[i] - values[i + half] * s[i];
                for (long i = high; i < high + half; i++) turned[i] = values[i] * c[i] + values[i - half] * s[i];
            }
            for (long i = rotary; i < size; i++) turned[i] = values[i];
        }
}

// keys: [pages, heads, size, PAGE]; values: [pages, heads, PAGE, size]
void store(const float *k, long k_token_stride, long k_head_stride, const float *v, long v_token_stride,
           long v_head_stride, const int32_t *cells, long tokens, long heads, long size, float *restrict keys,
           float *restrict values) {
#pragma omp parallel for collapse(2) if (tokens > 4)
    for (long head = 0; head < heads; head++)
        for (long token = 0; token < tokens; token++) {
            long block = (cells[token] / PAGE * heads + head) * PAGE * size, offset = cells[token] % PAGE;
            // In decoding, each of a key's numbers goes to a line that is not in the cache.
            long next = cells[least(token + 1, tokens - 1)];
            const float *ahead = keys + (next / PAGE * heads + head) * PAGE * size + next % PAGE;
            for (long i = 0; i < size; i++) {
                __builtin_prefetch(ahead + i * PAGE, 1, 2);
                keys[block + i * PAGE + offset] = k[token * k_token_stride + head * k_head_stride + i];
            }
            for (long i = 0; i < size; i++)
                values[block + offset * size + i] = v[token * v_token_stride + head * v_head_stride + i];
        }
}

// Both are g times the sigmoid of something. Without x it is the activation alone. `size` is a multiple of LANES.
void gate(const float *g, long g_stride, const float *x, long x_stride, long rows, long size, long is_gelu,
          float *out) {
#pragma omp parallel for if (rows * size > 16384)
    for (long row = 0; row < rows; row++)
        for (long i = 0; i < size; i += LANES) {
            vec value = AT(g + row * g_stride + i);
            vec z = is_gelu ? value * (1.595769122f + 0.0713548163f * value * value) : value;
            vec small = exponential((vec)((ivec)z | INT32_MIN));
            value *= either(z < 0, small, all(1)) / (1 + small);
            AT(out + row * size + i) = x ? value * AT(x + row * x_stride + i) : value;
        }
}

// Queries `low` to `high` - 1 read places `from` to `to` - 1, for which they have the same pages.
// The places lie within CHUNK of the first one's page.
typedef struct {
    const int32_t *table;
    long low, high, from, to;
    long end;  // how many pages the tile has queued, up to and with this stretch
} Stretch;

// A stretch waits in a queue until so many pages are queued behind it. Those are prefetched while it is computed.
enum { AHEAD = CHUNK / PAGE, QUEUE = 4 * AHEAD };
typedef struct { long page, line; } Cursor;

// Neighbouring queries at one KV head. A line is one query head of one of them.
typedef struct {
    const float *keys, *values, *q;  // each at that head, as is `out`
    float *out, *best, *totals;      // the softmax so far: its weighted sums, and by line its top score and divisor
    const int32_t *tables, *table_starts, *newest;
    long page_stride, q_token_stride, q_head_stride, out_stride, group, size, reach;
    float scale;
    Stretch stretches[QUEUE];  // a ring, as is the next
    long page_offsets[QUEUE], stretches_queued, stretches_done, pages_queued;
    Cursor fetched;
} Tile;

INLINE long first_of(const Tile *tile, long query) { return most(0, tile->newest[query] + 1 - tile->reach); }

INLINE long page_of(const Tile *tile, long query, long index) {
    int is_read = index >= first_of(tile, query) / PAGE && index <= tile->newest[query] / PAGE;
    return is_read ? tile->tables[tile->table_starts[query] + index] : -1;
}

// Called once for each PANEL floats that are read, it keeps pace with the reading. Memory delivers scattered pages
// over twice as fast in four streams as in one, so this takes both halves of a page's keys and values together.
INLINE void prefetch(const Tile *tile, Cursor *cursor, long step) {
    if (!cursor || step % (4 * LINE / PANEL) || cursor->page == tile->pages_queued) return;
    long half = PAGE * tile->size / 2;
    long at = tile->page_offsets[(unsigned long)cursor->page % QUEUE] + cursor->line * LINE;
    EACH(part, 4) __builtin_prefetch((part < 2 ? tile->keys : tile->values) + at + part % 2 * half, 0, 2);
    if (++cursor->line * LINE >= half) *cursor = (Cursor){cursor->page + 1, 0};
}

INLINE void score(int lines, const Tile *tile, Stretch stretch, Cursor *cursor, const float **q,
                  float (*scores)[CHUNK]) {
    long base = stretch.from / PAGE * PAGE;
    for (long place = base; place < stretch.to; place += PANEL) {
        const float *keys[ACROSS];
        EACH(v, ACROSS) {
            long at = place + v * LANES;
            keys[v] = tile->keys + stretch.table[least(at, stretch.to - 1) / PAGE] * tile->page_stride + at % PAGE;
        }
        vec sums[ROWS][ACROSS] = {0};
        for (long i = 0; i < tile->size; i++) {
            prefetch(tile, cursor, i);
            EACH(r, lines) EACH(v, ACROSS) sums[r][v] += q[r][i] * AT(keys[v] + i * PAGE);
        }
        EACH(r, lines) EACH(v, ACROSS) AT(scores[r] + place - base + v * LANES) = sums[r][v] * tile->scale;
    }
}

// Turns a line's scores into weights. Returns the factor for what it has summed before.
static float weigh(const Tile *tile, Stretch stretch, long line, float *scores) {
    long query = line / tile->group, base = stretch.from / PAGE * PAGE;
    long length = (stretch.to - base + LANES - 1) / LANES * LANES;
    for (long i = 0; i < least(length, most(stretch.from, first_of(tile, query)) - base); i++) scores[i] = -INFINITY;
    for (long i = most(0, least(stretch.to, tile->newest[query] + 1) - base); i < length; i++) scores[i] = -INFINITY;
    float before = tile->best[line];
    vec bests = all(before), sum = {0};
    for (long i = 0; i < length; i += LANES) bests = larger(AT(scores + i), bests);
    float best = largest(bests), fade = exponential(all(before - best))[0];
    for (long i = 0; i < length; i += LANES) sum += AT(scores + i) = exponential(AT(scores + i) - best);
    tile->best[line] = best, tile->totals[line] = tile->totals[line] * fade + summed(sum);
    return fade;
}

INLINE void mix(int across, int lines, const Tile *tile, Stretch stretch, Cursor *cursor, float (*weights)[CHUNK],
                const float *fades, float **out, long column) {
    vec sums[ROWS][ACROSS];
    EACH(r, lines) EACH(v, across) sums[r][v] = AT(out[r] + column + v * LANES) * fades[r];
    long base = stretch.from / PAGE * PAGE, size = tile->size;
    for (long start = base; start < stretch.to; start += PAGE) {
        const float *values = tile->values + stretch.table[start / PAGE] * tile->page_stride + column;
        // A page's other places hold stale data, which a zero weight would not cancel.
        for (long at = most(0, stretch.from - start); at < least(PAGE, stretch.to - start); at++) {
            prefetch(tile, cursor, at);
            EACH(r, lines) EACH(v, across)
                sums[r][v] += weights[r][start - base + at] * AT(values + at * size + v * LANES);
        }
    }
    EACH(r, lines) EACH(v, across) AT(out[r] + column + v * LANES) = sums[r][v];
}

INLINE void absorb(int lines, const Tile *tile, Stretch stretch, Cursor *cursor, long first_line) {
    const float *q[ROWS];
    float *out[ROWS], fades[ROWS], scores[ROWS][CHUNK] __attribute__((aligned(64)));
    for (int r = 0; r < lines; r++) {
        long query = (first_line + r) / tile->group, head = (first_line + r) % tile->group;
        q[r] = tile->q + query * tile->q_token_stride + head * tile->q_head_stride;
        out[r] = tile->out + query * tile->out_stride + head * tile->size;
    }
    score(lines, tile, stretch, cursor, q, scores);
    for (int r = 0; r < lines; r++) fades[r] = weigh(tile, stretch, first_line + r, scores[r]);
    long column = 0;
    for (; column + PANEL <= tile->size; column += PANEL)
        mix(ACROSS, lines, tile, stretch, cursor, scores, fades, out, column);
    for (; column < tile->size; column += LANES) mix(1, lines, tile, stretch, cursor, scores, fades, out, column);
}

// Computes the queued stretches that have at least `behind` pages queued behind them.
static void drain(Tile *tile, long behind) {
    for (; tile->stretches_done < tile->stretches_queued; tile->stretches_done++) {
        Stretch stretch = tile->stretches[tile->stretches_done % QUEUE];
        if (tile->pages_queued - stretch.end < behind) return;
        Cursor cursor = tile->fetched.page < stretch.end ? (Cursor){stretch.end, 0} : tile->fetched;
        // Only the first lines read the stretch from memory, so only they have prefetching to keep pace with.
        long line = stretch.low * tile->group, stop = stretch.high * tile->group;
        UP_TO_ROWS(least(ROWS, stop - line), absorb, tile, stretch, &cursor, line)
        while ((line += ROWS) < stop) UP_TO_ROWS(least(ROWS, stop - line), absorb, tile, stretch, 0, line)
        tile->fetched = cursor;
    }
}

static void read_together(Tile *tile, long low, long high, long from, long to) {
    const int32_t *table = tile->tables + tile->table_starts[low];
    for (long end; from < to; from = end) {
        end = least(to, from / PAGE * PAGE + CHUNK);
        for (long index = from / PAGE; index * PAGE < end; index++)
            tile->page_offsets[tile->pages_queued++ % QUEUE] = table[index] * tile->page_stride;
        tile->stretches[tile->stretches_queued++ % QUEUE] = (Stretch){table, low, high, from, end, tile->pages_queued};
        drain(tile, AHEAD);
    }
}

// From the page at `index` on, neighbours go together for as long as they have the same pages: a prompt's tokens,
// a draft's, and the rows behind one prefix.
static void walk(Tile *tile, long low, long high, long index) {
    for (long next; low < high; low = next) {
        long page = page_of(tile, low, index), from = first_of(tile, low), to = tile->newest[low] + 1;
        for (next = low + 1; next < high && page_of(tile, next, index) == page; next++)
            from = least(from, first_of(tile, next)), to = most(to, tile->newest[next] + 1);
        if (index * PAGE >= to) continue;
        long stop = index + 1;
        for (; stop * PAGE < to; stop++) {
            long query = low + 1, first_page = page_of(tile, low, stop);
            while (query < next && page_of(tile, query, stop) == first_page) query++;
            if (query < next || (first_page < 0) != (page < 0)) break;
        }
        if (page >= 0) read_together(tile, low, next, most(from, index * PAGE), least(to, stop * PAGE));
        walk(tile, low, next, stop);
    }
}

// `size` is a multiple of LANES. A tile has `together` queries.
void attend(const float *q, long q_token_stride, long q_head_stride, const float *keys, const float *values,
            const int32_t *tables, const int32_t *table_starts, const int32_t *newest, long queries, long kv_heads,
            long group, long size, long reach, long together, float *out, double scale) {
    long out_stride = kv_heads * group * size, tiles = (queries + together - 1) / together;
#pragma omp parallel for schedule(dynamic)
    for (long task = 0; task < kv_heads * tiles; task++) {
        long head = task / tiles, first = task % tiles * together, lines = least(together, queries - first) * group;
        float best[lines], totals[lines];
        Tile tile = {keys + head * PAGE * size, values + head * PAGE * size,
                     q + first * q_token_stride + head * group * q_head_stride,
                     out + first * out_stride + head * group * size, best, totals, tables, table_starts + first,
                     newest + first, kv_heads * PAGE * size, q_token_stride, q_head_stride, out_stride, group, size,
                     reach, scale};
#define SUMS(line) (tile.out + line / group * out_stride + line % group * size)
        for (long line = 0; line < lines; line++) {
            best[line] = -FLT_MAX, totals[line] = 0;
            for (long i = 0; i < size; i += LANES) AT(SUMS(line) + i) = (vec){0};
        }
        walk(&tile, 0, lines / group, 0);
        drain(&tile, 0);
        for (long line = 0; line < lines; line++)
            for (long i = 0; i < size; i += LANES) AT(SUMS(line) + i) /= totals[line];
    }
}
