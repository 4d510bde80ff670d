#include "models/builtin.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "models/family.h"
#include "ops/reference.h"

enum {
    VOCABULARY = 150,
    CONTEXT = 512,
    MOST_TENSORS = 128,
    MINIATURE_WIDTH = 24 /* no quantized type has blocks that fit it */
};

typedef struct builtin {
    const kl_family *family;
    int32_t layers, hidden, feed_forward, heads, kv_heads, head_size;
    bool tied;
    int32_t rotary_width;         /* in a hybrid */
    int32_t key_size, value_size; /* of a recurrent state */
} builtin;

/* Between them they need every kernel: each padded size of a head and of a recurrent state, and
 * rows that are whole blocks of every type. */
static const builtin MODELS[] = {
    {&kl_llama, 2, 256, 256, 4, 1, 64, false, 0, 0, 0},
    {&kl_mistral, 1, 70, 150, 9, 1, 10, true, 0, 0, 0},
    {&kl_qwen2, 1, 96, 160, 2, 2, 80, false, 0, 0, 0},
    {&kl_qwen3, 1, 64, 96, 2, 1, 256, true, 0, 0, 0},
    {&kl_qwen3_moe, 1, 90, 50, 4, 2, 24, false, 0, 0, 0},
    {&kl_qwen3_5, 2, 64, 96, 2, 1, 32, true, 0, 136, 136},
    {&kl_qwen3_5_moe, 2, 256, 32, 2, 1, 16, true, 8, 16, 16},
};

const char *keel_builtin_model_name(size_t index) {
    return index < KL_COUNT(MODELS) ? MODELS[index].family->name : NULL;
}

static void configure(kl_config *config, const builtin *model) {
    const kl_config *defaults = &model->family->defaults;
    *config = (kl_config){.family = model->family,
                          .layers = model->layers,
                          .hidden_size = model->hidden,
                          .feed_forward_size = model->feed_forward,
                          .vocabulary_size = VOCABULARY,
                          .heads = model->heads,
                          .kv_heads = model->kv_heads,
                          .head_size = model->head_size,
                          .context_length = CONTEXT,
                          .norm_epsilon = defaults->norm_epsilon,
                          .tied_head = model->tied,
                          .rotary.theta = defaults->rotary.theta,
                          .sampling = {.temperature = 1, .top_p = 1, .repetition_penalty = 1}};
    if (kl_family_is_hybrid(model->family)) {
        kl_config_space_attention(config, model->layers);
        config->rotary.is_partial = true;
        config->rotary.width = model->rotary_width;
        config->recurrent = (kl_recurrent_shape){.key_heads = 1,
                                                 .value_heads = 2,
                                                 .key_size = model->key_size,
                                                 .value_size = model->value_size,
                                                 .taps = defaults->recurrent.taps};
    }
    if (defaults->experts.count) {
        config->experts = defaults->experts;
        config->experts.count = 4;
        config->experts.used = 2;
        config->expert_size = model->feed_forward;
        config->shared_expert_size = config->experts.has_shared ? model->feed_forward : 0;
    }
}

/* ---- Weights ---- */

typedef struct inventor {
    kl_builder *builder;
    kl_weights *weights;
    uint64_t seed;
    int32_t draws;
    kl_dtype next_type;
} inventor;

static uint64_t draw(inventor *self) {
    return kl_random_draw(self->seed, 0, self->draws++);
}

/* Evenly from -1 to 1. */
static float draw_value(inventor *self) {
    return (float)(draw(self) >> 40) * 0x1p-23F - 1;
}

/* The types take turns, but those of a layer's experts must agree and routers must be floats. */
static kl_dtype choose_type(inventor *self, const char *name, size_t rank, int32_t columns) {
    const kl_weights *weights = self->weights;
    const char *expert = strstr(name, ".experts.");
    if (expert && expert[strlen(".experts.")] != '0')
        return weights->tensors[weights->count - 1].tensor.dtype;
    if (rank != 2) return (kl_dtype)(weights->count % KL_FLOAT_TYPE_COUNT);
    do {
        self->next_type = (self->next_type + 1) % KL_DTYPE_COUNT;
    } while (columns % kl_dtype_block(self->next_type));
    return self->next_type;
}

static void fill_floats(inventor *self, unsigned char *data, kl_dtype dtype, size_t count,
                        float mean, float spread) {
    for (size_t i = 0; i < count; i++, data += kl_dtype_size(dtype)) {
        const float value = mean + spread * draw_value(self);
        const uint16_t half = dtype == KL_BF16 ? kl_to_bf16(value) : kl_to_f16_saturating(value);
        memcpy(data, dtype == KL_F32 ? (const void *)&value : &half, kl_dtype_size(dtype));
    }
}

