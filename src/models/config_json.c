#include "models/config_json.h"

#include <string.h>

#include "base/file.h"
#include "base/sizes.h"
#include "models/family.h"
#include "ops/sampling.h"

#define TRY_INSTEAD "such as HuggingFaceTB/SmolLM2-135M-Instruct"

static const kl_range EPSILONS = {0, 1, "from 0 to 1"};

static bool is_text(const json_t *value, const char *text) {
    return json_is_string(value) && strcmp(json_string_value(value), text) == 0;
}

static keel_status refuse_architecture(const kl_fields *fields, const char *key) {
    char names[256];
    kl_family_list(names, sizeof names);
    return kl_field_fail(fields, KEEL_UNSUPPORTED, key,
                         "Keel runs causal language models of the types %s, " TRY_INSTEAD, names);
}

/* The type picks the family, as in transformers. The classes tell a language model from a reward
 * model or a custom variant of the same type. */
static keel_status read_family(kl_config *config, const kl_fields *fields) {
    const char *type = "";
    KL_TRY(kl_field_string(fields, "model_type", &type));
    const kl_family *family = kl_family_find(type);
    if (!family) return refuse_architecture(fields, "model_type");
    *config = family->defaults;
    config->family = family;

    const json_t *classes = kl_field(fields, "architectures");
    for (size_t i = 0; i < json_array_size(classes); i++) {
        const char *name = json_string_value(json_array_get(classes, i));
        if (name && strcmp(name, family->class_name) == 0) return KEEL_OK;
    }
    return json_array_size(classes) ? refuse_architecture(fields, "architectures") : KEEL_OK;
}

static keel_status refuse_unimplemented(const kl_fields *fields) {
    static const struct {
        const char *key, *reason;
    } SETTINGS[] = {
        {"quantization_config", "quantized safetensors are not supported, only BF16, F16 and F32"},
        {"quantization", "quantized safetensors are not supported, only BF16, F16 and F32"},
        {"rope_interleaved", "interleaved rotary pairs are not supported"},
        {"rope_traditional", "interleaved rotary pairs are not supported"},
        {"attention_chunk_size", "chunked attention is not supported"},
        {"attn_logit_softcapping", "soft-capping is not supported"},
        {"final_logit_softcapping", "soft-capping is not supported"},
        {"per_layer_config", "settings that differ by layer are not supported"},
        {"transformers_weights",
         "the weights must be model.safetensors or the shards of its index"},
    };
    for (size_t i = 0; i < KL_COUNT(SETTINGS); i++) {
        const json_t *value = kl_field(fields, SETTINGS[i].key);
        if (!value || json_is_false(value)) continue;
        return kl_field_fail(fields, KEEL_UNSUPPORTED, SETTINGS[i].key, "%s", SETTINGS[i].reason);
    }
    const json_t *activation = kl_field(fields, "hidden_act");
    if (activation && !is_text(activation, "silu") && !is_text(activation, "swish")) {
        return kl_field_fail(fields, KEEL_UNSUPPORTED, "hidden_act", "only \"silu\" is supported");
    }
    bool causal = true;
    KL_TRY(kl_field_bool(fields, "is_causal", &causal));
    if (causal) return KEEL_OK;
    return kl_field_fail(fields, KEEL_UNSUPPORTED, "is_causal",
                         "only causal attention is supported");
}

