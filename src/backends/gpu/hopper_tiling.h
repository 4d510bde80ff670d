/* Chooses the kernel and the tiles of a `hopper` matmul, by rule from its sizes. No choice made
 * here can change a bit of a result. */
#ifndef KEEL_GPU_HOPPER_TILING_H
#define KEEL_GPU_HOPPER_TILING_H

#include "backends/gpu/kernel_set.h"
#include "backends/gpu/kernels/arguments.h"

typedef struct kl_matmul_variant {
    const char *file, *name; /* within its set */
    bool wide;
    kl_dtype dtype; /* KL_DTYPE_COUNT for every quantized one */
    int32_t chunk;
    int32_t groups; /* of 8 rows, for one warp */
} kl_matmul_variant;

enum { KL_MAX_MATMUL_VARIANTS = 64 };

/* Every variant of a set, ended by one without a name. */
const kl_matmul_variant *kl_matmul_variants(kl_kernel_set set);

bool kl_variant_takes(const kl_matmul_variant *variant, kl_dtype dtype);

typedef struct kl_matmul_choice {
    const kl_matmul_variant *variant;
    kl_matmul_tiling tiling;
    int32_t blocks, threads, shared_bytes;
} kl_matmul_choice;

/* Goes by the types of `matmul`, its sizes and its experts' tiles. */
kl_matmul_choice kl_choose_matmul(const kl_matmul_arguments *matmul, kl_kernel_set set,
                                  int32_t multiprocessors);

/* What to ask into L2 for a coming matmul: the part that follows what its rings will hold. */
kl_matmul_prefetch kl_choose_prefetch(const kl_matmul_arguments *matmul,
                                      const kl_matmul_choice *choice);

/* As kl_gpu_matmuls has it. */
int32_t kl_choose_expert_tile_groups(int32_t rows);

#endif
