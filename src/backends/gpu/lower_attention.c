/* Attention, with the ops on its heads. */
#include "backends/gpu/lowering.h"

int32_t kl_gpu_padded_head(int32_t head_size) {
    return head_size <= 64 ? 64 : head_size <= 128 ? 128 : KL_GPU_MAX_HEAD;
}

int kl_lower_split_gate(kl_lowering *state, const kl_op *op) {
    kl_gpu_task *task = kl_add_task(state, KL_TASK_SPLIT_GATE, op, 1);
    task->split_gate = (kl_split_gate_arguments){.in = kl_buffer_of(state, op->inputs[0]),
                                                 .queries = kl_output_of(state, op),
                                                 .gates = kl_buffer_of(state, op->gate_output),
                                                 .width = state->plan->buffer_widths[op->output],
                                                 .head_size = state->plan->attention.head_size};
    kl_site_of(state, op)->outputs[1] = task->split_gate.gates;
    return 1;
}

/* A head may have a norm and then a rotation. */
static bool absorb_head_op(kl_lowering *state, kl_gpu_heads *heads, const kl_op *op) {
    if (heads->rotary_width) return false;
    if (op->kind == KL_OP_ROTATE) {
        heads->rotary_width = state->plan->rotary.width;
        return true;
    }
    if (heads->gain) return false;
    heads->gain = kl_gpu_upload_vector(state->memory, op->gain, state->plan->attention.head_size);
    heads->epsilon = op->epsilon;
    return true;
}

/* Takes an ATTEND with the norms and rotations that lead up to it. */
int kl_lower_attention(kl_lowering *state, const kl_op *first) {
    const kl_op *attend = first, *last_on_queries = NULL;
    while (attend->kind == KL_OP_HEAD_NORM || attend->kind == KL_OP_ROTATE) attend++;
    if (attend->kind != KL_OP_ATTEND) return 0;
    const kl_attention_shape *shape = &state->plan->attention;
    kl_attention_arguments arguments = {
        .queries.buffer = kl_buffer_of(state, attend->inputs[0]),
        .keys.buffer = kl_buffer_of(state, attend->inputs[1]),
        .values = kl_buffer_of(state, attend->inputs[2]),
        .frequencies = state->frequencies,
        .amplitude = state->plan->rotary.amplitude,
        .score_scale = shape->score_scale,
        .heads = shape->heads,
        .kv_heads = shape->kv_heads,
        .head_size = shape->head_size,
        .padded_head = kl_gpu_padded_head(shape->head_size),
    };
    for (const kl_op *op = first; op < attend; op++) {
        const bool on_queries = op->output == attend->inputs[0];
        if ((!on_queries && op->output != attend->inputs[1]) ||
            !kl_is_dead_after(state, attend, op->output) ||
            !absorb_head_op(state, on_queries ? &arguments.queries : &arguments.keys, op)) {
            return 0;
        }
        if (on_queries) last_on_queries = op;
    }
    if (last_on_queries && !state->hopper) (void)kl_output_of(state, last_on_queries);
    const kl_gpu_result result = kl_result_of(state, attend);
    arguments.out = result.out;
    arguments.staged = result.staged;
    arguments.staged_width = result.staged ? result.width : 0;
    const int count = (int)(attend - first) + 1;
    kl_gpu_task *task = kl_add_task(state, KL_TASK_ATTENTION, first, count);
    task->attention = arguments;
    task->cache_layer = attend->cache_layer;
    return count;
}
