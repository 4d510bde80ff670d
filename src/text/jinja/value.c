#include "text/jinja/value.h"

#include <string.h>

#include "text/jinja/compare.h"

kl_value kl_value_iterator(kl_run *run, kl_list items) {
    return (kl_value){.kind = KL_ITERATOR, .unread = kl_run_keep(run, &items, sizeof items)};
}

kl_value kl_value_empty_dict(kl_run *run) {
    const kl_dict empty = {0};
    return (kl_value){.kind = KL_DICT, .dict = kl_run_keep(run, &empty, sizeof empty)};
}

/* Spare room at the end of a list's storage holds KL_ABSENT, and a last item closes it. */
kl_list kl_list_allocate(kl_run *run, size_t count) {
    kl_run_spend(run, count);
    kl_value *items = kl_run_allocate(run, count + 1, sizeof *items);
    memset(items, 0, count * sizeof *items);
    items[count] = kl_value_none();
    return (kl_list){items, count};
}

kl_list kl_list_slice(kl_list list, size_t start, size_t end) {
    return start < end ? (kl_list){list.items + start, end - start} : (kl_list){0};
}

void kl_list_append(kl_run *run, kl_list *list, kl_value item) {
    if (!list->items || list->items[list->count].kind != KL_ABSENT) {
        kl_value *items = kl_list_allocate(run, list->count + list->count / 2 + 3).items;
        if (list->items) memcpy(items, list->items, list->count * sizeof *items);
        list->items = items;
    }
    list->items[list->count++] = item;
}

static kl_value *find_slot(kl_run *run, const kl_dict *dict, kl_value key) {
    if (key.kind == KL_LIST || key.kind == KL_DICT) kl_value_reject(run, key, "a hashable key");
    for (size_t i = 0; i < dict->keys.count; i++) {
        if (kl_value_equals(run, &dict->keys.items[i], &key)) return &dict->values.items[i];
    }
    return NULL;
}

kl_value kl_dict_get(kl_run *run, const kl_dict *dict, kl_value key) {
    const kl_value *slot = find_slot(run, dict, key);
    return slot ? *slot : (kl_value){0};
}

kl_value kl_dict_field(kl_run *run, const kl_dict *dict, const char *key) {
    return kl_dict_get(run, dict, kl_value_text(key));
}

void kl_dict_set(kl_run *run, kl_dict *dict, kl_value key, kl_value value) {
    kl_value *slot = find_slot(run, dict, key);
    if (slot) {
        *slot = value;
    } else {
        kl_dict_add(run, dict, key, value);
    }
}

void kl_dict_set_field(kl_run *run, kl_dict *dict, const char *key, kl_value value) {
    kl_dict_set(run, dict, kl_value_text(key), value);
}

void kl_dict_add(kl_run *run, kl_dict *dict, kl_value key, kl_value value) {
    kl_list_append(run, &dict->values, value);
    kl_list_append(run, &dict->keys, key);
}

kl_list kl_dict_pairs(kl_run *run, const kl_dict *dict) {
    const kl_list pairs = kl_list_allocate(run, dict->keys.count);
    for (size_t i = 0; i < pairs.count; i++) {
        const kl_list pair = kl_list_allocate(run, 2);
        pair.items[0] = dict->keys.items[i];
        pair.items[1] = dict->values.items[i];
        pairs.items[i] = kl_value_list(KL_TUPLE, pair);
    }
    return pairs;
}

const char *kl_value_describe(kl_value value) {
    static const char *const names[] = {[KL_ABSENT] = "nothing",
                                        [KL_UNDEFINED] = "an undefined value",
                                        [KL_NONE] = "none",
                                        [KL_BOOLEAN] = "a boolean",
                                        [KL_INTEGER] = "an integer",
                                        [KL_FLOAT] = "a float",
                                        [KL_STRING] = "a string",
                                        [KL_LIST] = "a list",
                                        [KL_TUPLE] = "a tuple",
                                        [KL_VIEW] = "a view of a mapping",
                                        [KL_ITERATOR] = "an iterator",
                                        [KL_RANGE] = "a range",
                                        [KL_DICT] = "a mapping",
                                        [KL_NAMESPACE] = "a namespace",
                                        [KL_LOOP] = "a loop",
                                        [KL_MACRO] = "a macro",
                                        [KL_FUNCTION] = "a function"};
    return names[value.kind];
}

