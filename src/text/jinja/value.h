/* The Python values that a template handles. */
#ifndef KEEL_TEXT_JINJA_VALUE_H
#define KEEL_TEXT_JINJA_VALUE_H

#include "text/jinja/string.h"

typedef enum kl_value_kind {
    KL_ABSENT = 0, /* no value: a missing key or argument. Templates never see it. */
    KL_UNDEFINED,
    KL_NONE,
    KL_BOOLEAN,
    KL_INTEGER,
    KL_FLOAT,
    KL_STRING,
    KL_LIST,
    KL_TUPLE,
    KL_VIEW,     /* a dict's keys(), values() or items() */
    KL_ITERATOR, /* what filters such as `map` give: always true, with no length, read once */
    KL_RANGE,
    KL_DICT,
    KL_NAMESPACE,
    KL_LOOP,
    KL_MACRO,
    KL_FUNCTION
} kl_value_kind;

typedef struct kl_value kl_value;

/* An immutable view, like kl_string. All zeros is the empty list. */
typedef struct kl_list {
    kl_value *items;
    size_t count;
} kl_list;

/* Keeps its keys in the order they were added. All zeros is the empty dict. */
typedef struct kl_dict {
    kl_list keys, values;
} kl_dict;

struct kl_value {
    kl_value_kind kind;
    bool markup; /* a string marked `safe`, which escapes the HTML in what is added to it */
    union {
        int64_t integer; /* also a boolean */
        double real;
        kl_string string; /* also the name of what is undefined */
        kl_list list;     /* a list, tuple or view */
        kl_list *unread;  /* an iterator */
        kl_dict *dict;    /* also a namespace */
        struct kl_loop *loop;
        struct {
            int64_t start, stop, step;
        } range;
        struct {
            const struct kl_statement *definition;
            struct kl_scope *scope;
        } macro;
        struct {
            const struct kl_builtin *builtin;
            const kl_value *self; /* what a method is bound to, or NULL */
        } function;
    };
};

static inline kl_value kl_value_none(void) {
    return (kl_value){.kind = KL_NONE};
}

static inline kl_value kl_value_undefined(kl_string name) {
    return (kl_value){.kind = KL_UNDEFINED, .string = name};
}

static inline kl_value kl_value_boolean(bool truth) {
    return (kl_value){.kind = KL_BOOLEAN, .integer = truth};
}

static inline kl_value kl_value_integer(int64_t integer) {
    return (kl_value){.kind = KL_INTEGER, .integer = integer};
}

static inline kl_value kl_value_float(double real) {
    return (kl_value){.kind = KL_FLOAT, .real = real};
}

static inline kl_value kl_value_string(kl_string string) {
    return (kl_value){.kind = KL_STRING, .string = string};
}

static inline kl_value kl_value_text(const char *text) {
    return kl_value_string(kl_string_of(text));
}

static inline kl_value kl_value_list(kl_value_kind kind, kl_list list) {
    return (kl_value){.kind = kind, .list = list};
}

/* As in Python, a boolean is an integer. */
static inline bool kl_value_is_integer(kl_value value) {
    return value.kind == KL_INTEGER || value.kind == KL_BOOLEAN;
}

static inline bool kl_value_is_number(kl_value value) {
    return kl_value_is_integer(value) || value.kind == KL_FLOAT;
}

/* Whether an optional argument was given as something other than none. */
static inline bool kl_value_is_given(kl_value value) {
    return value.kind != KL_ABSENT && value.kind != KL_NONE;
}

kl_value kl_value_iterator(kl_run *run, kl_list items);
kl_value kl_value_empty_dict(kl_run *run);

/* A list for the caller to fill in. Appending never writes to it, so threads may share it. */
kl_list kl_list_allocate(kl_run *run, size_t count);
kl_list kl_list_slice(kl_list list, size_t start, size_t end);

/* Works as kl_string_append does. */
void kl_list_append(kl_run *run, kl_list *list, kl_value item);

/* These give KL_ABSENT for a missing key. */
kl_value kl_dict_get(kl_run *run, const kl_dict *dict, kl_value key);
kl_value kl_dict_field(kl_run *run, const kl_dict *dict, const char *key);

void kl_dict_set(kl_run *run, kl_dict *dict, kl_value key, kl_value value);
void kl_dict_set_field(kl_run *run, kl_dict *dict, const char *key, kl_value value);

/* Adds a key that is known to be new, in constant time. */
void kl_dict_add(kl_run *run, kl_dict *dict, kl_value key, kl_value value);

/* A (key, value) tuple for each entry. */
kl_list kl_dict_pairs(kl_run *run, const kl_dict *dict);

/* Such as "a string". */
const char *kl_value_describe(kl_value value);

/* Fails with "expected <wanted>, not <what it is>", or with the name of what is undefined. */
_Noreturn void kl_value_reject(kl_run *run, kl_value value, const char *wanted);

/* These reject any other kind of value. */
kl_string kl_value_to_string(kl_run *run, kl_value value);
int64_t kl_value_to_integer(kl_run *run, kl_value value);
double kl_value_to_float(kl_run *run, kl_value value);

bool kl_value_is_true(kl_value value);
size_t kl_value_length(kl_run *run, kl_value value);

/* What iterating over the value gives. This uses up an iterator. */
kl_list kl_value_items(kl_run *run, kl_value value);

/* An item of a list, tuple or range, which must have it. */
kl_value kl_value_at(kl_value sequence, size_t index);

#endif
