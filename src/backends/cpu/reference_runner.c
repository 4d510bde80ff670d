/* Runs a plan by the functions of ops/reference.h, op by op, from the weights as the file has them.
 * Everything else is measured against this, so it fuses nothing and keeps every buffer. */
#include "backends/cpu/runner.h"
#include "base/sizes.h"
#include "ops/reference.h"

enum { OUTPUTS_PER_TASK = 32, LOGIT_ROWS = 8 };

typedef struct runner {
    const kl_cpu *cpu;
    float *buffers[KL_MAX_BUFFERS]; /* [rows][width]; the head's has LOGIT_ROWS rows */
    float *staged, *inverse_rms;    /* a matmul's input: [rows][staged_stride] and [rows] */
    size_t staged_stride;
    float *scratch; /* [LOGIT_ROWS][vocabulary] */

    /* The work in hand. */
    const kl_step *step;
    const kl_op *op;
    const kl_readout *readouts; /* for the head, whose rows these are; otherwise NULL */
    int32_t row_count;
} runner;

static float *row_of(const runner *self, int32_t buffer, int32_t row) {
    return self->buffers[buffer] + (size_t)row * (size_t)self->cpu->plan->buffer_widths[buffer];
}

static float *staged_row(const runner *self, int32_t row) {
    return self->staged + (size_t)row * self->staged_stride;
}

static int32_t output_width(const runner *self) {
    return self->cpu->plan->buffer_widths[self->op->output];
}

static void embed(void *job, int32_t row, int32_t thread) {
    (void)thread;
    const runner *self = job;
    const kl_op *op = self->op;
    kl_reference_widen(row_of(self, op->output, row), op->weight, self->step->tokens[row], 0,
                       op->weight->columns);
}

static void stage_input(void *job, int32_t row, int32_t thread) {
    (void)thread;
    const runner *self = job;
    const float *in =
        row_of(self, self->op->inputs[0], self->readouts ? self->readouts[row].row : row);
    self->inverse_rms[row] =
        kl_reference_matmul_input(staged_row(self, row), self->op, in, self->cpu->numerics);
}

static void multiply(void *job, int32_t task, int32_t thread) {
    (void)thread;
    const runner *self = job;
    const kl_op *op = self->op;
    const int32_t first = task * OUTPUTS_PER_TASK;
    const int32_t count = KL_MIN(OUTPUTS_PER_TASK, op->weight->rows - first);
    for (int32_t row = 0; row < self->row_count; row++) {
        kl_reference_matmul(row_of(self, op->output, row), op, staged_row(self, row),
                            self->inverse_rms[row], first, count, self->cpu->numerics);
    }
}

static void normalize_heads(void *job, int32_t row, int32_t thread) {
    (void)thread;
    const runner *self = job;
    const int32_t head_size = self->op->head_size;
    for (int32_t start = 0; start < output_width(self); start += head_size) {
        kl_reference_head_norm(row_of(self, self->op->output, row) + start, self->op, head_size);
    }
}

static void rotate_heads(void *job, int32_t row, int32_t thread) {
    (void)thread;
    const runner *self = job;
    const kl_plan *plan = self->cpu->plan;
    for (int32_t start = 0; start < output_width(self); start += plan->attention.head_size) {
        kl_reference_rotate(row_of(self, self->op->output, row) + start, &plan->rotary,
                            self->cpu->rows[row].position);
    }
}

