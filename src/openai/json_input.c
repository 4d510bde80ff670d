/* Parses bodies. A first pass enforces our limits and rewrites the two kinds of valid JSON that
 * real clients send and Jansson's values cannot hold. */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "openai/request.h"
#include "json/json.h"

enum { ESCAPE_LENGTH = 6, HIGH_SURROGATE = 0xd800, LOW_SURROGATE = 0xdc00, SURROGATE_BITS = 0x3ff };

typedef struct scanner {
    const char *at, *end;
    const char *copied; /* the text before this is in `rewritten` */
    buffer rewritten;
} scanner;

/* Puts `text` in place of the next `length` bytes. */
static void replace(scanner *scan, size_t length, const char *text) {
    buffer_append(&scan->rewritten, scan->copied, (size_t)(scan->at - scan->copied));
    buffer_text(&scan->rewritten, text);
    scan->at += length;
    scan->copied = scan->at;
}

/* Whether a \u escape of this half of a surrogate pair stands at `at`. */
static bool is_surrogate(const char *at, const char *end, long half) {
    if (end - at < ESCAPE_LENGTH || at[0] != '\\' || at[1] != 'u') return false;
    char digits[] = {at[2], at[3], at[4], at[5], '\0'};
    return (strtol(digits, NULL, 16) & ~SURROGATE_BITS) == half;
}

/* Moves past the string whose opening quote is next. */
static void scan_string(scanner *scan) {
    for (scan->at++; scan->at < scan->end && *scan->at != '"';) {
        bool high = is_surrogate(scan->at, scan->end, HIGH_SURROGATE);
        if (high && is_surrogate(scan->at + ESCAPE_LENGTH, scan->end, LOW_SURROGATE)) {
            scan->at += 2 * ESCAPE_LENGTH;
        } else if (high || is_surrogate(scan->at, scan->end, LOW_SURROGATE)) {
            replace(scan, ESCAPE_LENGTH, "\\ufffd");
        } else {
            scan->at += *scan->at == '\\' && scan->end - scan->at > 1 ? 2 : 1;
        }
    }
    if (scan->at < scan->end) scan->at++;
}

static bool is_of_number(char byte) {
    return byte && strchr("0123456789+-.eE", byte);
}

/* Moves past a seed, and quotes it if it is an integer beyond Jansson's. */
static void scan_seed(scanner *scan) {
    static const char largest[] = "9223372036854775807";
    const size_t most_digits = sizeof largest - 1;
    size_t length = 0, digits = 0;
    for (; scan->at + length < scan->end && is_of_number(scan->at[length]); length++)
        digits += isdigit((unsigned char)scan->at[length]) != 0;
    const bool wide =
        digits > most_digits || (digits == most_digits && memcmp(scan->at, largest, digits) > 0);
    const bool quoted = wide && digits == length;
    if (quoted) replace(scan, 0, "\"");
    scan->at += length;
    if (quoted) replace(scan, 0, "\"");
}

static bool scan_body(scanner *scan, openai_error *error) {
    static const char seed[] = "\"seed\"";
    long depth = 0, values = 0;
    bool said_seed = false, in_seeds = false; /* the last string; the member's value */
    while (scan->at < scan->end) {
        const char *start = scan->at;
        if (*start == '"') {
            scan_string(scan);
            size_t length = (size_t)(scan->at - start);
            said_seed = length == sizeof seed - 1 && memcmp(start, seed, length) == 0;
            continue;
        }
        if (in_seeds && is_of_number(*start)) {
            scan_seed(scan);
            continue;
        }
        if (*start == ':' || *start == '}') in_seeds = *start == ':' && said_seed;
        bool opens = *start == '[' || *start == '{', closes = *start == ']' || *start == '}';
        depth += opens - closes;
        values += opens || *start == ',';
        if (depth > OPENAI_MAX_NESTING) {
            return openai_fail(error, OPENAI_INVALID_JSON, NULL,
                               "the request is nested more than %d deep", OPENAI_MAX_NESTING);
        }
        if (values > OPENAI_MAX_VALUES) {
            return openai_fail(error, OPENAI_TOO_LARGE, NULL,
                               "the request holds more than %d values", OPENAI_MAX_VALUES);
        }
        scan->at++;
    }
    replace(scan, 0, "");
    return !scan->rewritten.failed || fail_for_memory(error);
}

static json_t *load_object(const buffer *text, openai_error *error) {
    const size_t flags = JSON_ALLOW_NUL | JSON_DECODE_ANY | KL_JSON_WIDE_AS_REAL;
    json_error_t cause;
    json_t *body = kl_json_parse(text->data, text->length, flags, &cause);
    if (json_is_object(body)) return body;
    if (body) {
        openai_fail(error, OPENAI_INVALID_JSON, NULL, "a request must be a JSON object");
    } else if (kl_json_lacked_memory(&cause)) {
        fail_for_memory(error);
    } else if (json_error_code(&cause) == json_error_invalid_utf8) {
        openai_fail(error, OPENAI_INVALID_JSON, NULL, "the text is not UTF-8 at byte %d",
                    cause.position);
    } else {
        openai_fail(error, OPENAI_INVALID_JSON, NULL, "invalid JSON at byte %d: %s", cause.position,
                    cause.text);
    }
    json_decref(body);
    return NULL;
}

const char *skip_byte_order_mark(const char *text, size_t length) {
    static const char mark[] = "\ufeff";
    const size_t size = sizeof mark - 1;
    return length >= size && memcmp(text, mark, size) == 0 ? text + size : text;
}

json_t *openai_parse_json(const char *text, size_t length, openai_error *error) {
    if (length > OPENAI_MAX_BODY_BYTES) {
        fail_for_size(error);
        return NULL;
    }
    const char *start = skip_byte_order_mark(text, length);
    scanner scan = {.at = start, .end = text + length, .copied = start};
    json_t *body = scan_body(&scan, error) ? load_object(&scan.rewritten, error) : NULL;
    buffer_free(&scan.rewritten);
    return body;
}

json_t *given_field(const json_t *object, const char *name) {
    json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
}

bool openai_parse_seed(const char *text, uint64_t *seed) {
    bool negative = text[0] == '-';
    if (!isdigit((unsigned char)text[negative])) return false;
    char *end;
    errno = 0;
    *seed = negative ? (uint64_t)strtoll(text, &end, 10) : strtoull(text, &end, 10);
    return !errno && !*end;
}

bool is_empty_value(const json_t *value) {
    bool sized = json_is_string(value) || json_is_array(value) || json_is_object(value);
    size_t size = json_string_length(value) + json_array_size(value) + json_object_size(value);
    return !value || json_is_null(value) || json_is_false(value) || (sized && !size);
}

bool is_word(const json_t *value, const char *word) {
    return json_string_length(value) == strlen(word) && strcmp(json_string_value(value), word) == 0;
}

void write_json(buffer *out, const json_t *value, size_t flags) {
    char *text = kl_json_print(value ? value : json_null(), flags | JSON_ENCODE_ANY);
    out->failed |= !text;
    if (text) buffer_text(out, text);
    free(text);
}
