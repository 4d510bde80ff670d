/* Cuts a template into lexemes, with Jinja's trim_blocks and lstrip_blocks both on. */
#ifndef KEEL_TEXT_JINJA_LEXER_H
#define KEEL_TEXT_JINJA_LEXER_H

#include "text/jinja/value.h"

typedef enum kl_lexeme_kind {
    KL_LEXEME_END,    /* of the template */
    KL_LEXEME_TEXT,   /* outside any tag */
    KL_LEXEME_NAME,   /* keywords included */
    KL_LEXEME_SYMBOL, /* an operator, a bracket or one of {{ }} {% %} */
    KL_LEXEME_LITERAL /* a string or a number */
} kl_lexeme_kind;

typedef struct kl_lexeme {
    kl_lexeme_kind kind;
    int line;
    kl_string text;
    kl_value value; /* of a literal */
    const struct kl_lexeme *next;
} kl_lexeme;

/* Gives the first lexeme of a chain that ends with KL_LEXEME_END. `source` is copied. */
const kl_lexeme *kl_jinja_lex(kl_run *run, const char *source, size_t length);

/* Reads the string or number at `*cursor`, in NUL-terminated text, and steps over it. Digits that
 * follow a dot are an index, so `after_dot` keeps `a.0.1` from holding a float. */
kl_value kl_jinja_read_string(kl_run *run, const char **cursor);
kl_value kl_jinja_read_number(kl_run *run, const char **cursor, bool after_dot);

#endif
