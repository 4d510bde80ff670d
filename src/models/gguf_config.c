/* A model's shape and rotary settings from GGUF metadata. Defaults are llama.cpp's. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "models/family.h"
#include "models/gguf_model.h"
#include "ops/sampling.h"

static keel_status require_sizes(const kl_fields *fields, const kl_size_field *sizes,
                                 size_t count) {
    for (size_t i = 0; i < count; i++) KL_TRY(kl_field_require(fields, sizes[i].key));
    return kl_field_sizes(fields, sizes, count);
}

static keel_status read_sizes(kl_config *config, const kl_fields *fields) {
    const kl_size_field required[] = {
        {"block_count", KL_MAX_LAYERS, &config->layers},
        {"context_length", INT32_MAX, &config->context_length},
        {"embedding_length", KL_MAX_WIDTH, &config->hidden_size},
        {"attention.head_count", KL_MAX_WIDTH, &config->heads},
    };
    const kl_size_field optional[] = {
        {"attention.head_count_kv", KL_MAX_WIDTH, &config->kv_heads},
        {"attention.key_length", KL_MAX_HEAD_SIZE, &config->head_size},
    };
    KL_TRY(require_sizes(fields, required, KL_COUNT(required)));
    KL_TRY(kl_field_sizes(fields, optional, KL_COUNT(optional)));
    const char *epsilon = "attention.layer_norm_rms_epsilon";
    KL_TRY(kl_field_require(fields, epsilon));
    return kl_field_float(fields, epsilon, KL_EPSILONS, &config->norm_epsilon);
}

/* Ollama keeps the vision encoder and the draft layers in the model's file, under these names. */
static bool is_outside_text_model(const char *name) {
    static const char *const PREFIXES[] = {"v.", "mm.", "mtp."};
    for (size_t i = 0; i < KL_COUNT(PREFIXES); i++) {
        if (strncmp(name, PREFIXES[i], strlen(PREFIXES[i])) == 0) return true;
    }
    return false;
}

/* block_count includes the layers that predict further tokens, which come last. */
static keel_status set_extras_aside(kl_config *config, const kl_fields *fields,
                                    kl_weights *weights) {
    const int32_t stated = config->layers;
    int32_t drafts = 0;
    KL_TRY(kl_field_integer(fields, "nextn_predict_layers", 0, stated - 1, &drafts));
    config->layers -= drafts;
    for (size_t i = 0; i < weights->count; i++) {
        const char *name = weights->tensors[i].tensor.name;
        const long layer = strncmp(name, "blk.", 4) == 0 ? strtol(name + 4, NULL, 10) : -1;
        weights->tensors[i].is_extra =
            (layer >= config->layers && layer < stated) || is_outside_text_model(name);
    }
    return KEEL_OK;
}

static bool layer_has(const kl_weights *weights, int32_t layer, const char *tensor) {
    char name[64];
    snprintf(name, sizeof name, "blk.%d.%s", layer, tensor);
    return kl_weights_find(weights, name);
}

/* Whether there is any. full_attention_interval cannot describe every order of layers. */
static bool find_recurrent_layers(kl_config *config, const kl_weights *weights) {
    bool any = false;
    for (int32_t i = 0; i < config->layers; i++) {
        config->recurrent_layers[i] =
            layer_has(weights, i, "attn_qkv.weight") || layer_has(weights, i, "ssm_out.weight");
        any = any || config->recurrent_layers[i];
    }
    return any;
}

static keel_status read_recurrent(kl_config *config, const kl_fields *fields) {
    kl_recurrent_shape *shape = &config->recurrent;
    int32_t width;
    const kl_size_field sizes[] = {
        {"ssm.group_count", KL_MAX_RECURRENT_HEADS, &shape->key_heads},
        {"ssm.time_step_rank", KL_MAX_RECURRENT_HEADS, &shape->value_heads},
        {"ssm.state_size", KL_MAX_HEAD_SIZE, &shape->key_size},
        {"ssm.inner_size", KL_MAX_WIDTH, &width},
        {"ssm.conv_kernel", KL_MAX_TAPS, &shape->taps},
    };
    KL_TRY(require_sizes(fields, sizes, KL_COUNT(sizes)));
    shape->value_size = width / shape->value_heads;
    if (width % shape->value_heads || shape->value_size > KL_MAX_HEAD_SIZE) {
        return kl_field_fail(fields, KEEL_BAD_FILE, "ssm.inner_size",
                             "it must be ssm.time_step_rank times a size of at most %d",
                             KL_MAX_HEAD_SIZE);
    }
    shape->tiled_heads = shape->value_heads != shape->key_heads;
    return KEEL_OK;
}

