/* Walks a plan with the tuned kernels. Neighbouring ops that work along a row share one job. */
#include "backends/cpu/tuned.h"
#include "base/sizes.h"

enum {
    LOGIT_BYTES = 20 << 20, /* the head runs on as many rows at once as fit this */
    MOST_SAMPLERS = 8,
    FLOATS_PER_LINE = KL_CACHE_LINE / sizeof(float)
};

/* ---- Ops along a row ---- */

typedef struct row_job {
    const kl_tuned *tuned;
    const int32_t *tokens;
    const kl_op *first, *end;
} row_job;

static void embed(const kl_tuned *self, const kl_op *op, float *out, int32_t token) {
    const void *packed = self->packed[op - self->cpu->plan->ops];
    if (packed) {
        self->kernels->unpack_row(out, packed, op->weight, token);
    } else {
        kl_reference_widen(out, op->weight, token, 0, op->weight->columns);
    }
}

static void run_on_row(const row_job *job, const kl_op *op, int32_t row) {
    const kl_tuned *self = job->tuned;
    const kl_cpu_kernels *kernels = self->kernels;
    const kl_plan *plan = self->cpu->plan;
    const int32_t width = plan->buffer_widths[op->output];
    float *out = kl_tuned_row(self, op->output, row);
    const float *in[KL_COUNT(op->inputs)];
    for (size_t i = 0; i < KL_COUNT(in); i++) in[i] = kl_tuned_row(self, op->inputs[i], row);
    switch (op->kind) {
    case KL_OP_EMBED:
        embed(self, op, out, job->tokens[row]);
        /* Every layer turns by the same angles. */
        kernels->find_turns(&self->turns[row], &plan->rotary, self->cpu->rows[row].position);
        break;
    case KL_OP_HEAD_NORM:
        for (int32_t i = 0; i < width; i += op->head_size) {
            kernels->head_norm(out + i, op, op->head_size);
        }
        break;
    case KL_OP_ROTATE:
        for (int32_t i = 0; i < width; i += plan->attention.head_size) {
            kernels->rotate(out + i, &self->turns[row], plan->rotary.width / 2);
        }
        break;
    case KL_OP_ATTEND: kl_tuned_cache_row(self, op, row); break;
    case KL_OP_SWIGLU: kernels->swiglu(out, in[0], in[1], width); break;
    case KL_OP_SPLIT_GATE:
        kernels->split_gate(out, kl_tuned_row(self, op->gate_output, row), in[0], &plan->attention);
        break;
    case KL_OP_GATE: kernels->apply_gate(out, in[0], in[1], width); break;
    case KL_OP_ROUTE: kernels->route(out, in[0], &plan->experts); break;
    case KL_OP_COMBINE:
        kernels->combine(out, in[0], in[1], in[2], *in[3], width, &plan->experts);
        break;
    default: break; /* see works_along_rows */
    }
}

static bool works_along_rows(const kl_op *op) {
    return op->kind != KL_OP_MATMUL && op->kind != KL_OP_EXPERT_MATMUL &&
           op->kind != KL_OP_CONVOLVE && op->kind != KL_OP_DELTA_RULE;
}

static void run_row(void *argument, int32_t row, int32_t thread) {
    (void)thread;
    const row_job *job = argument;
    for (const kl_op *op = job->first; op < job->end; op++) run_on_row(job, op, row);
}

/* Runs the ops that work along rows, to the next ATTEND at most, and gives the op after them. They
 * work in place, so an observer sees all their outputs only if each has a job to itself. */
static const kl_op *run_along_rows(const kl_tuned *self, const kl_op *op, const kl_op *end,
                                   const int32_t *tokens, kl_op_report rows) {
    const kl_op *last = op;
    while (last->kind != KL_OP_ATTEND && last + 1 < end && works_along_rows(last + 1)) last++;
    rows.unfused = last > op && kl_observer_wants_every_output(self->cpu->observer);
    while (op <= last) {
        row_job job = {self, tokens, op, (rows.unfused ? op : last) + 1};
        kl_pool_run(self->cpu->pool, run_row, &job, rows.row_count);
        if (job.end[-1].kind == KL_OP_ATTEND) kl_tuned_attend(self, last);
        kl_tuned_report(self, op, job.end, rows);
        op = job.end;
    }
    return op;
}

