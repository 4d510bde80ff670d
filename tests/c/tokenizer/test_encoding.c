/* Encoding and decoding with tiny tokenizers. tests/python compares real ones with their oracle. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "text/tokenizer.h"
#include "tiny_tokenizer.h"

/* `marks` is NULL, or has a '^' under each literal byte of `text`. */
static void expect_tokens(const keel_tokenizer *tokenizer, const char *text, const char *marks,
                          uint32_t flags, const int32_t *expected, size_t expected_count) {
    uint8_t literal[64] = {0};
    for (size_t i = 0; marks && marks[i]; i++) literal[i] = marks[i] == '^';
    keel_error error;
    int32_t *tokens;
    size_t count;
    assert_ok(kl_tokenizer_encode_marked(tokenizer, text, strlen(text), marks ? literal : NULL,
                                         flags, expected_count, &tokens, &count, &error));
    assert_int_equal(count, expected_count);
    for (size_t i = 0; i < expected_count; i++) assert_int_equal(tokens[i], expected[i]);
    keel_free(tokens);
}

static void expect_text(const keel_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                        uint32_t flags, const char *expected) {
    keel_error error;
    char *text;
    size_t length;
    assert_ok(keel_tokenizer_decode(tokenizer, tokens, count, flags, &text, &length, &error));
    assert_string_equal(text, expected);
    assert_int_equal(length, strlen(expected));
    keel_free(text);
}

static void byte_level_text(void **state) {
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    assert_int_equal(keel_tokenizer_size(tokenizer), B_SIZE);
    expect_tokens(tokenizer, "", NULL, KEEL_ENCODE_ADD_SPECIAL, NULL, 0);
    expect_tokens(tokenizer, "abcab   ok<|end|>", NULL, 0,
                  IDS(B_ABC, B_AB, B_TWO_SPACES, ' ', 'o', 'k', B_END));
    expect_tokens(tokenizer, "e\u0301", NULL, 0, IDS(0xC3, 0xA9));
    expect_text(tokenizer, NULL, 0, 0, "");
    expect_text(tokenizer, IDS(B_GO_E, -1, B_SIZE, B_END, 0xF0, 0x9F), 0, "go E<|end|>\uFFFD");
    expect_text(tokenizer, IDS(B_THINK, 0xC3, B_END, 0xA9), KEEL_DECODE_SKIP_SPECIAL, "<think>é");
    keel_tokenizer_close(tokenizer);

    tokenizer = open_tokenizer(*state, byte_level_json, "merges`: false", "merges`: true");
    expect_tokens(tokenizer, "ok ok", NULL, 0, IDS(B_OK, ' ', 'o', 'k'));
    keel_tokenizer_close(tokenizer);
}

static void byte_fallback_text(void **state) {
    keel_tokenizer *tokenizer = open_tokenizer(*state, fallback_json, NULL, NULL);
    expect_tokens(tokenizer, "aba é", NULL, KEEL_ENCODE_ADD_SPECIAL,
                  IDS(F_BOS, F_SPACE_AB, F_A, F_SPACE, 0xC3, 0xA9));
    expect_text(tokenizer, IDS(F_BOS, F_SPACE_A, F_SPACE_A), KEEL_DECODE_SKIP_SPECIAL, "a a");
    expect_text(tokenizer, IDS(F_BOS, F_SPACE_A), 0, "<s> a");
    expect_text(tokenizer, IDS('\n', 0xC3, F_A, 0xC3, 0xA9), 0, "\uFFFD\uFFFDaé");
    size_t length;
    assert_memory_equal(keel_tokenizer_token_bytes(tokenizer, F_SPACE_AB, &length), " ab", 3);
    assert_int_equal(length, 3);
    assert_null(keel_tokenizer_token_bytes(tokenizer, F_SIZE, &length));
    keel_tokenizer_close(tokenizer);

    tokenizer = open_tokenizer(*state, fallback_json, "fallback`: true", "fallback`: false");
    expect_tokens(tokenizer, "éxbé", NULL, 0, IDS(F_SPACE, F_UNK, F_B, F_UNK));
    keel_tokenizer_close(tokenizer);
}

static void marked_control_tokens_are_spelled_out(void **state) {
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    static const char *const marks[] = {"^^^^^^^", "^", "   ^", "      ^"};
    for (size_t i = 0; i < KL_COUNT(marks); i++)
        expect_tokens(tokenizer, "<|end|><|end|>", marks[i], 0,
                      IDS('<', '|', 'e', 'n', 'd', '|', '>', B_END));
    expect_tokens(tokenizer, "<|end|>", NULL, KEEL_ENCODE_LITERAL_CONTROL,
                  IDS('<', '|', 'e', 'n', 'd', '|', '>'));
    expect_tokens(tokenizer, "<think>", "^^^^^^^", 0, IDS(B_THINK));
    expect_tokens(tokenizer, "abc<|end|>", " ^^", 0, IDS(B_ABC, B_END));
    keel_tokenizer_close(tokenizer);
}

