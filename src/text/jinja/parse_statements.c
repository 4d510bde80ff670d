/* Text and tags. A tag's parser starts after its name and stops before its last `%}`. */
#include "text/jinja/parser.h"

static kl_statement *parse_statement(kl_parser *parser);

static kl_statement *new_statement(kl_parser *parser, kl_statement_kind kind) {
    const kl_statement statement = {.kind = kind, .line = parser->run->line};
    return kl_run_keep(parser->run, &statement, sizeof statement);
}

static bool ends_body(const kl_lexeme *lexeme) {
    if (!kl_lexeme_is(lexeme, "{%")) return lexeme->kind == KL_LEXEME_END;
    const kl_lexeme *name = lexeme->next;
    return kl_lexeme_is(name, "else") || kl_lexeme_is(name, "elif") ||
           kl_string_has_at(name->text, 0, kl_string_of("end"));
}

static kl_statement *parse_statements(kl_parser *parser) {
    kl_run_enter(parser->run);
    kl_statement *first = NULL;
    for (kl_statement **link = &first; !ends_body(parser->next); link = &(*link)->next) {
        *link = parse_statement(parser);
    }
    kl_run_leave(parser->run);
    return first;
}

/* Parses from the end of the opening tag up to the name of the tag that ends the body. */
static kl_statement *parse_body(kl_parser *parser) {
    kl_parser_accept(parser, ":");
    kl_parser_expect(parser, "%}");
    kl_statement *body = parse_statements(parser);
    kl_parser_accept(parser, "{%");
    return body;
}

static kl_statement *parse_last_body(kl_parser *parser, bool in_loop, const char *end) {
    const bool outer = parser->in_loop;
    parser->in_loop = in_loop;
    kl_statement *body = parse_body(parser);
    parser->in_loop = outer;
    kl_parser_expect(parser, end);
    return body;
}

static kl_expression *parse_variable(kl_parser *parser, kl_expression_kind kind) {
    kl_expression *node = kl_parser_node(parser, kind, NULL);
    node->name = kl_parser_expect_name(parser);
    return node;
}

static kl_expression *parse_targets(kl_parser *parser);

static kl_expression *parse_target(kl_parser *parser) {
    if (kl_parser_accept(parser, "(")) {
        kl_run_enter(parser->run);
        kl_expression *targets = parse_targets(parser);
        kl_run_leave(parser->run);
        kl_parser_expect(parser, ")");
        return targets;
    }
    kl_expression *variable = parse_variable(parser, KL_EXPRESSION_NAME);
    if (!kl_parser_accept(parser, ".")) return variable;
    kl_expression *attribute = parse_variable(parser, KL_EXPRESSION_ATTRIBUTE);
    attribute->subject = variable;
    return attribute;
}

static kl_expression *parse_targets(kl_parser *parser) {
    kl_expression *target = parse_target(parser);
    if (!kl_lexeme_is(parser->next, ",")) return target;
    kl_expression *tuple = kl_parser_node(parser, KL_EXPRESSION_TUPLE, NULL);
    tuple->operands = target;
    while (kl_parser_accept(parser, ",") && !kl_lexeme_is(parser->next, ")")) {
        target = target->next = parse_target(parser);
    }
    return tuple;
}

static kl_statement *parse_if(kl_parser *parser) {
    kl_statement *first = NULL, **link = &first;
    do {
        kl_statement *branch = *link = new_statement(parser, KL_STATEMENT_IF);
        branch->condition = kl_parse_tuple(parser, false);
        branch->body = parse_body(parser);
        link = &branch->otherwise;
    } while (kl_parser_accept(parser, "elif"));
    if (kl_parser_accept(parser, "else")) *link = parse_body(parser);
    kl_parser_expect(parser, "endif");
    return first;
}

static kl_statement *parse_for(kl_parser *parser) {
    kl_statement *loop = new_statement(parser, KL_STATEMENT_FOR);
    loop->target = parse_targets(parser);
    kl_parser_expect(parser, "in");
    loop->value = kl_parse_tuple(parser, false);
    if (kl_parser_accept(parser, "if")) loop->condition = kl_parse_expression(parser);
    if (kl_parser_accept(parser, "recursive")) {
        kl_run_fail_as(parser->run, KEEL_UNSUPPORTED, "recursive loops are not supported");
    }
    const bool outer = parser->in_loop;
    parser->in_loop = true;
    loop->body = parse_body(parser);
    parser->in_loop = outer;
    if (kl_parser_accept(parser, "else")) loop->otherwise = parse_body(parser);
    kl_parser_expect(parser, "endfor");
    return loop;
}

static void parse_captured_body(kl_parser *parser, kl_statement *capture, const char *end) {
    while (kl_parser_accept(parser, "|")) capture->value = kl_parse_filter(parser, capture->value);
    capture->body = parse_last_body(parser, parser->in_loop, end);
}