void kl_value_reject(kl_run *run, kl_value value, const char *wanted) {
    if (value.kind == KL_UNDEFINED && value.string.length) {
        KL_RUN_FAIL(run, "'%.*s' is undefined", KL_QUOTE(value.string));
    }
    KL_RUN_FAIL(run, "expected %s, not %s", wanted, kl_value_describe(value));
}

kl_string kl_value_to_string(kl_run *run, kl_value value) {
    if (value.kind != KL_STRING) kl_value_reject(run, value, "a string");
    return value.string;
}

int64_t kl_value_to_integer(kl_run *run, kl_value value) {
    if (!kl_value_is_integer(value)) kl_value_reject(run, value, "an integer");
    return value.integer;
}

double kl_value_to_float(kl_run *run, kl_value value) {
    if (!kl_value_is_number(value)) kl_value_reject(run, value, "a number");
    return value.kind == KL_FLOAT ? value.real : (double)value.integer;
}

static size_t range_length(kl_value value) {
    const bool rising = value.range.step > 0;
    const int64_t low = rising ? value.range.start : value.range.stop;
    const int64_t high = rising ? value.range.stop : value.range.start;
    const uint64_t stride = rising ? (uint64_t)value.range.step : -(uint64_t)value.range.step;
    return low < high ? ((uint64_t)high - (uint64_t)low - 1) / stride + 1 : 0;
}

bool kl_value_is_true(kl_value value) {
    switch (value.kind) {
    case KL_ABSENT:
    case KL_UNDEFINED:
    case KL_NONE: return false;
    case KL_BOOLEAN:
    case KL_INTEGER: return value.integer != 0;
    case KL_FLOAT: return value.real != 0;
    case KL_STRING: return value.string.length != 0;
    case KL_LIST:
    case KL_TUPLE:
    case KL_VIEW: return value.list.count != 0;
    case KL_RANGE: return range_length(value) != 0;
    case KL_DICT: return value.dict->keys.count != 0;
    default: return true;
    }
}

size_t kl_value_length(kl_run *run, kl_value value) {
    switch (value.kind) {
    case KL_UNDEFINED: return 0;
    case KL_STRING: return kl_string_count_characters(run, value.string);
    case KL_LIST:
    case KL_TUPLE:
    case KL_VIEW: return value.list.count;
    case KL_RANGE: return range_length(value);
    case KL_DICT: return value.dict->keys.count;
    default: kl_value_reject(run, value, "something with a length");
    }
}

static kl_list split_characters(kl_run *run, kl_string string) {
    const kl_list characters = kl_list_allocate(run, kl_string_count_characters(run, string));
    for (size_t i = 0, end = 0; i < characters.count; i++) {
        const size_t start = end;
        kl_string_next(string, &end);
        characters.items[i] = kl_value_string(kl_string_slice(string, start, end));
    }
    return characters;
}

kl_list kl_value_items(kl_run *run, kl_value value) {
    kl_list items = {0};
    switch (value.kind) {
    case KL_UNDEFINED: return items;
    case KL_STRING: return split_characters(run, value.string);
    case KL_LIST:
    case KL_TUPLE:
    case KL_VIEW: return value.list;
    case KL_DICT: return value.dict->keys;
    case KL_ITERATOR:
        items = *value.unread;
        *value.unread = (kl_list){0};
        return items;
    case KL_RANGE:
        items = kl_list_allocate(run, range_length(value));
        for (size_t i = 0; i < items.count; i++) items.items[i] = kl_value_at(value, i);
        return items;
    default: kl_value_reject(run, value, "something to iterate over");
    }
}

kl_value kl_value_at(kl_value sequence, size_t index) {
    if (sequence.kind != KL_RANGE) return sequence.list.items[index];
    return kl_value_integer(
        (int64_t)((uint64_t)sequence.range.start + index * (uint64_t)sequence.range.step));
}
