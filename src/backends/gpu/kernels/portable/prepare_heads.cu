/* Norms and rotates queries and keys, and caches keys and values. Grid (rows / 8, KV heads), with a
 * warp for each row. `portable` queries stay where they are; `hopper` ones go to narrow_queries,
 * and its lone rows are left to the decode attention kernel. */
#include "backends/gpu/kernels/heads.cuh"

#define KL_ROW (KL_BLOCK_X * 8 + KL_WARP)

/* Each head loads while the one before it is worked on. */
KL_INLINE void prepare_queries(const kl_attention_arguments *p, const kl_head_factors *factors,
                               float *scratch, int parts) {
    const int group = p->heads / p->kv_heads, end = (KL_BLOCK_Y + 1) * group;
    float mine[KL_HEAD_PARTS], next[KL_HEAD_PARTS];
    kl_load_head(next, p->queries.buffer, KL_ROW, end - group, p->head_size, parts);
    for (int head = end - group; head < end; head++) {
        FOR_UNROLLED (int j = 0; j < parts; j++) mine[j] = next[j];
        if (head + 1 < end)
            kl_load_head(next, p->queries.buffer, KL_ROW, head + 1, p->head_size, parts);
        kl_norm_and_rotate(mine, scratch, &p->queries, factors, p->head_size, parts);
        FOR_UNROLLED (int j = 0; j < parts; j++) {
            const int d = KL_LANE + 32 * j;
            if (p->narrow_queries) {
                p->narrow_queries[kl_staged_index(KL_ROW, head * 32 * parts + d,
                                                  p->step.row_count)] =
                    (uint16_t)kl_pack_bf16(mine[j], 0);
            } else if (d < p->head_size) {
                *kl_element(p->queries.buffer, KL_ROW, head * p->head_size + d) = mine[j];
            }
        }
    }
}

KL_INLINE void cache_key_and_value(const kl_attention_arguments *p, kl_gpu_row row, uint16_t *keys,
                                   const float *key, const float *value, int parts) {
    uint16_t *values = keys + KL_GPU_TILE_KEYS * 32 * parts;
    uint16_t narrow_key[KL_HEAD_PARTS], narrow_value[KL_HEAD_PARTS];
    if (p->narrow_queries) {
        kl_round_for_tensor_cores(narrow_key, narrow_value, key, value, parts);
    } else {
        FOR_UNROLLED (int j = 0; j < parts; j++) {
            narrow_key[j] = kl_to_f16_saturating(key[j]);
            narrow_value[j] = kl_to_f16_saturating(value[j]);
        }
    }
    const int slot = row.position % KL_GPU_TILE_KEYS, is_swizzled = p->narrow_queries != NULL;
    kl_store_in_tile(keys, slot, narrow_key, parts, is_swizzled);
    kl_store_in_tile(values, slot, narrow_value, parts, is_swizzled);
    if (!p->narrow_queries || row.role != KL_ROW_LAST) return;
    /* Tensor cores multiply the rest of the tile by zero, and a recycled page may hold NaN. */
    const uint16_t zeros[KL_HEAD_PARTS] = {0};
    for (int rest = slot + 1; rest < KL_GPU_TILE_KEYS; rest++)
        kl_store_in_tile(values, rest, zeros, parts, is_swizzled);
}

KL_INLINE void prepare_heads(const kl_attention_arguments *p, float *scratch, int parts) {
    kl_let_next_kernel_start();
    const kl_gpu_row nothing = {0, 0, KL_ROW_PADDING, 0, 0};
    const kl_gpu_row row = KL_ROW < p->step.row_count ? p->step.rows[KL_ROW] : nothing;
    if (row.role == KL_ROW_PADDING || (p->narrow_queries && row.role == KL_ROW_ALONE)) {
        kl_wait_for_previous_kernel();
        return;
    }
    uint16_t *keys = kl_key_tile(p, row.first_page, KL_BLOCK_Y, row.position);
    kl_head_factors factors = kl_load_head_factors(p, &p->queries, row.position, parts);
    kl_wait_for_previous_kernel();
    float key[KL_HEAD_PARTS], value[KL_HEAD_PARTS];
    kl_load_head(key, p->keys.buffer, KL_ROW, KL_BLOCK_Y, p->head_size, parts);
    kl_load_head(value, p->values, KL_ROW, KL_BLOCK_Y, p->head_size, parts);
    prepare_queries(p, &factors, scratch, parts);
    kl_load_head_gain(&factors, p, &p->keys, parts);
    kl_norm_and_rotate(key, scratch, &p->keys, &factors, p->head_size, parts);
    cache_key_and_value(p, row, keys, key, value, parts);
}

#define PREPARE_KERNEL(padded_head)                                                                \
    KL_KERNEL(KL_GPU_PREPARE_THREADS)                                                              \
    prepare_heads_##padded_head(const kl_attention_arguments p) {                                  \
        KL_SHARED float scratch[8][padded_head];                                                   \
        prepare_heads(&p, scratch[KL_WARP], padded_head / 32);                                     \
    }

PREPARE_KERNEL(64)
PREPARE_KERNEL(128)
PREPARE_KERNEL(256)
