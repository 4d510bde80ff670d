#include "text/jinja/builtins.h"

static const kl_builtin *find(const kl_builtin *table, kl_string name) {
    for (; name.length && table->name; table++) {
        if (table->name[0] == name.bytes[0] && kl_string_is(name, table->name)) return table;
    }
    return NULL;
}

const kl_builtin *kl_jinja_find_filter(kl_string name) {
    const kl_builtin *filter = find(kl_jinja_scalar_filters, name);
    return filter ? filter : find(kl_jinja_sequence_filters, name);
}

const kl_builtin *kl_jinja_find_test(kl_string name) {
    return find(kl_jinja_tests, name);
}

const kl_builtin *kl_jinja_find_method(kl_value_kind kind, kl_string name) {
    switch (kind) {
    case KL_STRING: return find(kl_jinja_string_methods, name);
    case KL_LIST:
    case KL_TUPLE: return find(kl_jinja_list_methods, name);
    case KL_DICT: return find(kl_jinja_dict_methods, name);
    case KL_LOOP: return find(kl_jinja_loop_methods, name);
    default: return NULL;
    }
}

const kl_builtin *kl_jinja_find_global(kl_string name) {
    return find(kl_jinja_globals, name);
}

void kl_builtin_refuse(kl_run *run, const char *kind, kl_string name) {
    kl_run_fail_as(run, KEEL_UNSUPPORTED, "the %s '%.*s' is not supported", kind, KL_QUOTE(name));
}

kl_value kl_arguments_find(kl_arguments arguments, size_t position, kl_string name) {
    for (size_t i = 0; i < arguments.count; i++) {
        const kl_argument *argument = &arguments.items[i];
        if (argument->name.length ? kl_string_equals(argument->name, name) : i == position) {
            return argument->value;
        }
    }
    return (kl_value){0};
}

kl_list kl_arguments_split(kl_run *run, kl_arguments arguments, kl_dict *named) {
    kl_list unnamed = {0};
    for (size_t i = 0; i < arguments.count; i++) {
        const kl_argument *argument = &arguments.items[i];
        if (argument->name.length) {
            kl_dict_set(run, named, kl_value_string(argument->name), argument->value);
        } else {
            kl_list_append(run, &unnamed, argument->value);
        }
    }
    return unnamed;
}

static void bind(const kl_builtin *builtin, kl_call *call) {
    size_t used = 0;
    for (int i = 0; i < KL_MAX_PARAMETERS && builtin->parameters[i]; i++) {
        const char *name = builtin->parameters[i];
        call->given[i] = kl_arguments_find(call->arguments, (size_t)i, kl_string_of(name));
        if (call->given[i].kind != KL_ABSENT) {
            used++;
        } else if (i < builtin->required) {
            KL_RUN_FAIL(call->run, "'%s' needs the argument '%s'", builtin->name, name);
        }
    }
    if (used < call->arguments.count) {
        KL_RUN_FAIL(call->run, "'%s' got an argument that it does not take", builtin->name);
    }
}

kl_value kl_builtin_call(kl_run *run, const kl_builtin *builtin, kl_value self,
                         kl_arguments arguments) {
    if (!builtin->function) kl_builtin_refuse(run, "function", kl_string_of(builtin->name));
    kl_call call = {.run = run, .self = self, .variant = builtin->variant, .arguments = arguments};
    if (builtin->required != KL_VARIADIC) bind(builtin, &call);
    kl_run_enter(run);
    const kl_value result = builtin->function(&call);
    kl_run_leave(run);
    return result;
}

int64_t kl_call_integer(const kl_call *call, size_t index, int64_t otherwise) {
    const kl_value value = call->given[index];
    return kl_value_is_given(value) ? kl_value_to_integer(call->run, value) : otherwise;
}

const kl_string *kl_call_string(const kl_call *call, size_t index) {
    const kl_value *value = &call->given[index];
    if (!kl_value_is_given(*value)) return NULL;
    if (value->kind != KL_STRING) kl_value_reject(call->run, *value, "a string");
    return &value->string;
}
