/* `portable` attention. A block takes up to 8 queries of one sequence and one KV head, which then
 * share each key that it loads. A thread scores one key of a split for them all. After that each
 * query has 16 lanes, which weigh its keys and sum 8 dimensions of the values each. */
#include "backends/gpu/kernels/common.cuh"

enum {
    QUERIES = KL_GPU_BLOCK_HEADS,
    THREADS = KL_SPLIT_KEYS,
    LANES = KL_WEIGHT_LANES,
    PASSES = KL_GPU_MAX_HEAD / (8 * LANES), /* over the values' dimensions */
    STAGED_KEYS = 64,
    BLOCKS_PER_TILE = KL_GPU_TILE_QUERIES / QUERIES
};

#define OWN_QUERY (KL_THREAD / LANES)
#define OWN_LANE (KL_THREAD % LANES)

typedef struct attention_shared {
    kl_four_floats queries[KL_GPU_MAX_HEAD][QUERIES / 4];
    kl_four_words values[STAGED_KEYS][LANES + 1];   /* the spare piece staggers the banks */
    float weights[QUERIES][KL_SPLIT_KEYS + LANES];  /* first the scores */
    size_t tiles[KL_SPLIT_KEYS / KL_GPU_TILE_KEYS]; /* a pointer would lose its address space */
} attention_shared;

/* Queries are numbered row * group size + head within the group, from `first_row` on. */
typedef struct block_work {
    int kv_head, first_page, first_row, first_position, first_query, query_count;
    int first_key, end_key, key_step;
    int first_partial; /* where the row's split 0 is saved; below 0 if the block has all its keys */
} block_work;

/* Grid (spans, head blocks). */
KL_INLINE block_work work_for_span(const kl_attention_arguments *p, int group) {
    const kl_gpu_span span = p->step.spans[KL_BLOCK_X];
    const int blocks = KL_CEIL_DIV(group, QUERIES), first = KL_BLOCK_Y % blocks * QUERIES;
    const block_work work = {KL_BLOCK_Y / blocks,
                             span.first_page,
                             span.row,
                             span.position,
                             first,
                             span.split_count ? KL_MIN(group - first, QUERIES) : 0,
                             span.first_split * KL_SPLIT_KEYS,
                             span.position + 1,
                             span.split_step * KL_SPLIT_KEYS,
                             span.split_step > 1 ? span.first_partial : -1};
    return work;
}

/* Grid (query tiles * BLOCKS_PER_TILE, KV heads). */
KL_INLINE block_work work_for_tile(const kl_attention_arguments *p, int group) {
    const kl_gpu_query_tile tile = p->step.query_tiles[KL_BLOCK_X / BLOCKS_PER_TILE];
    const kl_gpu_row row = p->step.rows[tile.first_row];
    const int skipped = KL_BLOCK_X % BLOCKS_PER_TILE * QUERIES;
    const int first = tile.first_query + skipped,
              count = KL_MIN(tile.query_count - skipped, QUERIES);
    const block_work work = {KL_BLOCK_Y,
                             row.first_page,
                             tile.first_row,
                             row.position,
                             first,
                             count,
                             0,
                             row.position + (first + count - 1) / group + 1,
                             KL_SPLIT_KEYS,
                             -1};
    return work;
}

/* The weighted sum of some keys' values, relative to 2^exponent: this lane's part of it. */
typedef struct weighted_sum {
    float values[PASSES][8], weight, exponent;
} weighted_sum;

KL_INLINE void widen_piece(float *out, kl_four_words piece) {
    FOR_UNROLLED (int i = 0; i < 8; i++)
        out[i] = kl_native_from_f16((uint16_t)(piece.at[i / 2] >> i % 2 * 16));
}

KL_INLINE void score_key(const kl_attention_arguments *p, attention_shared *shared,
                         const uint16_t *tile) {
    enum { AT_ONCE = 4 }; /* pieces in flight; a padded head is a multiple of them */
    float scores[QUERIES] = {0};
#pragma unroll 1
    for (int start = 0; start < p->head_size; start += 8 * AT_ONCE) {
        kl_four_words pieces[AT_ONCE];
        FOR_UNROLLED (int i = 0; i < AT_ONCE; i++)
            pieces[i] =
                *(const kl_four_words *)(tile + kl_tile_index(KL_THREAD % KL_GPU_TILE_KEYS,
                                                              start + 8 * i, p->padded_head));
        FOR_UNROLLED (int i = 0; i < AT_ONCE; i++) {
            float key[8];
            widen_piece(key, pieces[i]);
            FOR_UNROLLED (int d = 0; d < 8; d++) {
                const kl_four_floats *from = shared->queries[start + 8 * i + d],
                                     x[2] = {from[0], from[1]};
                FOR_UNROLLED (int q = 0; q < QUERIES; q++)
                    scores[q] = fmaf(x[q / 4].at[q % 4], key[d], scores[q]);
            }
        }
    }
    FOR_UNROLLED (int q = 0; q < QUERIES; q++) shared->weights[q][KL_THREAD] = scores[q];
}

