#include "json/json.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { MOST_DEPTH = 2048, ESCAPE_LENGTH = 6, HIGH_SURROGATE = 0xd800, LOW_SURROGATE = 0xdc00 };

typedef struct reader {
    const char *start, *at, *end;
    size_t flags;
    json_error_t *error;
} reader;

/* ---- Failing ---- */

__attribute__((format(printf, 3, 4))) static void *fail(const reader *in, enum json_error_code code,
                                                        const char *format, ...) {
    json_error_t *error = in->error;
    *error = (json_error_t){.line = 1, .column = 1, .position = (int)(in->at - in->start)};
    for (const char *at = in->start; at < in->at; at++) {
        error->line += *at == '\n';
        error->column = *at == '\n' ? 1 : error->column + ((*at & 0xc0) != 0x80);
    }
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->text, JSON_ERROR_TEXT_LENGTH - 1, format, arguments);
    va_end(arguments);
    error->text[JSON_ERROR_TEXT_LENGTH - 1] = (char)code; /* where json_error_code looks */
    return NULL;
}

/* Gives `made`, which is NULL if memory has run out. */
static void *checked(const reader *in, void *made) {
    return made ? made : fail(in, json_error_out_of_memory, "out of memory");
}

/* The size of the next character; 0 if the bytes are not one. */
static size_t character_size(const reader *in) {
    int32_t character;
    const ssize_t size = utf8proc_iterate((const uint8_t *)in->at, in->end - in->at, &character);
    return size > 0 ? (size_t)size : 0;
}

static void *expected(const reader *in, const char *what) {
    if (in->at == in->end)
        return fail(in, json_error_premature_end_of_input, "expected %s, but the text ends", what);
    const unsigned char byte = (unsigned char)*in->at;
    if (!character_size(in))
        return fail(in, json_error_invalid_utf8, "the byte 0x%02x is not UTF-8", byte);
    if (byte < ' ' || byte > '~')
        return fail(in, json_error_invalid_syntax, "expected %s, not the byte 0x%02x", what, byte);
    return fail(in, json_error_invalid_syntax, "expected %s, not '%c'", what, byte);
}

/* ---- Tokens ---- */

static bool take(reader *in, const char *word) {
    const size_t length = strlen(word);
    if ((size_t)(in->end - in->at) < length || memcmp(in->at, word, length) != 0) return false;
    in->at += length;
    return true;
}

static size_t skip(reader *in, const char *bytes) {
    const char *start = in->at;
    while (in->at < in->end && *in->at && strchr(bytes, *in->at)) in->at++;
    return (size_t)(in->at - start);
}

static void skip_space(reader *in) {
    skip(in, " \n\r\t");
}

static bool take_mark(reader *in, const char *mark) {
    skip_space(in);
    return take(in, mark);
}

static bool skip_digits(reader *in) {
    return skip(in, "0123456789") || expected(in, "a digit");
}

/* `digits` is a valid number. */
static json_t *convert_number(const reader *in, const char *digits) {
    if (!strpbrk(digits, ".eE") && !(in->flags & JSON_DECODE_INT_AS_REAL)) {
        errno = 0;
        const json_int_t integer = strtoll(digits, NULL, 10);
        if (!errno) return checked(in, json_integer(integer));
        if (!(in->flags & KL_JSON_WIDE_AS_REAL))
            return fail(in, json_error_numeric_overflow, "an integer is too large");
    }
    const locale_t plain = checked(in, newlocale(LC_ALL_MASK, "C", (locale_t)0));
    if (!plain) return NULL;
    const double real = strtod_l(digits, NULL, plain);
    freelocale(plain);
    if (isinf(real)) return fail(in, json_error_numeric_overflow, "a number is too large");
    return checked(in, json_real(real));
}

static json_t *read_number(reader *in) {
    const char *start = in->at;
    take(in, "-");
    const char *whole = in->at;
    if (!skip_digits(in)) return NULL;
    if (*whole == '0' && in->at - whole > 1)
        return fail(in, json_error_invalid_syntax, "a number starts with a needless 0");
    if (take(in, ".") && !skip_digits(in)) return NULL;
    if (take(in, "e") || take(in, "E")) {
        if (!take(in, "-")) take(in, "+");
        if (!skip_digits(in)) return NULL;
    }
    char *digits = checked(in, strndup(start, (size_t)(in->at - start)));
    json_t *number = digits ? convert_number(in, digits) : NULL;
    free(digits);
    return number;
}

/* The number in the next \u escape, or -1. */
static int32_t take_code_unit(reader *in) {
    if (in->end - in->at < ESCAPE_LENGTH || !take(in, "\\u")) return -1;
    const char digits[] = {in->at[0], in->at[1], in->at[2], in->at[3], '\0'};
    if (strspn(digits, "0123456789abcdefABCDEF") < sizeof digits - 1) return -1;
    in->at += sizeof digits - 1;
    return (int32_t)strtol(digits, NULL, 16);
}

/* The character of the next escape, or -1. */
static int32_t take_escape(reader *in) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = in->end - in->at > 1 && in->at[1] ? strchr(letters, in->at[1]) : NULL;
    if (letter) {
        in->at += 2;
        return meanings[letter - letters];
    }
    const int32_t unit = take_code_unit(in);
    if ((unit & ~0x7ff) != HIGH_SURROGATE) return unit;
    const int32_t low = unit < LOW_SURROGATE ? take_code_unit(in) : -1;
    if ((low & ~0x3ff) != LOW_SURROGATE) return -1;
    return 0x10000 + ((unit - HIGH_SURROGATE) << 10) + (low - LOW_SURROGATE);
}

