/* Expressions. Evaluating an operand moves the run's line, so each operation sets it again. */
#include "text/jinja/access.h"
#include "text/jinja/interpreter.h"

static kl_list evaluate_all(kl_interpreter *interpreter, kl_scope *scope,
                            const kl_expression *items) {
    kl_list list = {0};
    for (; items; items = items->next) {
        kl_list_append(interpreter->run, &list, kl_jinja_evaluate(interpreter, scope, items));
    }
    return list;
}

static kl_value make_dict(kl_run *run, kl_list keys_and_values) {
    const kl_value dict = kl_value_empty_dict(run);
    for (size_t i = 0; i + 1 < keys_and_values.count; i += 2) {
        kl_dict_set(run, dict.dict, keys_and_values.items[i], keys_and_values.items[i + 1]);
    }
    return dict;
}

static bool comparisons_hold(kl_interpreter *interpreter, kl_scope *scope, kl_value left,
                             const kl_expression *chain) {
    for (; chain; chain = chain->next) {
        const kl_value right = kl_jinja_evaluate(interpreter, scope, chain->subject);
        interpreter->run->line = chain->line;
        if (!kl_value_compare(interpreter->run, left, chain->comparison, right)) return false;
        left = right;
    }
    return true;
}

/* Evaluates a node that always needs all of its operands, of which it has up to three. */
static kl_value operate(kl_interpreter *interpreter, kl_scope *scope, const kl_expression *node,
                        kl_value subject) {
    kl_run *run = interpreter->run;
    kl_value operands[3] = {0}, *slot = operands;
    for (const kl_expression *operand = node->operands; operand; operand = operand->next) {
        *slot++ = kl_jinja_evaluate(interpreter, scope, operand);
    }
    run->line = node->line;
    switch (node->kind) {
    case KL_EXPRESSION_ATTRIBUTE: return kl_value_get_attribute(run, subject, node->name);
    case KL_EXPRESSION_ITEM: return kl_value_get_item(run, subject, operands[0]);
    case KL_EXPRESSION_SLICE:
        return kl_value_slice(run, subject, operands[0], operands[1], operands[2]);
    case KL_EXPRESSION_SIGN:
        if (!kl_value_is_number(subject)) kl_value_reject(run, subject, "a number");
        return kl_value_calculate(run, subject, KL_MULTIPLY, node->value);
    default: return kl_value_calculate(run, subject, node->arithmetic, operands[0]);
    }
}

static kl_value evaluate_with_subject(kl_interpreter *interpreter, kl_scope *scope,
                                      const kl_expression *node) {
    const kl_value subject = kl_jinja_evaluate(interpreter, scope, node->subject);
    const kl_expression *chosen = node->operands;
    switch (node->kind) {
    case KL_EXPRESSION_FILTER:
    case KL_EXPRESSION_TEST: return kl_jinja_apply(interpreter, scope, node, subject);
    case KL_EXPRESSION_COMPARISONS:
        return kl_value_boolean(comparisons_hold(interpreter, scope, subject, node->operands));
    case KL_EXPRESSION_NOT: return kl_value_boolean(!kl_value_is_true(subject));
    case KL_EXPRESSION_AND:
        return kl_value_is_true(subject) ? kl_jinja_evaluate(interpreter, scope, chosen) : subject;
    case KL_EXPRESSION_OR:
        return kl_value_is_true(subject) ? subject : kl_jinja_evaluate(interpreter, scope, chosen);
    case KL_EXPRESSION_CONDITIONAL:
        if (!kl_value_is_true(subject)) chosen = chosen->next;
        return chosen ? kl_jinja_evaluate(interpreter, scope, chosen)
                      : kl_value_undefined((kl_string){0});
    default: return operate(interpreter, scope, node, subject);
    }
}

static kl_value evaluate(kl_interpreter *interpreter, kl_scope *scope, const kl_expression *node) {
    switch (node->kind) {
    case KL_EXPRESSION_CONSTANT: return node->value;
    case KL_EXPRESSION_NAME: return kl_scope_get(interpreter->run, scope, node->name);
    case KL_EXPRESSION_LIST:
        return kl_value_list(KL_LIST, evaluate_all(interpreter, scope, node->operands));
    case KL_EXPRESSION_TUPLE:
        return kl_value_list(KL_TUPLE, evaluate_all(interpreter, scope, node->operands));
    case KL_EXPRESSION_DICT:
        return make_dict(interpreter->run, evaluate_all(interpreter, scope, node->operands));
    case KL_EXPRESSION_CALL: return kl_jinja_call(interpreter, scope, node);
    default: return evaluate_with_subject(interpreter, scope, node);
    }
}

kl_value kl_jinja_evaluate(kl_interpreter *interpreter, kl_scope *scope,
                           const kl_expression *expression) {
    interpreter->run->line = expression->line;
    kl_run_enter(interpreter->run);
    const kl_value value = evaluate(interpreter, scope, expression);
    kl_run_leave(interpreter->run);
    return value;
}

kl_value kl_jinja_filter_block(kl_interpreter *interpreter, kl_scope *scope,
                               const kl_expression *filters, kl_string text) {
    if (!filters) return kl_value_string(text);
    kl_run_enter(interpreter->run);
    const kl_value subject = kl_jinja_filter_block(interpreter, scope, filters->subject, text);
    kl_run_leave(interpreter->run);
    return kl_jinja_apply(interpreter, scope, filters, subject);
}
