#include "text/jinja/lexer.h"

#include <ctype.h>
#include <string.h>

#include "base/sizes.h"
#include "text/jinja/string_ops.h"
#include "text/utf8.h"

typedef struct lexer {
    kl_run *run; /* its line is the cursor's */
    const char *start, *cursor, *end;
    const kl_lexeme **link; /* where the next lexeme goes */
} lexer;

/* Checks the encoding, turns every kind of line break into \n, and drops a final one. */
static kl_string clean_source(kl_run *run, const char *source, size_t length) {
    char *clean = kl_run_allocate(run, length + 1, 1);
    size_t used = 0;
    run->line = 1;
    const size_t valid = kl_utf8_valid_length(source, length);
    for (size_t i = 0; i < length; i++) {
        if (i == valid || !source[i]) KL_RUN_FAIL(run, "this is not UTF-8 text");
        if (source[i] == '\r' && i + 1 < length && source[i + 1] == '\n') continue;
        clean[used] = source[i];
        if (clean[used] == '\r') clean[used] = '\n';
        run->line += clean[used++] == '\n';
    }
    if (used && clean[used - 1] == '\n') used--;
    clean[used] = '\0';
    run->line = 1;
    return (kl_string){.bytes = clean, .length = used};
}

static kl_string between(const char *start, const char *end) {
    return (kl_string){.bytes = start, .length = (size_t)(end - start)};
}

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static const char *skip_space(const lexer *in, const char *from) {
    return in->end - kl_string_strip(in->run, between(from, in->end), NULL, KL_LEFT).length;
}

/* A tag opens with two characters and perhaps a sign, which controls white space. */
static const char *skip_opening(const char *tag) {
    return tag + 2 + (tag[2] == '-' || tag[2] == '+');
}

static void advance(lexer *in, const char *to) {
    for (; in->cursor < to; in->cursor++) in->run->line += *in->cursor == '\n';
}

static void emit(lexer *in, kl_lexeme_kind kind, kl_string text, kl_value value) {
    const kl_lexeme lexeme = {.kind = kind, .line = in->run->line, .text = text, .value = value};
    kl_lexeme *kept = kl_run_keep(in->run, &lexeme, sizeof lexeme);
    *in->link = kept;
    in->link = &kept->next;
}

/* Emits the text up to `tag`, less the white space that the tag removes before itself. */
static void lex_text(lexer *in, const char *tag) {
    kl_string text = between(in->cursor, tag);
    if (*tag && tag[2] == '-') {
        text = kl_string_strip(in->run, text, NULL, KL_RIGHT);
    } else if (*tag && tag[2] != '+' && tag[1] != '{') {
        const char *line = tag;
        while (line > in->cursor && line[-1] != '\n') line--;
        const bool starts_line = line == in->start || line[-1] == '\n';
        if (starts_line && skip_space(in, line) == tag) text = between(in->cursor, line);
    }
    if (text.length) emit(in, KL_LEXEME_TEXT, text, (kl_value){0});
    advance(in, tag);
}

/* If the tag ends at `at` with `closer`, gives what follows it and the white space that it
 * removes. Otherwise NULL. */
static const char *skip_closing(const lexer *in, const char *at, const char *closer) {
    const bool is_block = closer[0] != '}';
    if (*at == '-' && starts_with(at + 1, closer)) return skip_space(in, at + 3);
    if (*at == '+' && is_block && starts_with(at + 1, closer)) return at + 3;
    if (!starts_with(at, closer)) return NULL;
    return at + 2 + (is_block && at[2] == '\n');
}

/* If `tag` is the block tag {% word %}, gives the position of its closing part. */
static const char *match_bare_tag(const lexer *in, const char *tag, const char *word) {
    if (!starts_with(tag, "{%")) return NULL;
    const char *at = skip_space(in, skip_opening(tag));
    if (!starts_with(at, word)) return NULL;
    at = skip_space(in, at + strlen(word));
    return skip_closing(in, at, "%}") ? at : NULL;
}

