/* The `portable` matmuls, which `hopper` also uses for an op in f32. */
#ifndef KEEL_GPU_PORTABLE_MATMUL_H
#define KEEL_GPU_PORTABLE_MATMUL_H

#include "backends/gpu/matmuls.h"

typedef struct kl_portable_kernels {
    kl_gpu_kernel *thin[KL_FLOAT_TYPE_COUNT], *broad[KL_FLOAT_TYPE_COUNT];
} kl_portable_kernels;

extern const kl_gpu_matmuls kl_portable_matmuls;

#endif
