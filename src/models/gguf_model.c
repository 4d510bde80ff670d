/* Picks the family, and undoes what llama.cpp's converter does to a checkpoint's tensors. */
#include "models/gguf_model.h"

#include <fnmatch.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "models/family.h"
#include "ops/reference.h"

#define ARCHITECTURE "general.architecture"
#define KV_HEADS "attention.head_count_kv"

typedef struct architecture {
    const char *name;
    const kl_family *family;
    bool pairs_rows; /* see kl_tensor's paired_head_size */
} architecture;

/* The converter calls Mistral "llama" too. */
static const architecture ARCHITECTURES[] = {
    {"llama", &kl_llama, .pairs_rows = true},
    {"qwen2", &kl_qwen2, .pairs_rows = false},
    {"qwen3", &kl_qwen3, .pairs_rows = false},
    {"qwen3moe", &kl_qwen3_moe, .pairs_rows = false},
    {"qwen35", &kl_qwen3_5, .pairs_rows = false},
    {"qwen35moe", &kl_qwen3_5_moe, .pairs_rows = false},
};

static keel_status find_architecture(const kl_fields *fields, const architecture **found) {
    const char *type = "model", *name = "";
    KL_TRY(kl_field_string(fields, "general.type", &type));
    if (strcmp(type, "model") != 0) {
        return kl_field_fail(fields, KEEL_UNSUPPORTED, "general.type",
                             "this file only goes with a language model; give that model's file");
    }
    KL_TRY(kl_field_string(fields, ARCHITECTURE, &name));
    if (!*name && kl_field(fields, "split.no")) {
        return kl_field_fail(fields, KEEL_BAD_FILE, "split.no",
                             "this is a later part of a split model, and the parts must keep "
                             "their names, which end like -00002-of-00003.gguf");
    }
    char names[256];
    size_t length = 0;
    for (size_t i = 0; i < KL_COUNT(ARCHITECTURES); i++) {
        *found = &ARCHITECTURES[i];
        if (strcmp(name, (*found)->name) == 0) return KEEL_OK;
        length += (size_t)snprintf(names + length, sizeof names - length, "%s%s", i ? ", " : "",
                                   (*found)->name);
    }
    return kl_field_fail(fields, KEEL_UNSUPPORTED, ARCHITECTURE, "Keel runs %s", names);
}

/* Ollama lists the KV heads of each layer, with 0 for a recurrent one. This puts one number in the
 * list's place. A layer that has another shows in the shapes of its tensors. */
static keel_status merge_kv_heads(const kl_fields *own, const kl_gguf *gguf) {
    char key[sizeof own->prefix + sizeof KV_HEADS];
    snprintf(key, sizeof key, "%s" KV_HEADS, own->prefix);
    kl_gguf_array counts;
    if (kl_gguf_find_array(gguf, key, KL_GGUF_NUMBERS, &counts, NULL) != KEEL_OK) return KEEL_OK;
    double most = 0;
    for (size_t i = 0; i < counts.count; i++) most = fmax(most, kl_gguf_next_number(&counts));
    if (most == 0 || isinf(most)) return KEEL_OK;
    if (json_object_set_new(own->object, KV_HEADS, json_real(most)))
        return KL_FAIL_MEMORY(own->error);
    return KEEL_OK;
}

static keel_status read_own_keys(kl_config *config, const kl_fields *all, const char *name,
                                 const kl_gguf *gguf, kl_weights *weights) {
    kl_fields own = *all;
    const size_t length = (size_t)snprintf(own.prefix, sizeof own.prefix, "%s.", name);
    own.object = json_object();
    int failed = !own.object;
    const char *key;
    json_t *value;
    json_object_foreach(all->object, key, value) {
        if (strncmp(key, own.prefix, length) != 0) continue;
        failed |= json_object_set_nocheck(own.object, key + length, value);
    }
    keel_status status = failed ? KL_FAIL_MEMORY(all->error) : merge_kv_heads(&own, gguf);
    if (status == KEEL_OK) status = kl_config_read_gguf(config, &own, weights);
    json_decref(own.object);
    return status;
}

/* Replaces a bias by a copy whose heads are in transformers' order. */
static keel_status unpair_bias(kl_builder *builder, kl_tensor *bias, int32_t head_size) {
    float *copy = kl_builder_allocate(builder, (size_t)bias->columns * sizeof *copy);
    if (!copy) return builder->status;
    for (int32_t first = 0; first < bias->columns; first += head_size) {
        float paired[KL_MAX_HEAD_SIZE];
        kl_reference_widen(paired, bias, 0, first, head_size);
        for (int32_t i = 0; i < head_size; i++) {
            copy[first + i % 2 * (head_size / 2) + i / 2] = paired[i];
        }
    }
    *bias = (kl_tensor){
        .name = bias->name, .dtype = KL_F32, .rows = 1, .columns = bias->columns, .data = copy};
    return KEEL_OK;
}

/* The builder refuses a tensor of any other shape before it is read. */
static keel_status unpair_queries_and_keys(kl_builder *builder) {
    const int32_t head_size = builder->config->head_size;
    for (size_t i = 0; i < builder->weights->count; i++) {
        kl_tensor *tensor = &builder->weights->tensors[i].tensor;
        if (fnmatch("blk.*.attn_[qk].weight", tensor->name, 0) == 0) {
            tensor->paired_head_size = head_size;
        } else if (fnmatch("blk.*.attn_[qk].bias", tensor->name, 0) == 0 && tensor->rows == 1 &&
                   tensor->columns % head_size == 0) {
            KL_TRY(unpair_bias(builder, tensor, head_size));
        }
    }
    return KEEL_OK;
}

/* Llama 3's scaling comes as a divisor for each frequency. */
static keel_status read_rotary_divisors(kl_builder *builder, kl_rotary_config *rotary) {
    const char *module = "rope_freqs";
    if (!kl_builder_find(builder, module, "weight")) return KEEL_OK;
    const int32_t count = rotary->width / 2;
    rotary->divisors = kl_bind_vector(builder, module, "weight", count);
    KL_TRY(builder->status);
    const kl_rotary scaled = kl_rotary_compute(rotary);
    for (int32_t i = 0; i < count; i++) {
        if (scaled.frequencies[i] >= 0 && scaled.frequencies[i] <= 1) continue;
        return KL_FAIL(
            builder->error, KEEL_BAD_FILE,
            "%s: item %d of tensor rope_freqs.weight does not give a frequency from 0 to 1",
            builder->weights->listing.text, i);
    }
    return KEEL_OK;
}

keel_status kl_gguf_build(kl_builder *builder, kl_config *config, const kl_gguf *gguf) {
    const kl_fields fields = {.object = gguf->metadata,
                              .path = gguf->path.text,
                              .prefix = "",
                              .warnings = builder->warnings,
                              .error = builder->error};
    const architecture *kind = ARCHITECTURES;
    KL_TRY(find_architecture(&fields, &kind));
    KL_TRY(kl_gguf_read_weights(builder->weights, gguf, builder->error));
    *config = (kl_config){.family = kind->family, .from_gguf = true};
    KL_TRY(read_own_keys(config, &fields, kind->name, gguf, builder->weights));
    KL_TRY(kl_config_read_gguf_generation(config, &fields, gguf));
    KL_TRY(read_rotary_divisors(builder, &config->rotary));
    if (kind->pairs_rows) KL_TRY(unpair_queries_and_keys(builder));
    return kl_build_plan(builder);
}
