/* A parsed pattern. */
#ifndef KEEL_TEXT_GRAMMAR_REGEX_SYNTAX_H
#define KEEL_TEXT_GRAMMAR_REGEX_SYNTAX_H

#include "text/grammar/dfa.h"

typedef enum kl_regex_kind {
    KL_REGEX_CHARACTER,
    KL_REGEX_SEQUENCE,
    KL_REGEX_CHOICE,
    KL_REGEX_REPEAT,
    KL_REGEX_START,
    KL_REGEX_END,
    KL_REGEX_AHEAD,
    KL_REGEX_NOT_AHEAD
} kl_regex_kind;

typedef struct kl_regex {
    kl_regex_kind kind;
    struct kl_regex *last_child, *previous_sibling;
    kl_dfa_state characters; /* each edge's target is 0 */
    int32_t least, most;     /* `most` is -1 for no limit */
} kl_regex;

typedef struct kl_regex_parser {
    kl_compiler *compiler;
    kl_span pattern;
    size_t offset;
    int depth;
} kl_regex_parser;

kl_regex *kl_regex_parse(kl_compiler *compiler, kl_span pattern);

/* Moves past `text` if it comes next. */
bool kl_regex_skip(kl_regex_parser *parser, const char *text);

/* Reads what stands for one character: a class, a dot, an escape or the character itself. */
kl_dfa_state kl_regex_read_characters(kl_regex_parser *parser);

/* Fails at the parser's offset. Both give NULL. */
void *kl_regex_invalid(kl_regex_parser *parser, const char *reason);
void *kl_regex_unsupported(kl_regex_parser *parser, const char *construct);

#endif