static void cache_row(void *job, int32_t row, int32_t thread) {
    (void)thread;
    const runner *self = job;
    const kl_cpu *cpu = self->cpu;
    const kl_attention_shape *shape = &cpu->plan->attention;
    const kl_cpu_row *place = &cpu->rows[row];
    const size_t page = (size_t)place->pages[place->position / cpu->cache.page_size];
    const size_t slot = (size_t)(place->position % cpu->cache.page_size);
    const float *key = row_of(self, self->op->inputs[1], row);
    const float *value = row_of(self, self->op->inputs[2], row);
    for (int32_t head = 0; head < shape->kv_heads; head++) {
        uint16_t *cached_key = kl_cpu_head_keys(cpu, self->op->cache_layer, head) +
                               page * cpu->cache.page_length + slot * (size_t)shape->head_size;
        uint16_t *cached_value = cached_key + cpu->cache.part_length;
        for (int32_t d = 0; d < shape->head_size; d++) {
            cached_key[d] = kl_reference_to_cache(*key++, cpu->numerics);
            cached_value[d] = kl_reference_to_cache(*value++, cpu->numerics);
        }
    }
}

static void attend(void *job, int32_t task, int32_t thread) {
    (void)thread;
    const runner *self = job;
    const kl_cpu *cpu = self->cpu;
    const kl_attention_shape *shape = &cpu->plan->attention;
    const int32_t row = task / shape->heads, head = task % shape->heads;
    const uint16_t *keys =
        kl_cpu_head_keys(cpu, self->op->cache_layer, head / (shape->heads / shape->kv_heads));
    const kl_head_cache cache = {keys, keys + cpu->cache.part_length, cpu->rows[row].pages,
                                 cpu->cache.page_size, cpu->cache.page_length};
    kl_reference_attend(row_of(self, self->op->output, row) + head * shape->head_size,
                        row_of(self, self->op->inputs[0], row) + head * shape->head_size, &cache,
                        cpu->rows[row].position + 1, shape, cpu->numerics);
}

static void swiglu(void *job, int32_t row, int32_t thread) {
    (void)thread;
    const runner *self = job;
    const kl_op *op = self->op;
    kl_reference_swiglu(row_of(self, op->output, row), row_of(self, op->inputs[0], row),
                        row_of(self, op->inputs[1], row), output_width(self));
}

static void split_gate(void *job, int32_t row, int32_t thread) {
    (void)thread;
    const runner *self = job;
    const kl_op *op = self->op;
    kl_reference_split_gate(row_of(self, op->output, row), row_of(self, op->gate_output, row),
                            row_of(self, op->inputs[0], row), &self->cpu->plan->attention);
}

static void gate(void *job, int32_t row, int32_t thread) {
    (void)thread;
    const runner *self = job;
    const kl_op *op = self->op;
    kl_reference_gate(row_of(self, op->output, row), row_of(self, op->inputs[0], row),
                      row_of(self, op->inputs[1], row), output_width(self));
}

/* Starts the `length` floats at `offset` in the op's layer of a segment's destination, and gives
 * them. A layer is the convolution's history and then each value head's matrix. */
static float *resume_state(const runner *self, const kl_segment *segment, size_t offset,
                           size_t length) {
    const kl_recurrent_shape *shape = &self->cpu->plan->recurrent;
    offset += (size_t)self->op->cache_layer *
              (kl_recurrent_history_length(shape) + kl_recurrent_matrices_length(shape));
    float *state = kl_cpu_state(self->cpu, segment->state_destination) + offset;
    if (segment->first_position == 0) return memset(state, 0, length * sizeof *state);
    return memmove(state, kl_cpu_state(self->cpu, segment->state_source) + offset,
                   length * sizeof *state);
}

static void convolve(void *job, int32_t index, int32_t thread) {
    (void)thread;
    const runner *self = job;
    const kl_op *op = self->op;
    const kl_recurrent_shape *shape = &self->cpu->plan->recurrent;
    const kl_segment *segment = &self->step->segments[index];
    float *history = resume_state(self, segment, 0, kl_recurrent_history_length(shape));
    for (int32_t row = segment->first_row; row < segment->first_row + segment->row_count; row++) {
        kl_reference_convolve(row_of(self, op->output, row), history,
                              row_of(self, op->inputs[0], row), op, shape);
    }
}

