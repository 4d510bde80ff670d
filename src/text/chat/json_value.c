#include "text/chat/json_value.h"
#include "json/json.h"

#include <ctype.h>
#include <string.h>

static kl_value copy_string(kl_run *run, const char *bytes, size_t length, kl_origin origin) {
    kl_string string = kl_string_of("");
    kl_string_append_bytes(run, &string, bytes, length, origin);
    return kl_value_string(string);
}

static kl_value convert_array(kl_run *run, const json_t *array, kl_origin origin) {
    const kl_list list = kl_list_allocate(run, json_array_size(array));
    for (size_t i = 0; i < list.count; i++) {
        list.items[i] = kl_value_from_json(run, json_array_get(array, i), origin);
    }
    return kl_value_list(KL_LIST, list);
}

static kl_value convert_object(kl_run *run, const json_t *object, kl_origin origin) {
    const kl_value dict = kl_value_empty_dict(run);
    const char *key;
    json_t *member;
    json_object_foreach((json_t *)object, key, member) {
        kl_dict_add(run, dict.dict, copy_string(run, key, strlen(key), origin),
                    kl_value_from_json(run, member, origin));
    }
    return dict;
}

static kl_value convert(kl_run *run, const json_t *json, kl_origin origin) {
    switch (json_typeof(json)) {
    case JSON_OBJECT: return convert_object(run, json, origin);
    case JSON_ARRAY: return convert_array(run, json, origin);
    case JSON_STRING:
        return copy_string(run, json_string_value(json), json_string_length(json), origin);
    case JSON_INTEGER: return kl_value_integer(json_integer_value(json));
    case JSON_REAL: return kl_value_float(json_real_value(json));
    case JSON_NULL: return kl_value_none();
    default: return kl_value_boolean(json_is_true(json));
    }
}

kl_value kl_value_from_json(kl_run *run, const json_t *json, kl_origin origin) {
    kl_run_enter(run);
    const kl_value value = convert(run, json, origin);
    kl_run_leave(run);
    return value;
}

enum { ESCAPE_LENGTH = sizeof "\\uD800" - 1 };

typedef enum surrogate { NO_SURROGATE, HIGH_SURROGATE, LOW_SURROGATE } surrogate;

static surrogate classify_escape(const char *text, size_t length) {
    if (length < ESCAPE_LENGTH || text[0] != '\\' || text[1] != 'u') return NO_SURROGATE;
    for (size_t i = 2; i < ESCAPE_LENGTH; i++) {
        if (!isxdigit((unsigned char)text[i])) return NO_SURROGATE;
    }
    if (tolower(text[2]) != 'd' || text[3] < '8') return NO_SURROGATE;
    return tolower(text[3]) <= 'b' ? HIGH_SURROGATE : LOW_SURROGATE;
}

/* JavaScript clients send half of a pair when they cut a string inside an emoji, and Jansson
 * refuses it. Gives `text` itself, or a mended copy of the same length. */
static const char *mend_surrogates(kl_run *run, const char *text, size_t length) {
    char *mended = NULL;
    for (size_t i = 0; i < length; i++) {
        if (text[i] != '\\') continue;
        const surrogate first = classify_escape(text + i, length - i);
        const size_t next = i + ESCAPE_LENGTH;
        if (first == HIGH_SURROGATE &&
            classify_escape(text + next, length - next) == LOW_SURROGATE) {
            i = next;
        } else if (first != NO_SURROGATE) {
            if (!mended) mended = kl_run_keep(run, text, length);
            memcpy(mended + i, "\\uFFFD",
                   ESCAPE_LENGTH); // NOLINT(bugprone-not-null-terminated-result)
        }
        i++; /* the escaped character, which may be a backslash */
    }
    return mended ? mended : text;
}

typedef struct conversion {
    json_t *json;
    kl_value value;
} conversion;

static void convert_parsed(kl_run *run, void *argument) {
    conversion *job = argument;
    job->value = kl_value_from_json(run, job->json, KL_FROM_CALLER);
}

kl_value kl_value_parse_json(kl_run *run, const char *text, size_t length, size_t flags,
                             json_error_t *cause) {
    conversion job = {.json = kl_json_parse(mend_surrogates(run, text, length), length,
                                            flags | JSON_DECODE_ANY | JSON_ALLOW_NUL, cause)};
    if (!job.json) {
        if (!kl_json_lacked_memory(cause)) return job.value;
        kl_run_fail_as(run, KEEL_OUT_OF_MEMORY, "out of memory");
    }
    const keel_status status = kl_run_guard(run, convert_parsed, &job);
    json_decref(job.json);
    if (status != KEEL_OK) kl_run_fail_again(run);
    return job.value;
}
