/* Filters that iterate over their subject. */
#include <stdlib.h>
#include <string.h>

#include "text/jinja/access.h"
#include "text/jinja/arithmetic.h"
#include "text/jinja/builtins.h"
#include "text/jinja/compare.h"
#include "text/jinja/repr.h"
#include "text/jinja/string_ops.h"

static kl_list subject_items(const kl_call *call) {
    return kl_value_items(call->run, call->self);
}

/* An `attribute` argument is an index or a path such as "function.name" or "calls.0". */
static kl_list parse_path(kl_run *run, kl_value attribute) {
    kl_list path = {0};
    if (attribute.kind != KL_STRING) {
        if (kl_value_is_given(attribute)) kl_list_append(run, &path, attribute);
        return path;
    }
    const kl_string dot = kl_string_of(".");
    path = kl_string_split(run, attribute.string, &dot, -1);
    for (size_t i = 0; i < path.count; i++) {
        const char *part = kl_string_terminated(run, path.items[i].string);
        if (*part && !part[strspn(part, "0123456789")]) {
            path.items[i] = kl_value_integer(strtoll(part, NULL, 10));
        }
    }
    return path;
}

/* The attribute of each item, in a fresh list. `fallback` stands in for what is undefined. */
static kl_list pick_with_default(kl_run *run, kl_list items, kl_value attribute,
                                 kl_value fallback) {
    const kl_list path = parse_path(run, attribute), picked = kl_list_allocate(run, items.count);
    for (size_t i = 0; i < items.count; i++) {
        kl_run_spend(run, path.count);
        kl_value value = items.items[i];
        for (size_t part = 0; part < path.count; part++) {
            value = kl_value_get_item(run, value, path.items[part]);
            if (value.kind == KL_UNDEFINED && kl_value_is_given(fallback)) value = fallback;
        }
        picked.items[i] = value;
    }
    return picked;
}

static kl_list pick(kl_run *run, kl_list items, kl_value attribute) {
    return pick_with_default(run, items, attribute, (kl_value){0});
}

static kl_list sort_keys(kl_run *run, kl_list items, kl_value case_sensitive, kl_value attribute) {
    const kl_list keys = pick(run, items, attribute);
    for (size_t i = 0; i < keys.count && !kl_value_is_true(case_sensitive); i++) {
        kl_value *key = &keys.items[i];
        if (key->kind != KL_STRING) continue;
        key->string = kl_string_change_case(run, key->string, KL_LOWER_CASE);
    }
    return keys;
}

static kl_value filter_length(const kl_call *call) {
    return kl_value_integer((int64_t)kl_value_length(call->run, call->self));
}

static kl_value filter_list(const kl_call *call) {
    return kl_value_list(KL_LIST, subject_items(call));
}

static kl_value filter_first(const kl_call *call) {
    const kl_list items = subject_items(call);
    if (call->self.kind == KL_ITERATOR) *call->self.unread = kl_list_slice(items, 1, items.count);
    return items.count ? items.items[0] : kl_value_undefined(kl_string_of("first"));
}

static kl_value filter_last(const kl_call *call) {
    if (call->self.kind == KL_ITERATOR) kl_value_reject(call->run, call->self, "a sequence");
    const kl_list items = subject_items(call);
    return items.count ? items.items[items.count - 1] : kl_value_undefined(kl_string_of("last"));
}

static kl_value filter_reverse(const kl_call *call) {
    const kl_value absent = {0};
    const kl_value sequence = call->self.kind == KL_STRING ? call->self : filter_list(call);
    const kl_value reversed =
        kl_value_slice(call->run, sequence, absent, absent, kl_value_integer(-1));
    if (call->self.kind == KL_STRING || call->self.kind == KL_ITERATOR) return reversed;
    return kl_value_iterator(call->run, reversed.list);
}

static kl_list subject_pairs(const kl_call *call) {
    if (call->self.kind != KL_DICT) kl_value_reject(call->run, call->self, "a mapping");
    return kl_dict_pairs(call->run, call->self.dict);
}

static kl_value filter_items(const kl_call *call) {
    return kl_value_iterator(call->run,
                             call->self.kind == KL_UNDEFINED ? (kl_list){0} : subject_pairs(call));
}

static kl_value filter_join(const kl_call *call) {
    kl_run *run = call->run;
    const kl_list parts = pick(run, subject_items(call), call->given[1]);
    for (size_t i = 0; i < parts.count; i++) {
        parts.items[i] = kl_value_string(kl_value_print(run, parts.items[i]));
    }
    const kl_string separator =
        call->given[0].kind == KL_ABSENT ? (kl_string){0} : kl_value_print(run, call->given[0]);
    return kl_value_string(kl_string_join(run, parts, separator));
}

static kl_value filter_sum(const kl_call *call) {
    const kl_list terms = pick(call->run, subject_items(call), call->given[0]);
    kl_value sum = call->given[1].kind == KL_ABSENT ? kl_value_integer(0) : call->given[1];
    for (size_t i = 0; i < terms.count; i++) {
        sum = kl_value_calculate(call->run, sum, KL_ADD, terms.items[i]);
    }
    return sum;
}

static kl_value filter_sort(const kl_call *call) {
    kl_run *run = call->run;
    const kl_value attribute = call->given[2];
    if (attribute.kind == KL_STRING &&
        kl_string_find(run, attribute.string, kl_string_of(","), 0) != SIZE_MAX) {
        kl_run_fail_as(run, KEEL_UNSUPPORTED, "sorting by several attributes is not supported");
    }
    const kl_list items = subject_items(call);
    const kl_list keys = sort_keys(run, items, call->given[1], attribute);
    return kl_value_list(KL_LIST, kl_list_sort(run, items, keys, kl_value_is_true(call->given[0])));
}