static keel_status read_experts(kl_config *config, const kl_fields *fields,
                                const kl_weights *weights) {
    kl_expert_shape *shape = &config->experts;
    *shape = (kl_expert_shape){.normalizes = true,
                               .has_shared = config->family->defaults.experts.has_shared};
    const kl_size_field sizes[] = {
        {"expert_count", KL_MAX_EXPERTS, &shape->count},
        {"expert_used_count", KL_MAX_USED_EXPERTS, &shape->used},
        {"expert_feed_forward_length", KL_MAX_EXPERT_SIZE, &config->expert_size},
    };
    const kl_size_field shared = {"expert_shared_feed_forward_length", KL_MAX_WIDTH,
                                  &config->shared_expert_size};
    KL_TRY(require_sizes(fields, sizes, KL_COUNT(sizes)));
    if (shape->has_shared) KL_TRY(require_sizes(fields, &shared, 1));
    for (int32_t i = 0; i < config->layers; i++)
        config->dense_layers[i] = layer_has(weights, i, "ffn_down.weight");
    return kl_field_bool(fields, "expert_weights_norm", &shape->normalizes);
}

static keel_status read_layers(kl_config *config, const kl_fields *fields, kl_weights *weights) {
    KL_TRY(set_extras_aside(config, fields, weights));
    if (kl_family_is_hybrid(config->family) && find_recurrent_layers(config, weights))
        KL_TRY(read_recurrent(config, fields));
    if (config->family->defaults.experts.count) KL_TRY(read_experts(config, fields, weights));
    const kl_size_field mlp = {"feed_forward_length", KL_MAX_WIDTH, &config->feed_forward_size};
    for (int32_t i = 0; i < config->layers; i++) {
        if (!kl_config_has_experts(config, i)) return require_sizes(fields, &mlp, 1);
    }
    return KEEL_OK;
}

static keel_status read_from_tensors(kl_config *config, const kl_fields *fields,
                                     const kl_weights *weights) {
    const kl_stored_tensor *embedding = kl_weights_find(weights, "token_embd.weight");
    if (!embedding) {
        return KL_FAIL(fields->error, KEEL_BAD_FILE, "%s: tensor token_embd.weight is missing",
                       fields->path);
    }
    config->vocabulary_size = embedding->tensor.rows;
    if (config->vocabulary_size > KL_MAX_VOCABULARY) {
        return KL_FAIL(fields->error, KEEL_UNSUPPORTED,
                       "%s: tensor token_embd.weight has %d rows; the limit is %d", fields->path,
                       config->vocabulary_size, KL_MAX_VOCABULARY);
    }
    config->tied_head = !kl_weights_find(weights, "output.weight");
    config->attention_bias = config->mlp_bias = false;
    for (int32_t i = 0; i < config->layers; i++) {
        config->attention_bias |= layer_has(weights, i, "attn_q.bias");
        config->mlp_bias |= layer_has(weights, i, "ffn_up.bias");
    }
    return KEEL_OK;
}

static keel_status read_yarn(kl_rotary_config *rotary, const kl_fields *fields) {
    rotary->yarn.beta_fast = 32;
    rotary->yarn.beta_slow = 1;
    rotary->yarn.truncate = true;
    KL_TRY(kl_field_integer(fields, "rope.scaling.original_context_length", 1, INT32_MAX,
                            &rotary->original_length));
    KL_TRY(kl_field_double(fields, "rope.scaling.yarn_attn_factor", KL_POSITIVE,
                           &rotary->yarn.attention_factor));
    KL_TRY(kl_field_double(fields, "rope.scaling.yarn_beta_fast", KL_POSITIVE,
                           &rotary->yarn.beta_fast));
    return kl_field_double(fields, "rope.scaling.yarn_beta_slow", KL_POSITIVE,
                           &rotary->yarn.beta_slow);
}

