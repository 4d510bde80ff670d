#include "text/jinja/format.h"

#include <stdlib.h>
#include <string.h>

#include "text/jinja/repr.h"

static kl_value take_value(kl_run *run, kl_list values, size_t index) {
    if (index >= values.count) KL_RUN_FAIL(run, "too few values for the format string");
    return values.items[index];
}

kl_string kl_string_format_percent(kl_run *run, kl_string pattern, kl_list values) {
    kl_string out = {0};
    size_t used = 0, copied = 0, sign;
    while ((sign = kl_string_find(run, pattern, kl_string_of("%"), copied)) != SIZE_MAX) {
        kl_string_append(run, &out, kl_string_slice(pattern, copied, sign));
        const int conversion = sign + 1 < pattern.length ? pattern.bytes[sign + 1] : '\0';
        if (conversion == '%') {
            kl_string_append(run, &out, kl_string_slice(pattern, sign, sign + 1));
        } else if (conversion == 's') {
            kl_string_append(run, &out, kl_value_print(run, take_value(run, values, used++)));
        } else if (conversion == 'r') {
            kl_value_append_repr(run, &out, take_value(run, values, used++));
        } else if (conversion == 'd') {
            const int64_t integer = kl_value_to_integer(run, take_value(run, values, used++));
            kl_value_append_repr(run, &out, kl_value_integer(integer));
        } else {
            kl_run_fail_as(run, KEEL_UNSUPPORTED,
                           "only %%s, %%r and %%d are supported in a format");
        }
        copied = sign + 2;
    }
    if (used < values.count) KL_RUN_FAIL(run, "too many values for the format string");
    kl_string_append(run, &out, kl_string_slice(pattern, copied, pattern.length));
    return out;
}

static kl_value field_value(kl_run *run, kl_string field, kl_list values, const kl_dict *named) {
    const char *text = kl_string_terminated(run, field);
    if (strspn(text, "0123456789") == field.length) {
        return take_value(run, values, strtoul(text, NULL, 10));
    }
    if (strpbrk(text, ":!.[")) {
        kl_run_fail_as(run, KEEL_UNSUPPORTED, "the format {%.*s} is not supported",
                       KL_QUOTE(field));
    }
    const kl_value value = kl_dict_get(run, named, kl_value_string(field));
    if (value.kind == KL_ABSENT) KL_RUN_FAIL(run, "no value for {%.*s}", KL_QUOTE(field));
    return value;
}

kl_string kl_string_format_braces(kl_run *run, kl_string pattern, kl_list values,
                                  const kl_dict *named) {
    kl_run_spend(run, pattern.length);
    kl_string out = {0};
    size_t used = 0, copied = 0;
    for (size_t i = 0; i < pattern.length; i++) {
        const char brace = pattern.bytes[i];
        if (brace != '{' && brace != '}') continue;
        kl_string_append(run, &out, kl_string_slice(pattern, copied, i));
        if (i + 1 < pattern.length && pattern.bytes[i + 1] == brace) {
            copied = ++i;
            continue;
        }
        const size_t close = kl_string_find(run, pattern, kl_string_of("}"), i);
        if (brace == '}' || close == SIZE_MAX) KL_RUN_FAIL(run, "a brace in a format has no match");
        const kl_string field = kl_string_slice(pattern, i + 1, close);
        const kl_value value =
            field.length ? field_value(run, field, values, named) : take_value(run, values, used++);
        kl_string_append(run, &out, kl_value_print(run, value));
        i = close;
        copied = close + 1;
    }
    kl_string_append(run, &out, kl_string_slice(pattern, copied, pattern.length));
    return out;
}
