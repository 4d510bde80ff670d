/* A family of models: one file under families/, listed in family.c. */
#ifndef KEEL_MODELS_FAMILY_H
#define KEEL_MODELS_FAMILY_H

#include "models/blocks.h"

struct kl_family {
    const char *name, *class_name; /* transformers' model_type, and its class */
    kl_config defaults;            /* transformers' values for what a checkpoint leaves out */

    bool has_window_switch;        /* the window is off unless use_sliding_window is true */
    int32_t full_attention_layers; /* by default, the first layers that never have a window */

    void (*add_layer)(kl_builder *builder);
};

extern const kl_family kl_llama, kl_mistral, kl_qwen2, kl_qwen3;

/* NULL if there is none. */
const kl_family *kl_family_find(const char *name);

/* Every family's name, as a list in words. */
void kl_family_list(char *text, size_t size);

#endif
