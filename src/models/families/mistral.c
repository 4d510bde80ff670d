/* Mistral: Llama's layer, never with biases. */
#include "models/family.h"

static void add_layer(kl_builder *builder) {
    kl_add_attention(builder, (kl_attention_options){0});
    kl_add_mlp(builder, (kl_mlp_options){0});
}

const kl_family kl_mistral = {
    .name = "mistral",
    .class_name = "MistralForCausalLM",
    .defaults = {.layers = 32,
                 .hidden_size = 4096,
                 .feed_forward_size = 14336,
                 .vocabulary_size = 32000,
                 .heads = 32,
                 .kv_heads = 8,
                 .context_length = 131072,
                 .sliding_window = 4096,
                 .norm_epsilon = 1e-6F,
                 .rotary.theta = 10000,
                 .eos_tokens = {2},
                 .eos_token_count = 1},
    .add_layer = add_layer,
};
