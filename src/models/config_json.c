#include "models/config_json.h"

#include <stdio.h>
#include <string.h>

#include "base/file.h"
#include "base/sizes.h"
#include "models/family.h"
#include "ops/sampling.h"

#define TRY_INSTEAD "such as HuggingFaceTB/SmolLM2-135M-Instruct"

static keel_status refuse_architecture(const kl_fields *fields, const char *key) {
    char names[256];
    kl_family_list(names, sizeof names);
    return kl_field_fail(fields, KEEL_UNSUPPORTED, key,
                         "Keel runs causal language models of the types %s, " TRY_INSTEAD, names);
}

/* Whether `name` is the family's class without its head, as Qwen3Model is for Qwen3ForCausalLM. */
static bool is_body_class(const json_t *name, const kl_family *family) {
    char body[64];
    const int stem = (int)(strlen(family->class_name) - strlen("ForCausalLM"));
    snprintf(body, sizeof body, "%.*sModel", stem, family->class_name);
    return kl_is_string(name, body);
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
        const json_t *name = json_array_get(classes, i);
        if (kl_is_string(name, family->class_name) || is_body_class(name, family)) return KEEL_OK;
        if (family->text_name && kl_is_string(name, family->multimodal_class_name)) return KEEL_OK;
    }
    return json_array_size(classes) ? refuse_architecture(fields, "architectures") : KEEL_OK;
}

static keel_status require_silu(const kl_fields *fields, const char *key) {
    const json_t *name = kl_field(fields, key);
    if (!name || kl_is_string(name, "silu") || kl_is_string(name, "swish")) return KEEL_OK;
    return kl_field_fail(fields, KEEL_UNSUPPORTED, key, "only \"silu\" is supported");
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
    KL_TRY(require_silu(fields, "hidden_act"));
    KL_TRY(require_silu(fields, "output_gate_type"));
    bool causal = true;
    KL_TRY(kl_field_bool(fields, "is_causal", &causal));
    if (causal) return KEEL_OK;
    return kl_field_fail(fields, KEEL_UNSUPPORTED, "is_causal",
                         "only causal attention is supported");
}

static keel_status read_shape(kl_config *config, const kl_fields *fields) {
    const kl_size_field sizes[] = {
        {"num_hidden_layers", KL_MAX_LAYERS, &config->layers},
        {"hidden_size", KL_MAX_WIDTH, &config->hidden_size},
        {"intermediate_size", KL_MAX_WIDTH, &config->feed_forward_size},
        {"vocab_size", KL_MAX_VOCABULARY, &config->vocabulary_size},
        {"num_attention_heads", KL_MAX_WIDTH, &config->heads},
        {"num_key_value_heads", KL_MAX_WIDTH, &config->kv_heads},
        {"head_dim", KL_MAX_HEAD_SIZE, &config->head_size},
        {"max_position_embeddings", INT32_MAX, &config->context_length},
    };
    KL_TRY(kl_field_sizes(fields, sizes, KL_COUNT(sizes)));
    if (kl_field_is_null(fields, "num_key_value_heads")) config->kv_heads = 0;
    KL_TRY(kl_field_float(fields, "rms_norm_eps", KL_EPSILONS, &config->norm_epsilon));
    KL_TRY(kl_field_bool(fields, "attention_bias", &config->attention_bias));
    return kl_field_bool(fields, "mlp_bias", &config->mlp_bias);
}

/* A multimodal checkpoint has its text model's settings in text_config. Either level may say that
 * the head is tied, since each of transformers' two classes looks at only one of them. */
static keel_status find_text_settings(kl_config *config, kl_fields *text, const kl_fields *top) {
    *text = *top;
    if (config->family->text_name && kl_field(top, "text_config")) {
        KL_TRY(kl_field_section(text, top, "text_config"));
        KL_TRY(refuse_unimplemented(text));
    }
    bool text_is_tied = false;
    KL_TRY(kl_field_bool(top, "tie_word_embeddings", &config->tied_head));
    KL_TRY(kl_field_bool(text, "tie_word_embeddings", &text_is_tied));
    config->tied_head |= text_is_tied;
    return KEEL_OK;
}

static keel_status read_fields(kl_config *config, const kl_fields *top, const char *folder) {
    kl_fields text;
    KL_TRY(read_family(config, top));
    KL_TRY(refuse_unimplemented(top));
    KL_TRY(find_text_settings(config, &text, top));
    KL_TRY(read_shape(config, &text));
    KL_TRY(kl_config_read_layers(config, &text));
    KL_TRY(kl_config_read_rotary(config, &text));
    KL_TRY(kl_config_settle(config, top->path, top->warnings, top->error));
    return kl_config_read_generation(config, top, folder);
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
