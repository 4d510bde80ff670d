/* Filters that take their subject whole: as text, as a number or as it is. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "text/jinja/arithmetic.h"
#include "text/jinja/builtins.h"
#include "text/jinja/format.h"
#include "text/jinja/repr.h"
#include "text/jinja/string_ops.h"
#include "text/jinja/tojson.h"

static kl_string subject_text(const kl_call *call) {
    return kl_value_print(call->run, call->self);
}

/* Markup stays markup. */
static kl_value like_subject(const kl_call *call, kl_string text) {
    return (kl_value){.kind = KL_STRING, .markup = call->self.markup, .string = text};
}

static kl_value filter_string(const kl_call *call) {
    return like_subject(call, subject_text(call));
}

static kl_value filter_safe(const kl_call *call) {
    return (kl_value){.kind = KL_STRING, .markup = true, .string = subject_text(call)};
}

static kl_value filter_escape(const kl_call *call) {
    return kl_value_escape(call->run, call->self);
}

static kl_value filter_case(const kl_call *call) {
    const kl_casing casing = (kl_casing)call->variant;
    return like_subject(call, kl_string_change_case(call->run, subject_text(call), casing));
}

static kl_value filter_trim(const kl_call *call) {
    const kl_string *set = kl_call_string(call, 0);
    return like_subject(call, kl_string_strip(call->run, subject_text(call), set, KL_BOTH_SIDES));
}

static kl_value filter_replace(const kl_call *call) {
    const kl_string old = kl_value_print(call->run, call->given[0]);
    const kl_string replacement = kl_value_print(call->run, call->given[1]);
    return kl_value_string(kl_string_replace(call->run, subject_text(call), old, replacement,
                                             kl_call_integer(call, 2, -1)));
}

static kl_value filter_format(const kl_call *call) {
    kl_dict named = {0};
    const kl_list values = kl_arguments_split(call->run, call->arguments, &named);
    return kl_value_string(kl_string_format_percent(call->run, subject_text(call), values));
}

/* An indentation is given as a string or as a number of spaces. */
static kl_string indentation(kl_run *run, kl_value width) {
    if (width.kind == KL_STRING) return width.string;
    return kl_string_repeat(run, kl_string_of(" "), kl_value_to_integer(run, width));
}

static kl_value filter_indent(const kl_call *call) {
    kl_run *run = call->run;
    const kl_string indent =
        call->given[0].kind == KL_ABSENT ? kl_string_of("    ") : indentation(run, call->given[0]);
    const bool first = kl_value_is_true(call->given[1]), blank = kl_value_is_true(call->given[2]);
    kl_string text = kl_value_to_string(run, call->self), out = {0};
    kl_string_append_text(run, &text, "\n");
    const kl_list lines = kl_string_split_lines(run, text, false);
    for (size_t i = 0; i < lines.count; i++) {
        const kl_string line = lines.items[i].string;
        if (i) kl_string_append_text(run, &out, "\n");
        if (i ? line.length || blank : first) kl_string_append(run, &out, indent);
        kl_string_append(run, &out, line);
    }
    return like_subject(call, out);
}

static kl_value filter_tojson(const kl_call *call) {
    kl_run *run = call->run;
    kl_json_style style = {.ensure_ascii = kl_value_is_true(call->given[0]),
                           .sort_keys = kl_value_is_true(call->given[3]),
                           .item_separator = kl_string_of(", "),
                           .key_separator = kl_string_of(": ")};
    kl_string indent;
    if (kl_value_is_given(call->given[1])) {
        indent = indentation(run, call->given[1]);
        style.indent = &indent;
        style.item_separator = kl_string_of(",");
    }
    if (kl_value_is_given(call->given[2])) {
        const kl_list separators = kl_value_items(run, call->given[2]);
        if (separators.count != 2) KL_RUN_FAIL(run, "'tojson' takes two separators");
        style.item_separator = kl_value_to_string(run, separators.items[0]);
        style.key_separator = kl_value_to_string(run, separators.items[1]);
    }
    return kl_value_string(kl_value_to_json(run, call->self, &style));
}

static kl_value filter_default(const kl_call *call) {
    const bool is_missing = call->self.kind == KL_UNDEFINED ||
                            (kl_value_is_true(call->given[1]) && !kl_value_is_true(call->self));
    if (!is_missing) return call->self;
    return call->given[0].kind == KL_ABSENT ? kl_value_text("") : call->given[0];
}

