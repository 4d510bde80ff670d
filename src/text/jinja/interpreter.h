/* Walks the tree of a template. */
#ifndef KEEL_TEXT_JINJA_INTERPRETER_H
#define KEEL_TEXT_JINJA_INTERPRETER_H

#include "text/jinja/builtins.h"
#include "text/jinja/syntax.h"

/* The variables of the template, of a macro call or of one pass through a loop. */
typedef struct kl_scope {
    struct kl_scope *parent;
    kl_argument *variables;
    size_t count, capacity;
    bool captured; /* a value refers to it, so it must not be used again once closed */
} kl_scope;

/* Scopes and arguments are recycled, so that an inner loop costs steps but no memory. */
typedef struct kl_interpreter {
    kl_run *run;
    kl_scope *spare_scopes; /* chained through `parent` */
    kl_argument *arguments; /* a stack that holds those of every call in progress */
    size_t argument_count;
} kl_interpreter;

enum { KL_MAX_PENDING_ARGUMENTS = 2048 };

kl_scope *kl_scope_open(kl_interpreter *interpreter, kl_scope *parent);
void kl_scope_close(kl_interpreter *interpreter, kl_scope *scope);
void kl_scope_capture(kl_scope *scope);
void kl_scope_set(kl_run *run, kl_scope *scope, kl_string name, kl_value value);

/* Looks in the scope, then its parents, then among the global functions. */
kl_value kl_scope_get(kl_run *run, const kl_scope *scope, kl_string name);

/* Sets a name or an attribute of a namespace, or unpacks into a tuple of those. */
void kl_scope_assign(kl_run *run, kl_scope *scope, const kl_expression *target, kl_value value);

kl_value kl_jinja_evaluate(kl_interpreter *interpreter, kl_scope *scope,
                           const kl_expression *expression);

/* Passes the text of a block through a chain of filters, which may be NULL. */
kl_value kl_jinja_filter_block(kl_interpreter *interpreter, kl_scope *scope,
                               const kl_expression *filters, kl_string text);

/* Evaluates a call, or a filter or test of `subject`. */
kl_value kl_jinja_call(kl_interpreter *interpreter, kl_scope *scope, const kl_expression *call);
kl_value kl_jinja_apply(kl_interpreter *interpreter, kl_scope *scope, const kl_expression *node,
                        kl_value subject);

typedef enum kl_flow { KL_FLOW_NEXT, KL_FLOW_BREAK, KL_FLOW_CONTINUE } kl_flow;

/* Runs a chain of statements and appends what they print to `out`. */
kl_flow kl_jinja_execute(kl_interpreter *interpreter, kl_scope *scope,
                         const kl_statement *statements, kl_string *out);

#endif
