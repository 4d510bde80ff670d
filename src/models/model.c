#include "models/model.h"

#include <stdlib.h>

#include "base/float_mode.h"
#include "formats/safetensors.h"
#include "models/builtin.h"
#include "models/config_json.h"
#include "models/family.h"
#include "models/folder.h"
#include "models/gguf_model.h"
#include "models/model_text.h"
#include "text/tokenizer.h"

struct keel_model {
    kl_config config;
    kl_weights weights;
    kl_vector *vectors;
    kl_plan plan;
    kl_model_text *text;
    _Atomic(const char *) checked_gpus[KL_NUMERICS_COUNT];

    keel_model_info info;
    keel_tensor_info *tensors; /* [info.tensor_count] */
    kl_warnings warnings;
    char rotary[256];
};

static keel_status list_tensors(keel_model *model, keel_error *error) {
    model->tensors = calloc(model->weights.count, sizeof *model->tensors);
    if (!model->tensors) return KL_FAIL_MEMORY(error);
    for (size_t i = 0; i < model->weights.count; i++) {
        const kl_stored_tensor *stored = &model->weights.tensors[i];
        if (!stored->used) continue;
        const kl_tensor *tensor = &stored->tensor;
        model->tensors[model->info.tensor_count++] = (keel_tensor_info){
            tensor->name, stored->type, tensor->rows, tensor->columns, stored->bytes};
        model->info.parameters += (uint64_t)tensor->rows * (uint64_t)tensor->columns;
        model->info.weight_bytes += stored->bytes;
    }
    return KEEL_OK;
}

static void describe_layers(keel_model_info *info, const kl_plan *plan, const kl_config *config) {
    const kl_recurrent_shape *recurrent = &plan->recurrent;
    if (recurrent->layers) {
        info->recurrent_layers = recurrent->layers;
        info->recurrent_key_heads = recurrent->key_heads;
        info->recurrent_value_heads = recurrent->value_heads;
        info->recurrent_key_size = recurrent->key_size;
        info->recurrent_value_size = recurrent->value_size;
        info->state_bytes_per_sequence = kl_plan_state_bytes(plan);
    }
    for (int32_t i = 0; i < config->layers; i++) {
        info->expert_layers += kl_config_has_experts(config, i);
    }
    if (!info->expert_layers) return;
    info->experts = plan->experts.count;
    info->experts_per_token = plan->experts.used;
    info->expert_size = config->expert_size;
    info->shared_expert_size = config->shared_expert_size;
    if (info->expert_layers == info->layers) info->feed_forward_size = 0;
}

/* The parameters of the experts that one token leaves out. */
static uint64_t idle_parameters(const keel_model_info *info) {
    const int32_t idle = info->expert_layers * (info->experts - info->experts_per_token);
    return (uint64_t)idle * 3 * (uint64_t)info->expert_size * (uint64_t)info->hidden_size;
}

static keel_status describe(keel_model *model, keel_error *error) {
    const kl_config *config = &model->config;
    const bool ends_in_embedding = kl_plan_head(&model->plan)->weight == model->plan.ops[0].weight;
    model->info = (keel_model_info){
        .architecture = config->family->name,
        .layers = config->layers,
        .hidden_size = config->hidden_size,
        .feed_forward_size = config->feed_forward_size,
        .heads = config->heads,
        .kv_heads = config->kv_heads,
        .head_size = config->head_size,
        .vocabulary_size = config->vocabulary_size,
        .context_length = config->context_length,
        .tied_head = ends_in_embedding && config->tied_head,
        .lacks_head = ends_in_embedding && !config->tied_head,
        .rotary = model->rotary,
        .kv_bytes_per_token = kl_plan_kv_bytes_per_token(&model->plan),
        .eos_tokens = config->eos_tokens,
        .eos_token_count = config->eos_token_count,
        .warnings = model->warnings.messages,
        .warning_count = model->warnings.count,
        .rotary_width = model->plan.rotary.width,
    };
    describe_layers(&model->info, &model->plan, config);
    KL_TRY(kl_rotary_describe(model->rotary, sizeof model->rotary, &config->rotary, error));
    KL_TRY(list_tensors(model, error));
    model->info.active_parameters = model->info.parameters - idle_parameters(&model->info);
    return KEEL_OK;
}