/* Turns the scores of the `visible` keys into weights. */
KL_INLINE void weigh_keys(weighted_sum *split, float *weights, int visible, float scale) {
    float top = KL_NO_SCORE, sum = 0;
#pragma unroll 1
    for (int key = OWN_LANE; key < visible; key += LANES) top = fmaxf(top, weights[key]);
    FOR_UNROLLED (int mask = LANES / 2; mask; mask /= 2)
        top = fmaxf(top, kl_swap_floats(top, mask));
    split->exponent = kl_split_exponent(top, scale);
#pragma unroll 1
    for (int key = OWN_LANE; key < visible; key += LANES) {
        weights[key] = kl_exp2(kl_key_exponent(weights[key], scale, split->exponent));
        sum += weights[key];
    }
    FOR_UNROLLED (int mask = LANES / 2; mask; mask /= 2) sum += kl_swap_floats(sum, mask);
    split->weight = sum;
}

/* Copies whole groups of 8 keys from `first` on, each as it lies in the cache. */
KL_INLINE void stage_values(const kl_attention_arguments *p, attention_shared *shared, int pass,
                            int first, int count) {
    const int piece = KL_THREAD / 8, dimension = (pass * LANES + piece) * 8;
    if (dimension >= p->head_size) return;
    kl_four_words loaded[STAGED_KEYS / 8];
    FOR_UNROLLED (int i = 0; i < STAGED_KEYS / 8; i++) {
        const uint32_t key = KL_MIN(first + 8 * i + KL_THREAD % 8, count - 1);
        const uint16_t *tile =
            p->cache + shared->tiles[key / KL_GPU_TILE_KEYS] + KL_GPU_TILE_KEYS * p->padded_head;
        loaded[i] = *(const kl_four_words *)(tile + kl_tile_index(key % KL_GPU_TILE_KEYS, dimension,
                                                                  p->padded_head));
    }
    FOR_UNROLLED (int i = 0; i < STAGED_KEYS / 8; i++)
        shared->values[8 * i + KL_THREAD % 8][piece] = loaded[i];
}

/* A query stops at its own last key, since a later one may be NaN. */
KL_INLINE void sum_values(float *sums, const kl_attention_arguments *p, attention_shared *shared,
                          int pass, int count, int visible) {
    if ((pass * LANES + OWN_LANE) * 8 >= p->head_size) visible = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += STAGED_KEYS) {
        stage_values(p, shared, pass, first, count);
        kl_sync_block();
#pragma unroll 4
        for (int key = 0; key < KL_MIN(visible - first, STAGED_KEYS); key++) {
            const float weight = shared->weights[OWN_QUERY][first + key];
            float value[8];
            widen_piece(value, shared->values[key][OWN_LANE]);
            FOR_UNROLLED (int i = 0; i < 8; i++) sums[i] = fmaf(weight, value[i], sums[i]);
        }
        kl_sync_block();
    }
}

/* Of the split from `start` on, this lane's query sees `visible` keys. */
KL_INLINE weighted_sum attend_to_split(const kl_attention_arguments *p, attention_shared *shared,
                                       const block_work *work, int start, int visible) {
    const int count = KL_MIN(work->end_key - start, KL_SPLIT_KEYS);
    if (KL_THREAD < count) {
        const uint16_t *tile = kl_key_tile(p, work->first_page, work->kv_head, start + KL_THREAD);
        if (KL_THREAD % KL_GPU_TILE_KEYS == 0)
            shared->tiles[KL_THREAD / KL_GPU_TILE_KEYS] = tile - p->cache;
        score_key(p, shared, tile);
    }
    kl_sync_block();
    weighted_sum split = {};
    weigh_keys(&split, shared->weights[OWN_QUERY], visible, p->score_scale);
    FOR_UNROLLED (int pass = 0; pass < PASSES; pass++) {
        if (pass * LANES * 8 < p->head_size)
            sum_values(split.values[pass], p, shared, pass, count, visible);
    }
    return split;
}

