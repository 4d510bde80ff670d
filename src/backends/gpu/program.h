/* A plan made ready for a GPU: neighbouring ops fused into tasks, with their weights and buffers on
 * the device. A task holds every kernel argument that is the same in all steps. */
#ifndef KEEL_GPU_PROGRAM_H
#define KEEL_GPU_PROGRAM_H

#include "backends/gpu/matmuls.h"

typedef enum kl_task_kind {
    KL_TASK_EMBED,
    KL_TASK_STAGE,
    KL_TASK_MATMUL,
    KL_TASK_SWIGLU,
    KL_TASK_ATTENTION,
    KL_TASK_SPLIT_GATE,
    KL_TASK_GATE,
    KL_TASK_CONVOLVE,
    KL_TASK_DELTA_RULE,
    KL_TASK_GATED_NORM,
    KL_TASK_ROUTE,
    KL_TASK_GATHER,
    KL_TASK_COMBINE,
    KL_TASK_KIND_COUNT
} kl_task_kind;

struct kl_gpu_task {
    kl_task_kind kind;
    const kl_gpu_matmuls *matmuls; /* of an embedding or a matmul */
    bool on_places;                /* its rows are the experts' places */
    int32_t cache_layer;
    union { /* without the memory that kl_gpu_launcher adds */
        kl_embed_arguments embed;
        kl_stage_arguments stage;
        kl_matmul_arguments matmul;
        kl_gated_arguments gated;
        kl_attention_arguments attention;
        kl_split_gate_arguments split_gate;
        kl_recurrent_arguments recurrent;
        kl_gated_norm_arguments gated_norm;
        kl_route_arguments route;
        kl_gather_arguments gather;
        kl_combine_arguments combine;
    };
};

/* Which task runs an op, and where that leaves the op's outputs, if anywhere. */
typedef struct kl_gpu_op_site {
    const kl_gpu_task *task;
    kl_gpu_buffer outputs[KL_MAX_OP_OUTPUTS];
    const uint16_t *staged; /* the first output, rounded, if it is in no buffer */
    kl_dtype weight_type;
} kl_gpu_op_site;

typedef struct kl_gpu_program {
    const kl_plan *plan;
    kl_numerics numerics;
    const kl_gpu_matmuls *matmuls;
    kl_gpu_task *tasks;
    kl_gpu_op_site *sites; /* one for each op */
    int32_t task_count;
    int32_t first_head_task;      /* the tasks from here on run once for each readout */
    kl_gpu_buffer logits, hidden; /* by readout; neither is blocked */
    float *inverse_rms;
    uint32_t *norm_counters;

    /* With experts. */
    kl_gpu_routing routing;
    kl_gpu_expert_tile *tiles;
} kl_gpu_program;

/* The sizes that buffers are made for. */
typedef struct kl_gpu_capacity {
    int32_t rows, readouts;
} kl_gpu_capacity;

int32_t kl_gpu_padded_head(int32_t head_size);

/* What the recurrent kernels pad a head's keys to, and the floats in one layer of a state. */
int32_t kl_gpu_recurrent_size(const kl_recurrent_shape *shape);
size_t kl_gpu_state_layer_length(const kl_recurrent_shape *shape);

/* The most places that `rows` rows can need; a multiple of 8. */
int32_t kl_gpu_place_count(const kl_expert_shape *shape, int32_t rows);

/* An op that no kernel can run where the plan has it is KEEL_UNSUPPORTED, by name. */
keel_status kl_gpu_program_create(kl_gpu_program *program, const kl_plan *plan,
                                  kl_numerics numerics, kl_gpu_capacity capacity,
                                  kl_gpu_memory *memory, keel_error *error);
void kl_gpu_program_free(kl_gpu_program *program);

#endif