static keel_status load_folder(keel_model *model, kl_builder *builder, const char *folder) {
    keel_error *error = builder->error;
    KL_TRY(kl_config_read_json(&model->config, folder, &model->warnings, error));
    KL_TRY(kl_model_text_start(folder, &model->config, kl_tokenizer_exists(folder), &model->text,
                               error));
    KL_TRY(kl_safetensors_read_folder(&model->weights, folder, &model->warnings, error));
    return kl_build_plan(builder);
}

static keel_status load_gguf(keel_model *model, kl_builder *builder, const char *path) {
    kl_gguf gguf;
    keel_status status = kl_gguf_open(&gguf, path, builder->error);
    if (status == KEEL_OK) status = kl_gguf_build(builder, &model->config, &gguf);
    if (status == KEEL_OK) {
        status = kl_model_text_start(path, &model->config, kl_gguf_has_tokenizer(&gguf),
                                     &model->text, builder->error);
    }
    kl_gguf_close(&gguf);
    return status;
}

static keel_status load_path(keel_model *model, kl_builder *builder, const void *path) {
    kl_path gguf;
    KL_TRY(kl_locate_model(path, &gguf, builder->error));
    return *gguf.text ? load_gguf(model, builder, gguf.text) : load_folder(model, builder, path);
}

static keel_status load_builtin(keel_model *model, kl_builder *builder, const void *name) {
    KL_TRY(kl_builtin_build(builder, &model->config, name));
    return kl_model_text_start(name, &model->config, false, &model->text, builder->error);
}

static keel_status load_miniature(keel_model *model, kl_builder *builder, const void *original) {
    KL_TRY(kl_miniature_build(builder, &model->config, original));
    return kl_model_text_start(model->config.family->name, &model->config, false, &model->text,
                               builder->error);
}

typedef keel_status loader(keel_model *model, kl_builder *builder, const void *source);

static keel_status load(keel_model *model, loader *load_from, const void *source,
                        keel_error *error) {
    kl_builder builder = {.config = &model->config,
                          .weights = &model->weights,
                          .plan = &model->plan,
                          .vectors = &model->vectors,
                          .warnings = &model->warnings,
                          .error = error};
    KL_TRY(load_from(model, &builder, source));
    return describe(model, error);
}

static keel_status open_model(loader *load_from, const void *source, keel_model **model,
                              keel_error *error) {
    *model = NULL;
    keel_model *opened = calloc(1, sizeof *opened);
    if (!opened) return KL_FAIL_MEMORY(error);
    const fenv_t host_mode = kl_enter_default_float_mode();
    const keel_status status = load(opened, load_from, source, error);
    kl_restore_float_mode(&host_mode);
    if (status == KEEL_OK) {
        *model = opened;
    } else {
        keel_model_close(opened);
    }
    return status;
}

keel_status keel_model_open(const char *path, keel_model **model, keel_error *error) {
    return open_model(load_path, path, model, error);
}

keel_status keel_model_open_builtin(const char *name, keel_model **model, keel_error *error) {
    return open_model(load_builtin, name, model, error);
}

keel_status kl_model_open_miniature(const keel_model *original, keel_model **miniature,
                                    keel_error *error) {
    return open_model(load_miniature, &original->config, miniature, error);
}

void keel_model_close(keel_model *model) {
    if (!model) return;
    kl_model_text_destroy(model->text);
    free(model->tensors);
    kl_plan_free(&model->plan);
    kl_vectors_free(model->vectors);
    kl_weights_close(&model->weights);
    free(model);
}

const keel_model_info *keel_model_get_info(const keel_model *model) {
    return &model->info;
}

const keel_tensor_info *keel_model_get_tensor(const keel_model *model, size_t index) {
    return index < model->info.tensor_count ? &model->tensors[index] : NULL;
}

keel_status keel_model_get_tokenizer(keel_model *model, const keel_tokenizer **tokenizer,
                                     keel_error *error) {
    return kl_model_text_tokenizer(model->text, tokenizer, error);
}

keel_status keel_model_get_chat_template(keel_model *model,
                                         const keel_chat_template **chat_template,
                                         keel_error *error) {
    return kl_model_text_chat_template(model->text, chat_template, error);
}

const kl_plan *kl_model_plan(const keel_model *model) {
    return &model->plan;
}

const kl_sampling_defaults *kl_model_sampling_defaults(const keel_model *model) {
    return &model->config.sampling;
}

_Atomic(const char *) *kl_model_checked_gpu(keel_model *model, kl_numerics numerics) {
    return &model->checked_gpus[numerics];
}