static void apply_delta_rule(void *job, int32_t task, int32_t thread) {
    (void)thread;
    const runner *self = job;
    const kl_op *op = self->op;
    const kl_recurrent_shape *shape = &self->cpu->plan->recurrent;
    const kl_segment *segment = &self->step->segments[task / shape->value_heads];
    const int32_t head = task % shape->value_heads;
    const size_t length = (size_t)shape->key_size * (size_t)shape->value_size;
    float *state = resume_state(self, segment,
                                kl_recurrent_history_length(shape) + (size_t)head * length, length);
    for (int32_t row = segment->first_row; row < segment->first_row + segment->row_count; row++) {
        kl_reference_delta_rule(row_of(self, op->output, row) + head * shape->value_size, state,
                                row_of(self, op->inputs[0], row),
                                row_of(self, op->inputs[1], row)[head],
                                row_of(self, op->inputs[2], row)[head], head, op, shape);
    }
}

static void route(void *job, int32_t row, int32_t thread) {
    (void)thread;
    const runner *self = job;
    kl_reference_route(row_of(self, self->op->output, row), row_of(self, self->op->inputs[0], row),
                       &self->cpu->plan->experts);
}

static void multiply_by_experts(void *job, int32_t row, int32_t thread) {
    (void)thread;
    const runner *self = job;
    const kl_plan *plan = self->cpu->plan;
    const kl_op *op = self->op;
    const int32_t rows = op->weight->rows, columns = op->weight->columns;
    const int32_t input_step = plan->buffer_widths[op->inputs[0]] == columns ? 0 : columns;
    float *staged = staged_row(self, row);
    for (int32_t slot = 0; slot < plan->experts.used; slot++) {
        kl_op expert = *op;
        expert.weight += (int32_t)row_of(self, op->inputs[1], row)[slot];
        const float inverse_rms = kl_reference_matmul_input(
            staged, &expert, row_of(self, op->inputs[0], row) + slot * input_step,
            self->cpu->numerics);
        kl_reference_matmul(row_of(self, op->output, row) + slot * rows, &expert, staged,
                            inverse_rms, 0, rows, self->cpu->numerics);
    }
}

static void combine(void *job, int32_t row, int32_t thread) {
    (void)thread;
    const runner *self = job;
    const kl_op *op = self->op;
    kl_reference_combine(row_of(self, op->output, row), row_of(self, op->inputs[0], row),
                         row_of(self, op->inputs[1], row), row_of(self, op->inputs[2], row),
                         *row_of(self, op->inputs[3], row), output_width(self),
                         &self->cpu->plan->experts);
}

static void read_out(void *job, int32_t row, int32_t thread) {
    (void)thread;
    const runner *self = job;
    const kl_readout *readout = &self->readouts[row];
    const int32_t vocabulary = output_width(self);
    const float *logits = row_of(self, self->op->output, row);
    if (readout->logits) memcpy(readout->logits, logits, (size_t)vocabulary * sizeof *logits);
    if (readout->hidden) {
        memcpy(readout->hidden, row_of(self, self->op->inputs[0], readout->row),
               (size_t)self->op->weight->columns * sizeof *readout->hidden);
    }
    if (readout->sample) {
        kl_reference_sample(readout->sample, logits,
                            self->scratch + (size_t)row * (size_t)vocabulary, vocabulary,
                            &readout->sampling, readout->edits, readout->mask);
    }
}

