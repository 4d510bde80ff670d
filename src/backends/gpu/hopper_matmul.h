/* The `hopper` matmuls. */
#ifndef KEEL_GPU_HOPPER_MATMUL_H
#define KEEL_GPU_HOPPER_MATMUL_H

#include "backends/gpu/hopper_tiling.h"
#include "backends/gpu/matmuls.h"

typedef struct kl_hopper_kernels {
    kl_gpu_kernel *embed, *matmuls[KL_MAX_MATMUL_VARIANTS];
    bool expands_experts; /* some have weights that are not BF16 */
} kl_hopper_kernels;

extern const kl_gpu_matmuls kl_hopper_matmuls;

#endif
