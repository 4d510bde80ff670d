/* The methods of lists, dicts and loops. Jinja's sandbox bars those that change a collection. */
#include "text/jinja/compare.h"
#include "text/jinja/loop.h"

static kl_value method_copy(const kl_call *call) {
    return call->self;
}

static kl_value list_count(const kl_call *call) {
    int64_t count = 0;
    for (size_t i = 0; i < call->self.list.count; i++) {
        count += kl_value_equals(call->run, &call->self.list.items[i], &call->given[0]);
    }
    return kl_value_integer(count);
}

static kl_value list_index(const kl_call *call) {
    for (size_t i = 0; i < call->self.list.count; i++) {
        if (kl_value_equals(call->run, &call->self.list.items[i], &call->given[0])) {
            return kl_value_integer((int64_t)i);
        }
    }
    KL_RUN_FAIL(call->run, "the value is not in the list");
}

static kl_value dict_get(const kl_call *call) {
    const kl_value value = kl_dict_get(call->run, call->self.dict, call->given[0]);
    if (value.kind != KL_ABSENT) return value;
    return call->given[1].kind == KL_ABSENT ? kl_value_none() : call->given[1];
}

static kl_value dict_keys(const kl_call *call) {
    return kl_value_list(KL_VIEW, call->self.dict->keys);
}

static kl_value dict_values(const kl_call *call) {
    return kl_value_list(KL_VIEW, call->self.dict->values);
}

static kl_value dict_items(const kl_call *call) {
    return kl_value_list(KL_VIEW, kl_dict_pairs(call->run, call->self.dict));
}

static kl_value loop_cycle(const kl_call *call) {
    if (!call->arguments.count) KL_RUN_FAIL(call->run, "'cycle' needs an argument");
    const size_t index = (size_t)kl_loop_attribute(call->self.loop, kl_string_of("index0")).integer;
    return call->arguments.items[index % call->arguments.count].value;
}

const kl_builtin kl_jinja_list_methods[] = {
    {"copy", method_copy, .required = 0},
    {"count", list_count, .required = 1, .parameters = {"value"}},
    {"index", list_index, .required = 1, .parameters = {"value"}},
    {0}};

const kl_builtin kl_jinja_dict_methods[] = {
    {"copy", method_copy, .required = 0},
    {"get", dict_get, .required = 1, .parameters = {"key", "default"}},
    {"items", dict_items, .required = 0},
    {"keys", dict_keys, .required = 0},
    {"values", dict_values, .required = 0},
    {0}};

const kl_builtin kl_jinja_loop_methods[] = {
    {"cycle", loop_cycle, .required = KL_VARIADIC}, {.name = "changed"}, {0}};
