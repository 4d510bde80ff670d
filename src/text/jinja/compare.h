/* Python's equality, order and membership. */
#ifndef KEEL_TEXT_JINJA_COMPARE_H
#define KEEL_TEXT_JINJA_COMPARE_H

#include "text/jinja/value.h"

typedef enum kl_comparison {
    KL_EQUAL,
    KL_NOT_EQUAL,
    KL_LESS,
    KL_LESS_OR_EQUAL,
    KL_GREATER,
    KL_GREATER_OR_EQUAL,
    KL_IN,
    KL_NOT_IN
} kl_comparison;

bool kl_value_equals(kl_run *run, const kl_value *a, const kl_value *b);
bool kl_value_compare(kl_run *run, kl_value a, kl_comparison comparison, kl_value b);

/* A copy of `items` in the stable order of `keys`, which has one key for each. */
kl_list kl_list_sort(kl_run *run, kl_list items, kl_list keys, bool descending);

#endif
