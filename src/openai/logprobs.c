/* The `logprobs` of a choice, in the shape of each route. */
#include <math.h>
#include <string.h>

#include "openai/reply.h"

static const char ID_PREFIX[] = "token_id:";

typedef struct token_bytes {
    const char *data; /* NULL if the token has none */
    size_t length;
} token_bytes;

/* A prompt's scores and a choice's, read as one list. */
typedef struct score_list {
    const scored_token *echoed, *generated;
    size_t echoed_count, count;
} score_list;

static const scored_token *score_at(const score_list *list, size_t index) {
    return index < list->echoed_count ? &list->echoed[index]
                                      : &list->generated[index - list->echoed_count];
}

/* ---- The names of tokens ---- */

static token_bytes bytes_of(const request *parsed, int32_t token) {
    token_bytes bytes = {0};
    if (parsed->tokenizer) {
        bytes.data = keel_tokenizer_token_bytes(parsed->tokenizer, token, &bytes.length);
    }
    return bytes;
}

static bool starts_with(token_bytes bytes, const char *prefix) {
    return bytes.length >= strlen(prefix) && memcmp(bytes.data, prefix, strlen(prefix)) == 0;
}

static bool is_utf8(token_bytes bytes) {
    int32_t character = 0;
    for (size_t at = 0; at < bytes.length && character >= 0;) {
        at += read_character(bytes.data + at, bytes.length - at, &character);
    }
    return character >= 0;
}

/* Names a token by its text, by its bytes if they are not whole characters, or else by its id.
 * Text that looks like one of the other two forms could pass for another token, so it is avoided.
 */
static void write_name(buffer *out, const request *parsed, int32_t token, bool by_id) {
    token_bytes bytes = bytes_of(parsed, token);
    if (by_id || parsed->return_tokens_as_token_ids || !bytes.data ||
        starts_with(bytes, ID_PREFIX) || starts_with(bytes, "bytes:\\x")) {
        buffer_format(out, "\"%s%d\"", ID_PREFIX, token);
    } else if (is_utf8(bytes)) {
        buffer_string(out, bytes.data, bytes.length);
    } else {
        buffer_text(out, "\"bytes:");
        for (size_t i = 0; i < bytes.length; i++) {
            buffer_format(out, "\\\\x%02x", (unsigned char)bytes.data[i]);
        }
        buffer_text(out, "\"");
    }
}

static bool have_same_bytes(const request *parsed, int32_t one, int32_t other) {
    token_bytes a = bytes_of(parsed, one), b = bytes_of(parsed, other);
    return a.data && b.data && a.length == b.length && memcmp(a.data, b.data, a.length) == 0;
}

/* A vocabulary with byte fallback spells "A" in two ways. The name goes to the chosen token, or
 * else to the likelier one. */
static bool is_name_taken(const request *parsed, const scored_token *score, int32_t rank) {
    int32_t token = score->top[rank].token;
    if (token == score->token) return false;
    bool taken = have_same_bytes(parsed, token, score->token);
    for (int32_t i = 0; i < rank && !taken; i++) {
        taken = have_same_bytes(parsed, token, score->top[i].token);
    }
    return taken;
}

/* ---- Chat ---- */

/* Leaves the object open. */
static void write_chat_entry(buffer *out, const request *parsed, keel_token_logprob entry,
                             bool by_id) {
    buffer_comma(out);
    buffer_text(out, "{\"token\":");
    write_name(out, parsed, entry.token, by_id);
    buffer_key(out, "logprob");
    buffer_float(out, entry.logprob);
    buffer_key(out, "bytes");
    token_bytes bytes = bytes_of(parsed, entry.token);
    if (!bytes.data) {
        buffer_text(out, "null");
        return;
    }
    buffer_text(out, "[");
    for (size_t i = 0; i < bytes.length; i++) {
        buffer_format(out, i ? ",%d" : "%d", (unsigned char)bytes.data[i]);
    }
    buffer_text(out, "]");
}

static void write_chat_logprobs(buffer *out, const request *parsed, const score_list *list) {
    buffer_text(out, "{\"content\":[");
    for (size_t i = 0; i < list->count; i++) {
        const scored_token *score = score_at(list, i);
        write_chat_entry(out, parsed, (keel_token_logprob){score->token, score->logprob}, false);
        buffer_text(out, ",\"top_logprobs\":[");
        for (int32_t rank = 0; rank < score->top_count; rank++) {
            write_chat_entry(out, parsed, score->top[rank], is_name_taken(parsed, score, rank));
            buffer_text(out, "}");
        }
        buffer_text(out, "]}");
    }
    buffer_text(out, "]}");
}

/* ---- Completions ---- */

static void write_pair(buffer *out, const request *parsed, keel_token_logprob entry, bool by_id) {
    buffer_comma(out);
    write_name(out, parsed, entry.token, by_id);
    buffer_text(out, ":");
    buffer_float(out, entry.logprob);
}

/* The likeliest tokens, and the chosen one even if it is not among them. */
static void write_top_object(buffer *out, const request *parsed, const scored_token *score) {
    if (isnan(score->logprob)) {
        buffer_text(out, "null");
        return;
    }
    bool has_chosen = false;
    buffer_text(out, "{");
    for (int32_t rank = 0; rank < score->top_count; rank++) {
        write_pair(out, parsed, score->top[rank], is_name_taken(parsed, score, rank));
        has_chosen |= score->top[rank].token == score->token;
    }
    if (!has_chosen) {
        write_pair(out, parsed, (keel_token_logprob){score->token, score->logprob}, false);
    }
    buffer_text(out, "}");
}

static void write_completion_logprobs(buffer *out, const request *parsed, const score_list *list) {
    buffer_text(out, "{\"tokens\":[");
    for (size_t i = 0; i < list->count; i++) {
        buffer_comma(out);
        write_name(out, parsed, score_at(list, i)->token, false);
    }
    buffer_text(out, "],\"token_logprobs\":[");
    for (size_t i = 0; i < list->count; i++) {
        buffer_comma(out);
        buffer_float(out, score_at(list, i)->logprob);
    }
    buffer_text(out, "],\"top_logprobs\":[");
    for (size_t i = 0; i < list->count; i++) {
        buffer_comma(out);
        write_top_object(out, parsed, score_at(list, i));
    }
    buffer_text(out, "],\"text_offset\":[");
    for (size_t i = 0; i < list->count; i++) {
        buffer_format(out, i ? ",%zu" : "%zu", score_at(list, i)->text_offset);
    }
    buffer_text(out, "]}");
}

void write_logprobs(buffer *out, const request *parsed, const buffer *echoed,
                    const buffer *generated) {
    score_list list = {
        .echoed = (const scored_token *)echoed->data,
        .generated = (const scored_token *)generated->data,
        .echoed_count = echoed->length / sizeof(scored_token),
        .count = (echoed->length + generated->length) / sizeof(scored_token),
    };
    if (!parsed->options.logprobs) {
        buffer_text(out, "null");
    } else if (parsed->route == OPENAI_CHAT) {
        write_chat_logprobs(out, parsed, &list);
    } else {
        write_completion_logprobs(out, parsed, &list);
    }
}