static void run_op(runner *self, const kl_op *op) {
    kl_pool *pool = self->cpu->pool;
    const int32_t rows = self->row_count, segments = self->step->segment_count;
    self->op = op;
    switch (op->kind) {
    case KL_OP_EMBED: kl_pool_run(pool, embed, self, rows); break;
    case KL_OP_MATMUL:
        kl_pool_run(pool, stage_input, self, rows);
        kl_pool_run(pool, multiply, self, KL_CEIL_DIV(op->weight->rows, OUTPUTS_PER_TASK));
        break;
    case KL_OP_HEAD_NORM: kl_pool_run(pool, normalize_heads, self, rows); break;
    case KL_OP_ROTATE: kl_pool_run(pool, rotate_heads, self, rows); break;
    case KL_OP_ATTEND:
        kl_pool_run(pool, cache_row, self, rows);
        kl_pool_run(pool, attend, self, rows * self->cpu->plan->attention.heads);
        break;
    case KL_OP_SWIGLU: kl_pool_run(pool, swiglu, self, rows); break;
    case KL_OP_SPLIT_GATE: kl_pool_run(pool, split_gate, self, rows); break;
    case KL_OP_GATE: kl_pool_run(pool, gate, self, rows); break;
    case KL_OP_CONVOLVE: kl_pool_run(pool, convolve, self, segments); break;
    case KL_OP_DELTA_RULE:
        kl_pool_run(pool, apply_delta_rule, self,
                    segments * self->cpu->plan->recurrent.value_heads);
        break;
    case KL_OP_ROUTE: kl_pool_run(pool, route, self, rows); break;
    case KL_OP_EXPERT_MATMUL: kl_pool_run(pool, multiply_by_experts, self, rows); break;
    case KL_OP_COMBINE: kl_pool_run(pool, combine, self, rows); break;
    case KL_OP_KIND_COUNT: break;
    }
}

static void report(const runner *self) {
    if (!self->cpu->observer) return;
    const kl_op *op = self->op;
    kl_op_report ran = {.op = op,
                        .family = "reference",
                        .kernel = kl_op_kind_name(op->kind),
                        .weight_type = op->weight ? op->weight->dtype : KL_F32,
                        .readouts = self->readouts,
                        .row_count = self->row_count};
    for (int32_t i = 0; i < kl_op_output_count(op); i++) {
        const int32_t buffer = kl_op_output(op, i);
        ran.outputs[i].values = self->buffers[buffer];
        ran.outputs[i].stride = (size_t)self->cpu->plan->buffer_widths[buffer];
    }
    kl_observer_report(self->cpu->observer, &ran);
}

static void run(void *state, const kl_step *step) {
    runner *self = state;
    const kl_plan *plan = self->cpu->plan;
    self->step = step;
    self->readouts = NULL;
    self->row_count = step->row_count;
    for (const kl_op *op = plan->ops; op < kl_plan_head(plan); op++) {
        run_op(self, op);
        report(self);
    }
    for (int32_t done = 0; done < step->readout_count; done += LOGIT_ROWS) {
        self->readouts = step->readouts + done;
        self->row_count = KL_MIN(LOGIT_ROWS, step->readout_count - done);
        run_op(self, kl_plan_head(plan));
        kl_pool_run(self->cpu->pool, read_out, self, self->row_count);
        report(self);
    }
}

static void *lay_out(const kl_cpu *cpu, kl_arena *arena) {
    const kl_plan *plan = cpu->plan;
    const size_t rows = (size_t)cpu->max_rows;
    runner layout = {.cpu = cpu}, *self = kl_arena_take(arena, 1, sizeof *self);
    size_t widest_input = 0;
    for (int32_t buffer = 0; buffer < plan->buffer_count; buffer++) {
        const bool is_logits = buffer == kl_plan_head(plan)->output;
        const size_t width = (size_t)plan->buffer_widths[buffer];
        layout.buffers[buffer] =
            kl_arena_take(arena, (is_logits ? LOGIT_ROWS : rows) * width, sizeof(float));
        if (!is_logits) widest_input = KL_MAX(widest_input, kl_staged_length((int32_t)width));
    }
    layout.staged_stride = widest_input;
    layout.staged = kl_arena_take(arena, rows * widest_input, sizeof(float));
    layout.inverse_rms = kl_arena_take(arena, rows, sizeof(float));
    layout.scratch =
        kl_arena_take(arena, LOGIT_ROWS * (size_t)kl_plan_vocabulary(plan), sizeof(float));
    if (self) *self = layout;
    return self;
}

const kl_cpu_runner kl_reference_runner = {.lay_out = lay_out, .run = run};
