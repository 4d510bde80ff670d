#include "base/error.h"
#include "text/tokenizer/reader.h"

bool kl_is_missing(const json_t *value) {
    return !value || json_is_null(value);
}

kl_span kl_span_of(const json_t *string) {
    return (kl_span){json_string_value(string), json_string_length(string)};
}

bool kl_is_text(const json_t *value, const char *text) {
    return json_is_string(value) && json_string_length(value) == strlen(text) &&
           strcmp(json_string_value(value), text) == 0;
}

keel_status kl_read_flag(const json_t *object, const char *key, bool *value, keel_error *error) {
    const json_t *field = json_object_get(object, key);
    if (kl_is_missing(field)) return KEEL_OK;
    if (!json_is_boolean(field))
        return KL_FAIL(error, KEEL_BAD_FILE, "\"%s\" must be true or false", key);
    *value = json_is_true(field);
    return KEEL_OK;
}

keel_status kl_read_choice(const json_t *object, const char *key, const char *const *names,
                           int *choice, keel_error *error) {
    const json_t *field = json_object_get(object, key);
    if (kl_is_missing(field)) return KEEL_OK;
    if (!json_is_string(field))
        return KL_FAIL(error, KEEL_BAD_FILE, "\"%s\" must be a string", key);
    for (int i = 0; names[i]; i++) {
        if (!kl_is_text(field, names[i])) continue;
        *choice = i;
        return KEEL_OK;
    }
    return KL_FAIL(error, KEEL_UNSUPPORTED, "the %s \"%s\" is not supported", key,
                   json_string_value(field));
}

keel_status kl_read_short_text(const json_t *object, const char *key, kl_short_text *text,
                               keel_error *error) {
    const kl_span field = kl_span_of(json_object_get(object, key));
    if (!field.data) return KL_FAIL(error, KEEL_BAD_FILE, "\"%s\" must be a string", key);
    if (field.length > sizeof text->data) {
        return KL_FAIL(error, KEEL_UNSUPPORTED, "a \"%s\" of more than %zu bytes is not supported",
                       key, sizeof text->data);
    }
    memcpy(text->data, field.data, field.length);
    text->length = field.length;
    return KEEL_OK;
}

keel_status kl_require_unset(const json_t *object, const char *key, keel_error *error) {
    const json_t *field = json_object_get(object, key);
    if (kl_is_missing(field) || json_is_false(field) || kl_is_text(field, "") ||
        (json_is_number(field) && json_number_value(field) == 0))
        return KEEL_OK;
    return KL_FAIL(error, KEEL_UNSUPPORTED, "\"%s\" is not supported", key);
}

keel_status kl_in_context(keel_status status, const char *context, keel_error *error) {
    if (status != KEEL_OK) kl_prefix_error(error, "%s", context);
    return status;
}
