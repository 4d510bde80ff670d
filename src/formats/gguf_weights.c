/* The list of tensors in each part of a model, and how the parts fit together. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "formats/gguf_parts.h"

enum {
    MAX_TENSORS = 1 << 18,
    MAX_NAME_BYTES = 127,
    MAX_RANK = 4,
    USUAL_ALIGNMENT = 32,
    MAX_ALIGNMENT = 1 << 21
};

#define CUT_SHORT "the file is cut short; download it again"

/* The types that Keel lacks, by their numbers. */
static const char *const OTHER_TYPES[] = {
    [9] = "Q8_1",      [15] = "Q8_K",     [16] = "IQ2_XXS", [17] = "IQ2_XS", [18] = "IQ3_XXS",
    [19] = "IQ1_S",    [21] = "IQ3_S",    [22] = "IQ2_S",   [24] = "I8",     [25] = "I16",
    [26] = "I32",      [27] = "I64",      [28] = "F64",     [29] = "IQ1_M",  [31] = "Q4_0_4_4",
    [32] = "Q4_0_4_8", [33] = "Q4_0_8_8", [34] = "TQ1_0",   [35] = "TQ2_0",  [39] = "MXFP4",
    [40] = "NVFP4",    [41] = "Q1_0"};

typedef struct entry {
    char name[MAX_NAME_BYTES + 1];
    uint32_t rank, type;
    uint64_t sides[MAX_RANK]; /* the innermost first */
    uint64_t offset;          /* from the start of the data */
} entry;

static keel_status take_entry(kl_gguf_cursor *cursor, entry *listed, keel_error *error) {
    *listed = (entry){0};
    size_t length;
    const char *name = kl_gguf_take_string(cursor, &length);
    if (length > MAX_NAME_BYTES) {
        return KL_FAIL(error, KEEL_BAD_FILE, "a tensor's name has %zu bytes; the limit is %d",
                       length, MAX_NAME_BYTES);
    }
    if (name) memcpy(listed->name, name, length);
    listed->rank = (uint32_t)kl_gguf_take_unsigned(cursor, sizeof listed->rank);
    if (!cursor->failed && (listed->rank < 1 || listed->rank > MAX_RANK)) {
        return KL_FAIL(error, KEEL_BAD_FILE, "tensor %s has %" PRIu32 " dimensions, not 1 to %d",
                       listed->name, listed->rank, MAX_RANK);
    }
    for (uint32_t i = 0; i < listed->rank; i++) {
        listed->sides[i] = kl_gguf_take_unsigned(cursor, sizeof *listed->sides);
    }
    listed->type = (uint32_t)kl_gguf_take_unsigned(cursor, sizeof listed->type);
    listed->offset = kl_gguf_take_unsigned(cursor, sizeof listed->offset);
    if (!cursor->failed) return KEEL_OK;
    return KL_FAIL(error, KEEL_BAD_FILE, "the list of tensors runs past the end: " CUT_SHORT);
}

static keel_status refuse_type(const entry *listed, keel_error *error) {
    char number[16], supported[256];
    snprintf(number, sizeof number, "%" PRIu32, listed->type);
    const char *name = listed->type < KL_COUNT(OTHER_TYPES) ? OTHER_TYPES[listed->type] : NULL;
    size_t length = 0;
    for (kl_dtype dtype = 0; dtype < KL_DTYPE_COUNT && length < sizeof supported; dtype++) {
        length += (size_t)snprintf(supported + length, sizeof supported - length, "%s%s",
                                   dtype ? ", " : "", kl_dtype_name(dtype));
    }
    return KL_FAIL(error, KEEL_UNSUPPORTED,
                   "tensor %s has the type %s, which is not supported; Keel reads %s", listed->name,
                   name ? name : number, supported);
}

static keel_status read_shape(kl_stored_tensor *stored, const entry *listed, keel_error *error) {
    kl_tensor *tensor = &stored->tensor;
    tensor->dtype = kl_dtype_from_gguf(listed->type);
    if (tensor->dtype == KL_DTYPE_COUNT) return refuse_type(listed, error);
    snprintf(stored->type, sizeof stored->type, "%s", kl_dtype_name(tensor->dtype));
    stored->rank = listed->rank;
    tensor->rows = 1;
    for (uint32_t i = 0; i < listed->rank; i++) {
        const uint64_t side = listed->sides[i];
        if (side && side <= INT32_MAX &&
            (i == 0 || !__builtin_mul_overflow(tensor->rows, side, &tensor->rows)))
            continue;
        return KL_FAIL(error, KEEL_BAD_FILE, "tensor %s has an impossible dimension of %" PRIu64,
                       listed->name, side);
    }
    tensor->columns = (int32_t)listed->sides[0];
    stored->matrices = (int32_t)listed->sides[2];
    if (tensor->columns % kl_dtype_block(tensor->dtype)) {
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "tensor %s has rows of %d weights, but %s comes in blocks of %d",
                       listed->name, tensor->columns, stored->type, kl_dtype_block(tensor->dtype));
    }
    stored->bytes = (size_t)tensor->rows * kl_tensor_row_bytes(tensor); /* below 2^31 * 2^33 */
    return KEEL_OK;
}

/* Where a file keeps its tensors' bytes. */
typedef struct payload {
    const kl_weights_file *file;
    size_t start, alignment;
} payload;