/* Any bits are valid codes. The units bring the weights to about `spread`, around zero. */
static void fill_blocks(inventor *self, unsigned char *data, kl_dtype dtype, size_t count,
                        float spread) {
    const kl_quantization *type = kl_dtype_quantization(dtype);
    const float levels = type->has_table ? 256 : (float)(1 << type->code_bits);
    const float unit =
        2 * spread / levels / (type->scale_bits ? (float)(1 << type->scale_bits) / 2 : 1);
    const size_t bytes = kl_dtype_size(dtype);
    for (size_t done = 0; done < count; done += (size_t)type->block, data += bytes) {
        for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
            const uint64_t bits = draw(self);
            memcpy(data + at, &bits, KL_MIN(sizeof bits, bytes - at));
        }
        const float scale = unit * (1 + draw_value(self) / 4);
        kl_set_block_units(data, dtype, kl_to_f16_saturating(scale),
                           kl_to_f16_saturating(scale * (levels - 1) / 2));
    }
}

/* Gains are near 1, states decay slowly, and a matrix keeps its inputs' size. */
static void fill_tensor(inventor *self, unsigned char *data, const kl_stored_tensor *stored) {
    const kl_tensor *tensor = &stored->tensor;
    const size_t count = (size_t)tensor->rows * (size_t)tensor->columns;
    const float spread = stored->rank == 1 ? 0.5F : 2 / sqrtf((float)tensor->columns);
    const float mean = strstr(tensor->name, "norm.")   ? 1.0F
                       : strstr(tensor->name, "A_log") ? -3.0F
                                                       : 0.0F;
    if (kl_dtype_is_quantized(tensor->dtype)) {
        fill_blocks(self, data, tensor->dtype, count, spread);
    } else {
        fill_floats(self, data, tensor->dtype, count, mean, spread);
    }
}

static const kl_tensor *invent(void *argument, const char *name, size_t rank, int32_t rows,
                               int32_t columns) {
    inventor *self = argument;
    kl_builder *builder = self->builder;
    kl_weights *weights = self->weights;
    kl_stored_tensor stored = {.tensor = {.name = name,
                                          .dtype = choose_type(self, name, rank, columns),
                                          .rows = rows,
                                          .columns = columns},
                               .rank = KL_MIN(rank, 2),
                               .used = true};
    snprintf(stored.type, sizeof stored.type, "%s", kl_dtype_name(stored.tensor.dtype));
    stored.bytes = (size_t)rows * kl_tensor_row_bytes(&stored.tensor);
    unsigned char *data = kl_builder_allocate(builder, stored.bytes);
    if (!data) return NULL;
    fill_tensor(self, data, &stored);
    stored.tensor.data = data;
    assert(weights->count < weights->capacity); /* or those that are bound would move */
    builder->status = kl_weights_add(weights, &stored, builder->error);
    return builder->status == KEEL_OK ? &weights->tensors[weights->count - 1].tensor : NULL;
}

static keel_status build(kl_builder *builder, kl_config *config, const builtin *model,
                         size_t seed) {
    configure(config, model);
    KL_TRY(kl_config_settle(config, model->family->name, builder->warnings, builder->error));

    kl_weights *weights = builder->weights, none = {0};
    weights->tensors = calloc(MOST_TENSORS, sizeof *weights->tensors);
    if (!weights->tensors) return KL_FAIL_MEMORY(builder->error);
    weights->capacity = MOST_TENSORS;
    kl_builder inventing = *builder;
    inventor source = {&inventing, weights, .seed = seed,
                       .next_type = (kl_dtype)(seed % KL_DTYPE_COUNT)};
    inventing.weights = &none;
    inventing.invent = invent;
    inventing.inventor = &source;
    return kl_build_plan(&inventing);
}

keel_status kl_builtin_build(kl_builder *builder, kl_config *config, const char *name) {
    for (size_t i = 0; i < KL_COUNT(MODELS); i++) {
        if (strcmp(name, MODELS[i].family->name) == 0) return build(builder, config, &MODELS[i], i);
    }
    return KL_FAIL(builder->error, KEEL_INVALID_ARGUMENT, "no built-in model is called '%s'", name);
}

/* A hybrid may have attention in every layer, and then no sizes for a state. */
static bool has_recurrent_layer(const kl_config *config) {
    return memchr(config->recurrent_layers, true, (size_t)config->layers) != NULL;
}

keel_status kl_miniature_build(kl_builder *builder, kl_config *config, const kl_config *original) {
    const builtin model = {.family = original->family,
                           .layers = has_recurrent_layer(original) ? 2 : 1,
                           .hidden = MINIATURE_WIDTH,
                           .feed_forward = MINIATURE_WIDTH,
                           .heads = 2,
                           .kv_heads = 1,
                           .head_size = original->head_size,
                           .tied = true,
                           .rotary_width = original->rotary.width,
                           .key_size = original->recurrent.key_size,
                           .value_size = original->recurrent.value_size};
    return build(builder, config, &model, 0);
}
