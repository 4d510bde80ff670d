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
    const kl_plan *plan = self->cpu->plan;
    const int32_t width = plan->buffer_widths[op->output], head_size = plan->attention.head_size;
    float *out = kl_tuned_row(self, op->output, row);
    switch (op->kind) {
    case KL_OP_EMBED:
        embed(self, op, out, job->tokens[row]);
        /* Every layer turns by the same angles. */
        self->kernels->find_turns(&self->turns[row], &plan->rotary, self->cpu->rows[row].position);
        break;
    case KL_OP_HEAD_NORM:
        for (int32_t i = 0; i < width; i += head_size) {
            self->kernels->head_norm(out + i, op, head_size);
        }
        break;
    case KL_OP_ROTATE:
        for (int32_t i = 0; i < width; i += head_size) {
            self->kernels->rotate(out + i, &self->turns[row], plan->rotary.width / 2);
        }
        break;
    case KL_OP_ATTEND: kl_tuned_cache_row(self, op, row); break;
    case KL_OP_SWIGLU:
        self->kernels->swiglu(out, kl_tuned_row(self, op->inputs[0], row),
                              kl_tuned_row(self, op->inputs[1], row), width);
        break;
    case KL_OP_MATMUL:
    default: break;
    }
}

static void run_row(void *argument, int32_t row, int32_t thread) {
    (void)thread;
    const row_job *job = argument;
    for (const kl_op *op = job->first; op < job->end; op++) run_on_row(job, op, row);
}

/* Runs the ops up to the next MATMUL or through the next ATTEND, and gives the op after them. They
 * work in place, so an observer sees all their outputs only if each has a job to itself. */
static const kl_op *run_along_rows(const kl_tuned *self, const kl_op *op, const kl_op *end,
                                   const int32_t *tokens, kl_op_report rows) {
    const kl_op *last = op;
    while (last->kind != KL_OP_ATTEND && last + 1 < end && last[1].kind != KL_OP_MATMUL) last++;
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

static const kl_op *run_matmuls(kl_tuned *self, const kl_op *op, const kl_op *end,
                                kl_op_report rows) {
    const kl_op *next = kl_tuned_multiply(self, op, end, 0, rows.row_count);
    kl_tuned_report(self, op, next, rows);
    return next;
}

static void run_ops(kl_tuned *self, const kl_op *op, const kl_op *end, const int32_t *tokens,
                    kl_op_report rows) {
    while (op < end) {
        op = op->kind == KL_OP_MATMUL ? run_matmuls(self, op, end, rows)
                                      : run_along_rows(self, op, end, tokens, rows);
    }
}

/* ---- Readouts ---- */

typedef struct readout_job {
    const kl_tuned *tuned;
    const kl_readout *readouts;
    int32_t count;
} readout_job;

/* The ops from this one on neither fill the cache nor care where a row stands. */
static const kl_op *start_of_tail(const kl_plan *plan) {
    const kl_op *op = kl_plan_head(plan);
    while (op[-1].kind == KL_OP_MATMUL || op[-1].kind == KL_OP_SWIGLU) op--;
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
    const kl_op *tail = start_of_tail(plan), *head = kl_plan_head(plan);
    kl_tuned_block_queries(self, step);
    run_ops(self, plan->ops, tail, step->tokens, (kl_op_report){.row_count = step->row_count});
    if (!step->readout_count) return;
    drop_unread_rows(self, step);
    run_ops(self, tail, head, step->tokens,
            (kl_op_report){.readouts = step->readouts, .row_count = step->readout_count});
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

static void lay_out_buffers(kl_tuned *self, kl_arena *arena) {
    const kl_plan *plan = self->cpu->plan;
    const size_t rows = (size_t)self->cpu->max_rows;
    size_t widest = 0;
    for (int32_t buffer = 0; buffer < plan->buffer_count; buffer++) {
        const bool is_logits = buffer == kl_plan_head(plan)->output;
        self->strides[buffer] = stride_for(plan->buffer_widths[buffer]);
        self->buffers[buffer] = kl_arena_take(arena, is_logits ? (size_t)self->logit_rows : rows,
                                              self->strides[buffer] * sizeof(float));
        if (!is_logits) widest = KL_MAX(widest, (size_t)plan->buffer_widths[buffer]);
    }
    self->staged.values =
        kl_arena_take(arena, rows * KL_ROUND_UP(widest, KL_MATMUL_RUN), sizeof(float));
    self->staged.inverse_rms = kl_arena_take(arena, rows, sizeof(float));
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
    layout.sampler_scratch = kl_arena_take(arena, (size_t)layout.samplers, layout.sampler_bytes);
    if (self) *self = layout;
    return self;
}

static void load_weights(void *state) {
    kl_tuned_load_weights(state);
}

const kl_cpu_runner kl_tuned_runner = {
    .lay_out = lay_out, .load_weights = load_weights, .run = run};
