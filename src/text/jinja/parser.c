#include "text/jinja/parser.h"

#include <stdio.h>

bool kl_lexeme_is(const kl_lexeme *lexeme, const char *text) {
    return (lexeme->kind == KL_LEXEME_NAME || lexeme->kind == KL_LEXEME_SYMBOL) &&
           kl_string_is(lexeme->text, text);
}

const kl_lexeme *kl_parser_take(kl_parser *parser) {
    const kl_lexeme *taken = parser->next;
    parser->run->line = taken->line;
    if (taken->next) parser->next = taken->next;
    return taken;
}

bool kl_parser_accept(kl_parser *parser, const char *text) {
    if (!kl_lexeme_is(parser->next, text)) return false;
    kl_parser_take(parser);
    return true;
}

void kl_parser_reject(kl_parser *parser, const char *wanted) {
    const kl_lexeme *found = kl_parser_take(parser);
    if (found->kind == KL_LEXEME_END) KL_RUN_FAIL(parser->run, "expected %s, not the end", wanted);
    KL_RUN_FAIL(parser->run, "expected %s, not '%.*s'", wanted, KL_QUOTE(found->text));
}

void kl_parser_expect(kl_parser *parser, const char *text) {
    if (kl_parser_accept(parser, text)) return;
    char quoted[32];
    snprintf(quoted, sizeof quoted, "'%s'", text);
    kl_parser_reject(parser, quoted);
}

kl_string kl_parser_expect_name(kl_parser *parser) {
    if (parser->next->kind != KL_LEXEME_NAME) kl_parser_reject(parser, "a name");
    return kl_parser_take(parser)->text;
}

bool kl_parser_next_item(kl_parser *parser, bool is_first, const char *closer) {
    if (is_first || kl_parser_accept(parser, ",")) return !kl_parser_accept(parser, closer);
    kl_parser_expect(parser, closer);
    return false;
}

kl_expression *kl_parser_node(kl_parser *parser, kl_expression_kind kind, kl_expression *subject) {
    const kl_expression node = {.kind = kind, .line = parser->run->line, .subject = subject};
    return kl_run_keep(parser->run, &node, sizeof node);
}
