#include "text/jinja/loop.h"

/* A loop's condition may read what its body writes, so, as in Jinja, an item is not tested until
 * the loop or one of its attributes needs it. */
struct kl_loop {
    kl_interpreter *interpreter;
    kl_scope *scope; /* around the loop */
    const kl_statement *statement;
    kl_value source; /* a list or a range */
    size_t source_count, tested;
    kl_list passed; /* the items that met the condition, if there is one */
    size_t index;
};

static void test_next_item(kl_loop *loop) {
    kl_interpreter *interpreter = loop->interpreter;
    const kl_value item = kl_value_at(loop->source, loop->tested++);
    kl_scope *scope = kl_scope_open(interpreter, loop->scope);
    kl_scope_assign(interpreter->run, scope, loop->statement->target, item);
    if (kl_value_is_true(kl_jinja_evaluate(interpreter, scope, loop->statement->condition))) {
        kl_list_append(interpreter->run, &loop->passed, item);
    }
    kl_scope_close(interpreter, scope);
}

/* The number of items, counted at least as far as `enough`. */
static size_t count_items(kl_loop *loop, size_t enough) {
    if (!loop->statement->condition) return loop->source_count;
    while (loop->passed.count < enough && loop->tested < loop->source_count) test_next_item(loop);
    return loop->passed.count;
}

/* KL_ABSENT past the end. */
static kl_value item_at(kl_loop *loop, size_t index) {
    if (index >= count_items(loop, index + 1)) return (kl_value){0};
    return loop->statement->condition ? loop->passed.items[index]
                                      : kl_value_at(loop->source, index);
}

kl_value kl_loop_attribute(kl_loop *loop, kl_string name) {
    const int64_t index = (int64_t)loop->index;
    if (kl_string_is(name, "index0")) return kl_value_integer(index);
    if (kl_string_is(name, "index")) return kl_value_integer(index + 1);
    if (kl_string_is(name, "first")) return kl_value_boolean(index == 0);
    if (kl_string_is(name, "last")) {
        return kl_value_boolean(item_at(loop, loop->index + 1).kind == KL_ABSENT);
    }
    if (kl_string_is(name, "previtem") && index > 0) return item_at(loop, loop->index - 1);
    if (kl_string_is(name, "nextitem")) return item_at(loop, loop->index + 1);
    if (kl_string_is(name, "depth")) return kl_value_integer(1);
    if (kl_string_is(name, "depth0")) return kl_value_integer(0);
    const int64_t behind = kl_string_is(name, "length")      ? 0
                           : kl_string_is(name, "revindex")  ? index
                           : kl_string_is(name, "revindex0") ? index + 1
                                                             : -1;
    if (behind < 0) return (kl_value){0};
    return kl_value_integer((int64_t)count_items(loop, SIZE_MAX) - behind);
}

static kl_loop *start_loop(kl_interpreter *interpreter, kl_scope *scope,
                           const kl_statement *statement) {
    kl_run *run = interpreter->run;
    kl_value source = kl_jinja_evaluate(interpreter, scope, statement->value);
    if (source.kind != KL_RANGE) source = kl_value_list(KL_LIST, kl_value_items(run, source));
    if (statement->condition) kl_scope_capture(scope);
    const kl_loop loop = {.interpreter = interpreter,
                          .scope = scope,
                          .statement = statement,
                          .source = source,
                          .source_count = kl_value_length(run, source)};
    return kl_run_keep(run, &loop, sizeof loop);
}

kl_flow kl_loop_execute(kl_interpreter *interpreter, kl_scope *scope, const kl_statement *statement,
                        kl_string *out) {
    kl_run *run = interpreter->run;
    kl_loop *loop = start_loop(interpreter, scope, statement);
    /* Jinja runs the `else` unless some pass reached the end of the body. */
    bool reached_end = false;
    kl_flow flow = KL_FLOW_NEXT;
    for (size_t index = 0; flow != KL_FLOW_BREAK; index++) {
        const kl_value item = item_at(loop, index);
        if (item.kind == KL_ABSENT) break;
        loop->index = index;
        run->line = statement->line;
        kl_scope *pass = kl_scope_open(interpreter, scope);
        kl_scope_assign(run, pass, statement->target, item);
        kl_scope_set(run, pass, kl_string_of("loop"), (kl_value){.kind = KL_LOOP, .loop = loop});
        flow = kl_jinja_execute(interpreter, pass, statement->body, out);
        kl_scope_close(interpreter, pass);
        reached_end |= flow == KL_FLOW_NEXT;
    }
    if (reached_end) return KL_FLOW_NEXT;
    kl_scope *otherwise = kl_scope_open(interpreter, scope);
    flow = kl_jinja_execute(interpreter, otherwise, statement->otherwise, out);
    kl_scope_close(interpreter, otherwise);
    return flow;
}