/* Checks a string and moves to its closing quote. */
static bool skip_string(reader *in) {
    while (in->at == in->end || *in->at != '"') {
        const unsigned char byte = in->at < in->end ? (unsigned char)*in->at : 0;
        if (byte == '\\') {
            const int32_t character = take_escape(in);
            if (character < 0) return fail(in, json_error_invalid_syntax, "an escape is invalid");
            if (!character && !(in->flags & JSON_ALLOW_NUL))
                return fail(in, json_error_null_character, "\\u0000 is not allowed");
            continue;
        }
        const size_t size = byte < 0x80 ? byte >= ' ' : character_size(in);
        if (!size) return expected(in, "the rest of a string");
        in->at += size;
    }
    return true;
}

/* `text` is what lies between the quotes of a valid string. */
static json_t *unescape(reader text) {
    char *bytes = malloc((size_t)(text.end - text.at) + 1), *out = bytes;
    if (!bytes) return NULL;
    while (text.at < text.end) {
        if (*text.at == '\\') {
            out += utf8proc_encode_char(take_escape(&text), (uint8_t *)out);
        } else {
            *out++ = *text.at++;
        }
    }
    json_t *string = json_stringn_nocheck(bytes, (size_t)(out - bytes));
    free(bytes);
    return string;
}

/* After the opening quote. */
static json_t *read_string(reader *in) {
    reader text = *in;
    if (!skip_string(in)) return NULL;
    text.end = in->at++;
    const size_t length = (size_t)(text.end - text.at);
    return checked(in, memchr(text.at, '\\', length) ? unescape(text)
                                                     : json_stringn_nocheck(text.at, length));
}

/* ---- Values ---- */

static json_t *read_value(reader *in, int depth);

static bool read_element(reader *in, json_t *array, int depth) {
    json_t *value = read_value(in, depth);
    return value && checked(in, json_array_append_new(array, value) ? NULL : array);
}

static bool read_member_value(reader *in, json_t *object, const json_t *key, int depth) {
    const char *name = json_string_value(key);
    if (strlen(name) != json_string_length(key))
        return fail(in, json_error_null_byte_in_key, "a key holds \\u0000");
    if (in->flags & JSON_REJECT_DUPLICATES && json_object_get(object, name))
        return fail(in, json_error_duplicate_key, "duplicate key \"%s\"", name);
    json_t *value = take_mark(in, ":") ? read_value(in, depth) : expected(in, "':'");
    return value && checked(in, json_object_set_new_nocheck(object, name, value) ? NULL : object);
}

static bool read_member(reader *in, json_t *object, int depth) {
    json_t *key = take_mark(in, "\"") ? read_string(in) : expected(in, "a key in double quotes");
    const bool read = key && read_member_value(in, object, key, depth);
    json_decref(key);
    return read;
}

/* After the opening bracket. Takes over the empty container. */
static json_t *read_items(reader *in, json_t *container, int depth) {
    const bool is_object = json_is_object(container);
    const char *closing = is_object ? "}" : "]";
    if (!checked(in, container) || take_mark(in, closing)) return container;
    while ((is_object ? read_member : read_element)(in, container, depth)) {
        if (take_mark(in, closing)) return container;
        if (take_mark(in, ",")) continue;
        expected(in, is_object ? "',' or '}'" : "',' or ']'");
        break;
    }
    json_decref(container);
    return NULL;
}

static json_t *read_value(reader *in, int depth) {
    if (depth == MOST_DEPTH) return fail(in, json_error_stack_overflow, "it is nested too deeply");
    if (take_mark(in, "\"")) return read_string(in);
    if (take(in, "{")) return read_items(in, json_object(), depth + 1);
    if (take(in, "[")) return read_items(in, json_array(), depth + 1);
    if (take(in, "true")) return json_true();
    if (take(in, "false")) return json_false();
    if (take(in, "null")) return json_null();
    const bool is_number =
        in->at < in->end && (*in->at == '-' || (*in->at >= '0' && *in->at <= '9'));
    return is_number ? read_number(in) : expected(in, "a value");
}

json_t *kl_json_parse(const char *text, size_t length, size_t flags, json_error_t *error) {
    json_error_t ignored;
    if (!length) text = "";
    reader in = {text, text, text + length, flags, error ? error : &ignored};
    skip_space(&in);
    const bool opens = in.at < in.end && (*in.at == '{' || *in.at == '[');
    if (!opens && !(flags & JSON_DECODE_ANY)) return expected(&in, "'{' or '['");
    json_t *value = read_value(&in, 0);
    if (!value) return NULL;
    in.error->position = (int)(in.at - text);
    if (flags & JSON_DISABLE_EOF_CHECK) return value;
    skip_space(&in);
    if (in.at == in.end) return value;
    json_decref(value);
    return expected(&in, "the end of the text");
}

/* Into memory that is there already, json_dumpb cannot fail unnoticed. */
char *kl_json_print(const json_t *value, size_t flags) {
    const size_t length = json_dumpb(value, NULL, 0, flags);
    char *text = length ? calloc(length + 1, 1) : NULL;
    if (text && json_dumpb(value, text, length, flags) == length) return text;
    free(text);
    return NULL;
}
