/* Attention over one split of keys, straight from the F16 pages. Scores have a lane for each key,
 * and sums of values a lane for each element of the head, so every chain stays in one lane.
 *
 * A vector may reach past the keys that a query sees, or past the end of a head, into slots that
 * hold anything. Those lanes are replaced or never read; none is multiplied by zero. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_ATTENTION_H
#define KEEL_BACKENDS_CPU_KERNELS_ATTENTION_H

#include "backends/cpu/kernels/rows.h"

enum {
    WIDEST_TILE = 4, /* in vectors */
    SCORES_STRIDE = KL_SPLIT_KEYS + LANES,
    HALVES_PER_LINE = KL_CACHE_LINE / sizeof(uint16_t)
};

/* Keys that lie side by side in one page: at most LANES of them. */
typedef struct key_piece {
    const uint16_t *keys;
    int32_t first; /* counted from the start of the split */
} key_piece;

typedef struct split {
    key_piece pieces[KL_SPLIT_KEYS + WIDEST_TILE];
    const uint16_t *values[KL_SPLIT_KEYS];
    const uint16_t *upcoming[KL_SPLIT_KEYS]; /* the next split's keys, to prefetch */
    int32_t head_size;
    size_t page_size;
    size_t keys_to_values; /* in bytes, to prefetch a page's values beside its keys */
} split;

/* Some queries against one split. */
typedef struct query_tile {
    _Alignas(KL_CACHE_LINE) float scores[TILE_HEIGHT][SCORES_STRIDE]; /* and then the weights */
    int32_t counts[TILE_HEIGHT]; /* the keys that each query sees */
    const kl_query *queries;
    kl_weighted_sum *parts;
} query_tile;

/* Finds `count` positions from `start`, in pages that give each slot a head's length from `base`.
 */
static void locate_slots(const uint16_t **slots, const uint16_t *base, const kl_head_cache *cache,
                         int32_t start, int32_t count, int32_t head_size) {
    const int32_t *page = cache->pages + start / cache->page_size;
    for (int32_t j = 0, slot = start % cache->page_size; j < count; page++, slot = 0) {
        const uint16_t *first = base + (size_t)*page * cache->page_stride;
        for (; j < count && slot < cache->page_size; j++, slot++) {
            slots[j] = first + slot * head_size;
        }
    }
}

/* `length` is that of the longest query. */
static void locate_split(split *keys, const kl_head_cache *cache, int32_t start, int32_t length,
                         int32_t head_size) {
    const int32_t count = KL_MIN(KL_SPLIT_KEYS, length - start);
    const int32_t next_count = KL_MIN(KL_SPLIT_KEYS, length - start - count);
    keys->head_size = head_size;
    keys->page_size = (size_t)cache->page_size;
    keys->keys_to_values = (size_t)(cache->values - cache->keys) * sizeof(uint16_t);
    locate_slots(keys->values, cache->values, cache, start, count, head_size);
    locate_slots(keys->upcoming, cache->keys, cache, start + count, next_count, head_size);
    for (int32_t j = next_count; j < count; j++) keys->upcoming[j] = keys->values[j];
    key_piece *piece = keys->pieces;
    for (int32_t j = 0; j < count;) {
        const int32_t page = cache->pages[(start + j) / cache->page_size];
        const int32_t slot = (start + j) % cache->page_size;
        *piece++ = (key_piece){cache->keys + (size_t)page * cache->page_stride + slot, j};
        j += KL_MIN(LANES, cache->page_size - slot);
    }
    /* These fill up the last tile, and their scores land past the split's own. */
    for (int32_t i = 0; i < WIDEST_TILE; i++) {
        piece[i] = (key_piece){keys->pieces[0].keys, KL_SPLIT_KEYS};
    }
}

/* Few queries take more vectors at once, to keep enough chains going. */
SPECIALIZED int32_t width_for(int32_t height) {
    return height <= TILE_HEIGHT / 3 ? WIDEST_TILE : 2;
}

typedef vec query_sums[TILE_HEIGHT][WIDEST_TILE];

SPECIALIZED void clear_query_sums(query_sums sums, int32_t height) {
    const int32_t width = width_for(height);
    UNROLL
    for (int32_t q = 0; q < height; q++) {
        UNROLL
        for (int32_t v = 0; v < width; v++) sums[q][v] = v_splat(0);
    }
}

SPECIALIZED void score_pieces(query_tile *work, const split *keys, const key_piece *pieces,
                              int32_t height) {
    const int32_t width = width_for(height);
    query_sums sums;
    clear_query_sums(sums, height);
    size_t offset = 0;
    for (int32_t d = 0; d < keys->head_size; d++, offset += keys->page_size) {
        vec key[WIDEST_TILE];
        UNROLL
        for (int32_t v = 0; v < width; v++) {
            key[v] = v_load_f16(pieces[v].keys + offset);
            if (v * LANES % (HALVES_PER_LINE / 2) == 0)
                PREFETCH_FAR(pieces[v].keys + offset, keys->keys_to_values);
        }
        UNROLL
        for (int32_t q = 0; q < height; q++) {
            const vec query = v_splat(work->queries[q].values[d]);
            UNROLL
            for (int32_t v = 0; v < width; v++) sums[q][v] = v_fma(query, key[v], sums[q][v]);
        }
    }
    /* In this order, a piece overwrites the lanes that the one before it did not fill. */
    UNROLL
    for (int32_t v = 0; v < width; v++) {
        const int32_t first = pieces[v].first;
        UNROLL
        for (int32_t q = 0; q < height; q++) v_store(work->scores[q] + first, sums[q][v]);
    }
}