/* Runs `op` and those that fuse with it, and gives the op after them. */
static const kl_op *run_across_rows(kl_tuned *self, const kl_op *op, const kl_op *end,
                                    const kl_step *step, kl_op_report rows) {
    const kl_op *next = op + 1;
    switch (op->kind) {
    case KL_OP_CONVOLVE: kl_tuned_convolve(self, op, step); break;
    case KL_OP_DELTA_RULE: kl_tuned_delta_rule(self, op, step); break;
    case KL_OP_EXPERT_MATMUL:
        next = kl_tuned_multiply_experts(self, op, end, rows.row_count);
        break;
    default: next = kl_tuned_multiply(self, op, end, 0, rows.row_count);
    }
    kl_tuned_report(self, op, next, rows);
    return next;
}

static void run_ops(kl_tuned *self, const kl_op *op, const kl_op *end, const kl_step *step,
                    kl_op_report rows) {
    while (op < end) {
        op = works_along_rows(op) ? run_along_rows(self, op, end, step->tokens, rows)
                                  : run_across_rows(self, op, end, step, rows);
    }
}

/* ---- Readouts ---- */

typedef struct readout_job {
    const kl_tuned *tuned;
    const kl_readout *readouts;
    int32_t count;
} readout_job;

static bool cares_where_rows_stand(const kl_op *op) {
    return op->kind == KL_OP_EMBED || op->kind == KL_OP_ROTATE || op->kind == KL_OP_ATTEND ||
           op->kind == KL_OP_CONVOLVE || op->kind == KL_OP_DELTA_RULE;
}

const kl_op *kl_tuned_start_of_tail(const kl_plan *plan) {
    const kl_op *op = kl_plan_head(plan);
    while (!cares_where_rows_stand(op - 1)) op--;
    return op;
}

/* Moves the rows that have readouts to the front. */
static void drop_unread_rows(const kl_tuned *self, const kl_step *step) {
    const kl_plan *plan = self->cpu->plan;
    for (int32_t buffer = 0; buffer < plan->buffer_count; buffer++) {
        if (buffer == kl_plan_head(plan)->output) continue;
        for (int32_t i = 0; i < step->readout_count; i++) {
            if (step->readouts[i].row == i) continue;
            memcpy(kl_tuned_row(self, buffer, i), kl_tuned_row(self, buffer, step->readouts[i].row),
                   (size_t)plan->buffer_widths[buffer] * sizeof(float));
        }
    }
}

/* The rows that have readouts are at the front by now. */
static void read_out_hidden(const kl_tuned *self, const kl_step *step) {
    const kl_op *head = kl_plan_head(self->cpu->plan);
    for (int32_t i = 0; i < step->readout_count; i++) {
        if (!step->readouts[i].hidden) continue;
        memcpy(step->readouts[i].hidden, kl_tuned_row(self, head->inputs[0], i),
               (size_t)head->weight->columns * sizeof(float));
    }
}

static void read_out(void *argument, int32_t sampler, int32_t thread) {
    (void)thread;
    const readout_job *job = argument;
    const kl_tuned *self = job->tuned;
    const int32_t vocabulary = kl_plan_vocabulary(self->cpu->plan);
    void *scratch = self->sampler_scratch + (size_t)sampler * self->sampler_bytes;
    for (int32_t row = sampler; row < job->count; row += self->samplers) {
        const kl_readout *readout = &job->readouts[row];
        const float *logits = kl_tuned_row(self, kl_plan_head(self->cpu->plan)->output, row);
        if (readout->logits) memcpy(readout->logits, logits, (size_t)vocabulary * sizeof *logits);
        if (readout->sample) {
            self->kernels->sample(readout->sample, logits, scratch, vocabulary, &readout->sampling,
                                  readout->edits, readout->mask);
        }
    }
}

