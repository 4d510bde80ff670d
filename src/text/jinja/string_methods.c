/* The methods of Python's str. */
#include "text/jinja/builtins.h"
#include "text/jinja/format.h"
#include "text/jinja/string_ops.h"

/* Markup stays markup. */
static kl_value like_self(const kl_call *call, kl_string text) {
    return (kl_value){.kind = KL_STRING, .markup = call->self.markup, .string = text};
}

static kl_value pieces_like_self(const kl_call *call, kl_list pieces) {
    for (size_t i = 0; i < pieces.count; i++) pieces.items[i].markup = call->self.markup;
    return kl_value_list(KL_LIST, pieces);
}

/* Methods that put their arguments into markup would have to escape them. */
static kl_string plain_self(const kl_call *call) {
    if (call->self.markup) {
        kl_run_fail_as(call->run, KEEL_UNSUPPORTED, "this method is not supported after 'safe'");
    }
    return call->self.string;
}

static kl_string argument(const kl_call *call, size_t index) {
    return kl_value_to_string(call->run, call->given[index]);
}

static kl_value method_case(const kl_call *call) {
    const kl_casing casing = (kl_casing)call->variant;
    return like_self(call, kl_string_change_case(call->run, call->self.string, casing));
}

static kl_value method_strip(const kl_call *call) {
    return like_self(call, kl_string_strip(call->run, call->self.string, kl_call_string(call, 0),
                                           (kl_sides)call->variant));
}

static kl_value method_split(const kl_call *call) {
    const kl_string *separator = kl_call_string(call, 0);
    const int64_t limit = kl_call_integer(call, 1, -1);
    return pieces_like_self(
        call, call->variant == KL_LEFT
                  ? kl_string_split(call->run, call->self.string, separator, limit)
                  : kl_string_split_from_right(call->run, call->self.string, separator, limit));
}

static kl_value method_splitlines(const kl_call *call) {
    const bool keep_ends = kl_value_is_true(call->given[0]);
    return pieces_like_self(call, kl_string_split_lines(call->run, call->self.string, keep_ends));
}

/* Whether `affix` stands at the side of the string that the variant names. */
static bool has_affix(const kl_call *call, kl_string affix) {
    const kl_string self = call->self.string;
    kl_run_spend_bytes(call->run, affix.length);
    return affix.length <= self.length &&
           kl_string_has_at(self, call->variant == KL_LEFT ? 0 : self.length - affix.length, affix);
}

static kl_value method_has_affix(const kl_call *call) {
    if (call->given[0].kind != KL_TUPLE)
        return kl_value_boolean(has_affix(call, argument(call, 0)));
    const kl_list choices = call->given[0].list;
    bool found = false;
    for (size_t i = 0; i < choices.count && !found; i++) {
        found = has_affix(call, kl_value_to_string(call->run, choices.items[i]));
    }
    return kl_value_boolean(found);
}

static kl_value method_remove_affix(const kl_call *call) {
    const kl_string self = call->self.string, affix = argument(call, 0);
    if (!has_affix(call, affix)) return call->self;
    const size_t start = call->variant == KL_LEFT ? affix.length : 0;
    return like_self(call, kl_string_slice(self, start, start + self.length - affix.length));
}

static size_t find_argument(const kl_call *call) {
    return call->variant == KL_LEFT
               ? kl_string_find(call->run, call->self.string, argument(call, 0), 0)
               : kl_string_find_last(call->run, call->self.string, argument(call, 0));
}

static kl_value method_find(const kl_call *call) {
    const size_t offset = find_argument(call);
    if (offset == SIZE_MAX) return kl_value_integer(-1);
    const kl_string before = kl_string_slice(call->self.string, 0, offset);
    return kl_value_integer((int64_t)kl_string_count_characters(call->run, before));
}

static kl_value method_index(const kl_call *call) {
    const kl_value index = method_find(call);
    if (index.integer < 0) KL_RUN_FAIL(call->run, "the substring is not in the string");
    return index;
}

