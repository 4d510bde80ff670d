/* The ops of a Gated DeltaNet layer. */
#include "ops/reference.h"

void kl_reference_convolve(float *out, float *history, const float *in, const kl_op *op,
                           const kl_recurrent_shape *shape) {
    const size_t channels = (size_t)kl_recurrent_channels(shape), past = (size_t)shape->taps - 1;
    for (size_t c = 0; c < channels; c++) {
        float sum = 0;
        for (size_t tap = 0; tap <= past; tap++) {
            const float value = tap < past ? history[tap * channels + c] : in[c];
            sum = fmaf(op->taps[tap * channels + c], value, sum);
            if (tap) history[(tap - 1) * channels + c] = value;
        }
        out[c] = kl_silu(sum);
    }
}

static void normalize(float *out, const float *head, int32_t size, float scale) {
    const float factor = kl_inverse_length(kl_reference_sum_of_squares(head, size)) * scale;
    for (int32_t i = 0; i < size; i++) out[i] = head[i] * factor;
}

/* The product of `vector` with one column of the state. */
static float recall(const float *column, const float *vector, const kl_recurrent_shape *shape) {
    float lanes[KL_STATE_LANES] = {0};
    for (int32_t i = 0; i < shape->key_size; i++) {
        float *lane = &lanes[i % KL_STATE_LANES];
        *lane = fmaf(column[(size_t)i * (size_t)shape->value_size], vector[i], *lane);
    }
    return kl_reference_fold(lanes, KL_STATE_LANES);
}

void kl_reference_delta_rule(float *out, float *state, const float *mixed, float a, float b,
                             int32_t head, const kl_op *op, const kl_recurrent_shape *shape) {
    const int32_t key_width = shape->key_heads * shape->key_size;
    const float *queries = mixed + kl_recurrent_key_head(shape, head) * shape->key_size;
    const float *value = mixed + 2 * key_width + head * shape->value_size;
    float query[KL_MAX_HEAD_SIZE], key[KL_MAX_HEAD_SIZE];
    normalize(query, queries, shape->key_size, shape->query_scale);
    normalize(key, queries + key_width, shape->key_size, 1.0F);
    const float decay = kl_decay(a + op->bias[head], op->decay_rates[head]), beta = kl_sigmoid(b);
    for (int32_t j = 0; j < shape->value_size; j++) {
        const float delta = kl_delta(value[j], recall(state + j, key, shape), decay, beta);
        for (int32_t i = 0; i < shape->key_size; i++) {
            float *cell = state + (size_t)i * (size_t)shape->value_size + j;
            *cell = fmaf(key[i], delta, *cell * decay);
        }
        out[j] = recall(state + j, query, shape);
    }
}
