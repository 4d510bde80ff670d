#include "text/jinja/repr.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

/* The number digits * 10^exponent. */
typedef struct decimal {
    uint64_t digits;
    int exponent;
} decimal;

static decimal round_to_digits(double magnitude, int count) {
    char text[32];
    snprintf(text, sizeof text, "%.*e", count - 1, magnitude);
    decimal rounded = {0};
    const char *cursor = text;
    for (; *cursor != 'e'; cursor++) {
        if (*cursor != '.') rounded.digits = 10 * rounded.digits + (uint64_t)(*cursor - '0');
    }
    rounded.exponent = (int)strtol(cursor + 1, NULL, 10) - (count - 1);
    return rounded;
}

static bool reads_back(decimal candidate, double magnitude) {
    char text[40];
    snprintf(text, sizeof text, "%" PRIu64 "e%d", candidate.digits, candidate.exponent);
    return strtod(text, NULL) == magnitude;
}

static decimal shortest_decimal(kl_run *run, double magnitude) {
    enum { STEPS_PER_TRY = 64 };
    for (int count = 1; count < DBL_DECIMAL_DIG; count++) {
        kl_run_spend(run, STEPS_PER_TRY);
        decimal candidate = round_to_digits(magnitude, count);
        if (reads_back(candidate, magnitude)) return candidate;
        /* The gap above a power of two is twice the gap below, so the next one up may still do. */
        candidate.digits++;
        if (reads_back(candidate, magnitude)) return candidate;
    }
    return round_to_digits(magnitude, DBL_DECIMAL_DIG);
}

static void append_float(kl_run *run, kl_string *out, double real) {
    static const char zeros[] = "0000000000000000";
    const kl_origin origin = KL_FROM_TEMPLATE;
    if (signbit(real) && !isnan(real)) kl_string_append_text(run, out, "-");
    if (!isfinite(real)) {
        kl_string_append_text(run, out, isnan(real) ? "nan" : "inf");
        return;
    }
    const decimal shortest = shortest_decimal(run, fabs(real));
    char digits[24];
    const int count = snprintf(digits, sizeof digits, "%" PRIu64, shortest.digits);
    const int point = count + shortest.exponent; /* digits before the decimal point */
    if (point < -3 || point > 16) {
        kl_string_append_format(run, out, origin, "%c%s%se%+03d", digits[0], count > 1 ? "." : "",
                                digits + 1, point - 1);
    } else if (point <= 0) {
        kl_string_append_format(run, out, origin, "0.%.*s%s", -point, zeros, digits);
    } else if (point >= count) {
        kl_string_append_format(run, out, origin, "%s%.*s.0", digits, point - count, zeros);
    } else {
        kl_string_append_format(run, out, origin, "%.*s.%s", point, digits, digits + point);
    }
}

static bool is_printable(int32_t character) {
    const utf8proc_category_t category = utf8proc_category(character);
    /* The categories from ZS on are the separators and the controls. */
    return character == ' ' ||
           (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static void append_quoted(kl_run *run, kl_string *out, kl_string string) {
    const bool has_single = kl_string_find(run, string, kl_string_of("'"), 0) != SIZE_MAX;
    const bool has_double = kl_string_find(run, string, kl_string_of("\""), 0) != SIZE_MAX;
    const int32_t quote = has_single && !has_double ? '"' : '\'';
    kl_string_append_character(run, out, quote, KL_FROM_TEMPLATE);
    for (size_t offset = 0; offset < string.length;) {
        const kl_origin origin = kl_string_origin(string, offset);
        const int32_t character = kl_string_next(string, &offset);
        const int32_t letter = character == '\n'   ? 'n'
                               : character == '\r' ? 'r'
                               : character == '\t' ? 't'
                                                   : character;
        if (letter != character || character == quote || character == '\\') {
            kl_string_append_character(run, out, '\\', origin);
            kl_string_append_character(run, out, letter, origin);
        } else if (is_printable(character)) {
            kl_string_append_character(run, out, character, origin);
        } else {
            kl_string_append_format(run, out, origin,
                                    character < 0x100     ? "\\x%02x"
                                    : character < 0x10000 ? "\\u%04x"
                                                          : "\\U%08x",
                                    (unsigned)character);
        }
    }
    kl_string_append_character(run, out, quote, KL_FROM_TEMPLATE);
}

/* `values` is NULL unless `items` are the keys of a dict. */
static void append_items(kl_run *run, kl_string *out, const char *open, kl_list items,
                         const kl_value *values, const char *close) {
    kl_run_enter(run);
    kl_string_append_text(run, out, open);
    for (size_t i = 0; i < items.count; i++) {
        if (i) kl_string_append_text(run, out, ", ");
        kl_value_append_repr(run, out, items.items[i]);
        if (!values) continue;
        kl_string_append_text(run, out, ": ");
        kl_value_append_repr(run, out, values[i]);
    }
    kl_string_append_text(run, out, close);
    kl_run_leave(run);
}

void kl_value_append_repr(kl_run *run, kl_string *out, kl_value value) {
    switch (value.kind) {
    case KL_UNDEFINED: kl_string_append_text(run, out, "Undefined"); break;
    case KL_NONE: kl_string_append_text(run, out, "None"); break;
    case KL_BOOLEAN: kl_string_append_text(run, out, value.integer ? "True" : "False"); break;
    case KL_INTEGER:
        kl_string_append_format(run, out, KL_FROM_TEMPLATE, "%" PRId64, value.integer);
        break;
    case KL_FLOAT: append_float(run, out, value.real); break;
    case KL_STRING:
        if (value.markup) kl_string_append_text(run, out, "Markup(");
        append_quoted(run, out, value.string);
        if (value.markup) kl_string_append_text(run, out, ")");
        break;
    case KL_LIST: append_items(run, out, "[", value.list, NULL, "]"); break;
    case KL_TUPLE:
        append_items(run, out, "(", value.list, NULL, value.list.count == 1 ? ",)" : ")");
        break;
    case KL_DICT:
        append_items(run, out, "{", value.dict->keys, value.dict->values.items, "}");
        break;
    default:
        kl_run_fail_as(run, KEEL_UNSUPPORTED, "printing %s is not supported",
                       kl_value_describe(value));
    }
}

kl_string kl_value_print(kl_run *run, kl_value value) {
    if (value.kind == KL_STRING) return value.string;
    kl_string text = kl_string_of("");
    if (value.kind != KL_UNDEFINED) kl_value_append_repr(run, &text, value);
    return text;
}
