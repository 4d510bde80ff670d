/* Literals, names and brackets, and what may follow them. */
#include "text/jinja/builtins.h"
#include "text/jinja/parser.h"

static kl_expression *constant(kl_parser *parser, kl_value value) {
    /* Threads share a compiled template, and a string without origins never grows in place. */
    if (value.kind == KL_STRING) value.string.origins = NULL;
    kl_expression *node = kl_parser_node(parser, KL_EXPRESSION_CONSTANT, NULL);
    node->value = value;
    return node;
}

static bool is_string(const kl_lexeme *lexeme) {
    return lexeme->value.kind == KL_STRING;
}

static kl_expression *parse_literal(kl_parser *parser) {
    kl_value value = kl_parser_take(parser)->value;
    while (value.kind == KL_STRING && is_string(parser->next)) {
        kl_string_append(parser->run, &value.string, kl_parser_take(parser)->value.string);
    }
    return constant(parser, value);
}

static kl_expression *parse_name(kl_parser *parser) {
    const kl_string name = kl_parser_take(parser)->text;
    const bool is_true = kl_string_is(name, "true") || kl_string_is(name, "True");
    if (is_true || kl_string_is(name, "false") || kl_string_is(name, "False")) {
        return constant(parser, kl_value_boolean(is_true));
    }
    if (kl_string_is(name, "none") || kl_string_is(name, "None")) {
        return constant(parser, kl_value_none());
    }
    kl_expression *node = kl_parser_node(parser, KL_EXPRESSION_NAME, NULL);
    node->name = name;
    return node;
}

/* Builds a list or tuple of constants once, so that `role in ['a', 'b']` allocates nothing. */
static kl_expression *fold_constants(kl_parser *parser, kl_expression *node) {
    if (node->kind != KL_EXPRESSION_LIST && node->kind != KL_EXPRESSION_TUPLE) return node;
    size_t count = 0;
    for (const kl_expression *item = node->operands; item; item = item->next, count++) {
        if (item->kind != KL_EXPRESSION_CONSTANT) return node;
    }
    const kl_list list = kl_list_allocate(parser->run, count);
    kl_value *slot = list.items;
    for (const kl_expression *item = node->operands; item; item = item->next) *slot++ = item->value;
    const kl_value_kind kind = node->kind == KL_EXPRESSION_LIST ? KL_LIST : KL_TUPLE;
    return constant(parser, kl_value_list(kind, list));
}

static kl_expression *parse_collection(kl_parser *parser, kl_expression_kind kind,
                                       const char *closer) {
    kl_expression *node = kl_parser_node(parser, kind, NULL);
    for (kl_expression **link = &node->operands;
         kl_parser_next_item(parser, link == &node->operands, closer); link = &(*link)->next) {
        *link = kl_parse_expression(parser);
        if (kind != KL_EXPRESSION_DICT) continue;
        kl_parser_expect(parser, ":");
        link = &(*link)->next;
        *link = kl_parse_expression(parser);
    }
    return fold_constants(parser, node);
}

static kl_expression *parse_primary(kl_parser *parser) {
    if (parser->next->kind == KL_LEXEME_LITERAL) return parse_literal(parser);
    if (parser->next->kind == KL_LEXEME_NAME) return parse_name(parser);
    if (kl_parser_accept(parser, "[")) return parse_collection(parser, KL_EXPRESSION_LIST, "]");
    if (kl_parser_accept(parser, "{")) return parse_collection(parser, KL_EXPRESSION_DICT, "}");
    if (!kl_parser_accept(parser, "(")) kl_parser_reject(parser, "an expression");
    if (kl_parser_accept(parser, ")")) return kl_parser_node(parser, KL_EXPRESSION_TUPLE, NULL);
    kl_expression *node = kl_parse_tuple(parser, true);
    kl_parser_expect(parser, ")");
    return fold_constants(parser, node);
}

/* Parses what follows the opening parenthesis into `call`. */
static kl_expression *parse_arguments(kl_parser *parser, kl_expression *call) {
    bool after_keyword = false;
    for (kl_expression **link = &call->operands;
         kl_parser_next_item(parser, link == &call->operands, ")"); link = &(*link)->next) {
        if (kl_parser_accept(parser, "*") || kl_parser_accept(parser, "**")) {
            kl_run_fail_as(parser->run, KEEL_UNSUPPORTED, "unpacking arguments is not supported");
        }
        if (parser->next->kind == KL_LEXEME_NAME && kl_lexeme_is(parser->next->next, "=")) {
            const kl_string name = kl_parser_expect_name(parser);
            kl_parser_expect(parser, "=");
            *link = kl_parser_node(parser, KL_EXPRESSION_KEYWORD, kl_parse_expression(parser));
            (*link)->name = name;
            after_keyword = true;
        } else {
            if (after_keyword) kl_parser_reject(parser, "another argument with a name");
            *link = kl_parse_expression(parser);
        }
    }
    return call;
}

