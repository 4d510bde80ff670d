/* Every field of a request, and what becomes of it. Token ids and the lengths of lists are the
 * engine's to check. */
#include <ctype.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "openai/request.h"
#include "openai/suggestion.h"
#include "json/json.h"

enum {
    COMPLETIONS = 1 << OPENAI_COMPLETIONS,
    CHAT = 1 << OPENAI_CHAT,
    BOTH = COMPLETIONS | CHAT,
    EMBEDDINGS = 1 << OPENAI_EMBEDDINGS,
    ALL = BOTH | EMBEDDINGS
};
enum { MOST_FIELDS = 1024 }; /* each unknown one is compared with all of ours */
enum { LARGEST_BIAS = 100, LONGEST_SALT = 1024, SHORTEST_CORRECTED_NAME = 5 };

typedef struct field field;
typedef bool field_reader(request *parsed, const field *entry, json_t *value, openai_error *error);

struct field {
    const char *name;
    unsigned routes;
    field_reader *read; /* NULL for what is read later */
    size_t offset;      /* in a request */
    double least, most;
};

static bool refuse(openai_error *error, const char *name, const char *expected) {
    return openai_fail(error, OPENAI_INVALID_VALUE, name, "%s must be %s", name, expected);
}

static void *place_of(request *parsed, const field *entry) {
    return (char *)parsed + entry->offset;
}

static bool is_between(const json_t *value, double least, double most) {
    double number = json_number_value(value);
    return json_is_number(value) && number >= least && number <= most;
}

static bool is_whole(const json_t *value, double least, double most) {
    double number = json_number_value(value);
    return is_between(value, least, most) && number == floor(number);
}

/* Whether the library, which takes C strings, can be given this value. */
static bool is_plain_string(const json_t *value) {
    return json_is_string(value) && strlen(json_string_value(value)) == json_string_length(value);
}

/* ---- Simple values ---- */

static bool read_switch(request *parsed, const field *entry, json_t *value, openai_error *error) {
    *(bool *)place_of(parsed, entry) = json_is_true(value);
    return json_is_boolean(value) || refuse(error, entry->name, "true or false");
}

static bool read_opposite(request *parsed, const field *entry, json_t *value, openai_error *error) {
    *(bool *)place_of(parsed, entry) = json_is_false(value);
    return json_is_boolean(value) || refuse(error, entry->name, "true or false");
}

static bool refuse_range(openai_error *error, const field *entry, const char *kind) {
    if (entry->most == FLT_MAX) {
        return openai_fail(error, OPENAI_INVALID_VALUE, entry->name, "%s must be a %s from %g up",
                           entry->name, kind, entry->least);
    }
    return openai_fail(error, OPENAI_INVALID_VALUE, entry->name, "%s must be a %s from %g to %g",
                       entry->name, kind, entry->least, entry->most);
}

/* A count beyond int32_t means the same as its largest, and top_k's -1 the same as 0. */
static bool read_count(request *parsed, const field *entry, json_t *value, openai_error *error) {
    if (!is_whole(value, entry->least, entry->most)) {
        return refuse_range(error, entry, "whole number");
    }
    double count = fmax(0, fmin(json_number_value(value), INT32_MAX));
    *(int32_t *)place_of(parsed, entry) = (int32_t)count;
    return true;
}

static bool read_number(request *parsed, const field *entry, json_t *value, openai_error *error) {
    if (!is_between(value, entry->least, entry->most)) return refuse_range(error, entry, "number");
    *(float *)place_of(parsed, entry) = (float)json_number_value(value);
    return true;
}

static bool read_name(request *parsed, const field *entry, json_t *value, openai_error *error) {
    (void)parsed;
    return json_is_string(value) || refuse(error, entry->name, "a string");
}

/* ---- Particular fields ---- */

static bool read_logprobs(request *parsed, const field *entry, json_t *value, openai_error *error) {
    parsed->options.logprobs = true;
    return read_count(parsed, entry, value, error);
}

