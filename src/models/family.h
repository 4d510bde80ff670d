/* A family of models: one file under families/, listed in family.c. */
#ifndef KEEL_MODELS_FAMILY_H
#define KEEL_MODELS_FAMILY_H

#include "models/blocks.h"

struct kl_family {
    const char *name, *class_name; /* transformers' model_type, and its class */
    /* Where checkpoints are multimodal: the text model's type, and the class of the whole. */
    const char *text_name, *multimodal_class_name;
    kl_config defaults; /* transformers' values for what a checkpoint leaves out */

    bool has_window_switch;        /* the window is off unless use_sliding_window is true */
    int32_t full_attention_layers; /* by default, the first layers that never have a window */
    bool has_expert_switches;      /* norm_topk_prob, decoder_sparse_step and mlp_only_layers */
    bool has_zero_centred_gains;   /* transformers stores each gain less 1 */
    double rotary_share;           /* the default partial_rotary_factor; 0 if it must be 1 */

    void (*add_layer)(kl_builder *builder);
};

extern const kl_family kl_llama, kl_mistral, kl_qwen2, kl_qwen3, kl_qwen3_moe, kl_qwen3_5,
    kl_qwen3_5_moe;

/* Whether its models may have recurrent layers. */
static inline bool kl_family_is_hybrid(const kl_family *family) {
    return family->defaults.recurrent.taps > 0;
}

/* NULL if there is none. */
const kl_family *kl_family_find(const char *name);

/* Every family's name, as a list in words. */
void kl_family_list(char *text, size_t size);

#endif