/* KL_ABSENT unless the text is a decimal number. */
static kl_value parse_number(kl_run *run, kl_string string) {
    string = kl_string_strip(run, string, NULL, KL_BOTH_SIDES);
    kl_run_spend(run, string.length);
    const char *text = kl_string_terminated(run, string);
    if (!string.length || strpbrk(text, "xX(")) return (kl_value){0};
    char *end;
    errno = 0;
    const int64_t integer = strtoll(text, &end, 10);
    if (end == text + string.length && !errno) return kl_value_integer(integer);
    const double real = strtod(text, &end);
    return end == text + string.length ? kl_value_float(real) : (kl_value){0};
}

static kl_value subject_number(const kl_call *call) {
    if (call->self.kind == KL_UNDEFINED) kl_value_reject(call->run, call->self, "a number");
    return call->self.kind == KL_STRING ? parse_number(call->run, call->self.string) : call->self;
}

static kl_value filter_float(const kl_call *call) {
    const kl_value number = subject_number(call);
    if (kl_value_is_number(number)) return kl_value_float(kl_value_to_float(call->run, number));
    return call->given[0].kind == KL_ABSENT ? kl_value_float(0) : call->given[0];
}

static kl_value filter_int(const kl_call *call) {
    const kl_value number = subject_number(call);
    if (kl_value_is_integer(number)) return kl_value_integer(number.integer);
    if (number.kind != KL_FLOAT || !isfinite(number.real)) {
        return call->given[0].kind == KL_ABSENT ? kl_value_integer(0) : call->given[0];
    }
    if (fabs(number.real) >= 0x1p63) {
        kl_run_fail_as(call->run, KEEL_UNSUPPORTED, "integers beyond 64 bits are not supported");
    }
    return kl_value_integer((int64_t)number.real);
}

static kl_value filter_abs(const kl_call *call) {
    const kl_value sign =
        kl_value_integer(signbit(kl_value_to_float(call->run, call->self)) ? -1 : 1);
    return kl_value_calculate(call->run, call->self, KL_MULTIPLY, sign);
}

/* printf rounds the exact value, with ties to even, as Python does. */
static kl_value filter_round(const kl_call *call) {
    enum { MAX_PRECISION = 100 };
    const double real = kl_value_to_float(call->run, call->self);
    const int64_t precision = kl_call_integer(call, 0, 0);
    if (precision < 0 || precision > MAX_PRECISION) {
        kl_run_fail_as(call->run, KEEL_UNSUPPORTED, "'round' supports 0 to %d digits",
                       MAX_PRECISION);
    }
    if (call->self.kind != KL_FLOAT) return kl_value_integer(call->self.integer);
    kl_string text = {0};
    kl_string_append_format(call->run, &text, KL_FROM_TEMPLATE, "%.*f", (int)precision, real);
    return kl_value_float(strtod(kl_string_terminated(call->run, text), NULL));
}

const kl_builtin kl_jinja_scalar_filters[] = {
    {"abs", filter_abs, .required = 0},
    {"capitalize", filter_case, .variant = KL_CAPITALIZED},
    {"d", filter_default, .parameters = {"default_value", "boolean"}},
    {"default", filter_default, .parameters = {"default_value", "boolean"}},
    {"e", filter_escape, .required = 0},
    {"escape", filter_escape, .required = 0},
    {"float", filter_float, .parameters = {"default"}},
    {"format", filter_format, .required = KL_VARIADIC},
    {"indent", filter_indent, .parameters = {"width", "first", "blank"}},
    {"int", filter_int, .parameters = {"default"}},
    {"lower", filter_case, .variant = KL_LOWER_CASE},
    {"replace", filter_replace, .required = 2, .parameters = {"old", "new", "count"}},
    {"round", filter_round, .parameters = {"precision"}},
    {"safe", filter_safe, .required = 0},
    {"string", filter_string, .required = 0},
    {"title", filter_case, .variant = KL_JINJA_TITLE_CASE},
    {"tojson", filter_tojson, .parameters = {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", filter_trim, .parameters = {"chars"}},
    {"upper", filter_case, .variant = KL_UPPER_CASE},
    {0}};
