/* Qwen3: each query and key head is normed before it is rotated. */
#include "models/family.h"

static void add_layer(kl_builder *builder) {
    const bool bias = builder->config->attention_bias;
    kl_add_attention(
        builder, (kl_attention_options){.qkv_bias = bias, .out_bias = bias, .head_norms = true});
    kl_add_mlp(builder, (kl_mlp_options){0});
}

const kl_family kl_qwen3 = {
    .name = "qwen3",
    .class_name = "Qwen3ForCausalLM",
    .defaults = {.layers = 32,
                 .hidden_size = 4096,
                 .feed_forward_size = 22016,
                 .vocabulary_size = 151936,
                 .heads = 32,
                 .kv_heads = 32,
                 .head_size = 128,
                 .context_length = 32768,
                 .sliding_window = 4096,
                 .norm_epsilon = 1e-6F,
                 .rotary.theta = 10000},
    .has_window_switch = true,
    .full_attention_layers = 28,
    .add_layer = add_layer,
};