static kl_value filter_dictsort(const kl_call *call) {
    kl_run *run = call->run;
    const kl_string *by = kl_call_string(call, 1);
    const bool by_value = by && kl_string_is(*by, "value");
    if (by && !by_value && !kl_string_is(*by, "key")) {
        KL_RUN_FAIL(run, "'dictsort' sorts by 'key' or by 'value'");
    }
    const kl_list pairs = subject_pairs(call);
    const kl_list keys = sort_keys(run, pairs, call->given[0], kl_value_integer(by_value));
    return kl_value_list(KL_LIST, kl_list_sort(run, pairs, keys, kl_value_is_true(call->given[2])));
}

static kl_value filter_extreme(const kl_call *call) {
    const kl_list items = subject_items(call);
    if (!items.count) return kl_value_undefined((kl_string){0});
    const kl_list keys = sort_keys(call->run, items, call->given[0], call->given[1]);
    const kl_comparison beats = (kl_comparison)call->variant;
    size_t best = 0;
    for (size_t i = 1; i < items.count; i++) {
        if (kl_value_compare(call->run, keys.items[i], beats, keys.items[best])) best = i;
    }
    return items.items[best];
}

static kl_value filter_unique(const kl_call *call) {
    kl_run *run = call->run;
    const kl_list items = subject_items(call);
    const kl_list keys = sort_keys(run, items, call->given[0], call->given[1]);
    kl_dict firsts = {0};
    for (size_t i = 0; i < items.count; i++) {
        if (kl_dict_get(run, &firsts, keys.items[i]).kind != KL_ABSENT) continue;
        kl_dict_add(run, &firsts, keys.items[i], items.items[i]);
    }
    return kl_value_iterator(run, firsts.values);
}

static kl_value shift_argument(kl_run *run, kl_arguments *arguments) {
    if (!arguments->count) KL_RUN_FAIL(run, "the filter needs an argument");
    arguments->count--;
    return arguments->items++->value;
}

/* Applies to each item the filter or test that the first argument names. */
static kl_list apply_named(kl_run *run, kl_list items, kl_arguments arguments, bool is_test) {
    const kl_string name = kl_value_to_string(run, shift_argument(run, &arguments));
    const kl_builtin *builtin = is_test ? kl_jinja_find_test(name) : kl_jinja_find_filter(name);
    const kl_list results = kl_list_allocate(run, items.count);
    for (size_t i = 0; i < items.count; i++) {
        if (!builtin) kl_builtin_refuse(run, is_test ? "test" : "filter", name);
        results.items[i] = kl_builtin_call(run, builtin, items.items[i], arguments);
    }
    return results;
}

/* `map` and the selecting filters take anything false, even none, for an empty sequence. */
static kl_list subject_items_if_true(const kl_call *call) {
    return kl_value_is_true(call->self) ? subject_items(call) : (kl_list){0};
}

static kl_value filter_map(const kl_call *call) {
    kl_run *run = call->run;
    const kl_list items = subject_items_if_true(call);
    const kl_arguments arguments = call->arguments;
    const kl_value attribute = kl_arguments_find(arguments, SIZE_MAX, kl_string_of("attribute"));
    if (attribute.kind == KL_ABSENT || !arguments.items[0].name.length) {
        return kl_value_iterator(run, apply_named(run, items, arguments, false));
    }
    const kl_value fallback = kl_arguments_find(arguments, SIZE_MAX, kl_string_of("default"));
    return kl_value_iterator(run, pick_with_default(run, items, attribute, fallback));
}

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static kl_value filter_select(const kl_call *call) {
    kl_run *run = call->run;
    const kl_list items = subject_items_if_true(call);
    kl_arguments arguments = call->arguments;
    kl_list verdicts = items, kept = {0};
    if (call->variant & BY_ATTRIBUTE) verdicts = pick(run, items, shift_argument(run, &arguments));
    if (arguments.count) verdicts = apply_named(run, verdicts, arguments, true);
    kl_run_spend(run, items.count);
    for (size_t i = 0; i < items.count; i++) {
        if (kl_value_is_true(verdicts.items[i]) == !(call->variant & REJECTS)) {
            kl_list_append(run, &kept, items.items[i]);
        }
    }
    return kl_value_iterator(run, kept);
}

const kl_builtin kl_jinja_sequence_filters[] = {
    {"count", filter_length, .required = 0},
    {"dictsort", filter_dictsort, .parameters = {"case_sensitive", "by", "reverse"}},
    {"first", filter_first, .required = 0},
    {"items", filter_items, .required = 0},
    {"join", filter_join, .parameters = {"d", "attribute"}},
    {"last", filter_last, .required = 0},
    {"length", filter_length, .required = 0},
    {"list", filter_list, .required = 0},
    {"map", filter_map, .required = KL_VARIADIC},
    {"max", filter_extreme, KL_GREATER, .parameters = {"case_sensitive", "attribute"}},
    {"min", filter_extreme, KL_LESS, .parameters = {"case_sensitive", "attribute"}},
    {"reject", filter_select, REJECTS, .required = KL_VARIADIC},
    {"rejectattr", filter_select, REJECTS | BY_ATTRIBUTE, .required = KL_VARIADIC},
    {"reverse", filter_reverse, .required = 0},
    {"select", filter_select, .required = KL_VARIADIC},
    {"selectattr", filter_select, BY_ATTRIBUTE, .required = KL_VARIADIC},
    {"sort", filter_sort, .parameters = {"reverse", "case_sensitive", "attribute"}},
    {"sum", filter_sum, .parameters = {"attribute", "start"}},
    {"unique", filter_unique, .parameters = {"case_sensitive", "attribute"}},
    {0}};
