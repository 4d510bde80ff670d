/* The runner that spreads the tuned kernels over the pool. */
#ifndef KEEL_BACKENDS_CPU_TUNED_H
#define KEEL_BACKENDS_CPU_TUNED_H

#include "backends/cpu/kernels.h"
#include "backends/cpu/runner.h"

enum {
    KL_TASKS_PER_THREAD = 4, /* enough that threads of unequal speed finish close together */
    KL_BLOCK_QUERIES = 96,   /* the most queries that share one pass over the keys */
    KL_SHARED_PARTS = 8192
};

typedef struct kl_attention_scratch {
    kl_query queries[KL_BLOCK_QUERIES];
    kl_weighted_sum parts[KL_BLOCK_QUERIES], totals[KL_BLOCK_QUERIES];
} kl_attention_scratch;

/* One thread's working space. */
typedef union kl_workspace {
    kl_matmul_scratch matmul;
    kl_attention_scratch attention;
    kl_delta_scratch delta;
} kl_workspace;

/* Consecutive queries of one segment, the same for each KV head. Query i is head i % group of its
 * KV head, in row i / group of the step. */
typedef struct kl_query_block {
    int32_t first, count;
} kl_query_block;

/* One slot of one row, on its way to an expert. */
typedef struct kl_visit {
    int32_t row, slot, group;
} kl_visit;

/* Consecutive visits to one expert, few enough for one kl_matmul_block. */
typedef struct kl_visit_group {
    int32_t expert, first, count;
} kl_visit_group;

typedef struct kl_tuned {
    const kl_cpu *cpu;
    const kl_cpu_kernels *kernels;
    void **packed; /* [ops]: each op's weight, or NULL if it is read from the file */
    const unsigned char *all_packed;
    size_t all_packed_bytes;
    int32_t *piece_counts;          /* [ops]: the tasks that pack each op's weight */
    float *buffers[KL_MAX_BUFFERS]; /* [rows][stride]; the head's has logit_rows rows */
    size_t strides[KL_MAX_BUFFERS];
    kl_workspace *workspaces; /* [threads] */
    kl_staged_rows staged;
    kl_turns *turns; /* [rows] */

    kl_query_block *query_blocks;
    int32_t query_block_count;
    kl_weighted_sum *shared_parts; /* [KL_SHARED_PARTS], for threads that share a query's keys */

    kl_visit *visits; /* [rows][used experts], by expert */
    kl_visit_group *visit_groups;
    int32_t visit_group_count;

    int32_t logit_rows, samplers;
    unsigned char *sampler_scratch; /* [samplers][sampler_bytes] */
    size_t sampler_bytes;
} kl_tuned;

static inline float *kl_tuned_row(const kl_tuned *self, int32_t buffer, int32_t row) {
    return self->buffers[buffer] + (size_t)row * self->strides[buffer];
}

/* The ops from this one on leave nothing for later steps, so only rows with readouts need them. */
const kl_op *kl_tuned_start_of_tail(const kl_plan *plan);

void kl_tuned_lay_out_weights(kl_tuned *self, kl_arena *arena);
void kl_tuned_load_weights(kl_tuned *self);

/* The packed copy of op->weight[matrix]. Only an EXPERT_MATMUL has more than matrix 0. */
void *kl_tuned_packed(const kl_tuned *self, const kl_op *op, int32_t matrix);

/* Runs the MATMUL `op` and those that fuse with it, none from `end` on, and gives the op after
 * them. The rows are read from `first_input` on and written from row 0. */
const kl_op *kl_tuned_multiply(kl_tuned *self, const kl_op *op, const kl_op *end,
                               int32_t first_input, int32_t row_count);

/* Whether the matmuls from `first` to `op` can share one staged input, and whether `op` is the
 * SWIGLU of the two matmuls at `pair`. */
bool kl_tuned_can_join(const kl_op *first, const kl_op *op);
bool kl_tuned_gates_pair(const kl_op *op, const kl_op *pair);

void kl_tuned_lay_out_experts(kl_tuned *self, kl_arena *arena);

/* As kl_tuned_multiply, for an EXPERT_MATMUL. */
const kl_op *kl_tuned_multiply_experts(kl_tuned *self, const kl_op *op, const kl_op *end,
                                       int32_t row_count);

void kl_tuned_convolve(const kl_tuned *self, const kl_op *op, const kl_step *step);
void kl_tuned_delta_rule(const kl_tuned *self, const kl_op *op, const kl_step *step);

void kl_tuned_lay_out_attention(kl_tuned *self, kl_arena *arena);
void kl_tuned_block_queries(kl_tuned *self, const kl_step *step);

/* The two halves of an ATTEND. Every row must be cached before any attends. */
void kl_tuned_cache_row(const kl_tuned *self, const kl_op *op, int32_t row);
void kl_tuned_attend(const kl_tuned *self, const kl_op *op);

/* Tells the observer, if there is one, that the ops from `first` up to `end` have run as one job.
 * `job` says on which rows, and whether it was unfused. */
void kl_tuned_report(const kl_tuned *self, const kl_op *first, const kl_op *end, kl_op_report job);

#endif
