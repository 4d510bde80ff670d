/* The header and the metadata. Nothing is allocated by a count that the file states. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "formats/gguf_parts.h"

enum { MAX_KEYS = 1 << 16, MAX_KEY_BYTES = 1 << 16, MAX_NESTING = 8, QUOTED_KEY_BYTES = 200 };

#define CUT_SHORT "the file is damaged or cut short; download it again"

typedef enum value_type {
    UINT8,
    INT8,
    UINT16,
    INT16,
    UINT32,
    INT32,
    FLOAT32,
    BOOL,
    STRING,
    ARRAY,
    UINT64,
    INT64,
    FLOAT64,
    TYPE_COUNT
} value_type;

/* The bytes of a value, or 0 if that varies. */
static const size_t SIZES[TYPE_COUNT] = {
    [UINT8] = 1,   [INT8] = 1, [UINT16] = 2, [INT16] = 2, [UINT32] = 4, [INT32] = 4,
    [FLOAT32] = 4, [BOOL] = 1, [UINT64] = 8, [INT64] = 8, [FLOAT64] = 8};

static double read_number(const unsigned char *bytes, value_type type) {
    union {
        uint64_t u64;
        int8_t i8;
        int16_t i16;
        int32_t i32;
        int64_t i64;
        float f32;
        double f64;
    } value = {0};
    memcpy(&value, bytes, SIZES[type]);
    switch (type) {
    case INT8: return value.i8;
    case INT16: return value.i16;
    case INT32: return value.i32;
    case INT64: return (double)value.i64;
    case FLOAT32: return value.f32;
    case FLOAT64: return value.f64;
    default: return (double)value.u64;
    }
}

static keel_status skip_values(kl_gguf_cursor *cursor, uint64_t type, uint64_t count, int nesting,
                               keel_error *error) {
    if (type >= TYPE_COUNT) {
        return KL_FAIL(error, KEEL_BAD_FILE, "%" PRIu64 " is not a type of value", type);
    }
    if (nesting > MAX_NESTING) return KL_FAIL(error, KEEL_BAD_FILE, "arrays nest too deeply");
    if (SIZES[type]) kl_gguf_take(cursor, count, SIZES[type]);
    for (uint64_t i = 0; i < count && !SIZES[type] && !cursor->failed; i++) {
        if (type == ARRAY) {
            const uint64_t item_type = kl_gguf_take_unsigned(cursor, sizeof(uint32_t));
            const uint64_t items = kl_gguf_take_unsigned(cursor, sizeof(uint64_t));
            KL_TRY(skip_values(cursor, item_type, items, nesting + 1, error));
        } else {
            size_t length;
            kl_gguf_take_string(cursor, &length);
        }
    }
    if (!cursor->failed) return KEEL_OK;
    return KL_FAIL(error, KEEL_BAD_FILE, "its value runs past the end: " CUT_SHORT);
}

/* From here on, `bytes` is a value that skip_values has passed. */
static kl_gguf_array read_array(const unsigned char *bytes) {
    kl_gguf_array array = {.next = bytes + sizeof array.type + sizeof array.count};
    memcpy(&array.type, bytes, sizeof array.type);
    memcpy(&array.count, bytes + sizeof array.type, sizeof array.count);
    return array;
}

static json_t *to_json(const unsigned char *bytes, value_type type) {
    if (type == ARRAY) return json_pack("{sI}", "array of", (json_int_t)read_array(bytes).count);
    if (type == BOOL) return json_boolean(*bytes);
    if (type == STRING) {
        size_t length;
        const char *text = kl_gguf_next_string(&(kl_gguf_array){.next = bytes}, &length);
        return json_stringn_nocheck(text, length);
    }
    const double number = read_number(bytes, type);
    return isfinite(number) ? json_real(number) : json_string("not finite");
}

static keel_status read_value(kl_gguf *gguf, kl_gguf_cursor *cursor, const char *key, size_t length,
                              keel_error *error) {
    if (json_object_getn(gguf->metadata, key, length)) {
        return KL_FAIL(error, KEEL_BAD_FILE, "this key comes twice");
    }
    const uint64_t type = kl_gguf_take_unsigned(cursor, sizeof(uint32_t));
    const unsigned char *bytes = cursor->at;
    KL_TRY(skip_values(cursor, type, 1, 0, error));
    if (json_object_setn_new_nocheck(gguf->metadata, key, length, to_json(bytes, (value_type)type)))
        return KL_FAIL_MEMORY(error);
    if (type != ARRAY) return KEEL_OK;
    json_t *offset = json_integer(bytes - gguf->mapping.data);
    if (json_object_setn_new_nocheck(gguf->array_offsets, key, length, offset))
        return KL_FAIL_MEMORY(error);
    return KEEL_OK;
}

