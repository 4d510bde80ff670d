#include "models/builder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "models/family.h"
#include "models/gguf_model.h"
#include "ops/reference.h"

/* transformers puts this before every name but the head's, unless it saved a model without one. */
#define BODY "model."
/* And this after it, for the text model of a multimodal checkpoint. */
#define TEXT_MODEL "language_model."

#define ANY_RANK SIZE_MAX

typedef struct text {
    char bytes[128];
} text;

static bool starts_with(const char *name, const char *prefix) {
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

static const char *without_body(const char *name) {
    if (starts_with(name, BODY)) name += strlen(BODY);
    return starts_with(name, TEXT_MODEL) ? name + strlen(TEXT_MODEL) : name;
}

static text full_name(const kl_builder *builder, const char *module, const char *part) {
    text name;
    snprintf(name.bytes, sizeof name.bytes, "%s%s%s.%s", starts_with(module, "lm_head") ? "" : BODY,
             builder->scope, module, part);
    if (builder->config->from_gguf)
        kl_gguf_translate_name(builder->config->family, name.bytes, sizeof name.bytes);
    return name;
}

kl_stored_tensor *kl_builder_find(const kl_builder *builder, const char *module, const char *part) {
    static const char *const OTHER_PREFIXES[] = {"", BODY TEXT_MODEL, TEXT_MODEL};
    const text name = full_name(builder, module, part);
    kl_stored_tensor *stored = kl_weights_find(builder->weights, name.bytes);
    for (size_t i = 0; !stored && i < KL_COUNT(OTHER_PREFIXES); i++) {
        char other[sizeof BODY TEXT_MODEL + sizeof name];
        snprintf(other, sizeof other, "%s%s", OTHER_PREFIXES[i], without_body(name.bytes));
        stored = kl_weights_find(builder->weights, other);
    }
    return stored;
}

bool kl_builder_is_headless(const kl_builder *builder) {
    return kl_weights_find(builder->weights, "embed_tokens.weight") &&
           !kl_builder_find(builder, "lm_head", "weight");
}

static const char *settings_name(const kl_builder *builder) {
    return builder->config->from_gguf ? "the metadata" : "config.json";
}

static text shape_text(size_t rank, int32_t rows, int32_t columns) {
    text shape;
    if (rank == 1) {
        snprintf(shape.bytes, sizeof shape.bytes, "shape [%d]", columns);
    } else if (rank == 2) {
        snprintf(shape.bytes, sizeof shape.bytes, "shape [%d, %d]", rows, columns);
    } else if (rank == ANY_RANK) {
        snprintf(shape.bytes, sizeof shape.bytes, "%d rows of %d", rows, columns);
    } else {
        snprintf(shape.bytes, sizeof shape.bytes, "%zu dimensions", rank);
    }
    return shape;
}

static keel_status check_tensor(const kl_builder *builder, const kl_stored_tensor *stored,
                                size_t rank, int32_t rows, int32_t columns) {
    keel_error *error = builder->error;
    const kl_tensor *tensor = &stored->tensor;
    if (tensor->dtype == KL_DTYPE_COUNT) {
        return KL_FAIL(error, KEEL_UNSUPPORTED,
                       "%s: tensor %s has the dtype %s; only BF16, F16 and F32 are supported",
                       stored->file->path.text, tensor->name, stored->type);
    }
    const size_t actual_rank = rank == ANY_RANK ? ANY_RANK : stored->rank;
    if (actual_rank == rank && tensor->rows == rows && tensor->columns == columns) return KEEL_OK;
    const text actual = shape_text(actual_rank, tensor->rows, tensor->columns);
    const text expected = shape_text(rank, rows, columns);
    return KL_FAIL(error, KEEL_BAD_FILE, "%s: tensor %s has %s, but %s implies %s",
                   stored->file->path.text, tensor->name, actual.bytes, settings_name(builder),
                   expected.bytes);
}

static const kl_tensor *bind_tensor(kl_builder *builder, const char *module, const char *part,
                                    size_t rank, int32_t rows, int32_t columns) {
    if (builder->status != KEEL_OK) return NULL;
    if (builder->invent) {
        const text name = full_name(builder, module, part);
        return builder->invent(builder->inventor, name.bytes, rank, rows, columns);
    }
    kl_stored_tensor *stored = kl_builder_find(builder, module, part);
    if (!stored) {
        const text name = full_name(builder, module, part);
        builder->status = KL_FAIL(
            builder->error, KEEL_BAD_FILE, "%s: tensor %s is missing, though %s calls for it",
            builder->weights->listing.text, name.bytes, settings_name(builder));
        return NULL;
    }
    builder->status = check_tensor(builder, stored, rank, rows, columns);
    stored->used = true;
    return builder->status == KEEL_OK ? &stored->tensor : NULL;
}

const kl_tensor *kl_bind_matrix(kl_builder *builder, const char *module, int32_t rows,
                                int32_t columns) {
    return bind_tensor(builder, module, "weight", 2, rows, columns);
}

const kl_tensor *kl_bind_rows(kl_builder *builder, const char *module, const char *part,
                              int32_t rows, int32_t columns) {
    return bind_tensor(builder, module, part, ANY_RANK, rows, columns);
}

float *kl_builder_vector_for(kl_builder *builder, const kl_tensor *tensor, size_t length) {
    float *values = kl_builder_allocate(builder, length * sizeof *values);
    kl_vector_origin *origin = kl_builder_allocate(builder, sizeof *origin);
    if (!origin) return NULL;
    *origin = (kl_vector_origin){values, tensor, builder->plan->origins};
    builder->plan->origins = origin;
    return values;
}

float *kl_bind_vector(kl_builder *builder, const char *module, const char *part, int32_t length) {
    const kl_tensor *tensor = bind_tensor(builder, module, part, 1, 1, length);
    float *values = kl_builder_vector_for(builder, tensor, (size_t)length);
    if (values) kl_reference_widen(values, tensor, 0, 0, length);
    return values;
}

const float *kl_bind_gain(kl_builder *builder, const char *module, int32_t length) {
    const kl_config *config = builder->config;
    float *gain = kl_bind_vector(builder, module, "weight", length);
    if (gain && config->family->has_zero_centred_gains && !config->from_gguf) {
        for (int32_t i = 0; i < length; i++) gain[i] += 1;
    }
    return gain;
}

void kl_builder_refuse(kl_builder *builder, const kl_tensor *tensor, const char *reason) {
    builder->status =
        KL_FAIL(builder->error, KEEL_UNSUPPORTED, "%s: tensor %s has the type %s, but %s",
                builder->weights->listing.text, tensor->name, kl_dtype_name(tensor->dtype), reason);
}

void *kl_builder_allocate(kl_builder *builder, size_t bytes) {
    if (builder->status != KEEL_OK) return NULL;
    kl_vector *vector = malloc(sizeof *vector + bytes);
    if (!vector) {
        builder->status = KL_FAIL_MEMORY(builder->error);
        return NULL;
    }
    vector->next = *builder->vectors;
    *builder->vectors = vector;
    return vector->values;
}

int32_t kl_builder_buffer(kl_builder *builder, const char *role, int32_t width) {
    kl_plan *plan = builder->plan;
    for (int32_t i = 0; i < plan->buffer_count; i++) {
        if (plan->buffer_widths[i] == width && strcmp(builder->buffer_roles[i], role) == 0)
            return i;
    }
    const int32_t buffer = kl_plan_add_buffer(plan, width);
    builder->buffer_roles[buffer] = role;
    return buffer;
}

void kl_vectors_free(kl_vector *first) {
    while (first) {
        kl_vector *next = first->next;
        free(first);
        first = next;
    }
}

void kl_builder_add(kl_builder *builder, const char *name, kl_op op) {
    if (builder->status != KEEL_OK) return;
    snprintf(op.name, sizeof op.name, "%s%s", builder->scope, name);
    builder->status = kl_plan_add_op(builder->plan, &op, builder->error);
}

/* Older checkpoints store rotary tables, which transformers recomputes too. */
static bool is_in_forward_pass(const char *name) {
    static const char *const MODULES[] = {"embed_", "layers.", "norm.", "lm_head."};
    if (strstr(name, "rotary_emb.")) return false;
    for (size_t i = 0; i < KL_COUNT(MODULES); i++) {
        if (starts_with(without_body(name), MODULES[i])) return true;
    }
    return false;
}

/* A tied model may store its one matrix under both names. */
static bool is_tied_copy(const kl_builder *builder, const kl_stored_tensor *stored) {
    return stored == kl_builder_find(builder, "lm_head", "weight");
}

keel_status kl_builder_finish(const kl_builder *builder) {
    KL_TRY(builder->status);
    const kl_stored_tensor *example = NULL;
    size_t skipped = 0;
    for (size_t i = 0; i < builder->weights->count; i++) {
        const kl_stored_tensor *stored = &builder->weights->tensors[i];
        if (stored->used || is_tied_copy(builder, stored)) continue;
        if (builder->config->from_gguf ? !stored->is_extra
                                       : is_in_forward_pass(stored->tensor.name)) {
            return KL_FAIL(builder->error, KEEL_BAD_FILE,
                           "%s: tensor %s has no place in the %s model that %s describes",
                           stored->file->path.text, stored->tensor.name,
                           builder->config->family->name, settings_name(builder));
        }
        if (!skipped++) example = stored;
    }
    if (example) {
        kl_warn(
            builder->warnings, "%s: skipped %zu tensor%s that the model does not use, such as %s",
            builder->weights->listing.text, skipped, skipped == 1 ? "" : "s", example->tensor.name);
    }
    return KEEL_OK;
}