static kl_statement *parse_set(kl_parser *parser) {
    kl_statement *set = new_statement(parser, KL_STATEMENT_SET);
    set->target = parse_targets(parser);
    if (kl_parser_accept(parser, "=")) {
        set->value = kl_parse_tuple(parser, true);
    } else {
        set->kind = KL_STATEMENT_CAPTURE;
        parse_captured_body(parser, set, "endset");
    }
    return set;
}

static kl_statement *parse_filter_block(kl_parser *parser) {
    kl_statement *capture = new_statement(parser, KL_STATEMENT_CAPTURE);
    capture->value = kl_parse_filter(parser, NULL);
    parse_captured_body(parser, capture, "endfilter");
    return capture;
}

static kl_statement *parse_macro(kl_parser *parser) {
    kl_statement *macro = new_statement(parser, KL_STATEMENT_MACRO);
    macro->target = parse_variable(parser, KL_EXPRESSION_NAME);
    kl_parser_expect(parser, "(");
    for (kl_expression **link = &macro->value; kl_parser_next_item(parser, !macro->value, ")");
         link = &(*link)->next) {
        *link = parse_variable(parser, KL_EXPRESSION_KEYWORD);
        if (kl_parser_accept(parser, "=")) (*link)->subject = kl_parse_expression(parser);
    }
    macro->body = parse_last_body(parser, false, "endmacro");
    return macro;
}

static kl_statement *parse_with(kl_parser *parser) {
    kl_statement *with = new_statement(parser, KL_STATEMENT_WITH);
    for (kl_expression **link = &with->value; !kl_lexeme_is(parser->next, "%}");
         link = &(*link)->next) {
        if (with->value) kl_parser_expect(parser, ",");
        *link = parse_variable(parser, KL_EXPRESSION_KEYWORD);
        kl_parser_expect(parser, "=");
        (*link)->subject = kl_parse_expression(parser);
    }
    with->body = parse_last_body(parser, parser->in_loop, "endwith");
    return with;
}

/* transformers marks the assistant's words with this tag. To a prompt it is only a scope. */
static kl_statement *parse_generation(kl_parser *parser) {
    kl_statement *with = new_statement(parser, KL_STATEMENT_WITH);
    with->body = parse_last_body(parser, false, "endgeneration");
    return with;
}

static kl_statement *parse_loop_control(kl_parser *parser, kl_statement_kind kind) {
    if (!parser->in_loop) KL_RUN_FAIL(parser->run, "'break' and 'continue' need a loop");
    return new_statement(parser, kind);
}

static kl_statement *parse_tag(kl_parser *parser) {
    if (kl_parser_accept(parser, "if")) return parse_if(parser);
    if (kl_parser_accept(parser, "for")) return parse_for(parser);
    if (kl_parser_accept(parser, "set")) return parse_set(parser);
    if (kl_parser_accept(parser, "filter")) return parse_filter_block(parser);
    if (kl_parser_accept(parser, "macro")) return parse_macro(parser);
    if (kl_parser_accept(parser, "with")) return parse_with(parser);
    if (kl_parser_accept(parser, "generation")) return parse_generation(parser);
    if (kl_parser_accept(parser, "break")) return parse_loop_control(parser, KL_STATEMENT_BREAK);
    if (kl_parser_accept(parser, "continue")) {
        return parse_loop_control(parser, KL_STATEMENT_CONTINUE);
    }
    const kl_string name = kl_parser_expect_name(parser);
    kl_run_fail_as(parser->run, KEEL_UNSUPPORTED, "the tag '%.*s' is not supported",
                   KL_QUOTE(name));
}

static kl_statement *parse_statement(kl_parser *parser) {
    const kl_lexeme *first = kl_parser_take(parser);
    if (kl_lexeme_is(first, "{%")) {
        kl_statement *tag = parse_tag(parser);
        kl_parser_expect(parser, "%}");
        return tag;
    }
    kl_statement *print = new_statement(parser, KL_STATEMENT_PRINT);
    if (first->kind == KL_LEXEME_TEXT) {
        print->value = kl_parser_node(parser, KL_EXPRESSION_CONSTANT, NULL);
        print->value->value = kl_value_string(first->text);
    } else {
        print->value = kl_parse_tuple(parser, true);
        kl_parser_expect(parser, "}}");
    }
    return print;
}

const kl_statement *kl_jinja_parse(kl_run *run, const kl_lexeme *first) {
    kl_parser parser = {.run = run, .next = first};
    const kl_statement *statements = parse_statements(&parser);
    if (kl_parser_accept(&parser, "{%")) {
        const kl_string name = kl_parser_expect_name(&parser);
        KL_RUN_FAIL(run, "'%.*s' has no opening tag", KL_QUOTE(name));
    }
    return statements;
}
