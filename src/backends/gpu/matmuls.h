/* A profile's matmuls: how they pack weights, and which kernels read them. The embedding is among
 * them, since a tied head shares its matrix. */
#ifndef KEEL_GPU_MATMULS_H
#define KEEL_GPU_MATMULS_H

#include "backends/gpu/memory.h"
#include "ops/plan.h"

typedef struct kl_gpu_launcher kl_gpu_launcher;
typedef struct kl_gpu_task kl_gpu_task;

typedef struct kl_gpu_matmuls {
    /* Whether one stack may hold matrices of both types, one after the other. */
    bool (*can_stack)(kl_dtype first, kl_dtype next);
    kl_gpu_weights (*upload)(kl_gpu_memory *memory, const kl_gpu_stack *stack);

    /* For each embedding or matmul task, before any launch: finds the kernels that it needs. */
    void (*prepare)(kl_gpu_launcher *launcher, const kl_gpu_task *task);
    void (*launch_embed)(kl_gpu_launcher *launcher, const kl_embed_arguments *embed);
    /* `matmul` is the task's, with what depends on the step filled in. */
    void (*launch)(kl_gpu_launcher *launcher, const kl_gpu_task *task, kl_matmul_arguments matmul,
                   const kl_gpu_step *step);

    /* The most groups of 8 places to put in a tile, if an expert has about this many rows. */
    int32_t (*expert_tile_groups)(const kl_gpu_launcher *launcher, int32_t rows);
} kl_gpu_matmuls;

#endif