static bool read_stop(request *parsed, const field *entry, json_t *value, openai_error *error) {
    bool listed = json_is_array(value);
    size_t count = listed ? json_array_size(value) : 1;
    for (size_t i = 0; i < count; i++) {
        const json_t *stop = listed ? json_array_get(value, i) : value;
        if (!is_plain_string(stop) || !json_string_length(stop)) {
            return refuse(error, entry->name, "a string or a list of them, not empty and no NUL");
        }
        buffer_append(&parsed->stop_text, json_string_value(stop), json_string_length(stop) + 1);
    }
    if (parsed->stop_text.failed) return fail_for_memory(error);
    const char *text = parsed->stop_text.data;
    for (size_t i = 0; i < count; i++, text += strlen(text) + 1) {
        buffer_append(&parsed->stops, &text, sizeof text);
    }
    parsed->options.stop = (const char *const *)parsed->stops.data;
    parsed->options.stop_count = count;
    return !parsed->stops.failed || fail_for_memory(error);
}

bool read_token_ids(const json_t *array, const char *param, buffer *ids, openai_error *error) {
    if (!json_is_array(array)) return refuse(error, param, "a list of token ids");
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *element = json_array_get(array, i);
        if (!is_whole(element, 0, INT32_MAX)) {
            return openai_fail(error, OPENAI_INVALID_VALUE, param,
                               "element %zu of %s is not a token id", i, param);
        }
        int32_t id = (int32_t)json_number_value(element);
        buffer_append(ids, &id, sizeof id);
    }
    return !ids->failed || fail_for_memory(error);
}

static bool read_stop_ids(request *parsed, const field *entry, json_t *value, openai_error *error) {
    if (!read_token_ids(value, entry->name, &parsed->stop_ids, error)) return false;
    parsed->options.stop_token_ids = ids_in(&parsed->stop_ids);
    parsed->options.stop_token_count = id_count(&parsed->stop_ids);
    return true;
}

static bool read_resumed(request *parsed, const field *entry, json_t *value, openai_error *error) {
    if (!read_token_ids(value, entry->name, &parsed->resumed_ids, error)) return false;
    parsed->options.resume_token_ids = ids_in(&parsed->resumed_ids);
    parsed->options.resume_token_count = id_count(&parsed->resumed_ids);
    return true;
}

static bool read_biases(request *parsed, const field *entry, json_t *value, openai_error *error) {
    const char *expected = "an object that maps token ids to numbers from -100 to 100";
    if (!json_is_object(value)) return refuse(error, entry->name, expected);
    const char *key;
    json_t *amount;
    json_object_foreach(value, key, amount) {
        char *end;
        long long token = strtoll(key, &end, 10);
        if (!isdigit((unsigned char)key[0]) || *end || token > INT32_MAX ||
            !is_between(amount, -LARGEST_BIAS, LARGEST_BIAS)) {
            return refuse(error, entry->name, expected);
        }
        keel_logit_bias bias = {(int32_t)token, (float)json_number_value(amount)};
        buffer_append(&parsed->biases, &bias, sizeof bias);
    }
    parsed->options.logit_bias = (const keel_logit_bias *)parsed->biases.data;
    parsed->options.logit_bias_count = json_object_size(value);
    return !parsed->biases.failed || fail_for_memory(error);
}

static bool read_salt(request *parsed, const field *entry, json_t *value, openai_error *error) {
    size_t length = json_string_length(value);
    if (!is_plain_string(value) || !length || length > LONGEST_SALT) {
        return refuse(error, entry->name, "a string of 1 to 1024 bytes with no NUL");
    }
    buffer_text(&parsed->cache_salt, json_string_value(value));
    parsed->options.cache_salt = parsed->cache_salt.data;
    return !parsed->cache_salt.failed || fail_for_memory(error);
}

static bool read_stream_options(request *parsed, const field *entry, json_t *value,
                                openai_error *error) {
    const json_t *at_end = given_field(value, "include_usage");
    const json_t *always = given_field(value, "continuous_usage_stats");
    if (!json_is_object(value) || (at_end && !json_is_boolean(at_end)) ||
        (always && !json_is_boolean(always))) {
        return refuse(error, entry->name, "an object such as {\"include_usage\": true}");
    }
    parsed->include_usage = json_is_true(at_end);
    parsed->continuous_usage_stats = json_is_true(at_end) && json_is_true(always);
    return true;
}

