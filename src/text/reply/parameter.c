#include "text/reply/parameter.h"

#include <stdlib.h>

#include "json/json.h"

enum { STRING = 1, NOTHING = 2, OTHER = 4 };

static unsigned named_kind(const json_t *type) {
    const char *name = json_is_string(type) ? json_string_value(type) : "";
    return strcmp(name, "string") == 0 ? STRING : strcmp(name, "null") == 0 ? NOTHING : OTHER;
}

/* What a property's `type` or `anyOf` says in so many words. That holds even where the grammar has
 * given up on the schema and takes any object. */
static unsigned declared_kinds(const json_t *property) {
    const json_t *type = json_object_get(property, "type");
    const json_t *branches = json_object_get(property, "anyOf");
    if (json_is_string(type)) return named_kind(type);
    unsigned kinds = 0;
    for (size_t i = 0; i < json_array_size(type); i++) kinds |= named_kind(json_array_get(type, i));
    for (size_t i = 0; i < json_array_size(branches); i++)
        kinds |= named_kind(json_object_get(json_array_get(branches, i), "type"));
    return kinds;
}

kl_parameter kl_parameter_begin(kl_tracker *tracker, const kl_tool *tool, kl_span name) {
    const json_t *properties = json_object_get(tool->parameters, "properties");
    const unsigned kinds = declared_kinds(json_object_getn(properties, name.data, name.length));
    kl_tracker_settle(tracker);
    const bool is_expected = kl_tracker_read(tracker, kl_c_span(KL_PARAMETER_OPEN)) &&
                             kl_tracker_read(tracker, name) &&
                             kl_tracker_read(tracker, kl_c_span(KL_NAME_END));
    return (kl_parameter){.tracker = tracker,
                          .is_expected = is_expected,
                          .may_be_string = !is_expected || kl_tracker_allows_string(tracker),
                          .may_be_json =
                              kinds != STRING && (!is_expected || kl_tracker_allows_json(tracker)),
                          .is_text = kinds == (STRING | NOTHING)};
}

void kl_parameter_pass(kl_parameter *parameter, kl_span text, bool is_last) {
    kl_tracker_read(parameter->tracker, text);
    if (is_last) kl_tracker_read(parameter->tracker, kl_c_span(KL_VALUE_END));
}

static bool is_word(kl_span text, const char *word) {
    return strlen(word) == text.length && memcmp(word, text.data, text.length) == 0;
}

static bool allows_as_string(const kl_parameter *parameter, const char *word) {
    return kl_tracker_allows_as_string(parameter->tracker, kl_c_span(word),
                                       kl_c_span(KL_VALUE_END));
}

/* Templates print the values of earlier calls as Python does, and models copy that. But a schema
 * that takes the string "None" and not "null" has singled it out, as in an enum. */
static const char *json_word_for(const kl_parameter *parameter, kl_span text) {
    static const char *const WORDS[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (size_t i = 0; i < KL_COUNT(WORDS); i++) {
        const char *python = WORDS[i][0], *json = WORDS[i][1];
        if (!is_word(text, python)) continue;
        const bool is_singled_out =
            allows_as_string(parameter, python) && !allows_as_string(parameter, json);
        return is_singled_out ? NULL : json;
    }
    return NULL;
}

/* A string's branch lets an array or an object have any white space, which its own does not. */
static bool try_without_white_space(kl_parameter *parameter, kl_span json) {
    char *compact = malloc(json.length);
    parameter->failed |= !compact;
    if (!compact) return false;
    size_t length = 0;
    kl_json_quotes quotes = {0};
    for (const char *byte = json.data; byte < json.data + json.length; byte++) {
        if (kl_is_quoted(&quotes, *byte) || !kl_is_white_space(*byte)) compact[length++] = *byte;
    }
    const bool is_allowed = kl_tracker_try_json(parameter->tracker, (kl_span){compact, length},
                                                kl_c_span(KL_VALUE_END));
    free(compact);
    return is_allowed;
}

static bool is_json(kl_parameter *parameter, kl_span json, bool *is_tracked) {
    if (parameter->is_text && !is_word(json, "null")) return false;
    *is_tracked = kl_tracker_try_json(parameter->tracker, json, kl_c_span(KL_VALUE_END));
    if (*is_tracked) return true;
    json_error_t cause;
    const size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL;
    json_t *value = kl_json_parse(json.data, json.length, flags, &cause);
    parameter->failed |= !value && kl_json_lacked_memory(&cause);
    *is_tracked =
        (json_is_array(value) || json_is_object(value)) && try_without_white_space(parameter, json);
    const bool is_stray =
        parameter->is_expected ? !parameter->may_be_string : !json_is_string(value);
    const bool result = *is_tracked || (value && is_stray);
    json_decref(value);
    return result;
}

static kl_span in_json_words(const kl_parameter *parameter, kl_span text) {
    return parameter->word ? kl_c_span(parameter->word) : text;
}

void kl_parameter_end(kl_parameter *parameter, kl_span text) {
    parameter->word = json_word_for(parameter, text);
    bool is_tracked = false;
    const bool keeps_type = is_json(parameter, in_json_words(parameter, text), &is_tracked);
    if (is_tracked) {
        parameter->reading =
            kl_tracker_begin_contest(parameter->tracker, text, kl_c_span(KL_VALUE_END));
    } else {
        parameter->reading = keeps_type ? KL_AS_JSON : KL_AS_STRING;
        kl_parameter_pass(parameter, text, true);
    }
}

bool kl_parameter_is_decided(kl_parameter *parameter, kl_span following) {
    kl_tracker *tracker = parameter->tracker;
    for (; parameter->reading == KL_UNDECIDED; parameter->seen++) {
        const char *next = following.data + parameter->seen;
        const size_t left = following.length - parameter->seen;
        const kl_match_outcome end = kl_tracker_may_end_ahead(tracker)
                                         ? kl_match_pattern(KL_PARAMETERS_END, next, left).outcome
                                         : KL_MISMATCH;
        if (!left || end == KL_MAY_MATCH) return false;
        parameter->reading = end == KL_MATCH ? kl_tracker_look_at_end(tracker)
                                             : kl_tracker_look_ahead(tracker, *next);
    }
    return true;
}

kl_span kl_parameter_as_json(const kl_parameter *parameter, kl_span text) {
    return parameter->reading == KL_AS_STRING ? (kl_span){0} : in_json_words(parameter, text);
}