static keel_status read_pair(kl_gguf *gguf, kl_gguf_cursor *cursor, keel_error *error) {
    size_t length;
    const char *key = kl_gguf_take_string(cursor, &length);
    if (!key || length > MAX_KEY_BYTES) {
        return KL_FAIL(error, KEEL_BAD_FILE, "no room for a key of %zu bytes: " CUT_SHORT, length);
    }
    const keel_status status = read_value(gguf, cursor, key, length, error);
    const int quoted = length < QUOTED_KEY_BYTES ? (int)length : QUOTED_KEY_BYTES;
    if (status != KEEL_OK) kl_prefix_error(error, "%.*s", quoted, key);
    return status;
}

static keel_status check_version(uint32_t version, keel_error *error) {
    if (version == 2 || version == 3) return KEEL_OK;
    if (version && version % 0x10000 == 0) {
        return KL_FAIL(error, KEEL_UNSUPPORTED, "big-endian GGUF files are not supported");
    }
    return KL_FAIL(error, KEEL_UNSUPPORTED,
                   "GGUF version %" PRIu32 " is not supported, only 2 and 3", version);
}

static keel_status read_header(kl_gguf *gguf, keel_error *error) {
    const kl_mapping *mapping = &gguf->mapping;
    kl_gguf_cursor cursor = {mapping->data, mapping->data + mapping->size, false};
    const unsigned char *magic = kl_gguf_take(&cursor, strlen(KL_GGUF_MAGIC), 1);
    if (magic && memcmp(magic, KL_GGUF_MAGIC, strlen(KL_GGUF_MAGIC)) != 0) {
        return KL_FAIL(error, KEEL_BAD_FILE, "not a GGUF file: %s",
                       *magic == '<' ? "it looks like a web page; download the file itself"
                                     : "it does not start with \"" KL_GGUF_MAGIC "\"");
    }
    const uint32_t version = (uint32_t)kl_gguf_take_unsigned(&cursor, sizeof version);
    gguf->tensor_count = kl_gguf_take_unsigned(&cursor, sizeof(uint64_t));
    const uint64_t keys = kl_gguf_take_unsigned(&cursor, sizeof keys);
    if (cursor.failed) {
        return KL_FAIL(error, KEEL_BAD_FILE, "there are only %zu bytes: " CUT_SHORT, mapping->size);
    }
    KL_TRY(check_version(version, error));
    if (keys > MAX_KEYS) {
        return KL_FAIL(error, KEEL_BAD_FILE, "the header counts %" PRIu64 " keys; the limit is %d",
                       keys, MAX_KEYS);
    }
    for (uint64_t i = 0; i < keys; i++) KL_TRY(read_pair(gguf, &cursor, error));
    gguf->tensor_list = (size_t)(cursor.at - mapping->data);
    return KEEL_OK;
}

keel_status kl_gguf_open(kl_gguf *gguf, const char *path, keel_error *error) {
    *gguf = (kl_gguf){.metadata = json_object(), .array_offsets = json_object()};
    if (!gguf->metadata || !gguf->array_offsets) return KL_FAIL_MEMORY(error);
    snprintf(gguf->path.text, sizeof gguf->path.text, "%s", path);
    KL_TRY(kl_mapping_open(path, &gguf->mapping, error));
    const keel_status status = read_header(gguf, error);
    if (status != KEEL_OK) kl_prefix_error(error, "%s", path);
    return status;
}

void kl_gguf_close(kl_gguf *gguf) {
    json_decref(gguf->metadata);
    json_decref(gguf->array_offsets);
    kl_mapping_close(&gguf->mapping);
}

keel_status kl_gguf_find_array(const kl_gguf *gguf, const char *key, kl_gguf_items items,
                               kl_gguf_array *array, keel_error *error) {
    *array = (kl_gguf_array){0};
    if (!json_object_get(gguf->metadata, key)) return KEEL_OK;
    const json_t *offset = json_object_get(gguf->array_offsets, key);
    if (offset) {
        *array = read_array(gguf->mapping.data + json_integer_value(offset));
        if (items == KL_GGUF_STRINGS ? array->type == STRING : SIZES[array->type] > 0)
            return KEEL_OK;
    }
    return KL_FAIL(error, KEEL_BAD_FILE, "%s must be an array of %s", key,
                   items == KL_GGUF_STRINGS ? "strings" : "numbers");
}

const char *kl_gguf_next_string(kl_gguf_array *array, size_t *length) {
    memcpy(length, array->next, sizeof(uint64_t));
    const unsigned char *text = array->next + sizeof(uint64_t);
    array->next = text + *length;
    return (const char *)text;
}

double kl_gguf_next_number(kl_gguf_array *array) {
    const double number = read_number(array->next, (value_type)array->type);
    array->next += SIZES[array->type];
    return number;
}
