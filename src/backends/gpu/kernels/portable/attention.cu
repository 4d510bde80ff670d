/* `portable` attention. Grid (rows, head blocks): a block walks one row's splits for up to
 * KL_GPU_BLOCK_HEADS query heads of one KV head. A thread scores one key of a split, and then sums
 * one dimension of its values, or two if the head is wider than the block. */
#include "backends/gpu/kernels/common.cuh"

enum {
    HEADS = KL_GPU_BLOCK_HEADS,
    THREADS = KL_SPLIT_KEYS,
    DIMENSIONS = KL_GPU_MAX_HEAD / THREADS
};

typedef struct attention_shared {
    float queries[KL_GPU_MAX_HEAD][HEADS], weights[KL_SPLIT_KEYS][HEADS];
    float tops[THREADS / 32][HEADS], weight_sums[HEADS];
    const uint16_t *value_tiles[KL_SPLIT_KEYS / KL_GPU_TILE_KEYS];
} attention_shared;

typedef struct running_totals {
    float values[DIMENSIONS][HEADS], weight[HEADS], exponent[HEADS];
} running_totals;

KL_INLINE void score_key(const kl_attention_arguments *p, attention_shared *shared,
                         const uint16_t *tile, float *scores) {
    FOR_UNROLLED (int h = 0; h < HEADS; h++) scores[h] = 0;
#pragma unroll 2
    for (int start = 0; start < p->head_size; start += 8) {
        float key[8];
        const int index = kl_tile_index(KL_THREAD % KL_GPU_TILE_KEYS, start, p->padded_head);
        kl_load_weights(key, tile, index, KL_F16);
        FOR_UNROLLED (int d = 0; d < 8; d++) {
            FOR_UNROLLED (int h = 0; h < HEADS; h++) {
                scores[h] = fmaf(shared->queries[start + d][h], key[d], scores[h]);
            }
        }
    }
}

/* Leaves the split's weights in shared memory, and gives each head's exponent. */
KL_INLINE void weigh_split(const kl_attention_arguments *p, attention_shared *shared,
                           const uint16_t *tile, float *exponents) {
    float scores[HEADS];
    if (tile) score_key(p, shared, tile, scores);
    FOR_UNROLLED (int h = 0; h < HEADS; h++) {
        float top = tile ? fmaxf(scores[h], KL_NO_SCORE) : KL_NO_SCORE;
        FOR_UNROLLED (int mask = 16; mask; mask /= 2) top = fmaxf(top, kl_swap_floats(top, mask));
        if (KL_LANE == 0) shared->tops[KL_WARP][h] = top;
    }
    kl_sync_block();
    FOR_UNROLLED (int h = 0; h < HEADS; h++) {
        float top = KL_NO_SCORE;
        FOR_UNROLLED (int warp = 0; warp < THREADS / 32; warp++)
            top = fmaxf(top, shared->tops[warp][h]);
        exponents[h] = kl_split_exponent(top, p->score_scale);
        shared->weights[KL_THREAD][h] =
            tile ? kl_exp2(kl_key_exponent(scores[h], p->score_scale, exponents[h])) : 0.0F;
    }
    kl_sync_block();
    const int head = KL_THREAD / KL_WEIGHT_LANES;
    float sum = 0;
    for (int key = KL_THREAD % KL_WEIGHT_LANES; key < KL_SPLIT_KEYS; key += KL_WEIGHT_LANES) {
        sum += shared->weights[key][head];
    }
    FOR_UNROLLED (int mask = KL_WEIGHT_LANES / 2; mask; mask /= 2) sum += kl_swap_floats(sum, mask);
    if (KL_THREAD % KL_WEIGHT_LANES == 0) shared->weight_sums[head] = sum;
    kl_sync_block();
}