static void lex_raw(lexer *in, const char *closing) {
    /* Unlike other block tags, {% raw %} keeps the line break after it. */
    advance(in, *closing == '%' ? closing + 2 : skip_closing(in, closing, "%}"));
    for (const char *tag = in->cursor; *tag; tag++) {
        closing = match_bare_tag(in, tag, "endraw");
        if (!closing) continue;
        lex_text(in, tag);
        advance(in, skip_closing(in, closing, "%}"));
        return;
    }
    KL_RUN_FAIL(in->run, "'raw' has no 'endraw'");
}

static void lex_comment(lexer *in) {
    for (const char *at = skip_opening(in->cursor); *at; at++) {
        const char *after = skip_closing(in, at, "#}");
        if (!after) continue;
        advance(in, after);
        return;
    }
    KL_RUN_FAIL(in->run, "the comment is never closed");
}

static size_t symbol_length(const lexer *in) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    for (size_t i = 0; i < KL_COUNT(pairs); i++) {
        if (starts_with(in->cursor, pairs[i])) return 2;
    }
    if (strchr("+-*/%~()[]{}<>=.:|,", *in->cursor)) return 1;
    const kl_string rest = between(in->cursor, in->end);
    KL_RUN_FAIL(in->run, "unexpected character '%.*s'", (int)kl_string_offset_of(in->run, rest, 1),
                in->cursor);
}

static void lex_word(lexer *in) {
    const unsigned char first = (unsigned char)*in->cursor;
    const char *end = in->cursor;
    kl_lexeme_kind kind = KL_LEXEME_LITERAL;
    kl_value value = {0};
    if (first == '"' || first == '\'') {
        value = kl_jinja_read_string(in->run, &end);
    } else if (isdigit(first)) {
        value = kl_jinja_read_number(in->run, &end, in->cursor[-1] == '.');
    } else if (isalpha(first) || first == '_') {
        kind = KL_LEXEME_NAME;
        while (isalnum((unsigned char)*end) || *end == '_') end++;
    } else {
        kind = KL_LEXEME_SYMBOL;
        end += symbol_length(in);
    }
    emit(in, kind, between(in->cursor, end), value);
    advance(in, end);
}

static void lex_tag(lexer *in) {
    const int first_line = in->run->line;
    const char *closer = in->cursor[1] == '{' ? "}}" : "%}";
    emit(in, KL_LEXEME_SYMBOL, between(in->cursor, in->cursor + 2), (kl_value){0});
    advance(in, skip_opening(in->cursor));
    const char *after;
    for (int open_braces = 0;; lex_word(in)) {
        advance(in, skip_space(in, in->cursor));
        after = skip_closing(in, in->cursor, closer);
        if (after && open_braces <= 0) break;
        if (in->cursor == in->end) {
            in->run->line = first_line;
            KL_RUN_FAIL(in->run, "the tag is never closed");
        }
        open_braces += (*in->cursor == '{') - (*in->cursor == '}');
    }
    emit(in, KL_LEXEME_SYMBOL, kl_string_of(closer), (kl_value){0});
    advance(in, after);
}

static const char *find_tag(const char *text) {
    while (*text && !(text[0] == '{' && text[1] && strchr("{%#", text[1]))) text++;
    return text;
}

const kl_lexeme *kl_jinja_lex(kl_run *run, const char *source, size_t length) {
    const kl_string text = clean_source(run, source, length);
    const kl_lexeme *first = NULL;
    lexer in = {run, text.bytes, text.bytes, text.bytes + text.length, &first};
    for (lex_text(&in, find_tag(in.cursor)); *in.cursor; lex_text(&in, find_tag(in.cursor))) {
        const char *raw = match_bare_tag(&in, in.cursor, "raw");
        if (raw) {
            lex_raw(&in, raw);
        } else if (in.cursor[1] == '#') {
            lex_comment(&in);
        } else {
            lex_tag(&in);
        }
    }
    emit(&in, KL_LEXEME_END, (kl_string){0}, (kl_value){0});
    return first;
}
