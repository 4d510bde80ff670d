/* What config.json says of each layer: its kind of attention, and whether it has experts. */
#include "base/sizes.h"
#include "models/config_json.h"
#include "models/family.h"

enum { USUAL_ATTENTION_INTERVAL = 4 };

/* Sets `*sliding` to whether any layer has a window, if the layers' types are listed. */
static keel_status read_layer_types(kl_config *config, const kl_fields *fields, bool *sliding) {
    const json_t *types = kl_field(fields, "layer_types");
    if (!types) return KEEL_OK;
    if (json_array_size(types) != (size_t)config->layers) {
        return kl_field_fail(fields, KEEL_BAD_FILE, "layer_types",
                             "it must list num_hidden_layers (%d) types", config->layers);
    }
    const bool hybrid = kl_family_is_hybrid(config->family);
    *sliding = false;
    for (size_t i = 0; i < json_array_size(types); i++) {
        const json_t *type = json_array_get(types, i);
        config->recurrent_layers[i] = hybrid && kl_is_string(type, "linear_attention");
        if (kl_is_string(type, "sliding_attention")) {
            *sliding = true;
        } else if (!config->recurrent_layers[i] && !kl_is_string(type, "full_attention")) {
            return kl_field_fail(fields, KEEL_UNSUPPORTED, "layer_types",
                                 "layer %zu is not \"full_attention\"%s", i,
                                 hybrid ? " or \"linear_attention\", the types supported"
                                        : ", the only type supported");
        }
    }
    return KEEL_OK;
}

static keel_status read_window(kl_config *config, const kl_fields *fields) {
    bool enabled = !config->family->has_window_switch;
    int32_t full_layers = config->family->full_attention_layers;
    if (!enabled) KL_TRY(kl_field_bool(fields, "use_sliding_window", &enabled));
    if (full_layers) {
        KL_TRY(kl_field_integer(fields, "max_window_layers", 0, INT32_MAX, &full_layers));
    }
    if (!enabled || kl_field_is_null(fields, "sliding_window")) {
        config->sliding_window = 0;
    } else {
        KL_TRY(kl_field_integer(fields, "sliding_window", 1, INT32_MAX, &config->sliding_window));
    }
    bool sliding = config->sliding_window && full_layers < config->layers;
    KL_TRY(read_layer_types(config, fields, &sliding));
    if (sliding && !config->sliding_window) {
        return kl_field_fail(fields, KEEL_BAD_FILE, "layer_types",
                             "it has sliding_attention, but no sliding_window is switched on");
    }
    if (!sliding) config->sliding_window = 0;
    return KEEL_OK;
}

/* layer_types, where there is one, then overrides the interval. */
static keel_status read_recurrent(kl_config *config, const kl_fields *fields) {
    kl_recurrent_shape *shape = &config->recurrent;
    int32_t interval = USUAL_ATTENTION_INTERVAL;
    const kl_size_field sizes[] = {
        {"linear_num_key_heads", KL_MAX_RECURRENT_HEADS, &shape->key_heads},
        {"linear_num_value_heads", KL_MAX_RECURRENT_HEADS, &shape->value_heads},
        {"linear_key_head_dim", KL_MAX_HEAD_SIZE, &shape->key_size},
        {"linear_value_head_dim", KL_MAX_HEAD_SIZE, &shape->value_size},
        {"linear_conv_kernel_dim", KL_MAX_TAPS, &shape->taps},
        {"full_attention_interval", INT32_MAX, &interval},
    };
    KL_TRY(kl_field_sizes(fields, sizes, KL_COUNT(sizes)));
    kl_config_space_attention(config, interval);
    return KEEL_OK;
}

static keel_status read_dense_layers(kl_config *config, const kl_fields *fields) {
    int32_t step = 1;
    KL_TRY(kl_field_integer(fields, "decoder_sparse_step", 1, INT32_MAX, &step));
    for (int32_t i = 0; i < config->layers; i++) config->dense_layers[i] = (i + 1) % step != 0;

    const json_t *listed = kl_field(fields, "mlp_only_layers");
    bool valid = !listed || json_is_array(listed);
    for (size_t i = 0; valid && i < json_array_size(listed); i++) {
        const double layer = json_number_value(json_array_get(listed, i));
        valid = kl_is_whole_number(json_array_get(listed, i)) && layer >= 0;
        if (valid && layer < config->layers) config->dense_layers[(size_t)layer] = true;
    }
    if (valid) return KEEL_OK;
    return kl_field_fail(fields, KEEL_BAD_FILE, "mlp_only_layers",
                         "it must be a list of layer numbers");
}

static keel_status read_experts(kl_config *config, const kl_fields *fields) {
    kl_expert_shape *shape = &config->experts;
    const kl_size_field sizes[] = {
        {"num_local_experts", KL_MAX_EXPERTS, &shape->count}, /* as transformers 5 saves it */
        {"num_experts", KL_MAX_EXPERTS, &shape->count},
        {"num_experts_per_tok", KL_MAX_USED_EXPERTS, &shape->used},
        {"moe_intermediate_size", KL_MAX_EXPERT_SIZE, &config->expert_size},
    };
    KL_TRY(kl_field_sizes(fields, sizes, KL_COUNT(sizes)));
    if (shape->has_shared) {
        KL_TRY(kl_field_integer(fields, "shared_expert_intermediate_size", 1, KL_MAX_WIDTH,
                                &config->shared_expert_size));
    }
    if (!config->family->has_expert_switches) return KEEL_OK;
    KL_TRY(kl_field_bool(fields, "norm_topk_prob", &shape->normalizes));
    return read_dense_layers(config, fields);
}

keel_status kl_config_read_layers(kl_config *config, const kl_fields *fields) {
    if (kl_family_is_hybrid(config->family)) KL_TRY(read_recurrent(config, fields));
    if (config->experts.count) KL_TRY(read_experts(config, fields));
    return read_window(config, fields);
}