static kl_expression *parse_call(kl_parser *parser, kl_expression *callee) {
    return parse_arguments(parser, kl_parser_node(parser, KL_EXPRESSION_CALL, callee));
}

static kl_expression *parse_bound(kl_parser *parser) {
    const bool is_omitted = kl_lexeme_is(parser->next, ":") || kl_lexeme_is(parser->next, "]");
    return is_omitted ? constant(parser, kl_value_none()) : kl_parse_expression(parser);
}

static kl_expression *parse_subscript(kl_parser *parser, kl_expression *subject) {
    kl_expression *node = kl_parser_node(parser, KL_EXPRESSION_ITEM, subject);
    node->operands = parse_bound(parser);
    if (kl_parser_accept(parser, ":")) {
        node->kind = KL_EXPRESSION_SLICE;
        kl_expression *stop = node->operands->next = parse_bound(parser);
        stop->next =
            kl_parser_accept(parser, ":") ? parse_bound(parser) : constant(parser, kl_value_none());
    }
    kl_parser_expect(parser, "]");
    return node;
}

static kl_expression *parse_attribute(kl_parser *parser, kl_expression *subject) {
    kl_expression *node = kl_parser_node(parser, KL_EXPRESSION_ATTRIBUTE, subject);
    if (parser->next->value.kind == KL_INTEGER) {
        node->kind = KL_EXPRESSION_ITEM;
        node->operands = parse_literal(parser);
    } else {
        node->name = kl_parser_expect_name(parser);
    }
    return node;
}

kl_expression *kl_parse_operand(kl_parser *parser) {
    for (kl_expression *node = parse_primary(parser);;) {
        if (kl_parser_accept(parser, ".")) {
            node = parse_attribute(parser, node);
        } else if (kl_parser_accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (kl_parser_accept(parser, "(")) {
            node = parse_call(parser, node);
        } else {
            return node;
        }
    }
}

/* An unknown filter or test fails only when it is reached, since templates written for several
 * engines keep such names behind conditions. */
kl_expression *kl_parse_filter(kl_parser *parser, kl_expression *subject) {
    kl_expression *node = kl_parser_node(parser, KL_EXPRESSION_FILTER, subject);
    node->name = kl_parser_expect_name(parser);
    node->builtin = kl_jinja_find_filter(node->name);
    return kl_parser_accept(parser, "(") ? parse_arguments(parser, node) : node;
}

static bool starts_bare_argument(const kl_lexeme *lexeme) {
    if (lexeme->kind == KL_LEXEME_NAME) {
        return !kl_lexeme_is(lexeme, "else") && !kl_lexeme_is(lexeme, "or") &&
               !kl_lexeme_is(lexeme, "and");
    }
    return lexeme->kind == KL_LEXEME_LITERAL || kl_lexeme_is(lexeme, "[") ||
           kl_lexeme_is(lexeme, "{");
}

static kl_expression *parse_test(kl_parser *parser, kl_expression *subject) {
    const bool negated = kl_parser_accept(parser, "not");
    kl_expression *node = kl_parser_node(parser, KL_EXPRESSION_TEST, subject);
    node->name = kl_parser_expect_name(parser);
    node->builtin = kl_jinja_find_test(node->name);
    if (kl_parser_accept(parser, "(")) {
        parse_arguments(parser, node);
    } else if (starts_bare_argument(parser->next)) {
        node->operands = kl_parse_operand(parser);
    }
    return negated ? kl_parser_node(parser, KL_EXPRESSION_NOT, node) : node;
}

kl_expression *kl_parse_filters(kl_parser *parser, kl_expression *subject) {
    for (;;) {
        if (kl_parser_accept(parser, "|")) {
            subject = kl_parse_filter(parser, subject);
        } else if (kl_parser_accept(parser, "is")) {
            subject = parse_test(parser, subject);
        } else if (kl_parser_accept(parser, "(")) {
            subject = parse_call(parser, subject);
        } else {
            return subject;
        }
    }
}
