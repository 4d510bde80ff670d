/* One file: a 64-bit little-endian length, a JSON header of that length, and then the tensors'
 * bytes, with no gap or overlap. */
#include "formats/safetensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/sizes.h"
#include "json/json.h"

enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100 * 1000 * 1000 };

#define CUT_SHORT "the file is cut short; download it again"

/* The bytes after the header. */
typedef struct payload {
    const unsigned char *data;
    size_t size;
} payload;

static keel_status parse_header(const kl_mapping *mapping, json_t **header, payload *rest,
                                keel_error *error) {
    if (mapping->size <= LENGTH_BYTES) {
        return KL_FAIL(error, KEEL_BAD_FILE, "there are only %zu bytes: " CUT_SHORT, mapping->size);
    }
    uint64_t length;
    memcpy(&length, mapping->data, sizeof length);
    if (length > MAX_HEADER_BYTES) {
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "not a safetensors file: its header would take %" PRIu64 " bytes", length);
    }
    const size_t header_end = LENGTH_BYTES + length;
    if (header_end > mapping->size) {
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "the header needs %zu bytes but there are %zu: " CUT_SHORT, header_end,
                       mapping->size);
    }
    json_error_t cause;
    *header = kl_json_parse((const char *)mapping->data + LENGTH_BYTES, length,
                            JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &cause);
    if (!*header && kl_json_lacked_memory(&cause)) return KL_FAIL_MEMORY(error);
    if (!json_is_object(*header)) {
        return KL_FAIL(error, KEEL_BAD_FILE, "the safetensors header is damaged: %s",
                       *header ? "it is not a JSON object" : cause.text);
    }
    *rest = (payload){mapping->data + header_end, mapping->size - header_end};
    return KEEL_OK;
}

static kl_dtype find_dtype(const char *type) {
    const kl_dtype dtype = kl_dtype_named(type);
    return kl_dtype_is_quantized(dtype) ? KL_DTYPE_COUNT : dtype;
}

/* False unless `shape` is an array of counts whose product fits. */
static bool count_elements(const json_t *shape, size_t *count) {
    *count = 1;
    for (size_t i = 0; i < json_array_size(shape); i++) {
        const json_t *side = json_array_get(shape, i);
        if (!json_is_integer(side) || json_integer_value(side) < 0) return false;
        if (__builtin_mul_overflow(*count, json_integer_value(side), count)) return false;
    }
    return json_is_array(shape);
}

static void set_sides(kl_stored_tensor *stored, const json_t *shape) {
    const size_t rank = stored->rank = json_array_size(shape);
    if (rank < 1 || rank > 3) return;
    json_int_t rows = 1;
    for (size_t i = 0; i + 1 < rank; i++) {
        if (__builtin_mul_overflow(rows, json_integer_value(json_array_get(shape, i)), &rows))
            return;
    }
    const json_int_t columns = json_integer_value(json_array_get(shape, rank - 1));
    if (rows > INT32_MAX || columns > INT32_MAX) return;
    stored->tensor.rows = (int32_t)rows;
    stored->tensor.columns = (int32_t)columns;
    stored->matrices = (int32_t)KL_MIN(json_integer_value(json_array_get(shape, 0)), INT32_MAX);
}

static keel_status read_entry(kl_stored_tensor *stored, json_t *entry, payload rest,
                              keel_error *error) {
    const char *name = stored->tensor.name, *type;
    json_t *shape;
    json_int_t begin, end;
    size_t elements, bytes;
    json_error_t cause;
    const bool lacks_field = json_unpack_ex(entry, &cause, 0, "{s:s, s:o, s:[II!]}", "dtype", &type,
                                            "shape", &shape, "data_offsets", &begin, &end) != 0;
    if (lacks_field && kl_json_lacked_memory(&cause)) return KL_FAIL_MEMORY(error);
    if (lacks_field || begin < 0 || end < begin || !count_elements(shape, &elements)) {
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "tensor %s lacks a valid dtype, shape or data_offsets in the header", name);
    }
    if ((size_t)end > rest.size) {
        return KL_FAIL(error, KEEL_BAD_FILE, "tensor %s ends %zu bytes past the end: " CUT_SHORT,
                       name, (size_t)end - rest.size);
    }
    const kl_dtype dtype = stored->tensor.dtype = find_dtype(type);
    stored->tensor.data = rest.data + begin;
    stored->bytes = (size_t)(end - begin);
    snprintf(stored->type, sizeof stored->type, "%s", type);
    set_sides(stored, shape);
    if (dtype == KL_DTYPE_COUNT) return KEEL_OK;
    if (__builtin_mul_overflow(elements, kl_dtype_size(dtype), &bytes) || bytes != stored->bytes) {
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "tensor %s has %zu %s elements by its shape but %zu bytes by its offsets",
                       name, elements, type, stored->bytes);
    }
    return KEEL_OK;
}

/* The tensors from `first` on must cover the payload exactly. */
static keel_status check_layout(kl_weights *weights, size_t first, payload rest,
                                keel_error *error) {
    kl_weights_sort_by_place(weights, first);
    size_t covered = 0;
    for (size_t i = first; i < weights->count; i++) {
        const kl_tensor *tensor = &weights->tensors[i].tensor;
        const size_t begin = (size_t)((const unsigned char *)tensor->data - rest.data);
        if (begin != covered) {
            return KL_FAIL(error, KEEL_BAD_FILE, "tensor %s %s", tensor->name,
                           begin < covered ? "overlaps another" : "starts after a gap");
        }
        covered += weights->tensors[i].bytes;
    }
    if (covered == rest.size) return KEEL_OK;
    return KL_FAIL(error, KEEL_BAD_FILE, "%zu stray bytes follow the last tensor",
                   rest.size - covered);
}

static keel_status add_entries(kl_weights *weights, const kl_weights_file *file, json_t *header,
                               payload rest, keel_error *error) {
    const size_t first = weights->count;
    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        if (strcmp(name, "__metadata__") == 0) continue;
        kl_stored_tensor stored = {.tensor = {.name = name, .mapping = file->mapping},
                                   .file = file};
        KL_TRY(read_entry(&stored, entry, rest, error));
        KL_TRY(kl_weights_add(weights, &stored, error));
    }
    return check_layout(weights, first, rest, error);
}

keel_status kl_safetensors_read_file(kl_weights *weights, const char *path, keel_error *error) {
    const kl_weights_file *file;
    KL_TRY(kl_weights_map(weights, path, &file, error));
    json_t *header = NULL;
    payload rest;
    keel_status status = parse_header(&file->mapping, &header, &rest, error);
    if (status == KEEL_OK) status = add_entries(weights, file, header, rest, error);
    json_decref(header);
    if (status != KEEL_OK) kl_prefix_error(error, "%s", path);
    return status;
}
