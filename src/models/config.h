/* A model's settings, whatever format they came from. */
#ifndef KEEL_MODELS_CONFIG_H
#define KEEL_MODELS_CONFIG_H

#include "models/fields.h"
#include "models/model.h"
#include "models/rotary.h"

enum {
    KL_MAX_LAYERS = 1024,
    KL_MAX_WIDTH = 1 << 20, /* of any buffer but the logits */
    KL_MAX_EOS_TOKENS = 256,
    KL_MAX_RECURRENT_HEADS = 1024,
    KL_MAX_EXPERT_SIZE = KL_MAX_WIDTH / KL_MAX_USED_EXPERTS
};

#define KL_EPSILONS ((kl_range){0, 1, "from 0 to 1"})
/* These keep every rotary frequency at most 1, and every step towards it finite. */
#define KL_THETAS ((kl_range){2, 1e30, "from 2 to 1e30"})
#define KL_FACTORS ((kl_range){1, 1e6, "from 1 to 1e6"})
#define KL_POSITIVE ((kl_range){1e-6, 1e6, "from 1e-6 to 1e6"})

typedef struct kl_family kl_family;

typedef struct kl_config {
    const kl_family *family;
    /* The tensors then have GGUF's names, zero-centred gains have their 1 added, and -exp(A_log)
     * stands in place of A_log. */
    bool from_gguf;
    int32_t layers, hidden_size, feed_forward_size, vocabulary_size;
    int32_t heads;
    int32_t kv_heads;  /* 0: as many as `heads` */
    int32_t head_size; /* 0: hidden_size / heads */
    int32_t context_length;
    int32_t sliding_window; /* 0: every layer sees the whole context */
    float norm_epsilon;
    bool attention_bias, mlp_bias; /* for the families that have these switches */
    bool tied_head;
    kl_rotary_config rotary;

    bool recurrent_layers[KL_MAX_LAYERS]; /* those with Gated DeltaNet in place of attention */
    kl_recurrent_shape recurrent;         /* but for `layers` and `query_scale` */
    bool dense_layers[KL_MAX_LAYERS];     /* those with an MLP although the model has experts */
    kl_expert_shape experts;
    int32_t expert_size, shared_expert_size;

    int32_t eos_tokens[KL_MAX_EOS_TOKENS];
    size_t eos_token_count;
    kl_sampling_defaults sampling;
} kl_config;

static inline bool kl_config_has_experts(const kl_config *config, int32_t layer) {
    return config->experts.count && !config->dense_layers[layer];
}

/* Gives attention to the last of every `interval` layers, and makes the others recurrent. */
void kl_config_space_attention(kl_config *config, int32_t interval);

/* Works out the sizes that follow from others and checks that they fit together. The reader of
 * `path` has already held each one to its own range. */
keel_status kl_config_settle(kl_config *config, const char *path, kl_warnings *warnings,
                             keel_error *error);

#endif
