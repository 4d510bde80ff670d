/* The cases of an anchor or an oracle, and their JSON. */
#include "verify/anchor.h"

#include <math.h>
#include <stdlib.h>

#include "openai/request.h"
#include "verify/failure.h"

enum { HASH_DIGITS = 16 };

keel_status anchor_add_case(anchor *cases, anchor_case **added, keel_error *error) {
    if (case_count(cases) == ANCHOR_MOST_CASES) {
        return VERIFY_FAIL(error, "there are more than %d cases", ANCHOR_MOST_CASES);
    }
    buffer_append(&cases->cases, &(anchor_case){0}, sizeof **added);
    if (cases->cases.failed) return VERIFY_FAIL_MEMORY(error);
    *added = case_at(cases, case_count(cases) - 1);
    return KEEL_OK;
}

void anchor_free(anchor *cases) {
    for (size_t i = 0; i < case_count(cases); i++) {
        buffer_free(&case_at(cases, i)->prompt);
        buffer_free(&case_at(cases, i)->tokens);
        json_decref(case_at(cases, i)->request);
    }
    buffer_free(&cases->cases);
    json_decref(cases->document);
    json_decref(cases->prompt_files);
    json_decref(cases->by_prompt);
    *cases = (anchor){0};
}

/* ---- Comparing ---- */

static bool same_scores(const scored_token *a, const scored_token *b) {
    bool same = a->logits_hash == b->logits_hash && a->logprob == b->logprob;
    for (int32_t i = 0; i < a->top_count && i < b->top_count; i++) {
        same = same && a->top[i].token == b->top[i].token && a->top[i].logprob == b->top[i].logprob;
    }
    return same;
}

static size_t find_difference(const buffer *a, const buffer *b, bool in_scores) {
    for (size_t position = 0;; position++) {
        const scored_token *x = token_at(a, position), *y = token_at(b, position);
        if (!x && !y) return NOWHERE;
        if (!x || !y || x->token != y->token || (in_scores && !same_scores(x, y))) return position;
    }
}

size_t first_token_difference(const buffer *a, const buffer *b) {
    return find_difference(a, b, false);
}

size_t first_difference(const buffer *a, const buffer *b) {
    return find_difference(a, b, true);
}

bool find_logprob(const scored_token *scores, int32_t token, float *logprob) {
    for (int32_t i = 0; i < scores->top_count; i++) {
        if (scores->top[i].token != token) continue;
        *logprob = scores->top[i].logprob;
        return true;
    }
    *logprob = scores->logprob;
    return scores->top_count && scores->token == token;
}

bool anchor_compare_models(const json_t *a, const json_t *b, const char *const owners[2],
                           buffer *text) {
    static const char *const PARTS[] = {"weights", "config", "tokenizer"};
    bool same = true;
    for (size_t i = 0; i < sizeof PARTS / sizeof *PARTS; i++) {
        const char *first = document_text(a, PARTS[i]), *second = document_text(b, PARTS[i]);
        if (strcmp(first, second) == 0) continue;
        buffer_format(text, "The hash of the %s differs: %s is %.16s, and %s is %.16s.\n", PARTS[i],
                      owners[0], first[0] ? first : "absent", owners[1],
                      second[0] ? second : "absent");
        same = false;
    }
    return same;
}

typedef struct profile_words {
    char text[96];
} profile_words;

static profile_words describe_profile(const json_t *object) {
    profile_words words;
    snprintf(words.text, sizeof words.text, "%.32s v%lld%s", document_text(object, "numerics"),
             document_integer(object, "numerics_version"),
             json_is_true(json_object_get(object, "dequantized")) ? " on expanded weights" : "");
    return words;
}

bool anchor_compare_profiles(const json_t *a, const json_t *b, const char *const owners[2],
                             buffer *text) {
    const profile_words first = describe_profile(a), second = describe_profile(b);
    if (strcmp(first.text, second.text) == 0) return true;
    buffer_format(text, "The profile differs: %s is %s, and %s is %s.\n", owners[0], first.text,
                  owners[1], second.text);
    return false;
}

bool same_bytes(const buffer *a, const buffer *b) {
    return a->length == b->length && (!a->length || memcmp(a->data, b->data, a->length) == 0);
}

/* ---- Reading ---- */

static keel_status read_id_list(const json_t *object, const char *key, buffer *ids,
                                keel_error *error) {
    const json_t *list = json_object_get(object, key);
    if (!json_array_size(list)) {
        return VERIFY_FAIL(error, "\"%s\" must be a list of at least one token id", key);
    }
    openai_error cause;
    return read_token_ids(list, key, ids, &cause) ? KEEL_OK
                                                  : VERIFY_FAIL(error, "%s", cause.message);
}

keel_status anchor_read_ids(const json_t *object, anchor_case *read, keel_error *error) {
    VERIFY_TRY(read_id_list(object, "prompt", &read->prompt, error));
    buffer ids = {0};
    const keel_status status = read_id_list(object, "token_ids", &ids, error);
    for (size_t i = 0; i < id_count(&ids); i++) {
        buffer_append(&read->tokens, &(scored_token){.token = ids_in(&ids)[i]},
                      sizeof(scored_token));
    }
    buffer_free(&ids);
    return read->tokens.failed ? VERIFY_FAIL_MEMORY(error) : status;
}

static bool read_logprob(const json_t *value, float *logprob) {
    *logprob = (float)json_number_value(value);
    return json_is_number(value) && isfinite(*logprob);
}

