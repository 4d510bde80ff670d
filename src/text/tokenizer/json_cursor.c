#include "text/tokenizer/json_cursor.h"

#include "text/utf8.h"
#include "json/json.h"

static bool fail(kl_json_cursor *cursor) {
    cursor->failed = true;
    cursor->at = cursor->end;
    return false;
}

char kl_json_peek(kl_json_cursor *cursor) {
    for (; cursor->at < cursor->end; cursor->at++) {
        const char next = *cursor->at;
        if (next != ' ' && next != '\n' && next != '\r' && next != '\t') return next;
    }
    return '\0';
}

static bool step_over(kl_json_cursor *cursor, char mark) {
    if (kl_json_peek(cursor) != mark) return false;
    cursor->at++;
    return true;
}

bool kl_json_expect(kl_json_cursor *cursor, char mark) {
    return step_over(cursor, mark) || fail(cursor);
}

static bool next_item(kl_json_cursor *cursor, size_t index, char open, char close) {
    if (index == 0) return kl_json_expect(cursor, open) && !step_over(cursor, close);
    return !step_over(cursor, close) && kl_json_expect(cursor, ',');
}

bool kl_json_next_element(kl_json_cursor *cursor, size_t index) {
    return next_item(cursor, index, '[', ']');
}

bool kl_json_next_member(kl_json_cursor *cursor, size_t index, kl_buffer *key) {
    key->length = 0;
    return next_item(cursor, index, '{', '}') && kl_json_read_string(cursor, key) &&
           kl_json_expect(cursor, ':');
}

json_t *kl_json_read_value(kl_json_cursor *cursor) {
    json_error_t outcome;
    json_t *value =
        kl_json_parse(cursor->at, (size_t)(cursor->end - cursor->at),
                      JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, &outcome);
    if (value) {
        cursor->at += outcome.position;
    } else {
        cursor->lacked_memory |= kl_json_lacked_memory(&outcome);
        fail(cursor);
    }
    return value;
}

bool kl_json_read_string(kl_json_cursor *cursor, kl_buffer *out) {
    if (kl_json_peek(cursor) != '"') return fail(cursor);
    const char *text = cursor->at + 1, *stop = text;
    while (stop < cursor->end && *stop != '"' && *stop != '\\' && (unsigned char)*stop >= ' ')
        stop++;
    const size_t length = (size_t)(stop - text);
    if (stop < cursor->end && *stop == '"' && kl_utf8_valid_length(text, length) == length) {
        cursor->at = stop + 1;
        return kl_buffer_append(out, text, length) || fail(cursor);
    }
    json_t *value = kl_json_read_value(cursor);
    const bool read =
        value && kl_buffer_append(out, json_string_value(value), json_string_length(value));
    json_decref(value);
    return read || fail(cursor);
}

int64_t kl_json_read_integer(kl_json_cursor *cursor) {
    const char first = kl_json_peek(cursor);
    const char *stop = cursor->at;
    int64_t integer = 0;
    while (stop < cursor->end && *stop >= '0' && *stop <= '9' && integer < INT32_MAX)
        integer = 10 * integer + (*stop++ - '0');
    if (first >= '1' && first <= '9' && stop < cursor->end && *stop == ',') {
        cursor->at = stop;
        return integer;
    }
    json_t *value = kl_json_read_value(cursor);
    integer = json_is_integer(value) ? json_integer_value(value) : -1;
    json_decref(value);
    return integer;
}

kl_json_cursor kl_json_set_aside(kl_json_cursor *cursor) {
    const char *start = cursor->at;
    size_t depth = 0;
    bool in_string = false;
    for (const char *at = start; at < cursor->end; at++) {
        if (*at == '"') {
            in_string = !in_string;
        } else if (in_string) {
            at += *at == '\\' && at + 1 < cursor->end;
        } else if (*at == '[' || *at == '{') {
            depth++;
        } else if ((*at == ']' || *at == '}') && --depth == 0) {
            cursor->at = at + 1;
            return (kl_json_cursor){.at = start, .end = cursor->at};
        }
    }
    fail(cursor);
    return *cursor;
}
