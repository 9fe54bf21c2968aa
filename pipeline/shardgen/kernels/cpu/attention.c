// Storing keys and values in pages, and attending to them.
#include "vectors.h"

// keys: [pages, heads, size, PAGE]; values: [pages, heads, PAGE, size]
void store(const real *k, long k_token_stride, long k_head_stride, const real *v, long v_token_stride,
           long v_head_stride, const int32_t *cells, long tokens, long heads, long size, real *restrict keys,
           real *restrict values) {
#pragma omp parallel for collapse(2) if (tokens > 4)
    for (long head = 0; head < heads; head++)
        for (long token = 0; token < tokens; token++) {
            long block = (cells[token] / PAGE * heads + head) * PAGE * size, offset = cells[token] % PAGE;
            // In decoding, each of a key's numbers goes to a line that is not in the cache.
            long next = cells[least(token + 1, tokens - 1)];
            const real *ahead = keys + (next / PAGE * heads + head) * PAGE * size + next % PAGE;
            for (long i = 0; i < size; i++) {
                __builtin_prefetch(ahead + i * PAGE, 1, 2);
                keys[block + i * PAGE + offset] = k[token * k_token_stride + head * k_head_stride + i];
            }
            for (long i = 0; i < size; i++)
                values[block + offset * size + i] = v[token * v_token_stride + head * v_head_stride + i];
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
    const real *keys, *values, *q;  // each at that head
    float *sums, *best, *totals;    // the softmax so far, by line: its weighted sums, top score and divisor
    const int32_t *tables, *table_starts, *newest;
    long page_stride, q_token_stride, q_head_stride, group, size, reach;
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

// Called once for each PANEL words that are read, it keeps pace with the reading. Memory delivers scattered pages
// over twice as fast in four streams as in one, so this takes both halves of a page's keys and values together.
INLINE void prefetch(const Tile *tile, Cursor *cursor, long step) {
    if (!cursor || step % (4 * LINE / PANEL) || cursor->page == tile->pages_queued) return;
    long half = PAGE * tile->size / 2, line = LINE * PER_WORD;
    long at = tile->page_offsets[(unsigned long)cursor->page % QUEUE] + cursor->line * line;
    EACH(part, 4) __builtin_prefetch((part < 2 ? tile->keys : tile->values) + at + part % 2 * half, 0, 2);
    if (++cursor->line * line >= half) *cursor = (Cursor){cursor->page + 1, 0};
}

INLINE void score(int lines, const Tile *tile, Stretch stretch, Cursor *cursor, const real **q,
                  float (*scores)[CHUNK]) {
    long base = stretch.from / PAGE * PAGE;
    for (long place = base; place < stretch.to; place += PANEL) {
        const real *keys[ACROSS];
        EACH(v, ACROSS) {
            long at = place + v * LANES;
            keys[v] = tile->keys + stretch.table[least(at, stretch.to - 1) / PAGE] * tile->page_stride + at % PAGE;
        }
        vec sums[ROWS][ACROSS] = {0};
        for (long i = 0; i < tile->size; i += PER_WORD) {
            prefetch(tile, cursor, i / PER_WORD);
            vec words[ACROSS];
            EACH(v, ACROSS) words[v] = words_of(keys[v] + i * PAGE, keys[v] + (i + 1) * PAGE);
            EACH(r, lines) EACH(v, ACROSS) sums[r][v] = multiply_add(sums[r][v], q[r] + i, words[v]);
        }
        EACH(r, lines) EACH(v, ACROSS) AT(scores[r] + place - base + v * LANES) = sums[r][v] * tile->scale;
    }
}

// Turns a line's scores into weights. Returns the factor for what it has summed before.
static float weigh(const Tile *tile, Stretch stretch, long line, float *scores, real *weights) {
    long query = line / tile->group, base = stretch.from / PAGE * PAGE;
    long length = (stretch.to - base + LANES - 1) / LANES * LANES;
    for (long i = 0; i < least(length, most(stretch.from, first_of(tile, query)) - base); i++) scores[i] = -INFINITY;
    for (long i = most(0, least(stretch.to, tile->newest[query] + 1) - base); i < length; i++) scores[i] = -INFINITY;
    float before = tile->best[line];
    vec bests = all(before), sum = {0};
    for (long i = 0; i < length; i += LANES) bests = larger(AT(scores + i), bests);
    float best = largest(bests), fade = exponential(all(before - best))[0];
    for (long i = 0; i < length; i += LANES) {
        vec weight = exponential_for_real(AT(scores + i) - best);
        put(weights + i, weight), sum += weight;
    }
    tile->best[line] = best, tile->totals[line] = tile->totals[line] * fade + summed(sum);
    return fade;
}

INLINE void mix(int across, int lines, const Tile *tile, Stretch stretch, Cursor *cursor, real (*weights)[CHUNK],
                const float *fades, float **out, long column) {
    vec sums[ROWS][ACROSS];
    EACH(r, lines) EACH(v, across) sums[r][v] = AT(out[r] + column + v * LANES) * fades[r];
    long base = stretch.from / PAGE * PAGE, size = tile->size;
    for (long start = base; start < stretch.to; start += PAGE) {
        const real *values = tile->values + stretch.table[start / PAGE] * tile->page_stride + column;
        // A page's other places hold stale data, which a zero weight would not cancel. A word that has such a place
        // takes its neighbour twice.
        long first = most(0, stretch.from - start), last = least(PAGE, stretch.to - start) - 1;
        for (long at = first / PER_WORD * PER_WORD; at <= last; at += PER_WORD) {
            prefetch(tile, cursor, at / PER_WORD);
            const real *one = values + (BFLOAT16 ? most(at, first) : at) * size;
            const real *next = values + least(at + 1, last) * size;
            vec words[ACROSS];
            EACH(v, across) words[v] = words_of(one + v * LANES, next + v * LANES);
            EACH(r, lines) EACH(v, across)
                sums[r][v] = multiply_add(sums[r][v], weights[r] + start - base + at, words[v]);
        }
    }
    EACH(r, lines) EACH(v, across) AT(out[r] + column + v * LANES) = sums[r][v];
}

INLINE void absorb(int lines, const Tile *tile, Stretch stretch, Cursor *cursor, long first_line) {
    const real *q[ROWS];
    real weights[ROWS][CHUNK] __attribute__((aligned(64)));
    float *out[ROWS], fades[ROWS], scores[ROWS][CHUNK] __attribute__((aligned(64)));
    for (int r = 0; r < lines; r++) {
        long query = (first_line + r) / tile->group, head = (first_line + r) % tile->group;
        q[r] = tile->q + query * tile->q_token_stride + head * tile->q_head_stride;
        out[r] = tile->sums + (first_line + r) * tile->size;
    }
    score(lines, tile, stretch, cursor, q, scores);
    for (int r = 0; r < lines; r++) fades[r] = weigh(tile, stretch, first_line + r, scores[r], weights[r]);
    long column = 0;
    for (; column + PANEL <= tile->size; column += PANEL)
        mix(ACROSS, lines, tile, stretch, cursor, weights, fades, out, column);
    for (; column < tile->size; column += LANES) mix(1, lines, tile, stretch, cursor, weights, fades, out, column);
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
void attend(const real *q, long q_token_stride, long q_head_stride, const real *keys, const real *values,
            const int32_t *tables, const int32_t *table_starts, const int32_t *newest, long queries, long kv_heads,
            long group, long size, long reach, long together, real *out, double scale) {
    long out_stride = kv_heads * group * size, tiles = (queries + together - 1) / together;
#pragma omp parallel for schedule(dynamic)
    for (long task = 0; task < kv_heads * tiles; task++) {
        long head = task / tiles, first = task % tiles * together, lines = least(together, queries - first) * group;
        float best[lines], totals[lines], sums[lines * size] __attribute__((aligned(64)));
        Tile tile = {keys + head * PAGE * size, values + head * PAGE * size,
                     q + first * q_token_stride + head * group * q_head_stride, sums, best, totals, tables,
                     table_starts + first, newest + first, kv_heads * PAGE * size, q_token_stride, q_head_stride, group,
                     size, reach, scale};
        memset(sums, 0, sizeof sums);
        for (long line = 0; line < lines; line++) best[line] = -FLT_MAX, totals[line] = 0;
        walk(&tile, 0, lines / group, 0);
        drain(&tile, 0);
        for (long line = 0; line < lines; line++) {
            real *mixed = out + (first + line / group) * out_stride + (head * group + line % group) * size;
            for (long i = 0; i < size; i += LANES) put(mixed + i, AT(sums + line * size + i) / totals[line]);
        }
    }
}