static bool read_budget(request *parsed, const field *entry, json_t *value, openai_error *error) {
    return is_between(value, -1, -1) || read_count(parsed, entry, value, error);
}

static bool read_encoding(request *parsed, const field *entry, json_t *value, openai_error *error) {
    parsed->base64 = is_word(value, "base64");
    return parsed->base64 || is_word(value, "float") ||
           refuse(error, entry->name, "float or base64");
}

/* ---- The tables ---- */

#define AT(member) offsetof(request, member)

/* A name close to one from here on has always been ignored, and clients may rely on that. */
static const char FIRST_UNCORRECTED[] = "tools";

/* Fields are read in this order, so max_completion_tokens overrides max_tokens. */
static const field fields[] = {
    {"model", ALL, read_name, 0, 0, 0},
    {"prompt", COMPLETIONS, NULL, 0, 0, 0},
    {"messages", CHAT, NULL, 0, 0, 0},
    {"chat_template_kwargs", CHAT, NULL, 0, 0, 0},
    {"seed", BOTH, NULL, 0, 0, 0},
    {"max_tokens", BOTH, read_count, AT(options.max_tokens), 0, FLT_MAX},
    {"max_completion_tokens", BOTH, read_count, AT(options.max_tokens), 0, FLT_MAX},
    {"n", BOTH, read_count, AT(options.n), 1, OPENAI_MAX_N},
    {"temperature", BOTH, read_number, AT(options.temperature), 0, FLT_MAX},
    {"top_k", BOTH, read_count, AT(options.top_k), -1, FLT_MAX},
    {"top_p", BOTH, read_number, AT(options.top_p), 0, 1},
    {"min_p", BOTH, read_number, AT(options.min_p), 0, 1},
    {"repetition_penalty", BOTH, read_number, AT(options.repetition_penalty), 0, FLT_MAX},
    {"presence_penalty", BOTH, read_number, AT(options.presence_penalty), -2, 2},
    {"frequency_penalty", BOTH, read_number, AT(options.frequency_penalty), -2, 2},
    {"logit_bias", BOTH, read_biases, 0, 0, 0},
    {"stop", BOTH, read_stop, 0, 0, 0},
    {"stop_token_ids", BOTH, read_stop_ids, 0, 0, 0},
    {"ignore_eos", BOTH, read_switch, AT(options.ignore_eos), 0, 0},
    {"skip_special_tokens", BOTH, read_opposite, AT(options.keep_special_tokens), 0, 0},
    {"logprobs", COMPLETIONS, read_logprobs, AT(options.top_logprobs), 0, KEEL_MAX_TOP_LOGPROBS},
    {"logprobs", CHAT, read_switch, AT(options.logprobs), 0, 0},
    {"top_logprobs", CHAT, read_count, AT(options.top_logprobs), 0, KEEL_MAX_TOP_LOGPROBS},
    {"echo", COMPLETIONS, read_switch, AT(echo), 0, 0},
    {"return_token_ids", BOTH, read_switch, AT(return_token_ids), 0, 0},
    {"return_tokens_as_token_ids", BOTH, read_switch, AT(return_tokens_as_token_ids), 0, 0},
    {"return_logits_hash", BOTH, read_switch, AT(options.logits_hash), 0, 0},
    {"cache_salt", ALL, read_salt, 0, 0, 0},
    {"stream", BOTH, read_switch, AT(stream), 0, 0},
    {"stream_options", BOTH, read_stream_options, 0, 0, 0},
    {"add_special_tokens", ALL, read_switch, AT(add_special_tokens), 0, 0},
    {"add_generation_prompt", CHAT, read_switch, AT(add_generation_prompt), 0, 0},
    {"continue_final_message", CHAT, read_switch, AT(continue_final_message), 0, 0},
    {"parse_control_tokens", CHAT, read_switch, AT(parse_control_tokens), 0, 0},
    {"hoist_system_messages", CHAT, read_switch, AT(hoist_system_messages), 0, 0},
    {"tools", CHAT, NULL, 0, 0, 0},
    {"tool_choice", CHAT, NULL, 0, 0, 0},
    {"parallel_tool_calls", CHAT, read_opposite, AT(single_call), 0, 0},
    {"enable_thinking", CHAT, NULL, 0, 0, 0},
    {"reasoning_effort", CHAT, NULL, 0, 0, 0},
    {"thinking_token_budget", CHAT, read_budget, AT(thinking_budget), -1, FLT_MAX},
    {"separate_reasoning", CHAT, read_opposite, AT(keep_reasoning_in_content), 0, 0},
    {"response_format", BOTH, NULL, 0, 0, 0},
    {"structured_outputs", BOTH, NULL, 0, 0, 0},
    {"guided_json", BOTH, NULL, 0, 0, 0},
    {"guided_regex", BOTH, NULL, 0, 0, 0},
    {"guided_choice", BOTH, NULL, 0, 0, 0},
    {"choice_index", BOTH, read_count, AT(choice_index), 0, OPENAI_MAX_CHOICES - 1},
    {"resume_token_ids", BOTH, read_resumed, 0, 0, 0},
    {"input", EMBEDDINGS, NULL, 0, 0, 0},
    {"dimensions", EMBEDDINGS, read_count, AT(options.embedding_size), 1, FLT_MAX},
    {"encoding_format", EMBEDDINGS, read_encoding, 0, 0, 0},
    {0},
};

