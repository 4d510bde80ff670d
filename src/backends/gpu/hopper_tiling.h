/* Chooses the kernel and the tiles of a `hopper` matmul, by rule from its sizes. No choice made
 * here can change a bit of a result. */
#ifndef KEEL_GPU_HOPPER_TILING_H
#define KEEL_GPU_HOPPER_TILING_H

#include "backends/gpu/kernel_set.h"
#include "backends/gpu/kernels/arguments.h"

typedef enum kl_matmul_kind { KL_NARROW, KL_WIDE, KL_DIRECT, KL_DIRECT_HEADS } kl_matmul_kind;

typedef struct kl_matmul_variant {
    const char *file, *name; /* within its set */
    kl_matmul_kind kind;
    uint32_t types; /* a bit for each kl_dtype */
    int32_t chunk;
    int32_t groups; /* of 8 rows, for one warp or warpgroup */
    int32_t strips; /* of a direct one's tile */
} kl_matmul_variant;

enum { KL_MAX_MATMUL_VARIANTS = 80, KL_MOST_NARROW_ROWS = 64 };

/* Every variant of a set, ended by one without a name. */
const kl_matmul_variant *kl_matmul_variants(kl_kernel_set set);

bool kl_variant_takes(const kl_matmul_variant *variant, const kl_gpu_weights *weights);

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

/* As kl_gpu_matmuls has it. */
int32_t kl_choose_expert_tile_groups(int32_t rows);

#endif
