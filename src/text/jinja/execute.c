/* Statements. */
#include "text/jinja/loop.h"
#include "text/jinja/repr.h"

static kl_flow execute_if(kl_interpreter *interpreter, kl_scope *scope,
                          const kl_statement *statement, kl_string *out) {
    const bool holds =
        kl_value_is_true(kl_jinja_evaluate(interpreter, scope, statement->condition));
    return kl_jinja_execute(interpreter, scope, holds ? statement->body : statement->otherwise,
                            out);
}

static kl_flow execute_with(kl_interpreter *interpreter, kl_scope *scope,
                            const kl_statement *statement, kl_string *out) {
    kl_scope *inner = kl_scope_open(interpreter, scope);
    for (const kl_expression *binding = statement->value; binding; binding = binding->next) {
        kl_scope_set(interpreter->run, inner, binding->name,
                     kl_jinja_evaluate(interpreter, scope, binding->subject));
    }
    const kl_flow flow = kl_jinja_execute(interpreter, inner, statement->body, out);
    kl_scope_close(interpreter, inner);
    return flow;
}

static kl_flow execute_capture(kl_interpreter *interpreter, kl_scope *scope,
                               const kl_statement *statement, kl_string *out) {
    kl_run *run = interpreter->run;
    kl_scope *inner = kl_scope_open(interpreter, scope);
    kl_string text = {0};
    const kl_flow flow = kl_jinja_execute(interpreter, inner, statement->body, &text);
    if (flow == KL_FLOW_NEXT) {
        const kl_value value = kl_jinja_filter_block(interpreter, inner, statement->value, text);
        if (statement->target) {
            kl_scope_assign(run, scope, statement->target, value);
        } else {
            kl_string_append(run, out, kl_value_to_string(run, value));
        }
    }
    kl_scope_close(interpreter, inner);
    return flow;
}

static kl_flow execute(kl_interpreter *interpreter, kl_scope *scope, const kl_statement *statement,
                       kl_string *out) {
    kl_run *run = interpreter->run;
    switch (statement->kind) {
    case KL_STATEMENT_PRINT:
        kl_string_append(
            run, out, kl_value_print(run, kl_jinja_evaluate(interpreter, scope, statement->value)));
        break;
    case KL_STATEMENT_SET:
        kl_scope_assign(run, scope, statement->target,
                        kl_jinja_evaluate(interpreter, scope, statement->value));
        break;
    case KL_STATEMENT_MACRO:
        kl_scope_capture(scope);
        kl_scope_assign(run, scope, statement->target,
                        (kl_value){.kind = KL_MACRO, .macro = {statement, scope}});
        break;
    case KL_STATEMENT_IF: return execute_if(interpreter, scope, statement, out);
    case KL_STATEMENT_FOR: return kl_loop_execute(interpreter, scope, statement, out);
    case KL_STATEMENT_WITH: return execute_with(interpreter, scope, statement, out);
    case KL_STATEMENT_CAPTURE: return execute_capture(interpreter, scope, statement, out);
    case KL_STATEMENT_BREAK: return KL_FLOW_BREAK;
    case KL_STATEMENT_CONTINUE: return KL_FLOW_CONTINUE;
    }
    return KL_FLOW_NEXT;
}

kl_flow kl_jinja_execute(kl_interpreter *interpreter, kl_scope *scope,
                         const kl_statement *statements, kl_string *out) {
    kl_run_enter(interpreter->run);
    kl_flow flow = KL_FLOW_NEXT;
    for (; statements && flow == KL_FLOW_NEXT; statements = statements->next) {
        interpreter->run->line = statements->line;
        kl_run_spend(interpreter->run, 1);
        flow = execute(interpreter, scope, statements, out);
    }
    kl_run_leave(interpreter->run);
    return flow;
}