KL_INLINE void sum_values(const kl_attention_arguments *p, const attention_shared *shared,
                          int dimension, int count, float *sums) {
    FOR_UNROLLED (int h = 0; h < HEADS; h++) sums[h] = 0;
    if (dimension >= p->head_size) return;
    for (int first = 0; first < count; first += KL_GPU_TILE_KEYS) {
        const uint16_t *tile = shared->value_tiles[first / KL_GPU_TILE_KEYS];
        uint16_t values[KL_GPU_TILE_KEYS];
        FOR_UNROLLED (int j = 0; j < KL_GPU_TILE_KEYS; j++) {
            values[j] = first + j < count ? tile[kl_tile_index(j, dimension, p->padded_head)] : 0;
        }
        FOR_UNROLLED (int j = 0; j < KL_GPU_TILE_KEYS; j++) {
            if (first + j >= count) break;
            FOR_UNROLLED (int h = 0; h < HEADS; h++) {
                sums[h] =
                    fmaf(shared->weights[first + j][h], kl_native_from_f16(values[j]), sums[h]);
            }
        }
    }
}

KL_INLINE void attend_to_split(const kl_attention_arguments *p, attention_shared *shared,
                               kl_gpu_row row, int kv_head, int start, running_totals *totals) {
    const int count = KL_MIN(row.position + 1 - start, KL_SPLIT_KEYS);
    const uint16_t *tile =
        KL_THREAD < count ? kl_key_tile(p, row.first_page, kv_head, start + KL_THREAD) : NULL;
    if (tile && KL_THREAD % KL_GPU_TILE_KEYS == 0) {
        shared->value_tiles[KL_THREAD / KL_GPU_TILE_KEYS] =
            tile + KL_GPU_TILE_KEYS * p->padded_head;
    }
    float exponents[HEADS], sums[DIMENSIONS][HEADS];
    weigh_split(p, shared, tile, exponents);
    FOR_UNROLLED (int i = 0; i < DIMENSIONS; i++)
        sum_values(p, shared, KL_THREAD + i * THREADS, count, sums[i]);
    FOR_UNROLLED (int h = 0; h < HEADS; h++) {
        const kl_fold fold = kl_fold_scales(totals->exponent[h], exponents[h]);
        totals->exponent[h] = fold.exponent;
        totals->weight[h] = kl_fold_in(totals->weight[h], shared->weight_sums[h], fold);
        FOR_UNROLLED (int i = 0; i < DIMENSIONS; i++) {
            totals->values[i][h] = kl_fold_in(totals->values[i][h], sums[i][h], fold);
        }
    }
}

KL_KERNEL(THREADS) portable_attention(const kl_attention_arguments p) {
    KL_SHARED attention_shared shared;
    kl_let_next_kernel_start();
    kl_wait_for_previous_kernel();
    const kl_gpu_row row = p.step.rows[KL_BLOCK_X];
    if (row.role == KL_ROW_PADDING) return;
    const int group = p.heads / p.kv_heads, blocks = KL_CEIL_DIV(group, HEADS);
    const int kv_head = KL_BLOCK_Y / blocks, skipped = KL_BLOCK_Y % blocks * HEADS;
    const int heads = KL_MIN(group - skipped, HEADS),
              offset = (kv_head * group + skipped) * p.head_size;

    const float *queries =
        p.queries.buffer.data + (size_t)KL_BLOCK_X * p.queries.buffer.stride + offset;
    running_totals totals = {};
    FOR_UNROLLED (int h = 0; h < HEADS; h++) {
        totals.exponent[h] = KL_NO_SCORE;
        for (int d = KL_THREAD; d < p.padded_head; d += THREADS) {
            shared.queries[d][h] =
                h < heads && d < p.head_size ? queries[h * p.head_size + d] : 0.0F;
        }
    }
    for (int start = 0; start <= row.position; start += KL_SPLIT_KEYS) {
        kl_sync_block();
        attend_to_split(&p, &shared, row, kv_head, start, &totals);
    }
    float *out = p.out.data + (size_t)KL_BLOCK_X * p.out.stride + offset;
    FOR_UNROLLED (int h = 0; h < HEADS; h++) {
        FOR_UNROLLED (int i = 0; i < DIMENSIONS; i++) {
            const int d = KL_THREAD + i * THREADS;
            if (h < heads && d < p.head_size) {
                out[h * p.head_size + d] = totals.values[i][h] * (1.0F / totals.weight[h]);
            }
        }
    }
}
