/* Llama 2 and 3, SmolLM2 and their kin. */
#include "models/family.h"

static void add_layer(kl_builder *builder) {
    const bool bias = builder->config->attention_bias;
    kl_add_attention(builder, (kl_attention_options){.qkv_bias = bias, .out_bias = bias});
    kl_add_mlp(builder, (kl_mlp_options){.bias = builder->config->mlp_bias});
}

const kl_family kl_llama = {
    .name = "llama",
    .class_name = "LlamaForCausalLM",
    .defaults = {.layers = 32,
                 .hidden_size = 4096,
                 .feed_forward_size = 11008,
                 .vocabulary_size = 32000,
                 .heads = 32,
                 .context_length = 2048,
                 .norm_epsilon = 1e-6F,
                 .rotary.theta = 10000,
                 .eos_tokens = {2},
                 .eos_token_count = 1},
    .add_layer = add_layer,
};
