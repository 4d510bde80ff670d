/* What the parts of kl_gpu_program_create share. */
#ifndef KEEL_GPU_LOWERING_H
#define KEEL_GPU_LOWERING_H

#include "backends/gpu/program.h"

typedef struct kl_lowering {
    kl_gpu_program *program;
    const kl_plan *plan;
    kl_gpu_memory *memory;
    kl_gpu_capacity capacity;
    bool hopper;
    kl_gpu_buffer buffers[KL_MAX_BUFFERS];
    bool by_place[KL_MAX_BUFFERS]; /* it has a row for each place, of one slot's width */
    bool by_row[KL_MAX_BUFFERS];   /* its kernels walk along rows, so it is never blocked */
    const float *frequencies;
    kl_gpu_weights embedding;
    float *recurrent_factors, *gathered_inverse_rms;
    int32_t *slot_ranks;
    uint32_t *expert_totals;

    /* A task that reads one staging area writes the other. */
    void *staging[2];
    float *squares;
    int current_staging;
    const kl_op *staged_for; /* the matmul whose input the current area holds */
} kl_lowering;

/* ---- Reading the plan ---- */

/* The op `distance` after `op`, if it is of that kind and not the head. */
const kl_op *kl_following(const kl_lowering *state, const kl_op *op, int distance, kl_op_kind kind);

/* The op after `op`, if it is a matmul of either kind, and not the head, that reads its output. */
const kl_op *kl_reading_matmul(const kl_lowering *state, const kl_op *op);

/* Whether what `buffer` holds after `op` is never read, so that a fused task need not store it. */
bool kl_is_dead_after(const kl_lowering *state, const kl_op *op, int32_t buffer);

/* Whether the only reader of `op` is the next op, a matmul with no norm that rounds its input. */
bool kl_feeds_rounding_matmul(const kl_lowering *state, const kl_op *op);

/* ---- Buffers and tasks ---- */

int32_t kl_padded_width(const kl_lowering *state, int32_t buffer);
kl_gpu_buffer kl_allocate_rows(kl_lowering *state, int32_t rows, int32_t width, bool blocked);

/* Allocates a buffer of the kind that the plan's `buffer` needs, at another width. */
kl_gpu_buffer kl_allocate_like(kl_lowering *state, int32_t buffer, int32_t width);
kl_gpu_buffer kl_buffer_of(kl_lowering *state, int32_t buffer);

/* A result that is the input of `reader`, in the staging area that is not being read. */
kl_gpu_result kl_stage_for(kl_lowering *state, const kl_op *reader);

/* Adds the task that runs `count` ops from `first` on. */
kl_gpu_task *kl_add_task(kl_lowering *state, kl_task_kind kind, const kl_op *first, int count);

kl_gpu_op_site *kl_site_of(const kl_lowering *state, const kl_op *op);

/* The buffer of `op`'s output, which its task is thereby said to write. */
kl_gpu_buffer kl_output_of(kl_lowering *state, const kl_op *op);

/* Likewise, but staged instead where kl_feeds_rounding_matmul. */
kl_gpu_result kl_result_of(kl_lowering *state, const kl_op *op);

/* ---- Each of these gives the number of ops that it took, or 0 if it cannot. ---- */

int kl_lower_embed(kl_lowering *state, const kl_op *op);
int kl_lower_matmuls(kl_lowering *state, const kl_op *op);
int kl_lower_head(kl_lowering *state, const kl_op *op);
int kl_lower_attention(kl_lowering *state, const kl_op *first);
int kl_lower_split_gate(kl_lowering *state, const kl_op *op);
int kl_lower_recurrence(kl_lowering *state, const kl_op *convolve);
int kl_lower_gated_norm(kl_lowering *state, const kl_op *norm);
int kl_lower_route(kl_lowering *state, const kl_op *op);
int kl_lower_combine(kl_lowering *state, const kl_op *op);

#endif
