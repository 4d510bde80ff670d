#include "models/config.h"

#include "ops/scalar.h"

/* What each format calls the settings that must agree with each other. */
typedef struct key_names {
    const char *heads, *kv_heads, *head_size, *hidden_size;
    const char *key_heads, *value_heads, *experts, *used_experts;
} key_names;

static const key_names *keys_of(const kl_config *config) {
    static const key_names JSON = {
        "num_attention_heads",  "num_key_value_heads",    "head_dim",    "hidden_size",
        "linear_num_key_heads", "linear_num_value_heads", "num_experts", "num_experts_per_tok"};
    static const key_names GGUF = {"attention.head_count", "attention.head_count_kv",
                                   "attention.key_length", "embedding_length",
                                   "ssm.group_count",      "ssm.time_step_rank",
                                   "expert_count",         "expert_used_count"};
    return config->from_gguf ? &GGUF : &JSON;
}

static keel_status settle_heads(kl_config *config, const char *path, keel_error *error) {
    const key_names *keys = keys_of(config);
    if (!config->kv_heads) config->kv_heads = config->heads;
    if (!config->head_size) config->head_size = config->hidden_size / config->heads;
    if (config->heads % config->kv_heads) {
        return KL_FAIL(error, KEEL_BAD_FILE, "%s: %s (%d) is not a multiple of %s (%d)", path,
                       keys->heads, config->heads, keys->kv_heads, config->kv_heads);
    }
    if (!config->head_size || config->head_size % 2 || config->head_size > KL_MAX_HEAD_SIZE) {
        return KL_FAIL(error, KEEL_UNSUPPORTED,
                       "%s: %s comes to %d; it must be even and from 2 to %d", path,
                       keys->head_size, config->head_size, KL_MAX_HEAD_SIZE);
    }
    if (config->heads > KL_MAX_WIDTH / config->head_size) {
        return KL_FAIL(error, KEEL_UNSUPPORTED, "%s: %s times %s must be at most %d", path,
                       keys->heads, keys->head_size, KL_MAX_WIDTH);
    }
    return KEEL_OK;
}

static keel_status settle_rotary(kl_config *config, const char *path, keel_error *error) {
    kl_rotary_config *rotary = &config->rotary;
    if (rotary->width == config->head_size) rotary->is_partial = false;
    if (!rotary->is_partial) rotary->width = config->head_size;
    if (rotary->width >= 0 && rotary->width <= config->head_size && rotary->width % 2 == 0) {
        return KEEL_OK;
    }
    return KL_FAIL(error, KEEL_BAD_FILE,
                   "%s: the rotary width comes to %d; it must be even and from 0 to %s (%d)", path,
                   rotary->width, keys_of(config)->head_size, config->head_size);
}

static keel_status check_recurrent(const kl_config *config, const char *path, keel_error *error) {
    const key_names *keys = keys_of(config);
    const kl_recurrent_shape *shape = &config->recurrent;
    if (!shape->key_heads || shape->value_heads % shape->key_heads == 0) return KEEL_OK;
    return KL_FAIL(error, KEEL_BAD_FILE, "%s: %s (%d) is not a multiple of %s (%d)", path,
                   keys->value_heads, shape->value_heads, keys->key_heads, shape->key_heads);
}

static keel_status check_experts(const kl_config *config, const char *path, keel_error *error) {
    const key_names *keys = keys_of(config);
    const kl_expert_shape *shape = &config->experts;
    if (shape->used > shape->count) {
        return KL_FAIL(error, KEEL_BAD_FILE, "%s: %s (%d) is more than %s (%d)", path,
                       keys->used_experts, shape->used, keys->experts, shape->count);
    }
    if (shape->used * config->hidden_size <= KL_MAX_WIDTH) return KEEL_OK;
    return KL_FAIL(error, KEEL_UNSUPPORTED, "%s: %s times %s must be at most %d", path,
                   keys->used_experts, keys->hidden_size, KL_MAX_WIDTH);
}

static keel_status settle_context(kl_config *config, const char *path, kl_warnings *warnings,
                                  keel_error *error) {
    double length = kl_rotary_context_length(&config->rotary, config->context_length);
    if (length > KL_MAX_POSITIONS) {
        kl_warn(warnings, "%s: the context is cut from %.0f tokens to Keel's limit of %d", path,
                length, KL_MAX_POSITIONS);
        length = KL_MAX_POSITIONS;
    }
    config->context_length = (int32_t)length;
    if (!config->sliding_window || config->sliding_window >= config->context_length) return KEEL_OK;
    return KL_FAIL(error, KEEL_UNSUPPORTED,
                   "%s: sliding_window (%d) is shorter than the context (%d), and sliding-window "
                   "attention is not supported; to run texts that fit in the window, lower "
                   "max_position_embeddings to it",
                   path, config->sliding_window, config->context_length);
}

void kl_config_space_attention(kl_config *config, int32_t interval) {
    for (int32_t i = 0; i < config->layers; i++) {
        config->recurrent_layers[i] = (i + 1) % interval != 0;
    }
}

keel_status kl_config_settle(kl_config *config, const char *path, kl_warnings *warnings,
                             keel_error *error) {
    KL_TRY(settle_heads(config, path, error));
    KL_TRY(settle_rotary(config, path, error));
    KL_TRY(check_recurrent(config, path, error));
    KL_TRY(check_experts(config, path, error));
    return settle_context(config, path, warnings, error);
}
