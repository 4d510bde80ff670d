/* Cuts a recurrent layer's ops into tasks. A task walks one segment's rows in order, for some
 * channels or for some columns of one head. */
#include "backends/cpu/tuned.h"

enum { CHANNELS_PER_TASK = 512 };

typedef struct recurrence {
    const kl_tuned *tuned;
    const kl_op *op;
    const kl_recurrent_shape *shape;
    const kl_step *step;
    int32_t columns_per_task; /* DELTA_RULE */
} recurrence;

/* The same part of a segment's two states. */
typedef struct state_part {
    const float *from;
    float *to;
} state_part;

/* A state has every layer's matrices and then every layer's history, which keeps the matrices on
 * cache lines. At position 0 `from` is `to`, which the caller must clear. */
static state_part state_at(const recurrence *job, const kl_segment *segment, size_t offset) {
    const kl_cpu *cpu = job->tuned->cpu;
    float *to = kl_cpu_state(cpu, segment->state_destination) + offset;
    if (segment->first_position == 0) return (state_part){to, to};
    return (state_part){kl_cpu_state(cpu, segment->state_source) + offset, to};
}

static state_part history_of(const recurrence *job, const kl_segment *segment, int32_t channel) {
    const kl_recurrent_shape *shape = job->shape;
    return state_at(job, segment,
                    (size_t)shape->layers * kl_recurrent_matrices_length(shape) +
                        (size_t)job->op->cache_layer * kl_recurrent_history_length(shape) +
                        (size_t)channel);
}

static state_part matrix_of(const recurrence *job, const kl_segment *segment, int32_t head) {
    const kl_recurrent_shape *shape = job->shape;
    const size_t index = (size_t)job->op->cache_layer * (size_t)shape->value_heads + (size_t)head;
    return state_at(job, segment, index * (size_t)shape->key_size * (size_t)shape->value_size);
}

static void convolve(void *argument, int32_t task, int32_t thread) {
    (void)thread;
    const recurrence *job = argument;
    const kl_tuned *self = job->tuned;
    const kl_segment *segment = &job->step->segments[task % job->step->segment_count];
    const int32_t channels = kl_recurrent_channels(job->shape), past = job->shape->taps - 1;
    const int32_t first = task / job->step->segment_count * CHANNELS_PER_TASK;
    const int32_t count = KL_MIN(CHANNELS_PER_TASK, channels - first);
    const size_t bytes = (size_t)count * sizeof(float);
    const state_part history = history_of(job, segment, first);
    const float *window[KL_MAX_TAPS];
    for (int32_t tap = 0; tap < past; tap++) {
        if (segment->first_position == 0) memset(history.to + tap * channels, 0, bytes);
        window[tap] = history.from + tap * channels;
    }
    for (int32_t row = segment->first_row; row < segment->first_row + segment->row_count; row++) {
        window[past] = kl_tuned_row(self, job->op->inputs[0], row) + first;
        self->kernels->convolve(kl_tuned_row(self, job->op->output, row) + first, window,
                                job->op->taps + first, job->shape, count);
        for (int32_t tap = 0; tap < past; tap++) window[tap] = window[tap + 1];
    }
    /* Oldest first, so that a history that moves up in place is read before it is overwritten. */
    for (int32_t tap = 0; tap < past; tap++) {
        memcpy(history.to + tap * channels, window[tap], bytes);
    }
}

void kl_tuned_convolve(const kl_tuned *self, const kl_op *op, const kl_step *step) {
    recurrence job = {self, op, &self->cpu->plan->recurrent, step, 0};
    const int32_t parts = KL_CEIL_DIV(kl_recurrent_channels(job.shape), CHANNELS_PER_TASK);
    kl_pool_run(self->cpu->pool, convolve, &job, parts * step->segment_count);
}

static void apply_delta_rule(void *argument, int32_t task, int32_t thread) {
    const recurrence *job = argument;
    const kl_tuned *self = job->tuned;
    const kl_op *op = job->op;
    const kl_recurrent_shape *shape = job->shape;
    const kl_segment *segment = &job->step->segments[task % job->step->segment_count];
    const int32_t part = task / job->step->segment_count, head = part % shape->value_heads;
    const int32_t first = part / shape->value_heads * job->columns_per_task;
    const state_part state = matrix_of(job, segment, head);
    kl_delta_block block = {.op = op,
                            .shape = shape,
                            .head = head,
                            .first_column = first,
                            .column_count =
                                KL_MIN(job->columns_per_task, shape->value_size - first),
                            .mixed_stride = self->strides[op->inputs[0]],
                            .head_stride = self->strides[op->inputs[1]],
                            .out_stride = self->strides[op->output],
                            .state_from = state.from,
                            .state_to = state.to};
    if (segment->first_position == 0) {
        memset(state.to + first * shape->key_size, 0,
               (size_t)block.column_count * (size_t)shape->key_size * sizeof(float));
    }
    const int32_t end = segment->first_row + segment->row_count;
    for (int32_t row = segment->first_row; row < end; row += KL_DELTA_ROWS) {
        block.row_count = KL_MIN(KL_DELTA_ROWS, end - row);
        block.mixed = kl_tuned_row(self, op->inputs[0], row);
        block.steps = kl_tuned_row(self, op->inputs[1], row);
        block.strengths = kl_tuned_row(self, op->inputs[2], row);
        block.out = kl_tuned_row(self, op->output, row);
        self->kernels->delta_rule(&block, &self->workspaces[thread].delta);
        block.state_from = state.to;
    }
}

/* Threads share a head only if they outnumber the heads, since each must prepare all its rows. */
void kl_tuned_delta_rule(const kl_tuned *self, const kl_op *op, const kl_step *step) {
    const kl_recurrent_shape *shape = &self->cpu->plan->recurrent;
    const int32_t sharers = KL_CEIL_DIV(self->cpu->threads, shape->value_heads);
    const int32_t columns =
        KL_ROUND_UP(KL_CEIL_DIV(shape->value_size, sharers), self->kernels->panel_width);
    recurrence job = {self, op, shape, step, columns};
    const int32_t parts = shape->value_heads * KL_CEIL_DIV(shape->value_size, columns);
    kl_pool_run(self->cpu->pool, apply_delta_rule, &job, parts * step->segment_count);
}
