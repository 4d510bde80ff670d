/* Expressions, from the operator that binds least to the one that binds most. */
#include "base/sizes.h"
#include "text/jinja/parser.h"

static kl_expression *parse_unary(kl_parser *parser) {
    const bool negates = kl_parser_accept(parser, "-");
    if (!negates && !kl_parser_accept(parser, "+")) return kl_parse_operand(parser);
    kl_run_enter(parser->run);
    kl_expression *node = kl_parser_node(parser, KL_EXPRESSION_SIGN, parse_unary(parser));
    kl_run_leave(parser->run);
    node->value = kl_value_integer(negates ? -1 : 1);
    return node;
}

/* In Jinja every one of these groups to the left, and a sign binds more tightly than a power. */
static const struct arithmetic_operator {
    const char *symbol;
    kl_arithmetic arithmetic;
    int precedence;
} arithmetic_operators[] = {{"+", KL_ADD, 1},         {"-", KL_SUBTRACT, 1},
                            {"~", KL_CONCATENATE, 2}, {"*", KL_MULTIPLY, 3},
                            {"/", KL_DIVIDE, 3},      {"//", KL_FLOOR_DIVIDE, 3},
                            {"%", KL_MODULO, 3},      {"**", KL_POWER, 4}};

static const struct arithmetic_operator *accept_arithmetic(kl_parser *parser, int above) {
    for (size_t i = 0; i < KL_COUNT(arithmetic_operators); i++) {
        const struct arithmetic_operator *candidate = &arithmetic_operators[i];
        if (candidate->precedence > above && kl_parser_accept(parser, candidate->symbol)) {
            return candidate;
        }
    }
    return NULL;
}

static kl_expression *parse_arithmetic(kl_parser *parser, int above) {
    kl_expression *node = kl_parse_filters(parser, parse_unary(parser));
    for (const struct arithmetic_operator *found; (found = accept_arithmetic(parser, above));) {
        node = kl_parser_node(parser, KL_EXPRESSION_ARITHMETIC, node);
        node->arithmetic = found->arithmetic;
        node->operands = parse_arithmetic(parser, found->precedence);
    }
    return node;
}

static bool accept_comparison(kl_parser *parser, kl_comparison *comparison) {
    static const char *const symbols[] = {[KL_EQUAL] = "==",  [KL_NOT_EQUAL] = "!=",
                                          [KL_LESS] = "<",    [KL_LESS_OR_EQUAL] = "<=",
                                          [KL_GREATER] = ">", [KL_GREATER_OR_EQUAL] = ">=",
                                          [KL_IN] = "in",     [KL_NOT_IN] = "not"};
    for (*comparison = KL_EQUAL; *comparison < KL_COUNT(symbols); ++*comparison) {
        if (!kl_parser_accept(parser, symbols[*comparison])) continue;
        if (*comparison == KL_NOT_IN) kl_parser_expect(parser, "in");
        return true;
    }
    return false;
}

static kl_expression *parse_comparisons(kl_parser *parser) {
    kl_expression *left = parse_arithmetic(parser, 0);
    kl_comparison comparison;
    if (!accept_comparison(parser, &comparison)) return left;
    kl_expression *chain = kl_parser_node(parser, KL_EXPRESSION_COMPARISONS, left);
    kl_expression **link = &chain->operands;
    do {
        *link = kl_parser_node(parser, KL_EXPRESSION_COMPARISON, parse_arithmetic(parser, 0));
        (*link)->comparison = comparison;
        link = &(*link)->next;
    } while (accept_comparison(parser, &comparison));
    return chain;
}

static kl_expression *parse_not(kl_parser *parser) {
    kl_run_enter(parser->run);
    kl_expression *node = kl_parser_accept(parser, "not")
                              ? kl_parser_node(parser, KL_EXPRESSION_NOT, parse_not(parser))
                              : parse_comparisons(parser);
    kl_run_leave(parser->run);
    return node;
}

static kl_expression *parse_and(kl_parser *parser) {
    kl_expression *node = parse_not(parser);
    while (kl_parser_accept(parser, "and")) {
        node = kl_parser_node(parser, KL_EXPRESSION_AND, node);
        node->operands = parse_not(parser);
    }
    return node;
}

static kl_expression *parse_or(kl_parser *parser) {
    kl_expression *node = parse_and(parser);
    while (kl_parser_accept(parser, "or")) {
        node = kl_parser_node(parser, KL_EXPRESSION_OR, node);
        node->operands = parse_and(parser);
    }
    return node;
}

kl_expression *kl_parse_expression(kl_parser *parser) {
    kl_expression *node = parse_or(parser);
    while (kl_parser_accept(parser, "if")) {
        kl_expression *chosen = node;
        node = kl_parser_node(parser, KL_EXPRESSION_CONDITIONAL, parse_or(parser));
        node->operands = chosen;
        if (!kl_parser_accept(parser, "else")) continue;
        kl_run_enter(parser->run);
        chosen->next = kl_parse_expression(parser);
        kl_run_leave(parser->run);
    }
    return node;
}

static bool ends_tuple(const kl_lexeme *lexeme) {
    return kl_lexeme_is(lexeme, ")") || kl_lexeme_is(lexeme, "}}") || kl_lexeme_is(lexeme, "%}");
}

kl_expression *kl_parse_tuple(kl_parser *parser, bool with_conditional) {
    kl_expression *(*parse)(kl_parser *) = with_conditional ? kl_parse_expression : parse_or;
    kl_expression *item = parse(parser);
    if (!kl_lexeme_is(parser->next, ",")) return item;
    kl_expression *tuple = kl_parser_node(parser, KL_EXPRESSION_TUPLE, NULL);
    tuple->operands = item;
    while (kl_parser_accept(parser, ",") && !ends_tuple(parser->next)) {
        item = item->next = parse(parser);
    }
    return tuple;
}
