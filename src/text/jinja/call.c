/* Calls of macros, functions, methods, filters and tests. */
#include "text/jinja/access.h"
#include "text/jinja/interpreter.h"

/* Evaluates the arguments of `call` onto the stack. The caller pops them. */
static kl_arguments push_arguments(kl_interpreter *interpreter, kl_scope *scope,
                                   const kl_expression *call) {
    kl_arguments arguments = {interpreter->arguments + interpreter->argument_count, 0};
    for (const kl_expression *node = call->operands; node; node = node->next, arguments.count++) {
        const bool is_named = node->kind == KL_EXPRESSION_KEYWORD;
        const kl_value value =
            kl_jinja_evaluate(interpreter, scope, is_named ? node->subject : node);
        if (interpreter->argument_count == KL_MAX_PENDING_ARGUMENTS) {
            KL_RUN_FAIL(interpreter->run, "past the limit of %d arguments in calls in progress",
                        KL_MAX_PENDING_ARGUMENTS);
        }
        interpreter->arguments[interpreter->argument_count++] =
            (kl_argument){is_named ? node->name : (kl_string){0}, value};
    }
    interpreter->run->line = call->line;
    return arguments;
}

static void bind_parameters(kl_interpreter *interpreter, kl_scope *scope, const kl_statement *macro,
                            kl_arguments arguments) {
    kl_run *run = interpreter->run;
    const int line = run->line;
    size_t position = 0, used = 0;
    for (const kl_expression *parameter = macro->value; parameter; parameter = parameter->next) {
        kl_run_spend(run, arguments.count);
        kl_value value = kl_arguments_find(arguments, position++, parameter->name);
        if (value.kind != KL_ABSENT) {
            used++;
        } else if (parameter->subject) {
            value = kl_jinja_evaluate(interpreter, scope, parameter->subject);
        } else {
            value = kl_value_undefined(parameter->name);
        }
        kl_scope_set(run, scope, parameter->name, value);
    }
    run->line = line;
    if (used < arguments.count) {
        KL_RUN_FAIL(run, "'%.*s' got an argument that it does not take",
                    KL_QUOTE(macro->target->name));
    }
}

static kl_value call_value(kl_interpreter *interpreter, kl_value callee, kl_arguments arguments) {
    if (callee.kind == KL_FUNCTION) {
        const kl_value self = callee.function.self ? *callee.function.self : (kl_value){0};
        return kl_builtin_call(interpreter->run, callee.function.builtin, self, arguments);
    }
    if (callee.kind != KL_MACRO) kl_value_reject(interpreter->run, callee, "something to call");
    kl_scope *scope = kl_scope_open(interpreter, callee.macro.scope);
    bind_parameters(interpreter, scope, callee.macro.definition, arguments);
    kl_string out = {0};
    kl_jinja_execute(interpreter, scope, callee.macro.definition->body, &out);
    kl_scope_close(interpreter, scope);
    return kl_value_string(out);
}

/* A method that is called at once is bound to `*self`, which spares an allocation. */
static kl_value evaluate_callee(kl_interpreter *interpreter, kl_scope *scope,
                                const kl_expression *node, kl_value *self) {
    if (node->kind != KL_EXPRESSION_ATTRIBUTE) return kl_jinja_evaluate(interpreter, scope, node);
    *self = kl_jinja_evaluate(interpreter, scope, node->subject);
    const kl_builtin *method = kl_jinja_find_method(self->kind, node->name);
    if (method) return (kl_value){.kind = KL_FUNCTION, .function = {method, self}};
    const kl_value attribute = kl_value_get_attribute(interpreter->run, *self, node->name);
    if (attribute.kind == KL_UNDEFINED) {
        KL_RUN_FAIL(interpreter->run, "%s has no method '%.*s' that a template may call",
                    kl_value_describe(*self), KL_QUOTE(node->name));
    }
    return attribute;
}

kl_value kl_jinja_call(kl_interpreter *interpreter, kl_scope *scope, const kl_expression *call) {
    kl_value self;
    const kl_value callee = evaluate_callee(interpreter, scope, call->subject, &self);
    const kl_arguments arguments = push_arguments(interpreter, scope, call);
    const kl_value result = call_value(interpreter, callee, arguments);
    interpreter->argument_count -= arguments.count;
    return result;
}

kl_value kl_jinja_apply(kl_interpreter *interpreter, kl_scope *scope, const kl_expression *node,
                        kl_value subject) {
    const kl_arguments arguments = push_arguments(interpreter, scope, node);
    if (!node->builtin) {
        kl_builtin_refuse(interpreter->run, node->kind == KL_EXPRESSION_TEST ? "test" : "filter",
                          node->name);
    }
    const kl_value result = kl_builtin_call(interpreter->run, node->builtin, subject, arguments);
    interpreter->argument_count -= arguments.count;
    return result;
}