/* Options of OpenAI, vLLM, SGLang and llama.cpp that would change a result. Each is refused unless
 * it is false, empty or, as a JSON array lists them, one of the values that do nothing. Where there
 * is no array, false and {} ask for something too, and only null passes. A route that has the field
 * among its own is not asked. */
static const struct unsupported_field {
    const char *name, *harmless;
} unsupported_fields[] = {
    /* clang-format off */
    {"tools", "[]"}, {"tool_choice", "[\"none\", \"auto\"]"}, {"functions", "[]"},
    {"function_call", "[\"none\", \"auto\"]"},
    {"suffix", "[]"}, {"modalities", "[[\"text\"]]"}, {"audio", "[]"}, {"moderation", "[]"},
    {"reasoning_effort", "[]"}, {"verbosity", "[\"medium\"]"}, {"web_search_options", NULL},
    {"guided_grammar", "[]"}, {"structural_tag", "[]"},
    {"use_beam_search", "[]"}, {"length_penalty", "[1]"}, {"min_tokens", "[0]"},
    {"include_stop_str_in_output", "[]"}, {"truncate_prompt_tokens", "[]"},
    {"allowed_token_ids", "[]"}, {"bad_words", "[]"}, {"logits_processors", "[]"},
    {"prompt_logprobs", "[]"}, {"logprob_token_ids", "[]"}, {"prompt_embeds", "[]"},
    {"chat_template", "[]"}, {"documents", "[]"}, {"thinking_token_budget", "[-1]"},
    {"repetition_detection", "[]"}, {"watermarking", "[]"}, {"vllm_xargs", "[]"},
    {"regex", "[]"}, {"ebnf", "[]"}, {"lora_path", "[]"}, {"no_stop_trim", "[]"},
    {"max_new_tokens", "[]"}, {"grammar", "[]"}, {"json_schema", NULL}, {"lora", "[]"},
    {"n_predict", "[-1]"}, {"n_probs", "[0]"}, {"repeat_penalty", "[1]"}, {"typical_p", "[1]"},
    {"tfs_z", "[1]"}, {"top_a", "[0]"}, {"top_n_sigma", "[-1, 0]"}, {"mirostat", "[0]"},
    {"dynatemp_range", "[0]"}, {"dry_multiplier", "[0]"}, {"xtc_probability", "[0]"},
    {"samplers", "[]"}, {"n_cmpl", "[1]"}, {"n_indent", "[0]"}, {"t_max_predict_ms", "[-1, 0]"},
    {"stop_regex", "[]"}, {"min_new_tokens", "[0]"}, {"custom_logit_processor", "[]"},
    {"extra_body", "[]"}, {"sampling_params", "[]"}, {"enable_thinking", NULL}, {0},
    /* clang-format on */
};

