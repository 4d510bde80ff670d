/* String and number literals, which follow Python's rules. */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "text/jinja/lexer.h"

/* Reads from `least` to `most` digits as a character. */
static int32_t read_code(kl_run *run, const char **cursor, int base, size_t least, size_t most) {
    char digits[9] = {0};
    size_t count = 0;
    while (count < most && **cursor &&
           strchr(base == 8 ? "01234567" : "0123456789abcdefABCDEF", **cursor)) {
        digits[count++] = *(*cursor)++;
    }
    const long code = strtol(digits, NULL, base);
    if (count < least || code > INT32_MAX || !utf8proc_codepoint_valid((int32_t)code)) {
        KL_RUN_FAIL(run, "an escape in the string is not a character");
    }
    return (int32_t)code;
}

/* Reads what follows a backslash. Gives -1 for an escaped line break, which stands for nothing. */
static int32_t read_escape(kl_run *run, const char **cursor) {
    static const char letters[] = "abfnrtv\\'\"", meanings[] = "\a\b\f\n\r\t\v\\'\"";
    const char letter = **cursor;
    if (letter >= '0' && letter <= '7') return read_code(run, cursor, 8, 1, 3);
    if (!letter || !(strchr(letters, letter) || strchr("\nxuUN", letter))) return '\\';
    ++*cursor;
    switch (letter) {
    case '\n': return -1;
    case 'x': return read_code(run, cursor, 16, 2, 2);
    case 'u': return read_code(run, cursor, 16, 4, 4);
    case 'U': return read_code(run, cursor, 16, 8, 8);
    case 'N': kl_run_fail_as(run, KEEL_UNSUPPORTED, "the escape \\N is not supported");
    default: return meanings[strchr(letters, letter) - letters];
    }
}

kl_value kl_jinja_read_string(kl_run *run, const char **cursor) {
    const char quote = *(*cursor)++;
    kl_string text = kl_string_of("");
    while (**cursor != quote) {
        const char byte = *(*cursor)++;
        if (!byte) KL_RUN_FAIL(run, "the string is never closed");
        if (byte != '\\') {
            kl_string_append_bytes(run, &text, &byte, 1, KL_FROM_TEMPLATE);
            continue;
        }
        const int32_t character = read_escape(run, cursor);
        if (character >= 0) kl_string_append_character(run, &text, character, KL_FROM_TEMPLATE);
    }
    ++*cursor;
    return kl_value_string(text);
}

/* Copies digits, less any single underscores between them. */
static void copy_digits(kl_run *run, const char **cursor, int (*is_digit)(int), kl_string *out) {
    for (;; ++*cursor) {
        if (**cursor == '_' && is_digit((unsigned char)(*cursor)[1])) ++*cursor;
        if (!is_digit((unsigned char)**cursor)) return;
        kl_string_append_bytes(run, out, *cursor, 1, KL_FROM_TEMPLATE);
    }
}

/* If digits follow the next `prefix` characters, copies both. */
static bool copy_part(kl_run *run, const char **cursor, size_t prefix, kl_string *out) {
    if (!isdigit((unsigned char)(*cursor)[prefix])) return false;
    kl_string_append_bytes(run, out, *cursor, prefix, KL_FROM_TEMPLATE);
    *cursor += prefix;
    copy_digits(run, cursor, isdigit, out);
    return true;
}

static int read_base(const char **cursor) {
    const int letter = **cursor == '0' ? tolower((unsigned char)(*cursor)[1]) : 0;
    const int base = letter == 'x' ? 16 : letter == 'o' ? 8 : letter == 'b' ? 2 : 10;
    if (base != 10) *cursor += 2;
    return base;
}

kl_value kl_jinja_read_number(kl_run *run, const char **cursor, bool after_dot) {
    const int base = read_base(cursor);
    kl_string digits = {0};
    copy_digits(run, cursor, base == 16 ? isxdigit : isdigit, &digits);
    if (base == 10 && !after_dot) {
        bool is_float = **cursor == '.' && copy_part(run, cursor, 1, &digits);
        if (**cursor == 'e' || **cursor == 'E') {
            const bool has_sign = (*cursor)[1] == '+' || (*cursor)[1] == '-';
            is_float |= copy_part(run, cursor, has_sign ? 2 : 1, &digits);
        }
        if (is_float) return kl_value_float(strtod(kl_string_terminated(run, digits), NULL));
    }
    const char *text = kl_string_terminated(run, digits);
    char *end;
    errno = 0;
    const int64_t integer = strtoll(text, &end, base);
    if (!*text || *end) KL_RUN_FAIL(run, "the number is malformed");
    if (errno) kl_run_fail_as(run, KEEL_UNSUPPORTED, "integers beyond 64 bits are not supported");
    return kl_value_integer(integer);
}
