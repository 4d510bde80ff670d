/* A plan made ready for a GPU: neighbouring ops fused into tasks, with their weights and buffers on
 * the device. A task holds every kernel argument that is the same in all steps. */
#ifndef KEEL_GPU_PROGRAM_H
#define KEEL_GPU_PROGRAM_H

#include "backends/gpu/memory.h"
#include "ops/plan.h"

typedef enum kl_task_kind {
    KL_TASK_EMBED,
    KL_TASK_STAGE,
    KL_TASK_MATMUL,
    KL_TASK_SWIGLU,
    KL_TASK_ATTENTION
} kl_task_kind;

typedef struct kl_gpu_task {
    kl_task_kind kind;
    kl_dtype dtype; /* of a matmul's weights */
    int32_t width;  /* the padded width of a SwiGLU */
    union {
        kl_embed_arguments embed;
        kl_stage_arguments stage;
        kl_matmul_arguments matmul;
        kl_swiglu_arguments swiglu;
        kl_attention_arguments attention; /* without the memory that kl_gpu_launcher adds */
    };
    int32_t cache_layer;
} kl_gpu_task;

typedef struct kl_gpu_program {
    kl_numerics numerics;
    kl_gpu_task *tasks;
    int32_t task_count;
    int32_t first_head_task; /* the tasks from here on run once for each readout */
    kl_gpu_buffer logits;
    float *inverse_rms;
} kl_gpu_program;

/* The sizes that buffers are made for. */
typedef struct kl_gpu_capacity {
    int32_t rows, readouts;
} kl_gpu_capacity;

int32_t kl_gpu_padded_head(int32_t head_size);

/* An op that no kernel can run where the plan has it is KEEL_UNSUPPORTED, by name. */
keel_status kl_gpu_program_create(kl_gpu_program *program, const kl_plan *plan,
                                  kl_numerics numerics, kl_gpu_capacity capacity,
                                  kl_gpu_memory *memory, keel_error *error);
void kl_gpu_program_free(kl_gpu_program *program);

#endif
