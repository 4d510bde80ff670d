/* A recursive-descent parser for Jinja's grammar. */
#ifndef KEEL_TEXT_JINJA_PARSER_H
#define KEEL_TEXT_JINJA_PARSER_H

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

/* Gives the template's statements; NULL if it has none. */
const kl_statement *kl_jinja_parse(kl_run *run, const kl_lexeme *first);

/* The rest is shared by the parser's own files. */

typedef struct kl_parser {
    kl_run *run;
    const kl_lexeme *next;
    bool in_loop; /* whether `break` and `continue` are allowed here */
} kl_parser;

/* Whether the lexeme is this name or symbol. */
bool kl_lexeme_is(const kl_lexeme *lexeme, const char *text);

const kl_lexeme *kl_parser_take(kl_parser *parser);
bool kl_parser_accept(kl_parser *parser, const char *text);
void kl_parser_expect(kl_parser *parser, const char *text);
kl_string kl_parser_expect_name(kl_parser *parser);
_Noreturn void kl_parser_reject(kl_parser *parser, const char *wanted);

/* Steps to the next item of a list with commas that ends with `closer`; false at its end. */
bool kl_parser_next_item(kl_parser *parser, bool is_first, const char *closer);

kl_expression *kl_parser_node(kl_parser *parser, kl_expression_kind kind, kl_expression *subject)
    __attribute__((returns_nonnull));

kl_expression *kl_parse_expression(kl_parser *parser) __attribute__((returns_nonnull));

/* An expression, or several with commas between them. Where `if` has another meaning,
 * `with_conditional` is false. */
kl_expression *kl_parse_tuple(kl_parser *parser, bool with_conditional);

/* A literal, name or bracketed expression with its attributes, subscripts and calls. */
kl_expression *kl_parse_operand(kl_parser *parser);

/* Any filters, tests and calls that follow `subject`. */
kl_expression *kl_parse_filters(kl_parser *parser, kl_expression *subject);

/* One filter, after its bar. */
kl_expression *kl_parse_filter(kl_parser *parser, kl_expression *subject);

#endif
