#include "text/jinja/compare.h"

#include <string.h>

#include "base/sizes.h"

/* A long double holds every int64_t and every double exactly. */
static long double exact(const kl_value *number) {
    return number->kind == KL_FLOAT ? (long double)number->real : (long double)number->integer;
}

static size_t common_prefix(kl_run *run, kl_list a, kl_list b) {
    size_t count = 0;
    kl_run_enter(run);
    while (count < a.count && count < b.count &&
           kl_value_equals(run, &a.items[count], &b.items[count])) {
        count++;
    }
    kl_run_leave(run);
    return count;
}

static bool lists_equal(kl_run *run, kl_list a, kl_list b) {
    return a.count == b.count && common_prefix(run, a, b) == a.count;
}

static bool dicts_equal(kl_run *run, const kl_dict *a, const kl_dict *b) {
    if (a == b) return true;
    bool equal = a->keys.count == b->keys.count;
    kl_run_enter(run);
    for (size_t i = 0; equal && i < a->keys.count; i++) {
        const kl_value other = kl_dict_get(run, b, a->keys.items[i]);
        equal = kl_value_equals(run, &a->values.items[i], &other);
    }
    kl_run_leave(run);
    return equal;
}

bool kl_value_equals(kl_run *run, const kl_value *a, const kl_value *b) {
    if (a->kind == KL_STRING && b->kind == KL_STRING) {
        kl_run_spend_bytes(run, a->string.length == b->string.length ? a->string.length : 0);
        return kl_string_equals(a->string, b->string);
    }
    kl_run_spend(run, 1);
    if (kl_value_is_number(*a) && kl_value_is_number(*b)) return exact(a) == exact(b);
    if (a->kind != b->kind) return false;
    switch (a->kind) {
    case KL_LIST:
    case KL_TUPLE:
    case KL_RANGE: return lists_equal(run, kl_value_items(run, *a), kl_value_items(run, *b));
    case KL_VIEW: kl_run_fail_as(run, KEEL_UNSUPPORTED, "comparing two views is not supported");
    case KL_DICT: return dicts_equal(run, a->dict, b->dict);
    case KL_ITERATOR: return a->unread == b->unread;
    case KL_NAMESPACE: return a->dict == b->dict;
    case KL_LOOP: return a->loop == b->loop;
    case KL_MACRO: return a->macro.definition == b->macro.definition;
    case KL_FUNCTION:
        return a->function.builtin == b->function.builtin && a->function.self == b->function.self;
    default: return true;
    }
}

/* UTF-8 sorts as its code points do. */
static bool string_precedes(kl_run *run, kl_string a, kl_string b) {
    const size_t shorter = KL_MIN(a.length, b.length);
    kl_run_spend_bytes(run, shorter);
    const int order = shorter ? memcmp(a.bytes, b.bytes, shorter) : 0;
    return order ? order < 0 : a.length < b.length;
}

static bool precedes(kl_run *run, kl_value a, kl_value b) {
    while (a.kind == b.kind && (a.kind == KL_LIST || a.kind == KL_TUPLE)) {
        const size_t same = common_prefix(run, a.list, b.list);
        if (same == a.list.count || same == b.list.count) return a.list.count < b.list.count;
        a = a.list.items[same];
        b = b.list.items[same];
    }
    kl_run_spend(run, 1);
    if (kl_value_is_number(a) && kl_value_is_number(b)) return exact(&a) < exact(&b);
    if (a.kind == KL_STRING && b.kind == KL_STRING) return string_precedes(run, a.string, b.string);
    KL_RUN_FAIL(run, "cannot order %s and %s", kl_value_describe(a), kl_value_describe(b));
}

static bool contains(kl_run *run, kl_value container, kl_value item) {
    if (container.kind == KL_STRING) {
        return kl_string_find(run, container.string, kl_value_to_string(run, item), 0) != SIZE_MAX;
    }
    if (container.kind == KL_DICT) return kl_dict_get(run, container.dict, item).kind != KL_ABSENT;
    const kl_list items = kl_value_items(run, container);
    for (size_t i = 0; i < items.count; i++) {
        if (!kl_value_equals(run, &items.items[i], &item)) continue;
        if (container.kind == KL_ITERATOR) {
            *container.unread = kl_list_slice(items, i + 1, items.count);
        }
        return true;
    }
    return false;
}

bool kl_value_compare(kl_run *run, kl_value a, kl_comparison comparison, kl_value b) {
    switch (comparison) {
    case KL_EQUAL: return kl_value_equals(run, &a, &b);
    case KL_NOT_EQUAL: return !kl_value_equals(run, &a, &b);
    case KL_LESS: return precedes(run, a, b);
    case KL_LESS_OR_EQUAL: return precedes(run, a, b) || kl_value_equals(run, &a, &b);
    case KL_GREATER: return precedes(run, b, a);
    case KL_GREATER_OR_EQUAL: return precedes(run, b, a) || kl_value_equals(run, &a, &b);
    case KL_IN: return contains(run, b, a);
    default: return !contains(run, b, a);
    }
}

/* qsort is not stable, and a comparison that fails could not jump out of it safely. */
static void merge_sort(kl_run *run, const kl_value *keys, kl_comparison before, size_t *order,
                       size_t *spare, size_t count) {
    if (count < 2) return;
    const size_t half = count / 2;
    merge_sort(run, keys, before, order, spare, half);
    merge_sort(run, keys, before, order + half, spare, count - half);
    memcpy(spare, order, half * sizeof *order);
    for (size_t left = 0, right = half, merged = 0; left < half; merged++) {
        const bool from_right =
            right < count && kl_value_compare(run, keys[order[right]], before, keys[spare[left]]);
        order[merged] = from_right ? order[right++] : spare[left++];
    }
}

kl_list kl_list_sort(kl_run *run, kl_list items, kl_list keys, bool descending) {
    size_t *order = kl_run_allocate(run, 2 * items.count, sizeof *order);
    for (size_t i = 0; i < items.count; i++) order[i] = i;
    merge_sort(run, keys.items, descending ? KL_GREATER : KL_LESS, order, order + items.count,
               items.count);
    const kl_list sorted = kl_list_allocate(run, items.count);
    for (size_t i = 0; i < items.count; i++) sorted.items[i] = items.items[order[i]];
    return sorted;
}
