#include "text/grammar/regex_syntax.h"

enum { DEEPEST_GROUP = 100, LARGEST_COUNT = 100000000 };

void *kl_regex_invalid(kl_regex_parser *parser, const char *reason) {
    return kl_refuse(parser->compiler, KEEL_INVALID_ARGUMENT, "invalid pattern at byte %zu: %s",
                     parser->offset, reason);
}

void *kl_regex_unsupported(kl_regex_parser *parser, const char *construct) {
    return kl_refuse(parser->compiler, KEEL_UNSUPPORTED,
                     "%s cannot be enforced (at byte %zu of the pattern)", construct,
                     parser->offset);
}

bool kl_regex_skip(kl_regex_parser *parser, const char *text) {
    const size_t length = strlen(text);
    if (parser->pattern.length - parser->offset < length ||
        memcmp(parser->pattern.data + parser->offset, text, length) != 0)
        return false;
    parser->offset += length;
    return true;
}

/* The next byte, or -1. */
static int peek(const kl_regex_parser *parser) {
    if (parser->offset == parser->pattern.length) return -1;
    return (unsigned char)parser->pattern.data[parser->offset];
}

static void adopt(kl_regex *parent, kl_regex *child) {
    if (!parent || !child) return;
    child->previous_sibling = parent->last_child;
    parent->last_child = child;
}

static kl_regex *make(kl_regex_parser *parser, kl_regex_kind kind, kl_regex *child) {
    kl_regex *regex = kl_allocate(parser->compiler, 1, sizeof *regex);
    if (regex) regex->kind = kind;
    adopt(regex, child);
    return regex;
}

static kl_regex *read_choice(kl_regex_parser *parser);

static kl_regex *read_inside(kl_regex_parser *parser) {
    if (++parser->depth > DEEPEST_GROUP) return kl_regex_invalid(parser, "groups nest too deeply");
    kl_regex *inside = read_choice(parser);
    parser->depth--;
    return kl_regex_skip(parser, ")") ? inside : kl_regex_invalid(parser, "a ( is not closed");
}

static kl_regex *read_group(kl_regex_parser *parser) {
    if (kl_regex_skip(parser, "?=")) return make(parser, KL_REGEX_AHEAD, read_inside(parser));
    if (kl_regex_skip(parser, "?!")) return make(parser, KL_REGEX_NOT_AHEAD, read_inside(parser));
    if (kl_regex_skip(parser, "?<=") || kl_regex_skip(parser, "?<!"))
        return kl_regex_unsupported(parser, "a look-behind");
    if (kl_regex_skip(parser, "?<") || kl_regex_skip(parser, "?P<")) {
        while (peek(parser) >= 0 && !kl_regex_skip(parser, ">")) parser->offset++;
    } else if (!kl_regex_skip(parser, "?:") && peek(parser) == '?') {
        return kl_regex_unsupported(parser, "a flag or special group");
    }
    return read_inside(parser);
}

/* -1 if no digit comes next. */
static int32_t read_count(kl_regex_parser *parser) {
    int32_t count = -1;
    for (; peek(parser) >= '0' && peek(parser) <= '9'; parser->offset++) {
        count = KL_MIN(KL_MAX(count, 0) * 10 + peek(parser) - '0', LARGEST_COUNT);
    }
    return count;
}

/* A brace that starts no count stands for itself. */
static bool read_quantifier(kl_regex_parser *parser, int32_t *least, int32_t *most) {
    const size_t start = parser->offset;
    *least = peek(parser) == '+';
    *most = peek(parser) == '?' ? 1 : -1;
    if (kl_regex_skip(parser, "*") || kl_regex_skip(parser, "+") || kl_regex_skip(parser, "?"))
        return true;
    if (!kl_regex_skip(parser, "{")) return false;
    const int32_t first = read_count(parser);
    *least = KL_MAX(first, 0);
    *most = kl_regex_skip(parser, ",") ? read_count(parser) : first;
    if ((first >= 0 || *most >= 0) && kl_regex_skip(parser, "}")) return true;
    parser->offset = start;
    return false;
}

static kl_regex *read_atom(kl_regex_parser *parser) {
    int32_t least, most;
    if (read_quantifier(parser, &least, &most))
        return kl_regex_invalid(parser, "there is nothing to repeat");
    if (kl_regex_skip(parser, "(")) return read_group(parser);
    if (kl_regex_skip(parser, "^") || kl_regex_skip(parser, "\\A"))
        return make(parser, KL_REGEX_START, NULL);
    if (kl_regex_skip(parser, "$") || kl_regex_skip(parser, "\\Z") || kl_regex_skip(parser, "\\z"))
        return make(parser, KL_REGEX_END, NULL);
    if (kl_regex_skip(parser, "\\b") || kl_regex_skip(parser, "\\B"))
        return kl_regex_unsupported(parser, "a word boundary");
    kl_regex *regex = make(parser, KL_REGEX_CHARACTER, NULL);
    if (regex) regex->characters = kl_regex_read_characters(parser);
    return regex;
}

static kl_regex *read_repeat(kl_regex_parser *parser) {
    kl_regex *atom = read_atom(parser);
    int32_t least, most;
    if (!read_quantifier(parser, &least, &most)) return atom;
    if (most >= 0 && most < least) return kl_regex_invalid(parser, "the counts are out of order");
    if (kl_regex_skip(parser, "+")) return kl_regex_unsupported(parser, "a possessive quantifier");
    kl_regex_skip(parser, "?"); /* a lazy quantifier matches the same texts */
    kl_regex *repeat = make(parser, KL_REGEX_REPEAT, atom);
    if (!repeat) return NULL;
    repeat->least = least;
    repeat->most = most;
    return repeat;
}

static kl_regex *read_choice(kl_regex_parser *parser) {
    kl_regex *choice = make(parser, KL_REGEX_CHOICE, NULL);
    do {
        kl_regex *sequence = make(parser, KL_REGEX_SEQUENCE, NULL);
        while (!kl_failed(parser->compiler) && peek(parser) >= 0 && peek(parser) != '|' &&
               peek(parser) != ')')
            adopt(sequence, read_repeat(parser));
        adopt(choice, sequence);
    } while (kl_regex_skip(parser, "|"));
    return choice;
}

kl_regex *kl_regex_parse(kl_compiler *compiler, kl_span pattern) {
    kl_regex_parser parser = {.compiler = compiler, .pattern = pattern};
    kl_regex *regex = read_choice(&parser);
    if (peek(&parser) >= 0) kl_regex_invalid(&parser, "a ) closes nothing");
    return kl_failed(compiler) ? NULL : regex;
}
