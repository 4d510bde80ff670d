#include <string.h>

#include "text/jinja/interpreter.h"

kl_scope *kl_scope_open(kl_interpreter *interpreter, kl_scope *parent) {
    kl_scope *scope = interpreter->spare_scopes;
    if (scope) {
        interpreter->spare_scopes = scope->parent;
    } else {
        scope = kl_run_keep(interpreter->run, &(kl_scope){0}, sizeof *scope);
    }
    scope->parent = parent;
    scope->count = 0;
    return scope;
}

void kl_scope_close(kl_interpreter *interpreter, kl_scope *scope) {
    if (scope->captured) return;
    scope->parent = interpreter->spare_scopes;
    interpreter->spare_scopes = scope;
}

void kl_scope_capture(kl_scope *scope) {
    for (; scope && !scope->captured; scope = scope->parent) scope->captured = true;
}

static kl_argument *find_variable(kl_run *run, const kl_scope *scope, kl_string name) {
    kl_run_spend_bytes(run, scope->count * name.length / 4);
    for (size_t i = 0; i < scope->count; i++) {
        if (kl_string_equals(scope->variables[i].name, name)) return &scope->variables[i];
    }
    return NULL;
}

void kl_scope_set(kl_run *run, kl_scope *scope, kl_string name, kl_value value) {
    kl_argument *variable = find_variable(run, scope, name);
    if (!variable) {
        if (scope->count == scope->capacity) {
            scope->capacity = 2 * scope->capacity + 4;
            kl_argument *larger = kl_run_allocate(run, scope->capacity, sizeof *larger);
            if (scope->count) memcpy(larger, scope->variables, scope->count * sizeof *larger);
            scope->variables = larger;
        }
        variable = &scope->variables[scope->count++];
    }
    *variable = (kl_argument){name, value};
}

kl_value kl_scope_get(kl_run *run, const kl_scope *scope, kl_string name) {
    for (; scope; scope = scope->parent) {
        const kl_argument *variable = find_variable(run, scope, name);
        if (variable) return variable->value;
    }
    const kl_builtin *global = kl_jinja_find_global(name);
    if (!global) return kl_value_undefined(name);
    return (kl_value){.kind = KL_FUNCTION, .function = {global, NULL}};
}

static void unpack(kl_run *run, kl_scope *scope, const kl_expression *target, kl_list items) {
    size_t used = 0;
    for (; target && used < items.count; target = target->next) {
        kl_scope_assign(run, scope, target, items.items[used++]);
    }
    if (target || used < items.count) {
        KL_RUN_FAIL(run, "too %s values to unpack", target ? "few" : "many");
    }
}

void kl_scope_assign(kl_run *run, kl_scope *scope, const kl_expression *target, kl_value value) {
    if (target->kind == KL_EXPRESSION_NAME) {
        kl_scope_set(run, scope, target->name, value);
    } else if (target->kind == KL_EXPRESSION_TUPLE) {
        unpack(run, scope, target->operands, kl_value_items(run, value));
    } else {
        const kl_value owner = kl_scope_get(run, scope, target->subject->name);
        if (owner.kind != KL_NAMESPACE) kl_value_reject(run, owner, "a namespace to assign to");
        kl_dict_set(run, owner.dict, kl_value_string(target->name), value);
    }
}