/* ---- Fields that are not ours ---- */

static bool is_listed(const json_t *value, const json_t *list) {
    bool listed = false;
    for (size_t i = 0; i < json_array_size(list) && !listed; i++) {
        const json_t *element = json_array_get(list, i);
        double number = json_number_value(element);
        listed = json_is_number(element) ? is_between(value, number, number)
                                         : json_equal(element, value);
    }
    return listed;
}

static bool is_field_of(openai_route route, const char *name) {
    for (const field *entry = fields; entry->name; entry++) {
        if (strcmp(entry->name, name) == 0 && entry->routes & (1U << route)) return true;
    }
    return false;
}

/* Says where an option belongs, if Keel has it in another place. */
static const char *advice_on(const char *name) {
    if (is_field_of(OPENAI_CHAT, name)) return " here; it works only in chat completions";
    bool wraps = strcmp(name, "extra_body") == 0 || strcmp(name, "sampling_params") == 0;
    return wraps ? "; put its fields at the top of the request" : "";
}

static bool check_does_nothing(const struct unsupported_field *entry, const json_t *value,
                               openai_error *error) {
    if (entry->harmless ? is_empty_value(value) : json_is_null(value)) return true;
    const char *harmless = entry->harmless ? entry->harmless : "[]";
    json_t *list = kl_json_parse(harmless, strlen(harmless), 0, NULL);
    if (!list) return fail_for_memory(error);
    const bool listed = is_listed(value, list);
    json_decref(list);
    return listed || openai_fail(error, OPENAI_UNSUPPORTED_PARAMETER, entry->name,
                                 "%s is not supported%s", entry->name, advice_on(entry->name));
}

/* Clients send many fields that mean nothing to a model, so an unknown one passes, as in vLLM,
 * unless it belongs to the other route or is a slip of the finger away from one of ours. */
static bool check_name(openai_route route, const char *name, const json_t *value,
                       openai_error *error) {
    if (is_field_of(route, name)) return true;
    for (const struct unsupported_field *entry = unsupported_fields; entry->name; entry++) {
        if (strcmp(entry->name, name) == 0) return check_does_nothing(entry, value, error);
    }
    if (is_empty_value(value) || route == OPENAI_EMBEDDINGS) return true;
    suggestion search = {.typed = name};
    for (const field *entry = fields; strcmp(entry->name, FIRST_UNCORRECTED) != 0; entry++)
        suggestion_consider(&search, entry->name);
    if (!search.best) return true;
    if (strcmp(search.best, name) == 0) {
        return openai_fail(error, OPENAI_UNSUPPORTED_PARAMETER, name, "%s works only in %s", name,
                           route == OPENAI_CHAT ? "completions" : "chat completions");
    }
    size_t length = strlen(search.best);
    if (length < SHORTEST_CORRECTED_NAME || search.distance > 1 + length / 10) return true;
    return openai_fail(error, OPENAI_UNSUPPORTED_PARAMETER, name,
                       "%s is not a field; did you mean %s?", name, search.best);
}

bool read_fields(request *parsed, json_t *body, openai_error *error) {
    if (json_object_size(body) > MOST_FIELDS) {
        return openai_fail(error, OPENAI_TOO_LARGE, NULL, "the request has more than %d fields",
                           MOST_FIELDS);
    }
    const char *name;
    json_t *value;
    json_object_foreach(body, name, value) {
        if (!check_name(parsed->route, name, value, error)) return false;
    }
    for (const field *entry = fields; entry->name; entry++) {
        if (!entry->read || !(entry->routes & (1U << parsed->route))) continue;
        value = given_field(body, entry->name);
        if (value && !entry->read(parsed, entry, value, error)) return false;
    }
    return true;
}
