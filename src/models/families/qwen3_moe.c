/* Qwen3-MoE: Qwen3 with experts in place of some or all of its MLPs. */
#include "models/family.h"

static void add_layer(kl_builder *builder) {
    const bool bias = builder->config->attention_bias;
    kl_add_attention(
        builder, (kl_attention_options){.qkv_bias = bias, .out_bias = bias, .head_norms = true});
    if (kl_config_has_experts(builder->config, builder->layer)) {
        kl_add_experts(builder);
    } else {
        kl_add_mlp(builder, (kl_mlp_options){0});
    }
}

const kl_family kl_qwen3_moe = {
    .name = "qwen3_moe",
    .class_name = "Qwen3MoeForCausalLM",
    .defaults = {.layers = 24,
                 .hidden_size = 2048,
                 .feed_forward_size = 6144,
                 .vocabulary_size = 151936,
                 .heads = 32,
                 .kv_heads = 4,
                 .context_length = 32768,
                 .sliding_window = 4096,
                 .norm_epsilon = 1e-6F,
                 .rotary.theta = 10000,
                 .experts = {.count = 128, .used = 8},
                 .expert_size = 768},
    .has_window_switch = true,
    .has_expert_switches = true,
    .add_layer = add_layer,
};
