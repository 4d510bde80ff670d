/* Indexing and warp-wide sums that kernels of both profiles share. */
#pragma once

#include "backends/gpu/kernels/indices.h"

#define KL_LANE (KL_THREAD % 32)
#define KL_WARP (KL_THREAD / 32)

/* These move in one 16-byte access. */
typedef struct __attribute__((aligned(16))) kl_four_floats {
    float at[4];
} kl_four_floats;

typedef struct __attribute__((aligned(16))) kl_four_words {
    uint32_t at[4];
} kl_four_words;

typedef struct __attribute__((aligned(8))) kl_two_floats {
    float at[2];
} kl_two_floats;

KL_INLINE float kl_swap_floats(float value, int mask) {
    return kl_from_bits(kl_swap_lanes(kl_bits(value), mask));
}

KL_INLINE float kl_warp_total(float value) {
    FOR_UNROLLED (int mask = 16; mask; mask /= 2) value += kl_swap_floats(value, mask);
    return value;
}

/* Two of kl_to_bf16. */
KL_INLINE uint32_t kl_pack_bf16(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return kl_to_bf16(low) | (uint32_t)kl_to_bf16(high) << 16;
#endif
}

KL_INLINE float *kl_element(kl_gpu_buffer buffer, uint32_t row, uint32_t column) {
    return buffer.data + kl_element_index(buffer, row, column);
}

/* A sample that is not finite may hold any token, and its row is thrown away. */
KL_INLINE int kl_embedded_token(const kl_embed_arguments *p, int row) {
    const int token = p->rows[row].token;
    if (token >= 0) return token;
    return p->samples[-1 - token].finite ? p->samples[-1 - token].token : 0;
}

KL_INLINE size_t kl_weight_index(int row, int column, int columns) {
    return (size_t)(row / 16) * 16 * columns + column / 8 * 128 + row % 16 * 8 + column % 8;
}

/* The tile of keys that holds `position`. Its values follow it. */
KL_INLINE uint16_t *kl_key_tile(const kl_attention_arguments *p, int first_page, int kv_head,
                                int position) {
    const uint32_t at = position, size = p->page_size, page = p->step.pages[first_page + at / size];
    const size_t tile = (page * size + at % size) / KL_GPU_TILE_KEYS;
    return p->cache + (tile * p->kv_heads + kv_head) * 2 * KL_GPU_TILE_KEYS * p->padded_head;
}

KL_INLINE int kl_tile_index(int key, int dimension, int padded_head) {
    return key / 8 * 8 * padded_head + dimension / 8 * 64 + key % 8 * 8 + dimension % 8;
}

/* A tile of the tensor-core profiles: [key / 8][dimension / 64][key % 8][64], with each line's
 * eighths in wgmma's swizzled order. A new key so fills whole lines; pieces of many lines would
 * cost an H100's memory 4% of its rate while a batch attends. */
KL_INLINE uint32_t kl_swizzled_index(uint32_t key, uint32_t dimension, uint32_t padded_head) {
    return key / 8 * 8 * padded_head + dimension / 64 * 512 + key % 8 * 64 +
           (dimension % 64 ^ key % 8 * 8);
}

/* kl_group_squares, where 16 neighbouring lanes hold one value each. They all get the sum. */
KL_INLINE float kl_warp_group_squares(float value) {
    float sum = value * value;
    sum += kl_swap_floats(sum, 8);
    FOR_UNROLLED (int mask = 1; mask < 8; mask *= 2) sum += kl_swap_floats(sum, mask);
    return sum;
}

KL_INLINE size_t kl_squares_index(uint32_t row, uint32_t group, uint32_t groups) {
    return ((size_t)(row / 8) * groups + group) * 8 + row % 8;
}

enum { KL_NORM_LOADS = 5 };

/* Finishes the norm of the 8 rows from `first_row` on; lane l gets row l / 4's factor. The lanes
 * are the KL_SQUARES_LANES running sums. `loads` are in flight at once, a constant of at most
 * KL_NORM_LOADS, since a whole matmul may be over in a few microseconds. */
KL_INLINE float kl_warp_inverse_rms(const kl_gpu_norm *norm, int first_row, int loads) {
    float sums[8] = {0};
#pragma unroll 1
    for (int first = KL_LANE; first < norm->groups; first += 32 * loads) {
        const kl_four_floats *squares =
            (const kl_four_floats *)(norm->squares +
                                     kl_squares_index(first_row, first, norm->groups));
        kl_four_floats loaded[KL_NORM_LOADS][2] = {};
        FOR_UNROLLED (int i = 0; i < loads; i++) {
            if (first + 32 * i >= norm->groups) break;
            loaded[i][0] = squares[64 * i];
            loaded[i][1] = squares[64 * i + 1];
        }
        FOR_UNROLLED (int i = 0; i < 8 * loads; i++)
            sums[i % 8] += loaded[i / 8][i / 4 % 2].at[i % 4];
    }
    /* Each of the first three folds also halves the rows that a lane keeps. */
    FOR_UNROLLED (int kept = 4; kept; kept /= 2) {
        const int upper = KL_LANE & 4 * kept;
        FOR_UNROLLED (int i = 0; i < kept; i++) {
            const float own = upper ? sums[kept + i] : sums[i],
                        other = upper ? sums[i] : sums[kept + i];
            sums[i] = own + kl_swap_floats(other, 4 * kept);
        }
    }
    FOR_UNROLLED (int mask = 2; mask; mask /= 2) sums[0] += kl_swap_floats(sums[0], mask);
    return kl_inverse_rms(sums[0], norm->width, norm->epsilon);
}
