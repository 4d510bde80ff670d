#include "cli/probe_reply.h"

#include <string.h>

/* Parts of different characters can share a text, and the first is the likeliest. A NaN comes as
 * null. */
static void add_to_top(probe_record *record, json_t *top, const char *token,
                       const json_t *logprob) {
    if (json_object_get(top, token)) return;
    const bool is_number = json_is_number(logprob);
    probe_record_set(record, top, token,
                     is_number ? json_real(json_number_value(logprob)) : json_null());
}

/* Alternatives are {text: logprob}, or [{"token", "logprob"}]. */
static json_t *read_place(probe_record *record, const char *token, const json_t *logprob,
                          json_t *alternatives) {
    json_t *top = json_object(), *value;
    const char *text;
    add_to_top(record, top, token, logprob);
    json_object_foreach(alternatives, text, value) {
        add_to_top(record, top, text, value);
    }
    for (size_t i = 0; i < json_array_size(alternatives); i++) {
        value = json_array_get(alternatives, i);
        add_to_top(record, top, document_text(value, "token"), json_object_get(value, "logprob"));
    }
    return json_pack("{ss so}", "token", token, "top", top);
}

/* OpenAI, vLLM and SGLang send three lists. llama-server sends one, as for a chat. */
static json_t *read_places(probe_record *record, const json_t *logprobs) {
    const json_t *content = json_object_get(logprobs, "content");
    const json_t *tokens = json_object_get(logprobs, "tokens");
    json_t *places = json_array();
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *entry = json_array_get(content, i);
        json_t *place =
            read_place(record, document_text(entry, "token"), json_object_get(entry, "logprob"),
                       json_object_get(entry, "top_logprobs"));
        record->lacked_memory |= json_array_append_new(places, place) != 0;
    }
    for (size_t i = 0; !json_array_size(content) && i < json_array_size(tokens); i++) {
        const char *token = json_string_value(json_array_get(tokens, i));
        json_t *place = read_place(record, token ? token : "",
                                   json_array_get(json_object_get(logprobs, "token_logprobs"), i),
                                   json_array_get(json_object_get(logprobs, "top_logprobs"), i));
        record->lacked_memory |= json_array_append_new(places, place) != 0;
    }
    return places;
}

static json_t *read_cached_tokens(const json_t *reply) {
    const json_t *details =
        json_object_get(json_object_get(reply, "usage"), "prompt_tokens_details");
    json_t *count = json_object_get(details, "cached_tokens");
    if (!count) count = json_object_get(json_object_get(reply, "timings"), "cache_n");
    return json_is_integer(count) ? json_incref(count) : json_null();
}

/* A token's text is a key, in which Jansson takes no NUL. That becomes U+2400, its picture. */
static void picture_nuls(buffer *body) {
    for (size_t i = 0; i < body->length; i++) {
        if (body->data[i] != '\\') continue;
        char *escape = body->data + ++i;
        if (strncmp(escape, "u0000", strlen("u0000")) != 0) continue;
        escape[1] = '2';
        escape[2] = '4';
    }
}

/* Python writes these words, which JSON lacks. A token that is ruled out is no fault, and gets the
 * number that OpenAI and vLLM give it. */
static const struct {
    const char *word, *json;
} NOT_FINITE[] = {{"NaN", "null"}, {"Infinity", "null"}, {"-Infinity", "-9999"}};

/* Copies a whole string, one of those words, or else a byte. Returns how much it has read. */
static size_t copy_piece(buffer *out, const char *text, size_t length) {
    for (size_t i = 0; i < sizeof NOT_FINITE / sizeof *NOT_FINITE; i++) {
        const size_t size = strlen(NOT_FINITE[i].word);
        if (strncmp(text, NOT_FINITE[i].word, size) != 0) continue;
        buffer_text(out, NOT_FINITE[i].json);
        return size;
    }
    size_t size = 1;
    if (text[0] == '"') {
        while (size < length && text[size] != '"') size += text[size] == '\\' ? 2 : 1;
        size = size < length ? size + 1 : length;
    }
    buffer_append(out, text, size);
    return size;
}

static json_t *parse_reply(buffer *body, probe_record *record) {
    picture_nuls(body);
    buffer strict = {0};
    for (size_t at = 0; at < body->length;)
        at += copy_piece(&strict, body->data + at, body->length - at);
    record->lacked_memory |= strict.failed;
    json_t *reply = json_loadb(strict.data, strict.length, 0, NULL);
    buffer_free(&strict);
    return reply;
}

static json_t *read_string(const json_t *choice, const char *key) {
    json_t *value = json_object_get(choice, key);
    return json_is_string(value) ? json_incref(value) : json_null();
}

const char *probe_read_reply(buffer *body, probe_record *record, json_t *sample) {
    json_t *reply = parse_reply(body, record);
    if (!reply) return "the reply is not valid JSON";
    const json_t *choice = json_array_get(json_object_get(reply, "choices"), 0);
    json_t *places = read_places(record, json_object_get(choice, "logprobs"));
    const json_t *first = json_array_get(places, 0);
    probe_record_set(record, sample, "token", json_string(document_text(first, "token")));
    probe_record_set(record, sample, "text", read_string(choice, "text"));
    probe_record_set(record, sample, "finish_reason", read_string(choice, "finish_reason"));
    probe_record_set(record, sample, "cached_tokens", read_cached_tokens(reply));
    probe_record_set(record, sample, "logprobs", places);
    json_decref(reply);
    return first ? NULL : "the reply has no logprobs, so there is nothing to compare";
}
