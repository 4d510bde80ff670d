/* Turns a program's tasks into kernel launches for one step. */
#ifndef KEEL_GPU_LAUNCHER_H
#define KEEL_GPU_LAUNCHER_H

#include "backends/gpu/hopper_tiling.h"
#include "backends/gpu/program.h"

typedef struct kl_gpu_launcher {
    kl_gpu *gpu;
    const kl_gpu_program *program;

    /* The owner fills these in before the first launch. */
    uint16_t *cache;
    size_t layer_values; /* of the cache */
    int32_t page_size, vocabulary;
    uint16_t *narrow_queries;
    float *partials;
    uint32_t *arrivals;
    kl_sample *samples;

    kl_gpu_kernel *embed, *stage, *finish_norm, *swiglu, *prepare_heads, *sample;
    kl_gpu_kernel *portable_attention, *thin[KL_DTYPE_COUNT], *broad[KL_DTYPE_COUNT];
    kl_gpu_kernel *decode_attention, *prefill_attention, *matmuls[KL_MAX_MATMUL_VARIANTS];
} kl_gpu_launcher;

/* Finds the kernels that the program needs. */
void kl_gpu_launcher_init(kl_gpu_launcher *launcher, kl_gpu *gpu, const kl_gpu_program *program,
                          int32_t head_size);

/* Blocks that share one row's query heads. */
static inline int32_t kl_gpu_head_blocks(int32_t heads, int32_t kv_heads) {
    return kv_heads * KL_CEIL_DIV(heads / kv_heads, KL_GPU_BLOCK_HEADS);
}

/* Everything up to the head, for the step's rows. */
void kl_gpu_launch_layers(const kl_gpu_launcher *launcher, const kl_gpu_step *step);

/* The head and the sampler, for the step's readouts. */
void kl_gpu_launch_readouts(const kl_gpu_launcher *launcher, const kl_gpu_step *step);

#endif
