#include "text/jinja/access.h"

#include "base/sizes.h"
#include "text/jinja/builtins.h"
#include "text/jinja/loop.h"
#include "text/jinja/string_ops.h"

static bool is_indexable(kl_value value) {
    return value.kind == KL_STRING || value.kind == KL_LIST || value.kind == KL_TUPLE ||
           value.kind == KL_RANGE;
}

static kl_value find_attribute(kl_run *run, kl_value object, kl_string name) {
    if (object.kind == KL_UNDEFINED) kl_value_reject(run, object, "something to look inside");
    if (object.kind == KL_NAMESPACE) return kl_dict_get(run, object.dict, kl_value_string(name));
    const kl_builtin *method = kl_jinja_find_method(object.kind, name);
    if (method) {
        return (kl_value){.kind = KL_FUNCTION,
                          .function = {method, kl_run_keep(run, &object, sizeof object)}};
    }
    return object.kind == KL_LOOP ? kl_loop_attribute(object.loop, name) : (kl_value){0};
}

static kl_string slice_characters(kl_run *run, kl_string string, size_t first, size_t count) {
    string = kl_string_slice(string, kl_string_offset_of(run, string, first), string.length);
    return kl_string_slice(string, 0, kl_string_offset_of(run, string, count));
}

static kl_value find_item(kl_run *run, kl_value object, kl_value key) {
    if (object.kind == KL_UNDEFINED) kl_value_reject(run, object, "something to look inside");
    if (object.kind == KL_DICT && key.kind != KL_LIST && key.kind != KL_DICT) {
        return kl_dict_get(run, object.dict, key);
    }
    if (!is_indexable(object) || !kl_value_is_integer(key)) return (kl_value){0};
    const int64_t length = (int64_t)kl_value_length(run, object);
    const int64_t index = key.integer < 0 ? key.integer + length : key.integer;
    if (index < 0 || index >= length) return (kl_value){0};
    if (object.kind != KL_STRING) return kl_value_at(object, (size_t)index);
    object.string = slice_characters(run, object.string, (size_t)index, 1);
    return object;
}

kl_value kl_value_get_attribute(kl_run *run, kl_value object, kl_string name) {
    kl_value found = find_attribute(run, object, name);
    if (found.kind == KL_ABSENT) found = find_item(run, object, kl_value_string(name));
    return found.kind == KL_ABSENT ? kl_value_undefined(name) : found;
}

kl_value kl_value_get_item(kl_run *run, kl_value object, kl_value key) {
    const kl_string name = key.kind == KL_STRING ? key.string : (kl_string){0};
    kl_value found = find_item(run, object, key);
    if (found.kind == KL_ABSENT && name.length) found = find_attribute(run, object, name);
    return found.kind == KL_ABSENT ? kl_value_undefined(name) : found;
}

/* Going backwards, a slice runs from length - 1 down to, but not including, -1. */
static int64_t resolve_bound(kl_run *run, kl_value bound, int64_t length, bool backwards,
                             bool is_start) {
    const int64_t least = -(int64_t)backwards, most = length - backwards;
    if (!kl_value_is_given(bound)) return is_start == backwards ? most : least;
    const int64_t index = kl_value_to_integer(run, bound);
    return index < 0 ? KL_MAX(index + length, least) : KL_MIN(index, most);
}

kl_value kl_value_slice(kl_run *run, kl_value sequence, kl_value start, kl_value stop,
                        kl_value step) {
    if (!is_indexable(sequence)) kl_value_reject(run, sequence, "something to slice");
    const int64_t stride = kl_value_is_given(step) ? kl_value_to_integer(run, step) : 1;
    if (!stride) KL_RUN_FAIL(run, "the step of a slice is zero");
    const int64_t length = (int64_t)kl_value_length(run, sequence);
    const int64_t first = resolve_bound(run, start, length, stride < 0, true);
    const int64_t end = resolve_bound(run, stop, length, stride < 0, false);
    const kl_value indices = {.kind = KL_RANGE, .range = {first, end, stride}};
    const size_t count = kl_value_length(run, indices);

    if (sequence.kind == KL_STRING && stride == 1) {
        sequence.string = slice_characters(run, sequence.string, (size_t)first, count);
        return sequence;
    }
    const kl_value_kind kind = sequence.kind == KL_TUPLE ? KL_TUPLE : KL_LIST;
    const kl_list items = kl_value_items(run, sequence);
    if (stride == 1) return kl_value_list(kind, kl_list_slice(items, (size_t)first, (size_t)end));
    const kl_list picked = kl_list_allocate(run, count);
    for (size_t i = 0; i < count; i++) {
        picked.items[i] = items.items[kl_value_at(indices, i).integer];
    }
    if (sequence.kind != KL_STRING) return kl_value_list(kind, picked);
    sequence.string = kl_string_join(run, picked, (kl_string){0});
    return sequence;
}