static bool read_hash(const json_t *value, uint64_t *hash) {
    const char *text = json_string_value(value);
    if (!text || strspn(text, "0123456789abcdef") != HASH_DIGITS || text[HASH_DIGITS]) return false;
    *hash = strtoull(text, NULL, 16);
    return true;
}

static bool read_top(const json_t *pairs, scored_token *scores) {
    const size_t count = json_array_size(pairs);
    bool valid = count && count <= KEEL_MAX_TOP_LOGPROBS;
    for (size_t i = 0; valid && i < count; i++) {
        const json_t *pair = json_array_get(pairs, i);
        keel_token_logprob *entry = &scores->top[scores->top_count++];
        entry->token = (int32_t)json_integer_value(json_array_get(pair, 0));
        valid = json_is_integer(json_array_get(pair, 0)) &&
                read_logprob(json_array_get(pair, 1), &entry->logprob);
    }
    return valid;
}

static keel_status read_scores(const json_t *object, bool has_hashes, buffer *tokens,
                               keel_error *error) {
    const json_t *logprobs = json_object_get(object, "logprobs");
    const json_t *tops = json_object_get(object, "top_logprobs");
    const json_t *hashes = json_object_get(object, "logits_hashes");
    if (json_array_size(logprobs) != token_count(tokens)) {
        return VERIFY_FAIL(error, "it has %zu tokens and %zu logprobs", token_count(tokens),
                           json_array_size(logprobs));
    }
    for (size_t i = 0; i < token_count(tokens); i++) {
        scored_token *scores = (scored_token *)tokens->data + i;
        if (!read_logprob(json_array_get(logprobs, i), &scores->logprob) ||
            !read_top(json_array_get(tops, i), scores) ||
            (has_hashes && !read_hash(json_array_get(hashes, i), &scores->logits_hash))) {
            return VERIFY_FAIL(error, "position %zu lacks finite logprobs%s", i,
                               has_hashes ? " or its hash" : "");
        }
    }
    return KEEL_OK;
}

static keel_status read_case(const json_t *object, bool is_anchor, anchor *cases,
                             keel_error *error) {
    anchor_case *read;
    VERIFY_TRY(anchor_add_case(cases, &read, error));
    VERIFY_TRY(anchor_read_ids(object, read, error));
    VERIFY_TRY(read_scores(object, is_anchor, &read->tokens, error));
    if (!is_anchor) return KEEL_OK;
    const json_int_t choice = document_integer(object, "choice");
    read->choice = (int32_t)choice;
    read->request = json_incref(json_object_get(object, "request"));
    if (json_is_object(read->request) && choice >= 0 && choice < OPENAI_MAX_N) return KEEL_OK;
    return VERIFY_FAIL(error, "it lacks its request or its choice");
}

keel_status anchor_read_document(const char *path, document_format format, anchor *read,
                                 keel_error *error) {
    *read = (anchor){.repeats = 1};
    snprintf(read->path, sizeof read->path, "%s", path);
    VERIFY_TRY(document_read(path, format, &read->document, error));
    const bool is_anchor = strcmp(format.name, ANCHOR_FORMAT.name) == 0;
    const json_t *cases = json_object_get(read->document, "cases");
    if (!json_array_size(cases)) return VERIFY_FAIL(error, "%s has no cases", path);
    if (!document_text(json_object_get(read->document, "model"), "weights")[0]) {
        return VERIFY_FAIL(error, "%s lacks the hashes of its model", path);
    }
    for (size_t i = 0; i < json_array_size(cases); i++) {
        if (read_case(json_array_get(cases, i), is_anchor, read, error) != KEEL_OK) {
            return VERIFY_FAIL(error, "%s: case %zu: %s", path, i, error->message);
        }
    }
    return KEEL_OK;
}

/* ---- Writing ---- */

json_t *position_json(size_t position) {
    return position == NOWHERE ? json_null() : json_integer((json_int_t)position);
}

json_t *token_json(const scored_token *scored) {
    return scored ? json_integer(scored->token) : json_null();
}

static bool append_to(json_t *object, const char *key, json_t *value) {
    return json_array_append_new(json_object_get(object, key), value) == 0;
}

static bool add_position(json_t *object, const scored_token *scores) {
    json_t *top = json_array();
    bool whole = append_to(object, "top_logprobs", top);
    for (int32_t i = 0; whole && i < scores->top_count; i++) {
        json_t *pair =
            json_pack("[io]", scores->top[i].token, document_float(scores->top[i].logprob));
        whole = json_array_append_new(top, pair) == 0;
    }
    return whole && append_to(object, "token_ids", token_json(scores)) &&
           append_to(object, "logits_hashes", document_hash(scores->logits_hash)) &&
           append_to(object, "logprobs", document_float(scores->logprob));
}

static bool add_case(json_t *document, const anchor_case *one) {
    json_t *object =
        json_pack("{sO si so s[] s[] s[] s[]}", "request", one->request, "choice", one->choice,
                  "prompt", document_ids(ids_in(&one->prompt), id_count(&one->prompt)), "token_ids",
                  "logits_hashes", "logprobs", "top_logprobs");
    bool whole = append_to(document, "cases", object);
    for (size_t i = 0; whole && i < token_count(&one->tokens); i++) {
        whole = add_position(object, token_at(&one->tokens, i));
    }
    return whole;
}

keel_status anchor_write(const anchor *cases, const char *path, output_mode mode,
                         keel_error *error) {
    bool whole = json_object_set_new(cases->document, "cases", json_array()) == 0;
    for (size_t i = 0; whole && i < case_count(cases); i++) {
        whole = add_case(cases->document, case_at(cases, i));
    }
    return document_write(path, mode, whole ? cases->document : NULL, error);
}
