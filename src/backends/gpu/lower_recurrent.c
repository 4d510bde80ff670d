/* The ops of a Gated DeltaNet layer. */
#include "backends/gpu/lowering.h"

_Static_assert((int)KL_GPU_MAX_TAPS >= (int)KL_MAX_TAPS, "the kernels take any convolution");

int32_t kl_gpu_recurrent_size(const kl_recurrent_shape *shape) {
    return KL_MAX(shape->key_size, shape->value_size) <= 128 ? 128 : KL_GPU_MAX_HEAD;
}

static size_t history_length(const kl_recurrent_shape *shape) {
    return KL_ROUND_UP(kl_recurrent_history_length(shape), 4);
}

size_t kl_gpu_state_layer_length(const kl_recurrent_shape *shape) {
    const int32_t columns = KL_ROUND_UP(shape->value_size, KL_GPU_DELTA_COLUMNS);
    return history_length(shape) +
           (size_t)shape->value_heads * (size_t)columns * (size_t)kl_gpu_recurrent_size(shape);
}

/* The two kernels share their work otherwise than the two ops: see kl_recurrent_arguments. */
int kl_lower_recurrence(kl_lowering *state, const kl_op *convolve) {
    const kl_op *delta = kl_following(state, convolve, 1, KL_OP_DELTA_RULE);
    if (!delta || delta->inputs[0] != convolve->output || convolve->output == convolve->inputs[0] ||
        delta->cache_layer != convolve->cache_layer) {
        return 0;
    }
    const kl_recurrent_shape *shape = &state->plan->recurrent;
    kl_gpu_memory *memory = state->memory;
    if (!state->recurrent_factors) {
        const int32_t width = 2 * (shape->key_heads + shape->value_heads);
        state->recurrent_factors = kl_allocate_rows(state, state->capacity.rows, width, false).data;
    }
    const kl_recurrent_arguments arguments = {
        .in = kl_buffer_of(state, convolve->inputs[0]),
        .mixed = kl_output_of(state, convolve),
        .steps = kl_buffer_of(state, delta->inputs[1]),
        .strengths = kl_buffer_of(state, delta->inputs[2]),
        .out = kl_output_of(state, delta),
        .taps = kl_gpu_upload_vector(memory, convolve->taps,
                                     shape->taps * kl_recurrent_channels(shape)),
        .step_biases = kl_gpu_upload_vector(memory, delta->bias, shape->value_heads),
        .decay_rates = kl_gpu_upload_vector(memory, delta->decay_rates, shape->value_heads),
        .factors = state->recurrent_factors,
        .slot_length = (size_t)shape->layers * kl_gpu_state_layer_length(shape),
        .history_length = (int32_t)history_length(shape),
        .key_heads = shape->key_heads,
        .value_heads = shape->value_heads,
        .key_size = shape->key_size,
        .value_size = shape->value_size,
        .tap_count = shape->taps,
        .tiled_heads = shape->tiled_heads,
        .query_scale = shape->query_scale,
    };
    if (arguments.in.blocked || arguments.mixed.blocked || arguments.out.blocked) return 0;
    for (int i = 0; i < 2; i++) {
        kl_gpu_task *task =
            kl_add_task(state, i ? KL_TASK_DELTA_RULE : KL_TASK_CONVOLVE, convolve + i, 1);
        task->recurrent = arguments;
        task->cache_layer = delta->cache_layer;
    }
    return 2;
}

int kl_lower_gated_norm(kl_lowering *state, const kl_op *norm) {
    const kl_op *swiglu = kl_following(state, norm, 1, KL_OP_SWIGLU);
    if (!swiglu || swiglu->inputs[1] != norm->output ||
        norm->head_size != state->plan->recurrent.value_size ||
        (swiglu->output != norm->output && !kl_is_dead_after(state, swiglu, norm->output))) {
        return 0;
    }
    kl_add_task(state, KL_TASK_GATED_NORM, norm, 2)->gated_norm = (kl_gated_norm_arguments){
        .gated = {kl_buffer_of(state, swiglu->inputs[0]), kl_buffer_of(state, norm->output),
                  kl_result_of(state, swiglu)},
        .gain = kl_gpu_upload_vector(state->memory, norm->gain, norm->head_size),
        .epsilon = norm->epsilon,
        .heads = state->plan->buffer_widths[norm->output] / norm->head_size,
        .head_size = norm->head_size,
    };
    return 2;
}
