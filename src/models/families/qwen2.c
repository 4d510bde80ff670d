/* Qwen2 and Qwen2.5: queries, keys and values have biases. */
#include "models/family.h"

static void add_layer(kl_builder *builder) {
    kl_add_attention(builder, (kl_attention_options){.qkv_bias = true});
    kl_add_mlp(builder, (kl_mlp_options){0});
}

const kl_family kl_qwen2 = {
    .name = "qwen2",
    .class_name = "Qwen2ForCausalLM",
    .defaults = {.layers = 32,
                 .hidden_size = 4096,
                 .feed_forward_size = 22016,
                 .vocabulary_size = 151936,
                 .heads = 32,
                 .kv_heads = 32,
                 .context_length = 32768,
                 .sliding_window = 4096,
                 .norm_epsilon = 1e-6F,
                 .rotary.theta = 10000},
    .has_window_switch = true,
    .full_attention_layers = 28,
    .add_layer = add_layer,
};