static keel_status read_shape(kl_config *config, const kl_fields *fields) {
    const struct {
        const char *key;
        int32_t most, *value;
    } sizes[] = {
        {"num_hidden_layers", KL_MAX_LAYERS, &config->layers},
        {"hidden_size", KL_MAX_WIDTH, &config->hidden_size},
        {"intermediate_size", KL_MAX_WIDTH, &config->feed_forward_size},
        {"vocab_size", KL_MAX_VOCABULARY, &config->vocabulary_size},
        {"num_attention_heads", KL_MAX_WIDTH, &config->heads},
        {"num_key_value_heads", KL_MAX_WIDTH, &config->kv_heads},
        {"head_dim", KL_MAX_HEAD_SIZE, &config->head_size},
        {"max_position_embeddings", INT32_MAX, &config->context_length},
    };
    for (size_t i = 0; i < KL_COUNT(sizes); i++) {
        KL_TRY(kl_field_integer(fields, sizes[i].key, 1, sizes[i].most, sizes[i].value));
    }
    if (kl_field_is_null(fields, "num_key_value_heads")) config->kv_heads = 0;
    KL_TRY(kl_field_float(fields, "rms_norm_eps", EPSILONS, &config->norm_epsilon));
    KL_TRY(kl_field_bool(fields, "attention_bias", &config->attention_bias));
    KL_TRY(kl_field_bool(fields, "mlp_bias", &config->mlp_bias));
    return kl_field_bool(fields, "tie_word_embeddings", &config->tied_head);
}

/* Sets `*sliding` to whether any layer has a window, if the layers' types are listed. */
static keel_status read_layer_types(const kl_fields *fields, int32_t layers, bool *sliding) {
    const json_t *types = kl_field(fields, "layer_types");
    if (!types) return KEEL_OK;
    *sliding = false;
    for (size_t i = 0; i < json_array_size(types); i++) {
        const json_t *type = json_array_get(types, i);
        if (is_text(type, "sliding_attention")) {
            *sliding = true;
        } else if (!is_text(type, "full_attention")) {
            return kl_field_fail(fields, KEEL_UNSUPPORTED, "layer_types",
                                 "layer %zu is not \"full_attention\", the only type supported", i);
        }
    }
    if (json_array_size(types) == (size_t)layers) return KEEL_OK;
    return kl_field_fail(fields, KEEL_BAD_FILE, "layer_types",
                         "it must list num_hidden_layers (%d) types", layers);
}

static keel_status read_window(kl_config *config, const kl_fields *fields) {
    bool enabled = true;
    int32_t full_layers = config->family->full_attention_layers;
    if (config->family->has_window_switch) {
        enabled = false;
        KL_TRY(kl_field_bool(fields, "use_sliding_window", &enabled));
        KL_TRY(kl_field_integer(fields, "max_window_layers", 0, INT32_MAX, &full_layers));
    }
    if (!enabled || kl_field_is_null(fields, "sliding_window")) {
        config->sliding_window = 0;
    } else {
        KL_TRY(kl_field_integer(fields, "sliding_window", 1, INT32_MAX, &config->sliding_window));
    }
    bool sliding = config->sliding_window && full_layers < config->layers;
    KL_TRY(read_layer_types(fields, config->layers, &sliding));
    if (sliding && !config->sliding_window) {
        return kl_field_fail(fields, KEEL_BAD_FILE, "layer_types",
                             "it has sliding_attention, but no sliding_window is switched on");
    }
    if (!sliding) config->sliding_window = 0;
    return KEEL_OK;
}

static keel_status read_fields(kl_config *config, const kl_fields *fields, const char *folder) {
    KL_TRY(read_family(config, fields));
    KL_TRY(refuse_unimplemented(fields));
    KL_TRY(read_shape(config, fields));
    KL_TRY(read_window(config, fields));
    KL_TRY(kl_config_read_rotary(config, fields));
    KL_TRY(kl_config_settle(config, fields->path, fields->warnings, fields->error));
    return kl_config_read_generation(config, fields, folder);
}

keel_status kl_config_read_json(kl_config *config, const char *folder, kl_warnings *warnings,
                                keel_error *error) {
    const kl_path path = kl_path_join(folder, "config.json");
    kl_fields fields;
    KL_TRY(kl_fields_load(&fields, path.text, warnings, error));
    const keel_status status = read_fields(config, &fields, folder);
    json_decref(fields.object);
    return status;
}
