#include "models/fields.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"

enum { MAX_QUOTED_BYTES = 200 };

keel_status kl_fields_load(kl_fields *fields, const char *path, kl_warnings *warnings,
                           keel_error *error) {
    *fields = (kl_fields){.path = path, .prefix = "", .warnings = warnings, .error = error};
    /* Python writes integers of any size, and a setting that Keel ignores may hold one. */
    return kl_load_json_object(path, JSON_DECODE_INT_AS_REAL, &fields->object, error);
}

json_t *kl_field(const kl_fields *fields, const char *key) {
    json_t *value = json_object_get(fields->object, key);
    return json_is_null(value) ? NULL : value;
}

bool kl_field_is_null(const kl_fields *fields, const char *key) {
    return json_is_null(json_object_get(fields->object, key));
}

bool kl_is_whole_number(const json_t *value) {
    return json_is_number(value) && json_number_value(value) == floor(json_number_value(value));
}

bool kl_is_string(const json_t *value, const char *text) {
    return json_is_string(value) && strcmp(json_string_value(value), text) == 0;
}

static void quote(char *text, size_t size, const json_t *value) {
    if (kl_is_whole_number(value)) {
        snprintf(text, size, "%.0f", json_number_value(value));
        return;
    }
    char *json = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(10));
    snprintf(text, size, "%s", json ? json : "missing");
    if (json && strlen(json) >= size) memcpy(text + size - sizeof "...", "...", sizeof "...");
    free(json);
}

keel_status kl_field_fail(const kl_fields *fields, keel_status status, const char *key,
                          const char *reason, ...) {
    char value[MAX_QUOTED_BYTES], text[sizeof fields->error->message];
    quote(value, sizeof value, json_object_get(fields->object, key));
    va_list arguments;
    va_start(arguments, reason);
    vsnprintf(text, sizeof text, reason, arguments);
    va_end(arguments);
    return KL_FAIL(fields->error, status, "%s: %s%s is %s; %s", fields->path, fields->prefix, key,
                   value, text);
}

keel_status kl_field_require(const kl_fields *fields, const char *key) {
    if (kl_field(fields, key)) return KEEL_OK;
    return kl_field_fail(fields, KEEL_BAD_FILE, key, "this model needs it");
}

keel_status kl_field_bool(const kl_fields *fields, const char *key, bool *value) {
    const json_t *field = kl_field(fields, key);
    if (!field) return KEEL_OK;
    if (!json_is_boolean(field)) {
        return kl_field_fail(fields, KEEL_BAD_FILE, key, "it must be true or false");
    }
    *value = json_is_true(field);
    return KEEL_OK;
}

keel_status kl_field_string(const kl_fields *fields, const char *key, const char **value) {
    const json_t *field = kl_field(fields, key);
    if (!field) return KEEL_OK;
    if (!json_is_string(field)) {
        return kl_field_fail(fields, KEEL_BAD_FILE, key, "it must be a string");
    }
    *value = json_string_value(field);
    return KEEL_OK;
}

keel_status kl_field_integer(const kl_fields *fields, const char *key, int32_t least, int32_t most,
                             int32_t *value) {
    const json_t *field = kl_field(fields, key);
    if (!field) return KEEL_OK;
    const double number = json_number_value(field);
    if (!kl_is_whole_number(field) || number < least || number > most) {
        return kl_field_fail(fields, KEEL_BAD_FILE, key, "it must be a whole number from %d to %d",
                             least, most);
    }
    *value = (int32_t)number;
    return KEEL_OK;
}

keel_status kl_field_sizes(const kl_fields *fields, const kl_size_field *sizes, size_t count) {
    for (size_t i = 0; i < count; i++) {
        KL_TRY(kl_field_integer(fields, sizes[i].key, 1, sizes[i].most, sizes[i].value));
    }
    return KEEL_OK;
}

keel_status kl_field_section(kl_fields *section, const kl_fields *fields, const char *key) {
    *section = *fields;
    section->object = kl_field(fields, key);
    const size_t length = strlen(section->prefix);
    snprintf(section->prefix + length, sizeof section->prefix - length, "%s.", key);
    if (!section->object || json_is_object(section->object)) return KEEL_OK;
    return kl_field_fail(fields, KEEL_BAD_FILE, key, "it must be an object or null");
}

keel_status kl_field_double(const kl_fields *fields, const char *key, kl_range range,
                            double *value) {
    const json_t *field = kl_field(fields, key);
    if (!field) return KEEL_OK;
    const double number = json_number_value(field);
    if (!json_is_number(field) || number < range.least || number > range.most) {
        return kl_field_fail(fields, KEEL_BAD_FILE, key, "it must be a number %s", range.words);
    }
    *value = number;
    return KEEL_OK;
}

keel_status kl_field_float(const kl_fields *fields, const char *key, kl_range range, float *value) {
    double number = *value;
    KL_TRY(kl_field_double(fields, key, range, &number));
    *value = (float)number;
    return KEEL_OK;
}
