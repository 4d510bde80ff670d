#include "models/builder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "models/family.h"
#include "ops/reference.h"

/* transformers puts this before every name but the head's, unless it saved a model without one. */
#define BODY "model."

typedef struct text {
    char bytes[128];
} text;

static bool starts_with(const char *name, const char *prefix) {
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

static const char *without_body(const char *name) {
    return starts_with(name, BODY) ? name + strlen(BODY) : name;
}

static text full_name(const kl_builder *builder, const char *module, const char *part) {
    text name;
    snprintf(name.bytes, sizeof name.bytes, "%s%s%s.%s", starts_with(module, "lm_head") ? "" : BODY,
             builder->scope, module, part);
    return name;
}

kl_stored_tensor *kl_builder_find(const kl_builder *builder, const char *module, const char *part) {
    const text name = full_name(builder, module, part);
    kl_stored_tensor *stored = kl_weights_find(builder->weights, name.bytes);
    return stored ? stored : kl_weights_find(builder->weights, without_body(name.bytes));
}

static text shape_text(size_t rank, int32_t rows, int32_t columns) {
    text shape;
    if (rank == 1) {
        snprintf(shape.bytes, sizeof shape.bytes, "shape [%d]", columns);
    } else if (rank == 2) {
        snprintf(shape.bytes, sizeof shape.bytes, "shape [%d, %d]", rows, columns);
    } else {
        snprintf(shape.bytes, sizeof shape.bytes, "%zu dimensions", rank);
    }
    return shape;
}

static keel_status check_tensor(const kl_stored_tensor *stored, size_t rank, int32_t rows,
                                int32_t columns, keel_error *error) {
    const kl_tensor *tensor = &stored->tensor;
    if (tensor->dtype == KL_DTYPE_COUNT) {
        return KL_FAIL(error, KEEL_UNSUPPORTED,
                       "%s: tensor %s has the dtype %s; only BF16, F16 and F32 are supported",
                       stored->file->path.text, tensor->name, stored->type);
    }
    if (stored->rank == rank && tensor->rows == rows && tensor->columns == columns) return KEEL_OK;
    const text actual = shape_text(stored->rank, tensor->rows, tensor->columns);
    const text expected = shape_text(rank, rows, columns);
    return KL_FAIL(error, KEEL_BAD_FILE, "%s: tensor %s has %s, but config.json implies %s",
                   stored->file->path.text, tensor->name, actual.bytes, expected.bytes);
}

static const kl_tensor *bind_tensor(kl_builder *builder, const char *module, const char *part,
                                    size_t rank, int32_t rows, int32_t columns) {
    if (builder->status != KEEL_OK) return NULL;
    kl_stored_tensor *stored = kl_builder_find(builder, module, part);
    if (!stored) {
        const text name = full_name(builder, module, part);
        builder->status = KL_FAIL(builder->error, KEEL_BAD_FILE,
                                  "%s: tensor %s is missing, though config.json calls for it",
                                  builder->weights->listing.text, name.bytes);
        return NULL;
    }
    builder->status = check_tensor(stored, rank, rows, columns, builder->error);
    stored->used = true;
    return builder->status == KEEL_OK ? &stored->tensor : NULL;
}

const kl_tensor *kl_bind_matrix(kl_builder *builder, const char *module, int32_t rows,
                                int32_t columns) {
    return bind_tensor(builder, module, "weight", 2, rows, columns);
}

const float *kl_bind_vector(kl_builder *builder, const char *module, const char *part,
                            int32_t length) {
    const kl_tensor *tensor = bind_tensor(builder, module, part, 1, 1, length);
    if (!tensor) return NULL;
    kl_vector *vector = malloc(sizeof *vector + (size_t)length * sizeof *vector->values);
    if (!vector) {
        builder->status = KL_FAIL_MEMORY(builder->error);
        return NULL;
    }
    kl_reference_widen(vector->values, tensor, 0, 0, length);
    vector->next = *builder->vectors;
    *builder->vectors = vector;
    return vector->values;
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
        if (is_in_forward_pass(stored->tensor.name)) {
            return KL_FAIL(builder->error, KEEL_BAD_FILE,
                           "%s: tensor %s has no place in the %s model that config.json describes",
                           stored->file->path.text, stored->tensor.name,
                           builder->config->family->name);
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
