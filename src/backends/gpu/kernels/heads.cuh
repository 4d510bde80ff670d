/* What happens to a head between its projection and attention: norm, rotation and rounding. One
 * warp does one head, of which lane l holds the elements l, l + 32 and so on. `parts` is the padded
 * head size over 32, and must be a constant where these are inlined. */
#pragma once

#include "backends/gpu/kernels/common.cuh"

enum { KL_HEAD_PARTS = KL_GPU_MAX_HEAD / 32 };

/* All that does not depend on the previous kernel. */
typedef struct kl_head_factors {
    float gain[KL_HEAD_PARTS];
    kl_turn turn[KL_HEAD_PARTS / 2];
} kl_head_factors;

KL_INLINE void kl_load_head_gain(kl_head_factors *factors, const kl_attention_arguments *p,
                                 const kl_gpu_heads *heads, int parts) {
    FOR_UNROLLED (int j = 0; j < parts; j++) {
        const int d = KL_LANE + 32 * j;
        factors->gain[j] = heads->gain && d < p->head_size ? heads->gain[d] : 0.0F;
    }
}

KL_INLINE kl_head_factors kl_load_head_factors(const kl_attention_arguments *p,
                                               const kl_gpu_heads *heads, int position, int parts) {
    kl_head_factors factors;
    kl_load_head_gain(&factors, p, heads, parts);
    FOR_UNROLLED (int j = 0; j < parts / 2; j++) {
        factors.turn[j] = kl_rotary_turn(position, p->frequencies[KL_LANE + 32 * j], p->amplitude);
    }
    return factors;
}

KL_INLINE void kl_load_head(float *mine, kl_gpu_buffer buffer, int row, int head, int head_size,
                            int parts) {
    const float *source = kl_element(buffer, row, head * head_size + KL_LANE);
    const int step = buffer.blocked ? 8 * 32 : 32;
    FOR_UNROLLED (int j = 0; j < parts; j++) {
        mine[j] = KL_LANE + 32 * j < head_size ? source[step * j] : 0.0F;
    }
}

/* kl_reference_sum_of_squares of a head. Group 2j + lane / 16 is in part j, so folding the parts
 * folds the upper running sums. */
KL_INLINE float kl_head_squares(const float *mine, int parts) {
    float sums[KL_HEAD_PARTS];
    FOR_UNROLLED (int j = 0; j < parts; j++) sums[j] = kl_warp_group_squares(mine[j]);
    FOR_UNROLLED (int half = KL_HEAD_PARTS / 2; half; half /= 2) {
        FOR_UNROLLED (int j = 0; j < half; j++) {
            if (j + half < parts) sums[j] += sums[j + half];
        }
    }
    return sums[0] + kl_swap_floats(sums[0], 16);
}

/* `scratch` is a padded head of shared memory that only this warp uses. */
KL_INLINE void kl_norm_and_rotate(float *mine, float *scratch, const kl_gpu_heads *heads,
                                  const kl_head_factors *factors, int head_size, int parts) {
    if (heads->gain) {
        const float inverse_rms =
            kl_inverse_rms(kl_head_squares(mine, parts), head_size, heads->epsilon);
        FOR_UNROLLED (int j = 0; j < parts; j++) mine[j] = mine[j] * inverse_rms * factors->gain[j];
    }
    FOR_UNROLLED (int j = 0; j < parts; j++) scratch[KL_LANE + 32 * j] = mine[j];
    kl_sync_warp();
    const int pairs = heads->rotary_width / 2;
    FOR_UNROLLED (int j = 0; j < parts / 2; j++) {
        const int i = KL_LANE + 32 * j;
        if (i >= pairs) continue;
        const float a = scratch[i], b = scratch[i + pairs];
        scratch[i] = kl_turned_first(a, b, factors->turn[j]);
        scratch[i + pairs] = kl_turned_second(a, b, factors->turn[j]);
    }
    kl_sync_warp();
    FOR_UNROLLED (int j = 0; j < parts; j++) mine[j] = scratch[KL_LANE + 32 * j];
}

/* Rounds a key and its value for the `hopper` cache. Tensor cores hide a later key from a query
 * by a zero weight, which a NaN or infinite value would spoil. So such a value is stored as zero
 * and its key as NaN: exactly the rows that do see it still end in NaN. */
KL_INLINE void kl_round_for_tensor_cores(uint16_t *key_out, uint16_t *value_out, const float *key,
                                         const float *value, int parts) {
    FOR_UNROLLED (int j = 0; j < parts; j++) {
        const uint32_t rounded = kl_pack_bf16(value[j], key[j]);
        const uint32_t stored = (rounded & 0x7f80) != 0x7f80 ? rounded : 0x7fff0000;
        value_out[j] = (uint16_t)stored;
        key_out[j] = (uint16_t)(stored >> 16);
    }
}

KL_INLINE void kl_store_in_tile(uint16_t *tile, int key, const uint16_t *mine, int parts,
                                int is_swizzled) {
    FOR_UNROLLED (int j = 0; j < parts; j++) {
        const int d = KL_LANE + 32 * j;
        tile[is_swizzled ? kl_swizzled_index(key, d, 32 * parts)
                         : kl_tile_index(key, d, 32 * parts)] = mine[j];
    }
}
