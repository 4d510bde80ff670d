#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"
#include "text/tokenizer/unicode_versions.h"
#include "text/utf8.h"

/* Real patterns backtrack over a run a few times at most. Only a runaway one meets this budget. */
enum { BASE_STEPS = 10000000, STEPS_PER_BYTE = 100 };

typedef struct translator {
    const char *rest; /* ends with a NUL */
    bool in_class;
    kl_buffer out;
} translator;

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool replace(translator *t, size_t length, const char *replacement) {
    kl_buffer_append(&t->out, replacement, strlen(replacement));
    t->rest += length;
    return true;
}

static bool copy(translator *t, size_t length) {
    kl_buffer_append(&t->out, t->rest, length);
    t->rest += length;
    return true;
}

/* A name of one or two letters is a general category. PCRE2 would take the name of a script for
 * its extensions, and refuses any other name once it is marked as a script. */
static bool translate_property(translator *t) {
    const char *close = strchr(t->rest, '}');
    if (t->rest[2] != '{' || !close) return false;
    copy(t, t->rest[3] == '^' ? 4 : 3);
    if (close - t->rest > 2) replace(t, 0, "sc=");
    return copy(t, (size_t)(close + 1 - t->rest));
}

static bool translate_escape(translator *t) {
    const char letter = t->rest[1];
    if (letter == 's') return replace(t, 2, "\\p{White_Space}");
    if (letter == 'S') return replace(t, 2, "\\P{White_Space}");
    if (letter == 'p' || letter == 'P') return translate_property(t);
    if (letter == 'x' && t->rest[2] == '{') return copy(t, 3);
    if (letter == 'u' && strspn(t->rest + 2, "0123456789abcdefABCDEF") >= 4)
        return replace(t, 2, "\\x{") && copy(t, 4) && replace(t, 0, "}");
    return letter && strchr("dDfnrt !\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~", letter) && copy(t, 2);
}

