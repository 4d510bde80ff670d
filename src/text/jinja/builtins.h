/* The filters, tests, methods and global functions that templates may use. */
#ifndef KEEL_TEXT_JINJA_BUILTINS_H
#define KEEL_TEXT_JINJA_BUILTINS_H

#include "text/jinja/value.h"

typedef struct kl_argument {
    kl_string name; /* empty if it is passed by position */
    kl_value value;
} kl_argument;

/* Those without a name come first. */
typedef struct kl_arguments {
    const kl_argument *items;
    size_t count;
} kl_arguments;

enum { KL_MAX_PARAMETERS = 4 };

typedef struct kl_call {
    kl_run *run;
    kl_value self;                     /* what is filtered or tested, or has the method */
    int variant;                       /* the builtin's */
    kl_value given[KL_MAX_PARAMETERS]; /* one for each parameter, KL_ABSENT if omitted */
    kl_arguments arguments;            /* as they were passed */
} kl_call;

/* In place of a count of required parameters: the function reads `arguments` for itself. */
enum { KL_VARIADIC = -1 };

/* A table of these ends with a NULL name. */
typedef struct kl_builtin {
    const char *name;
    kl_value (*function)(const kl_call *call); /* NULL if Jinja has it and we do not */
    int variant;                               /* tells apart builtins that share a function */
    int required;
    const char *parameters[KL_MAX_PARAMETERS];
} kl_builtin;

extern const kl_builtin kl_jinja_scalar_filters[], kl_jinja_sequence_filters[], kl_jinja_tests[],
    kl_jinja_string_methods[], kl_jinja_list_methods[], kl_jinja_dict_methods[],
    kl_jinja_loop_methods[], kl_jinja_globals[];

/* These give NULL for an unknown name. */
const kl_builtin *kl_jinja_find_filter(kl_string name);
const kl_builtin *kl_jinja_find_test(kl_string name);
const kl_builtin *kl_jinja_find_method(kl_value_kind kind, kl_string name);
const kl_builtin *kl_jinja_find_global(kl_string name);

kl_value kl_builtin_call(kl_run *run, const kl_builtin *builtin, kl_value self,
                         kl_arguments arguments);

/* `kind` is a word such as "filter". */
_Noreturn void kl_builtin_refuse(kl_run *run, const char *kind, kl_string name);

/* The argument for a parameter with this position and name, or KL_ABSENT. */
kl_value kl_arguments_find(kl_arguments arguments, size_t position, kl_string name);

/* Gives the arguments without a name, and sets the others in `named`. */
kl_list kl_arguments_split(kl_run *run, kl_arguments arguments, kl_dict *named);

/* The optional integer argument at `index`. */
int64_t kl_call_integer(const kl_call *call, size_t index, int64_t otherwise);

/* The optional string argument at `index`, or NULL. */
const kl_string *kl_call_string(const kl_call *call, size_t index);

/* Formats the local time now or, if it is bound to an integer, that many seconds after 1970. */
kl_value kl_jinja_strftime_now(const kl_call *call);

#endif
