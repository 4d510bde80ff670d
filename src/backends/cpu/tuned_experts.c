/* Cuts EXPERT_MATMULs into blocks for the pool. The slots of all rows are sorted by expert, so that
 * an expert's weights are read once for all the rows that chose it. */
#include "backends/cpu/tuned.h"

typedef struct product {
    const kl_tuned *tuned;
    const kl_product_kernels *kernels;
    const kl_op *op;
    const kl_op *swiglu; /* of the outputs of `op` and the next, or NULL */
    int32_t block_outputs, output_blocks;
} product;

void kl_tuned_lay_out_experts(kl_tuned *self, kl_arena *arena) {
    const kl_expert_shape *shape = &self->cpu->plan->experts;
    const size_t visits = (size_t)self->cpu->max_rows * (size_t)shape->used;
    self->visits = kl_arena_take(arena, visits, sizeof *self->visits);
    self->visit_groups = kl_arena_take(arena, (size_t)shape->count + visits / KL_BLOCK_ROWS,
                                       sizeof *self->visit_groups);
}

/* Cuts one expert's visits into groups of even size. */
static void add_groups(kl_tuned *self, int32_t expert, int32_t first, int32_t end) {
    while (first < end) {
        const int32_t count = KL_CEIL_DIV(end - first, KL_CEIL_DIV(end - first, KL_BLOCK_ROWS));
        for (int32_t i = first; i < first + count; i++) {
            self->visits[i].group = self->visit_group_count;
        }
        self->visit_groups[self->visit_group_count++] = (kl_visit_group){expert, first, count};
        first += count;
    }
}

static void group_by_expert(kl_tuned *self, int32_t routes, int32_t row_count) {
    const kl_expert_shape *shape = &self->cpu->plan->experts;
    int32_t places[KL_MAX_EXPERTS]; /* each expert's count, and then where its next visit goes */
    memset(places, 0, (size_t)shape->count * sizeof *places);
    for (int32_t row = 0; row < row_count; row++) {
        const float *experts = kl_tuned_row(self, routes, row);
        for (int32_t slot = 0; slot < shape->used; slot++) places[(int32_t)experts[slot]]++;
    }
    self->visit_group_count = 0;
    for (int32_t expert = 0, first = 0; expert < shape->count; expert++) {
        const int32_t end = first + places[expert];
        add_groups(self, expert, first, end);
        places[expert] = first;
        first = end;
    }
    for (int32_t row = 0; row < row_count; row++) {
        const float *experts = kl_tuned_row(self, routes, row);
        for (int32_t slot = 0; slot < shape->used; slot++) {
            kl_visit *visit = &self->visits[places[(int32_t)experts[slot]]++];
            visit->row = row;
            visit->slot = slot;
        }
    }
}

/* A visit's part of a buffer that has `width` floats for each slot, or for all of them. */
static float *slot_of(const kl_tuned *self, int32_t buffer, const kl_visit *visit, int32_t width) {
    const bool is_common = self->cpu->plan->buffer_widths[buffer] == width;
    return kl_tuned_row(self, buffer, visit->row) + (is_common ? 0 : visit->slot * width);
}

/* Each group's inputs lie together. */
static kl_staged_rows staged_group(const product *job, const kl_visit_group *group) {
    const kl_staged_rows *all = &job->tuned->staged;
    const size_t stride = KL_ROUND_UP((size_t)job->op->weight->columns, KL_MATMUL_RUN);
    return (kl_staged_rows){.values = all->values + (size_t)group->first * stride,
                            .inverse_rms = all->inverse_rms + group->first,
                            .count = group->count};
}

static void stage(void *argument, int32_t index, int32_t thread) {
    (void)thread;
    const product *job = argument;
    const kl_tuned *self = job->tuned;
    const kl_visit *visit = &self->visits[index];
    const kl_visit_group *group = &self->visit_groups[visit->group];
    const kl_staged_rows staged = staged_group(job, group);
    job->kernels->stage_row(&staged, index - group->first, job->op,
                            slot_of(self, job->op->inputs[0], visit, job->op->weight->columns));
}

static void multiply(void *argument, int32_t task, int32_t thread) {
    const product *job = argument;
    const kl_tuned *self = job->tuned;
    const kl_visit_group *group = &self->visit_groups[task / job->output_blocks];
    const kl_visit *visits = &self->visits[group->first];
    const kl_staged_rows staged = staged_group(job, group);
    const int32_t width = job->op->weight->rows;
    const int32_t first = task % job->output_blocks * job->block_outputs;
    const int32_t count = KL_MIN(job->block_outputs, width - first);
    float *outs[KL_BLOCK_ROWS];
    for (const kl_op *op = job->op; op < (job->swiglu ? job->swiglu : job->op + 1); op++) {
        for (int32_t i = 0; i < group->count; i++) {
            outs[i] = slot_of(self, op->output, &visits[i], width);
        }
        const kl_matmul_block block = {.op = op,
                                       .packed = kl_tuned_packed(self, op, group->expert),
                                       .input = &staged,
                                       .scattered_out = outs,
                                       .row_count = group->count,
                                       .first_output = first,
                                       .output_count = count};
        job->kernels->matmul(&block, &self->workspaces[thread].matmul);
    }
    for (int32_t i = 0; job->swiglu && i < group->count; i++) {
        self->kernels->swiglu(slot_of(self, job->swiglu->output, &visits[i], width) + first,
                              slot_of(self, job->op[0].output, &visits[i], width) + first,
                              slot_of(self, job->op[1].output, &visits[i], width) + first, count);
    }
}

/* Takes the largest blocks that still give every thread several. */
static void choose_blocks(product *job) {
    const kl_tuned *self = job->tuned;
    for (job->block_outputs = KL_BLOCK_OUTPUTS;; job->block_outputs /= 2) {
        job->output_blocks = KL_CEIL_DIV(job->op->weight->rows, job->block_outputs);
        const int32_t tasks = job->output_blocks * self->visit_group_count;
        if (tasks >= KL_TASKS_PER_THREAD * self->cpu->threads) return;
        if (job->block_outputs <= self->kernels->panel_width) return;
    }
}

const kl_op *kl_tuned_multiply_experts(kl_tuned *self, const kl_op *op, const kl_op *end,
                                       int32_t row_count) {
    product job = {.tuned = self,
                   .kernels = kl_products_for(self->kernels, op, self->cpu->numerics),
                   .op = op};
    if (op + 2 < end && kl_tuned_can_join(op, op + 1) && kl_tuned_gates_pair(op + 2, op)) {
        job.swiglu = op + 2;
    }
    group_by_expert(self, op->inputs[1], row_count);
    choose_blocks(&job);
    kl_pool_run(self->cpu->pool, stage, &job, row_count * self->cpu->plan->experts.used);
    kl_pool_run(self->cpu->pool, multiply, &job, job.output_blocks * self->visit_group_count);
    return job.swiglu ? op + 3 : op + 1;
}
