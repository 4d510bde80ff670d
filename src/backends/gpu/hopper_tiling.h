/* Chooses the kernel and the tiles of a `hopper` matmul, by rule from its sizes. No choice made
 * here can change a bit of a result. */
#ifndef KEEL_GPU_HOPPER_TILING_H
#define KEEL_GPU_HOPPER_TILING_H

#include "backends/gpu/matmul_variants.h"

enum { KL_MOST_NARROW_ROWS = 64 };

typedef struct kl_matmul_choice {
    const kl_matmul_variant *variant;
    kl_matmul_tiling tiling;
    int32_t blocks, threads, shared_bytes;
} kl_matmul_choice;

/* Goes by the types of `matmul`, its sizes and its experts' tiles. */
kl_matmul_choice kl_choose_matmul(const kl_matmul_arguments *matmul, kl_kernel_set set,
                                  int32_t multiprocessors);

/* For a matmul of KL_DIRECT_HEAD heads that could also prepare them, in the `hopper` set. There is
 * no variant if that would not pay. */
kl_matmul_choice kl_choose_heads_matmul(const kl_matmul_arguments *matmul, int32_t multiprocessors);

/* What to ask into L2 for a coming matmul: the part that follows what its rings will hold. */
kl_matmul_prefetch kl_choose_prefetch(const kl_matmul_arguments *matmul,
                                      const kl_matmul_choice *choice);

/* As kl_gpu_matmuls has it. With `may_pair`, a tile can be too high for one block. That gains only
 * for direct kernels. */
int32_t kl_choose_expert_tile_groups(int32_t rows, bool may_pair);

#endif
