/* The input is a schema, a list of choices or parts if it is JSON, and otherwise a pattern. Random
 * replies walk its masks. A finished one must be JSON, or match under PCRE2. */
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "fuzz.h"
#include "support/testing.h"

enum { REPLIES = 3, LONGEST_REPLY = 40 };

static keel_tokenizer *tokenizer;

void fuzz_set_up(void) {
    tokenizer = fuzz_open_tokenizer();
    fuzz_seed_lines(TESTS "/fuzz/seeds/grammars.txt");
}

static bool allows(const uint32_t *mask, int32_t token) {
    return !mask || mask[token / 32] >> token % 32 & 1;
}

/* Takes a random token that the mask allows, after some that it does not. Punctuation is favoured,
 * or few replies would ever end. Gives -1 if the matcher is past its limits. */
static int32_t take_token(keel_matcher *matcher, uint64_t *random) {
    static const char closers[] = "\"}],";
    keel_error error;
    const uint32_t *mask;
    if (!fuzz_succeeded(keel_matcher_get_mask(matcher, &mask, &error), &error)) return -1;
    const int32_t size = keel_tokenizer_size(tokenizer);
    int32_t token = test_random_between(random, 0, size - 1);
    if (test_random(random) % 2) token = (unsigned char)closers[(size_t)token % strlen(closers)];
    for (int32_t tried = 0; !allows(mask, token); token = (token + 1) % size, tried++) {
        assert(tried < size);
        if (tried < 2) assert(keel_matcher_accept(matcher, token, NULL) != KEEL_OK);
    }
    const keel_status status = keel_matcher_accept(matcher, token, &error);
    assert(status != KEEL_INVALID_ARGUMENT);
    return status == KEEL_OK ? token : -1;
}

/* Gives whether the reply is complete. */
static bool write_reply(keel_matcher *matcher, uint64_t *random, kl_buffer *reply) {
    keel_matcher_reset(matcher);
    for (int step = 0; step < LONGEST_REPLY && !keel_matcher_is_finished(matcher); step++) {
        if (keel_matcher_is_complete(matcher) && test_random(random) % 8 == 0) break;
        const int32_t token = take_token(matcher, random);
        if (token < 0) return false;
        size_t length;
        const char *bytes = keel_tokenizer_token_bytes(tokenizer, token, &length);
        kl_buffer_append(reply, bytes, length);
    }
    return keel_matcher_is_complete(matcher);
}

/* PCRE2 has no say on a pattern that it refuses or that it reads in its own way. */
static bool pcre2_rejects(const char *pattern, size_t length, const kl_buffer *reply) {
    static const char *const own_ways[] = {"{,", "\\u{", "\\x{", "\\v", "[]", "[^]"};
    for (size_t i = 0; i < KL_COUNT(own_ways); i++) {
        if (memmem(pattern, length, own_ways[i], strlen(own_ways[i]))) return false;
    }
    int cause;
    size_t offset;
    const uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_ALT_BSUX | PCRE2_ANCHORED |
                             PCRE2_ENDANCHORED | PCRE2_NO_AUTO_POSSESS | PCRE2_NO_START_OPTIMIZE;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern, length, options, &cause, &offset, NULL);
    if (!code) return false;
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    cause = pcre2_match(code, (PCRE2_SPTR)reply->data, reply->length, 0, 0, match, NULL);
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    return cause == PCRE2_ERROR_NOMATCH;
}

static void walk(keel_grammar_kind kind, const char *source, size_t length) {
    keel_error error;
    keel_grammar *grammar;
    if (!fuzz_succeeded(keel_grammar_compile(tokenizer, kind, source, length, &grammar, &error),
                        &error)) {
        return;
    }
    keel_matcher *matcher;
    const bool created =
        fuzz_succeeded(keel_matcher_create(grammar, NULL, &matcher, &error), &error);
    keel_grammar_release(grammar);
    if (!created) return;
    uint64_t random = fuzz_hash(source, length);
    for (int i = 0; i < REPLIES; i++) {
        kl_buffer reply = {0};
        kl_buffer_reserve(&reply, LONGEST_REPLY);
        if (write_reply(matcher, &random, &reply)) {
            assert(kind == KEEL_GRAMMAR_PARTS || fuzz_is_utf8(reply.data, reply.length));
            assert(kind != KEEL_GRAMMAR_JSON_SCHEMA || fuzz_is_json(reply.data, reply.length));
            assert(kind != KEEL_GRAMMAR_REGEX || !pcre2_rejects(source, length, &reply));
        }
        free(reply.data);
    }
    keel_matcher_destroy(matcher);
}

void fuzz_one(const char *data, size_t size) {
    if (!fuzz_is_json(data, size)) {
        walk(KEEL_GRAMMAR_REGEX, data, size);
        return;
    }
    walk(KEEL_GRAMMAR_JSON_SCHEMA, data, size);
    walk(KEEL_GRAMMAR_CHOICE, data, size);
    walk(KEEL_GRAMMAR_PARTS, data, size);
}