static kl_value method_partition(const kl_call *call) {
    const kl_string self = call->self.string;
    size_t length = argument(call, 0).length, start = find_argument(call);
    if (!length) KL_RUN_FAIL(call->run, "the separator is empty");
    if (start == SIZE_MAX) {
        start = call->variant == KL_LEFT ? self.length : 0;
        length = 0;
    }
    const kl_list parts = kl_list_allocate(call->run, 3);
    parts.items[0] = like_self(call, kl_string_slice(self, 0, start));
    parts.items[1] = like_self(call, kl_string_slice(self, start, start + length));
    parts.items[2] = like_self(call, kl_string_slice(self, start + length, self.length));
    return kl_value_list(KL_TUPLE, parts);
}

static kl_value method_count(const kl_call *call) {
    const kl_string self = call->self.string, part = argument(call, 0);
    return kl_value_integer(part.length
                                ? (int64_t)kl_string_split(call->run, self, &part, -1).count - 1
                                : (int64_t)kl_string_count_characters(call->run, self) + 1);
}

static kl_value method_replace(const kl_call *call) {
    return kl_value_string(kl_string_replace(call->run, plain_self(call), argument(call, 0),
                                             argument(call, 1), kl_call_integer(call, 2, -1)));
}

static kl_value method_join(const kl_call *call) {
    const kl_list parts = kl_value_items(call->run, call->given[0]);
    return kl_value_string(kl_string_join(call->run, parts, plain_self(call)));
}

static kl_value method_format(const kl_call *call) {
    kl_dict named = {0};
    const kl_list values = kl_arguments_split(call->run, call->arguments, &named);
    return kl_value_string(kl_string_format_braces(call->run, plain_self(call), values, &named));
}

static kl_value method_isspace(const kl_call *call) {
    const kl_string self = call->self.string;
    return kl_value_boolean(self.length && !kl_string_strip(call->run, self, NULL, KL_LEFT).length);
}

const kl_builtin kl_jinja_string_methods[] = {
    {"capitalize", method_case, .variant = KL_CAPITALIZED},
    {"count", method_count, 0, 1, {"sub"}},
    {"endswith", method_has_affix, KL_RIGHT, 1, {"suffix"}},
    {"find", method_find, KL_LEFT, 1, {"sub"}},
    {"format", method_format, .required = KL_VARIADIC},
    {"index", method_index, KL_LEFT, 1, {"sub"}},
    {"isspace", method_isspace, .required = 0},
    {"join", method_join, 0, 1, {"iterable"}},
    {"lower", method_case, .variant = KL_LOWER_CASE},
    {"lstrip", method_strip, KL_LEFT, 0, {"chars"}},
    {"partition", method_partition, KL_LEFT, 1, {"sep"}},
    {"removeprefix", method_remove_affix, KL_LEFT, 1, {"prefix"}},
    {"removesuffix", method_remove_affix, KL_RIGHT, 1, {"suffix"}},
    {"replace", method_replace, 0, 2, {"old", "new", "count"}},
    {"rfind", method_find, KL_RIGHT, 1, {"sub"}},
    {"rindex", method_index, KL_RIGHT, 1, {"sub"}},
    {"rpartition", method_partition, KL_RIGHT, 1, {"sep"}},
    {"rsplit", method_split, KL_RIGHT, 0, {"sep", "maxsplit"}},
    {"rstrip", method_strip, KL_RIGHT, 0, {"chars"}},
    {"split", method_split, KL_LEFT, 0, {"sep", "maxsplit"}},
    {"splitlines", method_splitlines, 0, 0, {"keepends"}},
    {"startswith", method_has_affix, KL_LEFT, 1, {"prefix"}},
    {"strip", method_strip, KL_BOTH_SIDES, 0, {"chars"}},
    {"title", method_case, .variant = KL_TITLE_CASE},
    {"upper", method_case, .variant = KL_UPPER_CASE},
    {.name = "casefold"},
    {.name = "center"},
    {.name = "encode"},
    {.name = "expandtabs"},
    {.name = "isalnum"},
    {.name = "isalpha"},
    {.name = "isascii"},
    {.name = "isdigit"},
    {.name = "islower"},
    {.name = "isnumeric"},
    {.name = "isupper"},
    {.name = "ljust"},
    {.name = "rjust"},
    {.name = "swapcase"},
    {.name = "zfill"},
    {0}};