static void run(void *state, const kl_step *step) {
    kl_tuned *self = state;
    const kl_plan *plan = self->cpu->plan;
    const kl_op *tail = kl_tuned_start_of_tail(plan), *head = kl_plan_head(plan);
    kl_tuned_block_queries(self, step);
    run_ops(self, plan->ops, tail, step, (kl_op_report){.row_count = step->row_count});
    if (!step->readout_count) return;
    drop_unread_rows(self, step);
    run_ops(self, tail, head, step,
            (kl_op_report){.readouts = step->readouts, .row_count = step->readout_count});
    read_out_hidden(self, step);
    for (int32_t done = 0; done < step->readout_count; done += self->logit_rows) {
        readout_job job = {self, step->readouts + done,
                           KL_MIN(self->logit_rows, step->readout_count - done)};
        kl_tuned_multiply(self, head, head + 1, done, job.count);
        kl_pool_run(self->cpu->pool, read_out, &job, KL_MIN(job.count, self->samplers));
        kl_tuned_report(self, head, head + 1,
                        (kl_op_report){.readouts = job.readouts, .row_count = job.count});
    }
}

/* ---- Memory ---- */

/* An odd number of cache lines, so that one column of many rows does not crowd one cache set. */
static size_t stride_for(int32_t width) {
    return (KL_CEIL_DIV((size_t)width, FLOATS_PER_LINE) | 1) * FLOATS_PER_LINE;
}

/* The floats that the staged inputs of one row may take. */
static size_t staged_per_row(const kl_plan *plan) {
    size_t most = 0;
    for (const kl_op *op = plan->ops; op <= kl_plan_head(plan); op++) {
        const size_t slots = op->kind == KL_OP_EXPERT_MATMUL ? (size_t)plan->experts.used : 1;
        const size_t columns = op->weight ? (size_t)op->weight->columns : 0;
        most = KL_MAX(most, slots * KL_ROUND_UP(columns, KL_MATMUL_RUN));
    }
    return most;
}

size_t kl_tuned_bytes_per_row(const kl_plan *plan) {
    size_t floats = staged_per_row(plan);
    for (int32_t buffer = 0; buffer < plan->buffer_count; buffer++) {
        if (buffer != kl_plan_head(plan)->output) floats += stride_for(plan->buffer_widths[buffer]);
    }
    return floats * sizeof(float);
}

static void lay_out_buffers(kl_tuned *self, kl_arena *arena) {
    const kl_plan *plan = self->cpu->plan;
    const size_t rows = (size_t)self->cpu->max_rows, slots = (size_t)KL_MAX(1, plan->experts.used);
    for (int32_t buffer = 0; buffer < plan->buffer_count; buffer++) {
        const bool is_logits = buffer == kl_plan_head(plan)->output;
        self->strides[buffer] = stride_for(plan->buffer_widths[buffer]);
        self->buffers[buffer] = kl_arena_take(arena, is_logits ? (size_t)self->logit_rows : rows,
                                              self->strides[buffer] * sizeof(float));
    }
    self->staged.values = kl_arena_take(arena, rows * staged_per_row(plan), sizeof(float));
    self->staged.inverse_rms = kl_arena_take(arena, rows * slots, sizeof(float));
    self->turns = kl_arena_take(arena, rows, sizeof *self->turns);
}

static void *lay_out(const kl_cpu *cpu, kl_arena *arena) {
    const size_t vocabulary = (size_t)kl_plan_vocabulary(cpu->plan);
    const int32_t logit_rows = (int32_t)(LOGIT_BYTES / (vocabulary * sizeof(float)));
    kl_tuned *self = kl_arena_take(arena, 1, sizeof *self);
    kl_tuned layout = {.cpu = cpu,
                       .kernels = cpu->kernels,
                       .logit_rows = KL_MIN(logit_rows, cpu->max_rows),
                       .samplers = KL_MIN(cpu->threads, MOST_SAMPLERS),
                       .sampler_bytes =
                           KL_ROUND_UP(vocabulary * KL_SAMPLER_BYTES_PER_TOKEN, KL_CACHE_LINE)};
    kl_tuned_lay_out_weights(&layout, arena);
    layout.workspaces = kl_arena_take(arena, (size_t)cpu->threads, sizeof *layout.workspaces);
    lay_out_buffers(&layout, arena);
    kl_tuned_lay_out_attention(&layout, arena);
    kl_tuned_lay_out_experts(&layout, arena);
    layout.sampler_scratch = kl_arena_take(arena, (size_t)layout.samplers, layout.sampler_bytes);
    if (self) *self = layout;
    return self;
}

static void load_weights(void *state) {
    kl_tuned_load_weights(state);
}

const kl_cpu_runner kl_tuned_runner = {
    .lay_out = lay_out, .load_weights = load_weights, .run = run};
