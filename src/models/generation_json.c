/* What a checkpoint says about generating: the tokens that end a reply, and how to sample. */
#include "base/file.h"
#include "models/config_json.h"
#include "models/family.h"

#define EOS "eos_token_id"

static const kl_range TEMPERATURES = {0, 1e6, "from 0 to 1e6"};
static const kl_range PROBABILITIES = {0, 1, "from 0 to 1"};
static const kl_range PENALTIES = {1e-6, 1e6, "from 1e-6 to 1e6"};

static keel_status add_eos_token(kl_config *config, const kl_fields *fields, const json_t *value) {
    if (!kl_is_whole_number(value)) {
        return kl_field_fail(fields, KEEL_BAD_FILE, EOS, "it must be a token id or a list of them");
    }
    const double token = json_number_value(value);
    if (token < 0 || token >= config->vocabulary_size) {
        kl_warn(fields->warnings, "%s: " EOS " %.0f is ignored: the model has %d tokens",
                fields->path, token, config->vocabulary_size);
        return KEEL_OK;
    }
    for (size_t i = 0; i < config->eos_token_count; i++) {
        if (config->eos_tokens[i] == token) return KEEL_OK;
    }
    if (config->eos_token_count == KL_MAX_EOS_TOKENS) {
        return kl_field_fail(fields, KEEL_UNSUPPORTED, EOS, "a model may have at most %d",
                             KL_MAX_EOS_TOKENS);
    }
    config->eos_tokens[config->eos_token_count++] = (int32_t)token;
    return KEEL_OK;
}

static keel_status add_eos_tokens(kl_config *config, const kl_fields *fields) {
    const json_t *tokens = kl_field(fields, EOS);
    if (tokens && !json_is_array(tokens)) return add_eos_token(config, fields, tokens);
    for (size_t i = 0; i < json_array_size(tokens); i++) {
        KL_TRY(add_eos_token(config, fields, json_array_get(tokens, i)));
    }
    return KEEL_OK;
}

static keel_status read_sampling(kl_sampling_defaults *sampling, const kl_fields *fields) {
    KL_TRY(kl_field_float(fields, "temperature", TEMPERATURES, &sampling->temperature));
    KL_TRY(kl_field_float(fields, "top_p", PROBABILITIES, &sampling->top_p));
    KL_TRY(kl_field_float(fields, "min_p", PROBABILITIES, &sampling->min_p));
    KL_TRY(kl_field_float(fields, "repetition_penalty", PENALTIES, &sampling->repetition_penalty));
    KL_TRY(kl_field_integer(fields, "top_k", -1, INT32_MAX, &sampling->top_k));
    if (sampling->top_k < 0) sampling->top_k = 0; /* vLLM's older way to say "off" */
    return KEEL_OK;
}

static keel_status read_both(kl_config *config, const kl_fields *model,
                             const kl_fields *generation) {
    kl_fields text = {0};
    if (config->family->text_name) KL_TRY(kl_field_section(&text, model, "text_config"));
    /* The family's usual token stands only if the checkpoint says nothing at all. */
    const bool stated =
        json_object_get(model->object, EOS) || kl_field(&text, EOS) || kl_field(generation, EOS);
    if (stated || config->eos_tokens[0] >= config->vocabulary_size) config->eos_token_count = 0;
    KL_TRY(add_eos_tokens(config, model));
    KL_TRY(add_eos_tokens(config, &text));
    KL_TRY(add_eos_tokens(config, generation));
    config->sampling =
        (kl_sampling_defaults){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    return read_sampling(&config->sampling, generation);
}

keel_status kl_config_read_generation(kl_config *config, const kl_fields *fields,
                                      const char *folder) {
    const kl_path path = kl_path_join(folder, "generation_config.json");
    kl_fields generation = {0};
    if (kl_path_exists(path.text)) {
        KL_TRY(kl_fields_load(&generation, path.text, fields->warnings, fields->error));
    }
    const keel_status status = read_both(config, fields, &generation);
    json_decref(generation.object);
    return status;
}