static bool translate_group(translator *t) {
    static const char *const shared[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
    for (size_t i = 0; i < KL_COUNT(shared); i++)
        if (starts_with(t->rest, shared[i])) return copy(t, strlen(shared[i]));
    return t->rest[1] != '?' && t->rest[1] != '*' && copy(t, 1);
}

/* Oniguruma reads "{,n}" as a count, and "+" or "?" after a count as another repeat. */
static bool translate_count(translator *t) {
    const char *close = t->rest + 1 + strspn(t->rest + 1, "0123456789,");
    const bool differs = t->rest[1] == ',' || starts_with(close, "}+") || starts_with(close, "}?");
    return !differs && copy(t, 1);
}

static bool translate_next(translator *t) {
    const char next = *t->rest;
    if (next == '\\') return translate_escape(t);
    if (t->in_class) {
        t->in_class = next != ']';
        return next != '[' && !starts_with(t->rest, "&&") && copy(t, 1);
    }
    if (next == '(') return translate_group(t);
    if (next == '{') return translate_count(t);
    t->in_class = next == '[';
    return !starts_with(t->rest, "[]") && !starts_with(t->rest, "[^]") && copy(t, 1);
}

static keel_status translate(kl_span source, kl_buffer *out, keel_error *error) {
    char *terminated = strndup(source.data, source.length);
    if (!terminated) return KL_FAIL_MEMORY(error);
    translator t = {.rest = terminated};
    kl_buffer_reserve(&t.out, source.length);
    while (*t.rest && translate_next(&t)) continue;
    const size_t understood = (size_t)(t.rest - terminated);
    free(terminated);
    *out = t.out;
    if (understood < source.length) {
        const kl_span rest = {source.data + understood, KL_MIN(source.length - understood, 12)};
        return KL_FAIL(error, KEEL_UNSUPPORTED, "the regex syntax at \"%.*s\" is not supported",
                       KL_QUOTE(rest));
    }
    return out->failed ? KL_FAIL_MEMORY(error) : KEEL_OK;
}

static keel_status fail_with_code(int code, keel_status status, const char *what,
                                  keel_error *error) {
    if (code == PCRE2_ERROR_NOMEMORY || code == PCRE2_ERROR_HEAP_FAILED)
        return KL_FAIL_MEMORY(error);
    PCRE2_UCHAR cause[200];
    pcre2_get_error_message(code, cause, sizeof cause);
    return KL_FAIL(error, status, "%s: %s", what, (const char *)cause);
}

static keel_status compile(kl_span source, uint32_t options, kl_pattern **pattern,
                           keel_error *error) {
    int code;
    PCRE2_SIZE offset;
    *pattern = pcre2_compile((PCRE2_SPTR)source.data, source.length, PCRE2_UTF | options, &code,
                             &offset, NULL);
    if (!*pattern) return fail_with_code(code, KEEL_BAD_FILE, "the regex does not compile", error);
    /* Where this fails, pcre2_match interprets the pattern. */
    pcre2_jit_compile(*pattern, PCRE2_JIT_COMPLETE);
    return KEEL_OK;
}

keel_status kl_pattern_compile(kl_span source, bool is_regex, kl_pattern **pattern,
                               keel_error *error) {
    if (!is_regex) return compile(source, PCRE2_LITERAL, pattern, error);
    kl_buffer translated = {0};
    keel_status status = translate(source, &translated, error);
    if (status == KEEL_OK) {
        status = compile((kl_span){translated.data, translated.length}, PCRE2_UCP | PCRE2_MULTILINE,
                         pattern, error);
    }
    free(translated.data);
    return status;
}

void kl_pattern_free(kl_pattern *pattern) {
    pcre2_code_free(pattern);
}

void kl_search_free(kl_search *search) {
    pcre2_match_data_free(search->match);
    pcre2_match_context_free(search->limits);
    free(search->older_text.data);
}

/* Replaces the characters that PCRE2 may not know, in a copy. False if memory runs out. */
static bool use_stand_ins(kl_search *search) {
    uint32_t options = 0;
    pcre2_pattern_info(search->pattern, PCRE2_INFO_ARGOPTIONS, &options);
    if (options & PCRE2_LITERAL) return true;
    const kl_span text = search->text;
    kl_buffer *older = &search->older_text;
    older->length = 0;
    for (size_t end = 0; end < text.length;) {
        const size_t start = end;
        const int32_t character = kl_utf8_next(text.data, &end), stand_in = kl_stand_in(character);
        if (stand_in == character) continue;
        if (older->length == 0 && !kl_buffer_append(older, text.data, text.length)) return false;
        kl_utf8_write(stand_in, older->data + start);
        search->text.data = older->data;
    }
    return true;
}

keel_status kl_search_begin(kl_search *search, const kl_pattern *pattern, kl_span text,
                            keel_error *error) {
    if (!search->match) search->match = pcre2_match_data_create(1, NULL);
    if (!search->limits) search->limits = pcre2_match_context_create(NULL);
    if (!search->match || !search->limits) return KL_FAIL_MEMORY(error);
    const size_t steps = BASE_STEPS + STEPS_PER_BYTE * text.length;
    pcre2_set_match_limit(search->limits, (uint32_t)KL_MIN(steps, UINT32_MAX));
    search->pattern = pattern;
    search->text = text;
    search->found = false;
    search->start = search->end = 0;
    return use_stand_ins(search) ? KEEL_OK : KL_FAIL_MEMORY(error);
}

static keel_status search_from(kl_search *search, size_t offset, keel_error *error) {
    const PCRE2_SPTR text = (PCRE2_SPTR)search->text.data;
    const size_t length = search->text.length;
    int code = pcre2_match(search->pattern, text, length, offset, PCRE2_NO_UTF_CHECK, search->match,
                           search->limits);
    /* A repeated group can outgrow the stack of compiled code; the interpreter uses the heap. */
    if (code == PCRE2_ERROR_JIT_STACKLIMIT) {
        code = pcre2_match(search->pattern, text, length, offset, PCRE2_NO_UTF_CHECK | PCRE2_NO_JIT,
                           search->match, search->limits);
    }
    if (code < 0 && code != PCRE2_ERROR_NOMATCH)
        return fail_with_code(code, KEEL_INVALID_ARGUMENT, "cannot split the text", error);
    const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(search->match);
    search->found = code >= 0;
    search->start = search->found ? bounds[0] : length;
    search->end = search->found ? bounds[1] : length;
    return KEEL_OK;
}

keel_status kl_search_next(kl_search *search, keel_error *error) {
    const bool follows_match = search->found;
    size_t offset = search->end;
    KL_TRY(search_from(search, offset, error));
    if (!follows_match || search->end > offset) return KEEL_OK;
    /* An empty match where the last one ended does not count. */
    search->found = false;
    if (offset == search->text.length) return KEEL_OK;
    kl_utf8_next(search->text.data, &offset);
    return search_from(search, offset, error);
}
