/* The `portable` matmuls, which `hopper` also uses for an op in f32. */
#ifndef KEEL_GPU_PORTABLE_MATMUL_H
#define KEEL_GPU_PORTABLE_MATMUL_H

#include "backends/gpu/program.h"

typedef struct kl_matmul_pair {
    kl_gpu_kernel *thin, *broad;
} kl_matmul_pair;

typedef struct kl_portable_kernels {
    kl_gpu_kernel *embed, *quantize_inputs, *small;
    kl_matmul_pair floats, quantized;
    void *scratch; /* for quantized inputs; the launcher's owner allocates it */
} kl_portable_kernels;

/* The scratch that steps of up to `rows` rows need. */
size_t kl_portable_scratch_bytes(const kl_gpu_program *program, int32_t rows);

/* Whether `task` does the work of the staging task before it, which must then not be launched. */
bool kl_stages_own_input(const kl_gpu_program *program, const kl_gpu_task *task, int32_t rows);

extern const kl_gpu_matmuls kl_portable_matmuls;

#endif