static keel_status read_rotary(kl_config *config, const kl_fields *fields) {
    kl_rotary_config *rotary = &config->rotary;
    *rotary =
        (kl_rotary_config){.theta = 10000, .factor = 1, .original_length = config->context_length};
    KL_TRY(kl_field_double(fields, "rope.freq_base", KL_THETAS, &rotary->theta));
    rotary->is_partial =
        config->family->rotary_share > 0 && kl_field(fields, "rope.dimension_count");
    KL_TRY(kl_field_integer(fields, "rope.dimension_count", 0, KL_MAX_HEAD_SIZE, &rotary->width));
    const char *type = "linear";
    KL_TRY(kl_field_string(fields, "rope.scaling.type", &type));
    if (strcmp(type, "none") == 0) return KEEL_OK;
    const bool is_yarn = strcmp(type, "yarn") == 0;
    if (!is_yarn && strcmp(type, "linear") != 0) {
        return kl_field_fail(fields, KEEL_UNSUPPORTED, "rope.scaling.type",
                             "only none, linear and yarn are supported");
    }
    const char *key =
        kl_field(fields, "rope.scaling.factor") ? "rope.scaling.factor" : "rope.scale_linear";
    const json_t *factor = kl_field(fields, key);
    if (!factor || (json_is_number(factor) && json_number_value(factor) == 0)) return KEEL_OK;
    KL_TRY(kl_field_double(fields, key, KL_FACTORS, &rotary->factor));
    if (rotary->factor != 1) rotary->kind = is_yarn ? KL_ROTARY_YARN : KL_ROTARY_LINEAR;
    return is_yarn ? read_yarn(rotary, fields) : KEEL_OK;
}

static keel_status refuse_unimplemented(const kl_config *config, const kl_fields *fields) {
    const struct {
        const char *key;
        double only;
        const char *feature;
    } settings[] = {
        {"expert_count", config->experts.count, "experts in this architecture"},
        {"attention.value_length", config->head_size, "values of another size than keys"},
        {"rope.dimension_count", config->rotary.width, "rotating a part of each head"},
        {"rope.scaling.attn_factor", 1, "a factor on top of YaRN's own"},
        {"rope.scaling.yarn_ext_factor", 1, "this variant of YaRN"},
        {"rope.scaling.yarn_log_multiplier", 0, "this variant of YaRN"},
        {"attention.scale", 0, "scaled attention scores"},
        {"attention.max_alibi_bias", 0, "ALiBi"},
        {"attention.clamp_kqv", 0, "clamping"},
        {"attn_logit_softcapping", 0, "soft-capping"},
        {"final_logit_softcapping", 0, "soft-capping"},
    };
    for (size_t i = 0; i < KL_COUNT(settings); i++) {
        const json_t *value = kl_field(fields, settings[i].key);
        if (!value || (json_is_number(value) && json_number_value(value) == settings[i].only))
            continue;
        return kl_field_fail(fields, KEEL_UNSUPPORTED, settings[i].key, "Keel does not support %s",
                             settings[i].feature);
    }
    bool causal = true;
    KL_TRY(kl_field_bool(fields, "attention.causal", &causal));
    if (causal) return KEEL_OK;
    return kl_field_fail(fields, KEEL_UNSUPPORTED, "attention.causal",
                         "only causal attention is supported");
}

/* A user cannot edit this file as they would config.json, and texts that fit the window are exact.
 */
static keel_status fit_window(kl_config *config, const kl_fields *fields) {
    int32_t window = 0;
    KL_TRY(kl_field_integer(fields, "attention.sliding_window", 0, INT32_MAX, &window));
    if (!window || window >= config->context_length) return KEEL_OK;
    kl_warn(fields->warnings,
            "%s: the context is cut from %d tokens to the sliding window of %d, since "
            "sliding-window attention is not supported",
            fields->path, config->context_length, window);
    config->context_length = window;
    return KEEL_OK;
}

static keel_status check_pooling(const kl_fields *fields) {
    enum { NO_POOLING = 0, LAST_TOKEN = 3 };
    int32_t pooling = NO_POOLING;
    KL_TRY(kl_field_integer(fields, "pooling_type", 0, INT32_MAX, &pooling));
    if (pooling == NO_POOLING || pooling == LAST_TOKEN) return KEEL_OK;
    kl_warn(fields->warnings,
            "%s: pooling_type %d is ignored; an embedding is that of the last token", fields->path,
            pooling);
    return KEEL_OK;
}

keel_status kl_config_read_gguf(kl_config *config, const kl_fields *fields, kl_weights *weights) {
    KL_TRY(read_sizes(config, fields));
    KL_TRY(read_layers(config, fields, weights));
    KL_TRY(read_from_tensors(config, fields, weights));
    KL_TRY(read_rotary(config, fields));
    KL_TRY(kl_config_settle(config, fields->path, fields->warnings, fields->error));
    KL_TRY(refuse_unimplemented(config, fields));
    KL_TRY(check_pooling(fields));
    return fit_window(config, fields);
}
