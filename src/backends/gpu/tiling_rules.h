/* What the rules behind hopper_tiling.h share. Their sizes come from searching whole steps of five
 * models' shapes on an H100. */
#ifndef KEEL_GPU_TILING_RULES_H
#define KEEL_GPU_TILING_RULES_H

#include "backends/gpu/hopper_tiling.h"
#include "base/sizes.h"

enum {
    KL_KIB = 1024,
    KL_WHOLE_RING = 216 * KL_KIB,
    KL_NARROW_GROUPS = 4, /* the most in a narrow tile */
    KL_EXPERT_GROUPS = 16 /* the most of an expert's that one block takes */
};

static inline kl_dtype kl_first_type(const kl_matmul_arguments *matmul) {
    return (kl_dtype)matmul->weights.parts[0].dtype;
}

/* Two blocks that share a tile are a cluster, and load its weights once. */
static inline int32_t kl_blocks_down_an_expert(const kl_matmul_arguments *matmul) {
    return KL_CEIL_DIV(matmul->experts.most_groups, KL_EXPERT_GROUPS);
}

static inline int32_t kl_row_tiles(const kl_matmul_arguments *matmul, int32_t groups) {
    return matmul->experts.tiles ? matmul->experts.expected_count * kl_blocks_down_an_expert(matmul)
                                 : KL_CEIL_DIV(matmul->rows, 8 * groups);
}

static inline int32_t kl_tile_count(const kl_matmul_arguments *matmul,
                                    const kl_matmul_tiling *tiling) {
    return KL_CEIL_DIV(matmul->outputs / KL_GPU_STRIP, tiling->strips * tiling->cluster_across) *
           tiling->cluster_across * kl_row_tiles(matmul, tiling->groups);
}

/* Completes a choice that has its variant and the shape of its tiles. Every block gets the same
 * number of tiles, and as many stages as fit and can be used. */
void kl_fill_in_launch(kl_matmul_choice *choice, const kl_matmul_arguments *matmul,
                       kl_kernel_set set, int32_t most_blocks, int32_t ring_bytes);

/* `groups` are those of the matmul's rows, or of an expert's tile. */
kl_matmul_choice kl_choose_narrow(const kl_matmul_arguments *matmul, int32_t groups,
                                  kl_kernel_set set, int32_t multiprocessors);

/* `kinds` has a bit for each kind of variant to choose from. There is no variant if none of those
 * takes the weights. */
kl_matmul_choice kl_choose_wide(const kl_matmul_arguments *matmul, kl_kernel_set set,
                                int32_t multiprocessors, unsigned kinds);

#endif
