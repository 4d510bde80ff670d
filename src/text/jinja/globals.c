/* The functions that every template can call. */
#include "text/jinja/builtins.h"
#include "text/jinja/repr.h"

enum { MAX_RANGE = 100000 }; /* the limit of Jinja's sandbox */

static kl_value global_range(const kl_call *call) {
    kl_run *run = call->run;
    kl_value range = {.kind = KL_RANGE, .range = {0, kl_value_to_integer(run, call->given[0]), 1}};
    if (call->given[1].kind != KL_ABSENT) {
        range.range.start = range.range.stop;
        range.range.stop = kl_value_to_integer(run, call->given[1]);
        range.range.step = kl_call_integer(call, 2, 1);
    }
    if (!range.range.step) KL_RUN_FAIL(run, "the step of a range is zero");
    if (kl_value_length(run, range) > MAX_RANGE) {
        KL_RUN_FAIL(run, "past the limit of %d items in a range", MAX_RANGE);
    }
    return range;
}

/* `source` is a mapping or a sequence of pairs. */
static void update(kl_run *run, kl_dict *dict, kl_value source) {
    const kl_list pairs =
        source.kind == KL_DICT ? kl_dict_pairs(run, source.dict) : kl_value_items(run, source);
    for (size_t i = 0; i < pairs.count; i++) {
        const kl_list pair = kl_value_items(run, pairs.items[i]);
        if (pair.count != 2) KL_RUN_FAIL(run, "expected pairs of a key and a value");
        kl_dict_set(run, dict, pair.items[0], pair.items[1]);
    }
}

/* Makes a dict or a namespace, as the variant says. */
static kl_value global_mapping(const kl_call *call) {
    kl_value mapping = kl_value_empty_dict(call->run);
    mapping.kind = (kl_value_kind)call->variant;
    const kl_value source = kl_arguments_find(call->arguments, 0, (kl_string){0});
    if (source.kind != KL_ABSENT) update(call->run, mapping.dict, source);
    if (kl_arguments_split(call->run, call->arguments, mapping.dict).count > 1) {
        KL_RUN_FAIL(call->run, "expected at most one argument without a name");
    }
    return mapping;
}

static kl_value global_raise_exception(const kl_call *call) {
    const kl_string message = kl_value_print(call->run, call->given[0]);
    KL_RUN_FAIL(call->run, "%s", kl_string_terminated(call->run, message));
}

const kl_builtin kl_jinja_globals[] = {
    {"dict", global_mapping, KL_DICT, .required = KL_VARIADIC},
    {"namespace", global_mapping, KL_NAMESPACE, .required = KL_VARIADIC},
    {"raise_exception", global_raise_exception, .required = 1, .parameters = {"message"}},
    {"range", global_range, .required = 1, .parameters = {"start", "stop", "step"}},
    {"strftime_now", kl_jinja_strftime_now, .required = 1, .parameters = {"format"}},
    {.name = "cycler"},
    {.name = "joiner"},
    {.name = "lipsum"},
    {0}};
