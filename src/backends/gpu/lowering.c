#include "backends/gpu/lowering.h"

const kl_op *kl_following(const kl_lowering *state, const kl_op *op, int distance,
                          kl_op_kind kind) {
    if (distance >= kl_plan_head(state->plan) - op) return NULL;
    return op[distance].kind == kind ? &op[distance] : NULL;
}

const kl_op *kl_reading_matmul(const kl_lowering *state, const kl_op *op) {
    const bool by_place = state->by_place[op->output];
    const kl_op *next = kl_following(state, op, 1, by_place ? KL_OP_EXPERT_MATMUL : KL_OP_MATMUL);
    return next && next->inputs[0] == op->output ? next : NULL;
}

static bool reads(const kl_plan *plan, const kl_op *op, int32_t buffer) {
    for (int32_t i = 0; i < kl_op_input_count(plan, op); i++) {
        if (op->inputs[i] == buffer) return true;
    }
    const bool in_place = op->kind == KL_OP_HEAD_NORM || op->kind == KL_OP_ROTATE ||
                          op->kind == KL_OP_COMBINE || op->adds_to_output;
    return in_place && op->output == buffer;
}

bool kl_is_dead_after(const kl_lowering *state, const kl_op *op, int32_t buffer) {
    for (op++; op <= kl_plan_head(state->plan); op++) {
        if (reads(state->plan, op, buffer)) return false;
        if (op->output == buffer) break;
    }
    return true;
}

bool kl_feeds_rounding_matmul(const kl_lowering *state, const kl_op *op) {
    const kl_op *next = kl_reading_matmul(state, op);
    return state->hopper && next && !next->gain && !next->in_f32 &&
           kl_is_dead_after(state, next, op->output);
}

int32_t kl_padded_width(const kl_lowering *state, int32_t buffer) {
    const int32_t slots = state->by_place[buffer] ? state->plan->experts.used : 1;
    return kl_gpu_padded(state->plan->buffer_widths[buffer] / slots);
}

kl_gpu_buffer kl_allocate_rows(kl_lowering *state, int32_t rows, int32_t width, bool blocked) {
    const size_t bytes = (size_t)KL_ROUND_UP(rows, 8) * (size_t)width * sizeof(float);
    return (kl_gpu_buffer){kl_gpu_allocate_zeroed(state->memory, bytes), width, blocked};
}

kl_gpu_buffer kl_allocate_like(kl_lowering *state, int32_t buffer, int32_t width) {
    const int32_t rows = state->by_place[buffer]
                             ? kl_gpu_place_count(&state->plan->experts, state->capacity.rows)
                             : state->capacity.rows;
    return kl_allocate_rows(state, rows, width, state->hopper && !state->by_row[buffer]);
}

kl_gpu_buffer kl_buffer_of(kl_lowering *state, int32_t buffer) {
    if (!state->buffers[buffer].stride)
        state->buffers[buffer] = kl_allocate_like(state, buffer, kl_padded_width(state, buffer));
    return state->buffers[buffer];
}

kl_gpu_result kl_stage_for(kl_lowering *state, const kl_op *reader) {
    state->staged_for = reader;
    state->current_staging ^= 1;
    return (kl_gpu_result){
        .staged = state->staging[state->current_staging],
        .gain = kl_gpu_upload_vector(state->memory, reader->gain, reader->weight->columns),
        .squares = state->squares,
        .width = kl_gpu_padded(reader->weight->columns),
        .to_bf16 = state->hopper && !reader->in_f32,
    };
}

kl_gpu_op_site *kl_site_of(const kl_lowering *state, const kl_op *op) {
    return &state->program->sites[op - state->plan->ops];
}

kl_gpu_task *kl_add_task(kl_lowering *state, kl_task_kind kind, const kl_op *first, int count) {
    kl_gpu_task *task = &state->program->tasks[state->program->task_count++];
    task->kind = kind;
    task->on_places = count && state->by_place[first->output];
    for (int i = 0; i < count; i++) kl_site_of(state, first + i)->task = task;
    return task;
}

kl_gpu_buffer kl_output_of(kl_lowering *state, const kl_op *op) {
    return kl_site_of(state, op)->outputs[0] = kl_buffer_of(state, op->output);
}

kl_gpu_result kl_result_of(kl_lowering *state, const kl_op *op) {
    if (!kl_feeds_rounding_matmul(state, op)) {
        return (kl_gpu_result){.out = kl_output_of(state, op),
                               .width = kl_padded_width(state, op->output)};
    }
    const kl_gpu_result result = kl_stage_for(state, op + 1);
    kl_site_of(state, op)->staged = result.staged;
    return result;
}