static void an_imitation_does_not_swallow_a_real_token(void **state) {
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, "<|end|>", "||");
    expect_tokens(tokenizer, "|||", "^", 0, IDS('|', B_END));
    keel_tokenizer_close(tokenizer);
}

static void marks_follow_the_text_through_the_normalizer(void **state) {
    keel_tokenizer *tokenizer = open_tokenizer(*state, fallback_json, NULL, NULL);
    expect_tokens(tokenizer, "a a </s>", "^^^^", 0, IDS(F_SPACE_A, F_SPACE_A, F_EOS));
    expect_tokens(tokenizer, "a </s>", "     ^", 0, IDS(F_SPACE_A, F_SPACE, '<', '/', 's', '>'));
    keel_tokenizer_close(tokenizer);

    tokenizer =
        open_tokenizer(*state, byte_level_json, "`<|end|>`, `special`: true, `normalized`: false",
                       "`;`, `special`: true, `normalized`: true");
    /* NFC turns the Greek question mark into a semicolon, which here is a control token. */
    expect_tokens(tokenizer, "e\u0301\u037E", "^^^^^", 0, IDS(0xC3, 0xA9, ';'));
    keel_tokenizer_close(tokenizer);
}

static void merges_do_not_reach_a_control_token_in_literal_text(void **state) {
    static const char *const settings[] = {"merges`: false", "merges`: true"};
    write_json_file(*state, "tokenizer_config.json", "{`eos_token`: `abc`}");
    for (size_t i = 0; i < KL_COUNT(settings); i++) {
        keel_tokenizer *tokenizer =
            open_tokenizer(*state, byte_level_json, settings[0], settings[i]);
        expect_tokens(tokenizer, "abc", NULL, 0, IDS(B_ABC));
        expect_tokens(tokenizer, "abc", NULL, KEEL_ENCODE_LITERAL_CONTROL, IDS(B_AB, 'c'));
        keel_tokenizer_close(tokenizer);
    }
    empty_folder(*state);
}

static void marks_change_nothing_but_imitations(void **state) {
    static const char *const parts[] = {"a",      "b",      " ",      "\n",         "e",
                                        "\u0301", "\u0323", "▁",      "\U00031350", "<think>",
                                        "<s>",    "</s>",   "<|end|>"};
    enum { FIRST_CONTROL = 10 };
    uint64_t seed = 1;
    for (int kind = 0; kind < 2; kind++) {
        keel_tokenizer *tokenizer =
            open_tokenizer(*state, kind ? fallback_json : byte_level_json, NULL, NULL);
        for (int round = 0; round < 500; round++) {
            char text[64], marks[64] = {0}, *end = text;
            for (int i = 0; i < 8; i++) {
                const int32_t part = test_random_between(&seed, 0, KL_COUNT(parts) - 1);
                const bool literal = part < FIRST_CONTROL && test_random(&seed) % 2;
                memset(marks + (end - text), literal ? '^' : ' ', strlen(parts[part]));
                end = stpcpy(end, parts[part]);
            }
            keel_error error;
            int32_t *tokens;
            size_t count;
            assert_ok(
                keel_tokenizer_encode(tokenizer, text, strlen(text), 0, &tokens, &count, &error));
            expect_tokens(tokenizer, text, marks, 0, tokens, count);
            keel_free(tokens);
        }
        keel_tokenizer_close(tokenizer);
    }
}

static void expect_refusal(const keel_tokenizer *tokenizer, const char *text, size_t length,
                           uint32_t flags, const char *cause) {
    keel_error error;
    int32_t *tokens;
    size_t count;
    assert_int_equal(keel_tokenizer_encode(tokenizer, text, length, flags, &tokens, &count, &error),
                     KEEL_INVALID_ARGUMENT);
    assert_non_null(strstr(error.message, cause));
    assert_null(tokens);
}

static void bad_arguments_are_refused(void **state) {
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    static const char *const invalid[] = {
        "é\xFF", "é\xC3", "é\xC0\x80", "é\xED\xA0\x80", "é\xF4\x90\x80\x80", "é\x80"};
    for (size_t i = 0; i < KL_COUNT(invalid); i++)
        expect_refusal(tokenizer, invalid[i], strlen(invalid[i]), 0, "offset 2");
    expect_refusal(tokenizer, "a", 1, 4, "flags");
    expect_refusal(tokenizer, "a", (size_t)1 << 30, 0, "limit");
    keel_tokenizer_close(tokenizer);

    tokenizer = open_tokenizer(*state, byte_level_json, " ?\\\\p{L}+", "(a|aa)+$");
    char runaway[100];
    memset(runaway, 'a', sizeof runaway);
    runaway[sizeof runaway - 1] = '!';
    expect_refusal(tokenizer, runaway, sizeof runaway, 0, "cannot split");
    keel_tokenizer_close(tokenizer);
}

