/* Qwen3.5 and Qwen3.6, dense and with experts: each layer has Gated DeltaNet or gated attention. */
#include "models/family.h"

static void add_layer(kl_builder *builder) {
    const kl_config *config = builder->config;
    if (config->recurrent_layers[builder->layer]) {
        kl_add_delta_net(builder);
    } else {
        kl_add_attention(builder, (kl_attention_options){.qkv_bias = config->attention_bias,
                                                         .out_bias = config->attention_bias,
                                                         .head_norms = true,
                                                         .gated = true});
    }
    if (kl_config_has_experts(config, builder->layer)) {
        kl_add_experts(builder);
    } else {
        kl_add_mlp(builder, (kl_mlp_options){0});
    }
}

#define RECURRENT_DEFAULTS                                                                         \
    { .key_heads = 16, .value_heads = 32, .key_size = 128, .value_size = 128, .taps = 4 }

const kl_family kl_qwen3_5 = {
    .name = "qwen3_5",
    .class_name = "Qwen3_5ForCausalLM",
    .text_name = "qwen3_5_text",
    .multimodal_class_name = "Qwen3_5ForConditionalGeneration",
    .defaults = {.layers = 32,
                 .hidden_size = 4096,
                 .feed_forward_size = 12288,
                 .vocabulary_size = 248320,
                 .heads = 16,
                 .kv_heads = 4,
                 .head_size = 256,
                 .context_length = 32768,
                 .norm_epsilon = 1e-6F,
                 .rotary.theta = 10000,
                 .recurrent = RECURRENT_DEFAULTS},
    .has_window_switch = true,
    .has_zero_centred_gains = true,
    .rotary_share = 0.25,
    .add_layer = add_layer,
};

const kl_family kl_qwen3_5_moe = {
    .name = "qwen3_5_moe",
    .class_name = "Qwen3_5MoeForCausalLM",
    .text_name = "qwen3_5_moe_text",
    .multimodal_class_name = "Qwen3_5MoeForConditionalGeneration",
    .defaults = {.layers = 40,
                 .hidden_size = 2048,
                 .vocabulary_size = 248320,
                 .heads = 16,
                 .kv_heads = 2,
                 .head_size = 256,
                 .context_length = 32768,
                 .norm_epsilon = 1e-6F,
                 .rotary.theta = 10000,
                 .recurrent = RECURRENT_DEFAULTS,
                 .experts = {.count = 256, .used = 8, .normalizes = true, .has_shared = true},
                 .expert_size = 512,
                 .shared_expert_size = 512},
    .has_window_switch = true,
    .has_zero_centred_gains = true,
    .rotary_share = 0.25,
    .add_layer = add_layer,
};