/* Turns one query's scores into weights. */
static void weigh(kl_weighted_sum *part, float *scores, int32_t count, float scale) {
    enum { VECTORS = KL_WEIGHT_LANES / LANES };
    const int32_t whole = count / KL_WEIGHT_LANES * KL_WEIGHT_LANES;
    vec top = v_splat(KL_NO_SCORE), sums[VECTORS] = {0};
    for (int32_t j = 0; j < count; j += LANES) {
        const vec score = v_load(scores + j);
        top = v_max(j < whole ? score : v_first(score, count - j, KL_NO_SCORE), top);
    }
    const float exponent = kl_split_exponent(v_largest(top), scale);
    for (int32_t start = 0; start < count; start += KL_WEIGHT_LANES) {
        UNROLL
        for (int32_t v = 0; v < VECTORS; v++) {
            const int32_t j = start + v * LANES;
            const vec x = v_fma(v_load(scores + j), v_splat(scale), v_splat(-exponent));
            const vec weight = v_exp2(v_at_least(x, -64.0F));
            v_store(scores + j, weight);
            sums[v] += j < whole ? weight : v_first(weight, count - j, 0);
        }
    }
    part->exponent = exponent;
    part->weight = fold_vectors(sums, VECTORS);
}

/* Sums the values that all the queries see, from element `first` of the head. */
SPECIALIZED void sum_shared_values(const query_tile *work, const split *keys, int32_t first,
                                   int32_t height) {
    const int32_t width = width_for(height);
    query_sums sums;
    clear_query_sums(sums, height);
    for (int32_t j = 0; j < work->counts[0]; j++) {
        vec value[WIDEST_TILE];
        UNROLL
        for (int32_t v = 0; v < width; v++) {
            value[v] = v_load_f16(keys->values[j] + first + v * LANES);
            if (v * LANES % HALVES_PER_LINE == 0)
                PREFETCH_FAR(keys->upcoming[j] + first + v * LANES, 0);
        }
        UNROLL
        for (int32_t q = 0; q < height; q++) {
            const vec weight = v_splat(work->scores[q][j]);
            UNROLL
            for (int32_t v = 0; v < width; v++) sums[q][v] = v_fma(weight, value[v], sums[q][v]);
        }
    }
    kl_weighted_sum *parts = work->parts;
    UNROLL
    for (int32_t q = 0; q < height; q++) {
        UNROLL
        for (int32_t v = 0; v < width; v++)
            v_store(parts[q].values + first + v * LANES, sums[q][v]);
    }
}

/* Carries one query's chains on through the few keys that the tile's first query does not see. */
static void add_own_values(const query_tile *work, const split *keys, int32_t q) {
    float *sums = work->parts[q].values;
    for (int32_t j = work->counts[0]; j < work->counts[q]; j++) {
        const vec weight = v_splat(work->scores[q][j]);
        for (int32_t d = 0; d < keys->head_size; d += LANES) {
            v_store(sums + d, v_fma(weight, v_load_f16(keys->values[j] + d), v_load(sums + d)));
        }
    }
}

SPECIALIZED void attend_tile_of(query_tile *work, const split *keys, float scale, int32_t height) {
    const int32_t width = width_for(height);
    for (const key_piece *piece = keys->pieces; piece->first < work->counts[height - 1];
         piece += width) {
        score_pieces(work, keys, piece, height);
    }
    for (int32_t q = 0; q < height; q++) {
        weigh(&work->parts[q], work->scores[q], work->counts[q], scale);
    }
    for (int32_t first = 0; first < keys->head_size; first += width * LANES) {
        sum_shared_values(work, keys, first, height);
    }
}

static void attend_tile(query_tile *work, const split *keys, float scale, int32_t height) {
    switch (height) {
#define CASE(HEIGHT)                                                                               \
    case HEIGHT: attend_tile_of(work, keys, scale, HEIGHT); break;
        EACH_HEIGHT(CASE)
#undef CASE
    }
}

static void attend_split(kl_weighted_sum *parts, const kl_query *queries, int32_t query_count,
                         const kl_head_cache *cache, int32_t start,
                         const kl_attention_shape *shape) {
    split keys;
    query_tile work;
    locate_split(&keys, cache, start, queries[query_count - 1].length, shape->head_size);
    for (int32_t first = 0, height; first < query_count; first += height) {
        height = next_tile_height(query_count - first);
        work.queries = queries + first;
        work.parts = parts + first;
        for (int32_t q = 0; q < height; q++) {
            work.counts[q] = KL_MIN(KL_SPLIT_KEYS, work.queries[q].length - start);
        }
        attend_tile(&work, &keys, shape->score_scale, height);
        for (int32_t q = 1; q < height; q++) add_own_values(&work, &keys, q);
    }
}

static void fold_split(kl_weighted_sum *total, const kl_weighted_sum *part, int32_t head_size) {
    const kl_fold fold = kl_fold_scales(total->exponent, part->exponent);
    total->exponent = fold.exponent;
    total->weight = kl_fold_in(total->weight, part->weight, fold);
    for (int32_t d = 0; d < head_size; d += LANES) {
        const vec scaled = v_load(total->values + d) * fold.total_scale;
        v_store(total->values + d,
                v_fma(v_load(part->values + d), v_splat(fold.part_scale), scaled));
    }
}

#endif
