#include "models/generation.h"

static const kl_range TEMPERATURES = {0, 1e6, "from 0 to 1e6"};
static const kl_range PROBABILITIES = {0, 1, "from 0 to 1"};
static const kl_range PENALTIES = {1e-6, 1e6, "from 1e-6 to 1e6"};

keel_status kl_config_add_eos_token(kl_config *config, const kl_fields *fields, const char *key,
                                    double token) {
    if (token < 0 || token >= config->vocabulary_size) {
        kl_warn(fields->warnings, "%s: %s %.0f is ignored: the model has %d tokens", fields->path,
                key, token, config->vocabulary_size);
        return KEEL_OK;
    }
    for (size_t i = 0; i < config->eos_token_count; i++) {
        if (config->eos_tokens[i] == token) return KEEL_OK;
    }
    if (config->eos_token_count == KL_MAX_EOS_TOKENS) {
        return kl_field_fail(fields, KEEL_UNSUPPORTED, key, "a model may have at most %d",
                             KL_MAX_EOS_TOKENS);
    }
    config->eos_tokens[config->eos_token_count++] = (int32_t)token;
    return KEEL_OK;
}

static keel_status add_value(kl_config *config, const kl_fields *fields, const char *key,
                             const json_t *value) {
    if (!kl_is_whole_number(value)) {
        return kl_field_fail(fields, KEEL_BAD_FILE, key, "it must be a token id or a list of them");
    }
    return kl_config_add_eos_token(config, fields, key, json_number_value(value));
}

keel_status kl_config_read_eos_tokens(kl_config *config, const kl_fields *fields, const char *key) {
    const json_t *tokens = kl_field(fields, key);
    if (tokens && !json_is_array(tokens)) return add_value(config, fields, key, tokens);
    for (size_t i = 0; i < json_array_size(tokens); i++) {
        KL_TRY(add_value(config, fields, key, json_array_get(tokens, i)));
    }
    return KEEL_OK;
}

keel_status kl_config_read_sampling(kl_config *config, const kl_fields *fields,
                                    const kl_sampling_keys *keys) {
    kl_sampling_defaults *sampling = &config->sampling;
    *sampling = (kl_sampling_defaults){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    KL_TRY(kl_field_float(fields, keys->temperature, TEMPERATURES, &sampling->temperature));
    KL_TRY(kl_field_float(fields, keys->top_p, PROBABILITIES, &sampling->top_p));
    KL_TRY(kl_field_float(fields, keys->min_p, PROBABILITIES, &sampling->min_p));
    KL_TRY(
        kl_field_float(fields, keys->repetition_penalty, PENALTIES, &sampling->repetition_penalty));
    KL_TRY(kl_field_integer(fields, keys->top_k, -1, INT32_MAX, &sampling->top_k));
    if (sampling->top_k < 0) sampling->top_k = 0; /* vLLM's older way to say "off" */
    return KEEL_OK;
}