static keel_status add_entry(kl_weights *weights, const entry *listed, payload data,
                             keel_error *error) {
    kl_stored_tensor stored = {.tensor = {.name = listed->name, .mapping = data.file->mapping},
                               .file = data.file};
    KL_TRY(read_shape(&stored, listed, error));
    if (listed->offset % data.alignment) {
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "tensor %s has the offset %" PRIu64 ", which is not a multiple of %zu",
                       listed->name, listed->offset, data.alignment);
    }
    const kl_mapping *mapping = &data.file->mapping;
    const size_t room = mapping->size - KL_MIN(data.start, mapping->size);
    if (listed->offset > room || stored.bytes > room - listed->offset) {
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "tensor %s (%zu bytes at offset %" PRIu64 ") ends past the end: " CUT_SHORT,
                       listed->name, stored.bytes, listed->offset);
    }
    stored.tensor.data = mapping->data + data.start + listed->offset;
    return kl_weights_add(weights, &stored, error);
}

/* Looks at the tensors from `first` on. */
static keel_status refuse_overlap(kl_weights *weights, size_t first, keel_error *error) {
    kl_weights_sort_by_place(weights, first);
    for (size_t i = first + 1; i < weights->count; i++) {
        const kl_stored_tensor *a = &weights->tensors[i - 1], *b = &weights->tensors[i];
        if ((const char *)a->tensor.data + a->bytes <= (const char *)b->tensor.data) continue;
        return KL_FAIL(error, KEEL_BAD_FILE, "tensor %s overlaps %s", b->tensor.name,
                       a->tensor.name);
    }
    return KEEL_OK;
}

/* -1 if the key holds anything but a count. */
static int32_t read_count(const kl_gguf *gguf, const char *key, int32_t usual) {
    const json_t *value = json_object_get(gguf->metadata, key);
    if (!value) return usual;
    const double count = json_is_number(value) ? json_number_value(value) : -1;
    return count >= 0 && count <= INT32_MAX && count == floor(count) ? (int32_t)count : -1;
}

static keel_status add_entries(kl_weights *weights, const kl_gguf *gguf,
                               const kl_weights_file *file, keel_error *error) {
    const int32_t alignment = read_count(gguf, "general.alignment", USUAL_ALIGNMENT);
    if (alignment < 1 || alignment > MAX_ALIGNMENT || (alignment & (alignment - 1))) {
        return KL_FAIL(error, KEEL_BAD_FILE, "general.alignment must be a power of two up to %d",
                       MAX_ALIGNMENT);
    }
    const size_t first = weights->count;
    if (gguf->tensor_count > MAX_TENSORS - first) {
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "the header counts %" PRIu64 " tensors; the limit for a model is %d",
                       gguf->tensor_count, MAX_TENSORS);
    }
    const kl_mapping *header = &gguf->mapping;
    const kl_gguf_cursor list = {header->data + gguf->tensor_list, header->data + header->size,
                                 false};
    /* The data starts where the list ends. */
    kl_gguf_cursor cursor = list;
    entry listed;
    for (uint64_t i = 0; i < gguf->tensor_count; i++) KL_TRY(take_entry(&cursor, &listed, error));
    payload data = {.file = file, .alignment = (size_t)alignment};
    data.start = KL_ROUND_UP((size_t)(cursor.at - header->data), data.alignment);
    cursor = list;
    for (uint64_t i = 0; i < gguf->tensor_count; i++) {
        KL_TRY(take_entry(&cursor, &listed, error));
        KL_TRY(add_entry(weights, &listed, data, error));
    }
    return refuse_overlap(weights, first, error);
}

/* `part` counts from 1. A file that is not split may state 0 parts. */
static keel_status add_part(kl_weights *weights, const kl_gguf *gguf, int32_t part, int32_t parts,
                            keel_error *error) {
    const int32_t own_index = read_count(gguf, "split.no", 0);
    const int32_t own_parts = read_count(gguf, "split.count", 1);
    if (own_index != part - 1 || (own_parts ? own_parts : 1) != parts) {
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "%s: split.no and split.count make this part %" PRId64
                       " of %d, not %d of %d",
                       gguf->path.text, (int64_t)own_index + 1, own_parts, part, parts);
    }
    const kl_weights_file *file;
    KL_TRY(kl_weights_map(weights, gguf->path.text, &file, error));
    const keel_status status = add_entries(weights, gguf, file, error);
    if (status != KEEL_OK) kl_prefix_error(error, "%s", gguf->path.text);
    return status;
}

static keel_status add_later_part(kl_weights *weights, kl_path path, int32_t part, int32_t parts,
                                  keel_error *error) {
    kl_gguf_name_part(&path, part);
    if (!kl_path_exists(path.text)) {
        return KL_FAIL(error, KEEL_BAD_FILE, "%s: part %d of %d is missing; download it again",
                       path.text, part, parts);
    }
    kl_gguf gguf;
    keel_status status = kl_gguf_open(&gguf, path.text, error);
    if (status == KEEL_OK) status = add_part(weights, &gguf, part, parts, error);
    kl_gguf_close(&gguf);
    return status;
}

keel_status kl_gguf_read_weights(kl_weights *weights, const kl_gguf *first, keel_error *error) {
    kl_path path = weights->listing = first->path;
    const int32_t parts = KL_MAX(read_count(first, "split.count", 1), 1);
    if (parts > 1 && kl_gguf_name_part(&path, 1) != parts) {
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "%s: this is one of %d parts, which must keep names that end like "
                       "-00001-of-%05d.gguf",
                       first->path.text, parts, parts);
    }
    KL_TRY(add_part(weights, first, 1, parts, error));
    for (int32_t part = 2; part <= parts; part++) {
        KL_TRY(add_later_part(weights, path, part, parts, error));
    }
    const int32_t held = (int32_t)weights->count;
    const int32_t stated = parts > 1 ? read_count(first, "split.tensors.count", held) : held;
    if (held == stated) return kl_weights_sort(weights, error);
    return KL_FAIL(error, KEEL_BAD_FILE,
                   "%s: split.tensors.count is %d but the parts hold %d; they may come from "
                   "different models",
                   first->path.text, stated, held);
}