KL_INLINE void fold_split(weighted_sum *total, const weighted_sum *split) {
    const kl_fold fold = kl_fold_scales(total->exponent, split->exponent);
    total->exponent = fold.exponent;
    total->weight = kl_fold_in(total->weight, split->weight, fold);
    FOR_UNROLLED (int i = 0; i < PASSES * 8; i++)
        total->values[i / 8][i % 8] =
            kl_fold_in(total->values[i / 8][i % 8], split->values[i / 8][i % 8], fold);
}

KL_INLINE void write_values(float *out, const weighted_sum *sum, float factor, int head_size) {
    FOR_UNROLLED (int i = 0; i < PASSES * 8; i++) {
        const int dimension = (i / 8 * LANES + OWN_LANE) * 8 + i % 8;
        if (dimension < head_size) out[dimension] = sum->values[i / 8][i % 8] * factor;
    }
}

KL_INLINE float *partial_of(const kl_attention_arguments *p, int split, int head) {
    return p->partials + ((size_t)split * p->heads + head) * (p->padded_head + 4);
}

/* A launch takes the step's spans if it is given any, and otherwise its query tiles. */
KL_KERNEL(THREADS) portable_attention(const kl_attention_arguments p) {
    KL_SHARED attention_shared shared;
    kl_let_next_kernel_start();
    kl_wait_for_previous_kernel();
    const int group = p.heads / p.kv_heads;
    const block_work work = p.step.span_count ? work_for_span(&p, group) : work_for_tile(&p, group);
    if (work.query_count <= 0) return;
    const int query = work.first_query + OWN_QUERY, is_real = OWN_QUERY < work.query_count;
    const int row = work.first_row + query / group, head = work.kv_head * group + query % group;
    const int keys = is_real ? work.first_position + query / group + 1 : 0;
#pragma unroll 4
    for (int d = OWN_LANE; d < p.padded_head; d += LANES) {
        shared.queries[d][OWN_QUERY / 4].at[OWN_QUERY % 4] =
            is_real && d < p.head_size ? *kl_element(p.queries.buffer, row, head * p.head_size + d)
                                       : 0.0F;
    }
    kl_sync_block();
    weighted_sum total = {};
    total.exponent = KL_NO_SCORE;
    for (int start = work.first_key; start < work.end_key; start += work.key_step) {
        const weighted_sum split =
            attend_to_split(&p, &shared, &work, start, KL_MIN(keys - start, KL_SPLIT_KEYS));
        if (start >= keys) continue;
        fold_split(&total, &split);
        if (work.first_partial < 0) continue;
        float *partial = partial_of(&p, work.first_partial + start / KL_SPLIT_KEYS, head);
        write_values(partial, &split, 1.0F, p.head_size);
        if (OWN_LANE < 2)
            partial[p.padded_head + OWN_LANE] = OWN_LANE ? split.weight : split.exponent;
    }
    if (is_real && work.first_partial < 0)
        write_values(kl_element(p.out, row, head * p.head_size), &total, 1.0F / total.weight,
                     p.head_size);
}

/* Folds the splits of each row that was cut into spans. Grid (spans, heads), a thread for each
 * dimension of a padded head. */
KL_KERNEL(KL_GPU_MAX_HEAD) merge_attention(const kl_attention_arguments p) {
    kl_let_next_kernel_start();
    kl_wait_for_previous_kernel();
    const kl_gpu_span span = p.step.spans[KL_BLOCK_X];
    if (!span.folds || KL_THREAD >= p.head_size) return;
    float value = 0, weight = 0, exponent = KL_NO_SCORE;
#pragma unroll 4
    for (int split = 0; split <= span.position / KL_SPLIT_KEYS; split++) {
        const float *partial = partial_of(&p, span.first_partial + split, KL_BLOCK_Y);
        const kl_fold fold = kl_fold_scales(exponent, partial[p.padded_head]);
        exponent = fold.exponent;
        weight = kl_fold_in(weight, partial[p.padded_head + 1], fold);
        value = kl_fold_in(value, partial[KL_THREAD], fold);
    }
    *kl_element(p.out, span.row, KL_BLOCK_Y * p.head_size + KL_THREAD) = value * (1.0F / weight);
}
