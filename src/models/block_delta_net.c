/* The Gated DeltaNet block, which stands in for attention and keeps a state of fixed size. */
#include "base/sizes.h"
#include "models/blocks.h"
#include "ops/elementary.h"
#include "ops/reference.h"
#include "ops/scalar.h"

#define LARGEST_A_LOG 80.0F /* keeps a rate finite; one this large leaves nothing of a state */

/* A checkpoint stores the taps channel by channel. */
static const float *bind_taps(kl_builder *builder, const kl_recurrent_shape *shape) {
    const size_t channels = (size_t)kl_recurrent_channels(shape), count = (size_t)shape->taps;
    const kl_tensor *stored =
        kl_bind_rows(builder, "linear_attn.conv1d", "weight", (int32_t)channels, shape->taps);
    float *taps = kl_builder_vector_for(builder, stored, count * channels);
    for (size_t channel = 0; taps && channel < channels; channel++) {
        float row[KL_MAX_TAPS];
        kl_reference_widen(row, stored, (int32_t)channel, 0, shape->taps);
        for (size_t tap = 0; tap < count; tap++) taps[tap * channels + channel] = row[tap];
    }
    return taps;
}

static const float *bind_decay_rates(kl_builder *builder, int32_t heads) {
    float *rates = kl_bind_vector(builder, "linear_attn", "A_log", heads);
    if (!rates || builder->config->from_gguf) return rates;
    for (int32_t head = 0; head < heads; head++) {
        const float a_log = kl_at_most(kl_at_least(rates[head], -LARGEST_A_LOG), LARGEST_A_LOG);
        if (!isnan(a_log)) rates[head] = (float)-kl_exp(a_log);
    }
    return rates;
}

/* Ollama's files leave "bias" out of the name. */
static const float *bind_step_biases(kl_builder *builder, int32_t heads) {
    const bool is_short =
        builder->config->from_gguf && kl_builder_find(builder, "linear_attn", "dt");
    return kl_bind_vector(builder, "linear_attn", is_short ? "dt" : "dt_bias", heads);
}

/* From the projections to each value head's reading of its state. */
static void add_recurrence(kl_builder *builder, int32_t output, int32_t mixed, int32_t a,
                           int32_t b) {
    kl_recurrent_shape *shape = &builder->plan->recurrent;
    const int32_t convolved = kl_builder_buffer(builder, "convolved", kl_recurrent_channels(shape));
    const int32_t layer = shape->layers++;
    kl_builder_add(builder, "delta.conv",
                   (kl_op){.kind = KL_OP_CONVOLVE,
                           .output = convolved,
                           .inputs = {mixed},
                           .taps = bind_taps(builder, shape),
                           .cache_layer = layer});
    kl_op rule = {.kind = KL_OP_DELTA_RULE,
                  .output = output,
                  .inputs = {convolved, a, b},
                  .cache_layer = layer};
    rule.bias = bind_step_biases(builder, shape->value_heads);
    rule.decay_rates = bind_decay_rates(builder, shape->value_heads);
    kl_builder_add(builder, "delta.rule", rule);
}

void kl_add_delta_net(kl_builder *builder) {
    const kl_recurrent_shape *shape = &builder->plan->recurrent;
    const int32_t x = builder->residual, width = shape->value_heads * shape->value_size;
    const int32_t mixed = kl_builder_buffer(builder, "mixed", kl_recurrent_channels(shape));
    const int32_t z = kl_builder_buffer(builder, "z", width);
    const int32_t a = kl_builder_buffer(builder, "a", shape->value_heads);
    const int32_t b = kl_builder_buffer(builder, "b", shape->value_heads);
    const int32_t recalled = kl_builder_buffer(builder, "recalled", width);
    const int32_t gated = kl_builder_buffer(builder, "gated recall", width);
    const float *gain = kl_bind_gain(builder, "input_layernorm", builder->config->hidden_size);
    const kl_projection inputs[] = {
        {"delta.qkv", "linear_attn.in_proj_qkv", mixed, x, gain, false},
        {"delta.z", "linear_attn.in_proj_z", z, x, gain, false},
        {"delta.a", "linear_attn.in_proj_a", a, x, gain, false},
        {"delta.b", "linear_attn.in_proj_b", b, x, gain, false},
    };
    for (size_t i = 0; i < KL_COUNT(inputs); i++) kl_add_projection(builder, inputs[i]);
    add_recurrence(builder, recalled, mixed, a, b);
    /* Unlike the other gains of its family, this one is not stored zero-centred. */
    kl_add_head_norm(builder, "delta.norm", recalled, shape->value_size,
                     kl_bind_vector(builder, "linear_attn.norm", "weight", shape->value_size));
    kl_builder_add(builder, "delta.gate",
                   (kl_op){.kind = KL_OP_SWIGLU, .output = gated, .inputs = {z, recalled}});
    kl_add_projection(builder,
                      (kl_projection){"delta.out", "linear_attn.out_proj", x, gated, NULL, false});
}