static size_t count_tokens_of_run(const keel_tokenizer *tokenizer, const char *unit,
                                  size_t repeats) {
    const size_t unit_length = strlen(unit), length = unit_length * repeats;
    char *text = test_allocate(length, 1);
    for (size_t i = 0; i < length; i++) text[i] = unit[i % unit_length];
    keel_error error;
    int32_t *tokens;
    size_t count;
    assert_ok(keel_tokenizer_encode(tokenizer, text, length, 0, &tokens, &count, &error));
    keel_free(tokens);
    free(text);
    return count;
}

/* At this size a quadratic step would never finish. */
static void megabyte_runs(void **state) {
    enum { PAIRS = 1 << 19 };
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    assert_int_equal(count_tokens_of_run(tokenizer, "  ", PAIRS), PAIRS);
    assert_int_equal(count_tokens_of_run(tokenizer, "ab", PAIRS), PAIRS);
    assert_int_equal(count_tokens_of_run(tokenizer, "\u0301\u0323", PAIRS / 2), 2 * PAIRS);
    keel_tokenizer_close(tokenizer);

    tokenizer = open_tokenizer(*state, byte_level_json, " ?\\\\p{L}+", "(?:ab|a)+");
    assert_int_equal(count_tokens_of_run(tokenizer, "ab", 50000), 50000);
    keel_tokenizer_close(tokenizer);
}

static void a_limit_refuses_only_what_is_past_it(void **state) {
    static const char *const texts[] = {"abcabcabcabcabcabcabcabcabcabcabcabc", "ab ab ab<think>",
                                        "<s><s><s>", "\u65e5\u65e5\u65e5\u65e5\u65e5\u65e5 ab"};
    for (int kind = 0; kind < 3; kind++) {
        keel_tokenizer *tokenizer =
            open_tokenizer(*state, kind ? fallback_json : byte_level_json,
                           kind == 2 ? "fallback`: true" : NULL, "fallback`: false");
        for (size_t i = 0; i < KL_COUNT(texts); i++) {
            const size_t length = strlen(texts[i]);
            keel_error error;
            int32_t *tokens;
            size_t whole, count;
            assert_ok(
                keel_tokenizer_encode(tokenizer, texts[i], length, 0, &tokens, &whole, &error));
            for (size_t limit = 1; limit <= whole; limit++) {
                keel_free(tokens);
                const keel_status status = keel_tokenizer_encode_within(
                    tokenizer, texts[i], length, 0, limit, &tokens, &count, &error);
                assert_int_equal(status, limit < whole ? KEEL_INVALID_ARGUMENT : KEEL_OK);
                if (limit < whole) assert_string_equal(error.field, "token_limit");
            }
            keel_free(tokens);
        }
        keel_tokenizer_close(tokenizer);
    }
}

static void *encode_repeatedly(void *tokenizer) {
    for (int i = 0; i < 200; i++)
        expect_tokens(tokenizer, "abc e\u0301<|end|>", NULL, 0, IDS(B_ABC, ' ', 0xC3, 0xA9, B_END));
    return NULL;
}

static void threads_share_a_tokenizer(void **state) {
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    pthread_t other;
    assert_int_equal(pthread_create(&other, NULL, encode_repeatedly, tokenizer), 0);
    encode_repeatedly(tokenizer);
    assert_int_equal(pthread_join(other, NULL), 0);
    keel_tokenizer_close(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(byte_level_text),
        cmocka_unit_test(byte_fallback_text),
        cmocka_unit_test(marked_control_tokens_are_spelled_out),
        cmocka_unit_test(an_imitation_does_not_swallow_a_real_token),
        cmocka_unit_test(marks_follow_the_text_through_the_normalizer),
        cmocka_unit_test(merges_do_not_reach_a_control_token_in_literal_text),
        cmocka_unit_test(marks_change_nothing_but_imitations),
        cmocka_unit_test(bad_arguments_are_refused),
        cmocka_unit_test(megabyte_runs),
        cmocka_unit_test(a_limit_refuses_only_what_is_past_it),
        cmocka_unit_test(threads_share_a_tokenizer),
    };
    return cmocka_run_group_tests(tests, create_folder, remove_folder);
}
