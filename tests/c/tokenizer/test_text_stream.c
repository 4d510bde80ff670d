#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/sizes.h"
#include "text/text_stream.h"
#include "text/utf8.h"
#include "tiny_tokenizer.h"

#define STOPS(...)                                                                                 \
    .stops = (const char *const[]){__VA_ARGS__},                                                   \
    .stop_count = KL_COUNT(((const char *[]){__VA_ARGS__}))

/* Streams the tokens and finishes. Each piece is followed by its stop string in brackets, if it has
 * one, and by `separator`. Free the result. */
static char *transcript(kl_text_stream_options options, const int32_t *tokens, size_t count,
                        const char *separator) {
    keel_error error;
    kl_text_stream *stream;
    assert_ok(kl_text_stream_create(&options, &stream, &error));
    kl_buffer out = {0};
    for (size_t i = 0; i <= count; i++) {
        const kl_text_piece piece =
            i < count ? kl_text_stream_push(stream, tokens[i]) : kl_text_stream_finish(stream);
        assert_non_null(piece.text);
        assert_int_equal(kl_utf8_valid_length(piece.text, piece.length), piece.length);
        kl_buffer_append(&out, piece.text, piece.length);
        if (piece.stop) {
            kl_buffer_append(&out, "[", 1);
            kl_buffer_append(&out, piece.stop, strlen(piece.stop));
            kl_buffer_append(&out, "]", 1);
        }
        if (i < count) kl_buffer_append(&out, separator, strlen(separator));
    }
    kl_text_stream_destroy(stream);
    return out.data;
}

static void expect_pieces(kl_text_stream_options options, const int32_t *tokens, size_t count,
                          const char *expected) {
    char *pieces = transcript(options, tokens, count, "/");
    assert_string_equal(pieces, expected);
    free(pieces);
}

/* The replacements are those of Python's errors="replace". */
static void only_whole_characters_come_out(void **state) {
    for (int kind = 0; kind < 2; kind++) {
        keel_tokenizer *tokenizer =
            open_tokenizer(*state, kind ? fallback_json : byte_level_json, NULL, NULL);
        const kl_text_stream_options options = {.tokenizer = tokenizer};
        expect_pieces(options, IDS(0xF0, 0x9F, 0xA6, 0x8A), "///🦊/");
        expect_pieces(options, IDS(0xF0, 0x9F), "//�");
        expect_pieces(options, IDS(0xFF, 'o', 'k'), "�/o/k/");
        expect_pieces(options, IDS(0xF0, 0x9F, 0xA6, 0xC3, 0xA9), "///�/é/");
        expect_pieces(options, IDS(0xED, 0xA0, 0x80), "/��/�/");
        expect_pieces(options, IDS(0xE0, 0x80, 0xF4, 0x90, 0xF0, 0x8F, 0xC0), "/��//��//��/�/");
        keel_tokenizer_close(tokenizer);
    }
}

static void stop_strings_are_held_back(void **state) {
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    const kl_text_stream_options options = {.tokenizer = tokenizer, STOPS("END!")};
    expect_pieces(options, IDS(B_GO_E, B_ND, B_BANG_X, B_OK), "go //[END!]//");
    expect_pieces(options, IDS(B_GO_E, B_ND, B_END), "go ///END");
    expect_pieces(options, IDS(B_GO_E, B_ND, B_GO_E), "go //ENDgo /E");
    expect_pieces((kl_text_stream_options){.tokenizer = tokenizer, STOPS("E", "o E", "o ")},
                  IDS(B_GO_E), "g[o ]/");
    expect_pieces((kl_text_stream_options){.tokenizer = tokenizer, STOPS("aab")},
                  IDS('a', 'a', B_AB, 'c'), "//a[aab]//");
    expect_pieces((kl_text_stream_options){.tokenizer = tokenizer, STOPS("é")},
                  IDS(0xC3, 0xA8, 0xC3, 0xA9), "/è//[é]/");
    expect_pieces((kl_text_stream_options){.tokenizer = tokenizer, STOPS("a�")}, IDS('a', 0xC3),
                  "//[a�]");
    keel_tokenizer_close(tokenizer);
}

static void stop_strings_pass_over_a_thought(void **state) {
    static const struct {
        kl_thinking thinking;
        const char *text, *expected;
    } cases[] = {
        {KL_THINKING_OPEN, "Q: easy<</think>\n\n4 Q: next", "Q: easy<</think>\n\n4 [Q:]"},
        {KL_THINKING_POSSIBLE, "<think>\nQ:\n</think>\n\n4\n5", "<think>\nQ:\n</think>\n\n4[\n]"},
        {KL_THINKING_POSSIBLE, "4 <think> Q:", "4 <think> [Q:]"},
        {KL_THINKING_NONE, "<think>Q:", "<think>[Q:]"},
    };
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        const kl_text_stream_options options = {
            .tokenizer = tokenizer, .thinking = cases[i].thinking, STOPS("Q:", "\n")};
        int32_t bytes[64];
        size_t count = 0;
        for (; cases[i].text[count]; count++) bytes[count] = (unsigned char)cases[i].text[count];
        char *text = transcript(options, bytes, count, "");
        assert_string_equal(text, cases[i].expected);
        free(text);
    }
    keel_tokenizer_close(tokenizer);
}

static void control_and_unknown_tokens(void **state) {
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    kl_text_stream_options options = {.tokenizer = tokenizer};
    expect_pieces(options, IDS(B_END, B_THINK, B_SIZE, INT32_MAX, -1), "/<think>////");
    options.keep_special_tokens = true;
    expect_pieces(options, IDS(B_END, B_SIZE), "<|end|>//");
    expect_pieces((kl_text_stream_options){STOPS("a")}, IDS('a', 0xFF), "//");
    keel_tokenizer_close(tokenizer);
}

static void a_leading_space_is_kept_after_text(void **state) {
    keel_tokenizer *tokenizer = open_tokenizer(*state, fallback_json, NULL, NULL);
    kl_text_stream_options options = {.tokenizer = tokenizer,
                                      .prompt = (const int32_t[]){F_BOS, F_B}};
    expect_pieces(options, IDS(F_SPACE_A, F_SPACE_A), "a/ a/");
    options.prompt_count = 1;
    expect_pieces(options, IDS(F_SPACE_A, F_SPACE_A), "a/ a/");
    options.prompt_count = 2;
    expect_pieces(options, IDS(F_SPACE_A, F_SPACE_A), " a/ a/");
    keel_tokenizer_close(tokenizer);
}

/* Decodes ever more tokens at once, until the text holds one of the two stop strings. */
static void stop_unstreamed(const kl_text_stream_options *options, const int32_t *tokens,
                            size_t count, char *out, size_t size) {
    const char *stop = NULL;
    for (size_t used = 1; used <= count && !stop; used++) {
        keel_error error;
        char *text;
        size_t length;
        assert_ok(keel_tokenizer_decode(options->tokenizer, tokens, used, KEEL_DECODE_SKIP_SPECIAL,
                                        &text, &length, &error));
        for (size_t i = 0; i < options->stop_count; i++) {
            const char *found = strstr(text, options->stops[i]);
            if (!found || (size_t)(found - text) >= length) continue;
            stop = options->stops[i];
            length = (size_t)(found - text);
        }
        snprintf(out, size, stop ? "%.*s[%s]" : "%.*s", (int)length, text, stop);
        keel_free(text);
    }
}

static void streamed_equals_unstreamed(void **state) {
    static const int32_t choices[] = {'a',  'a',   'a',   'b',  'b',  B_AB,
                                      B_AB, B_ABC, B_END, 0xC3, 0xA9, 0xF0};
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    uint64_t seed = 1;
    int stopped = 0;
    for (int round = 0; round < 1000; round++) {
        int32_t tokens[40];
        for (size_t i = 0; i < KL_COUNT(tokens); i++)
            tokens[i] = choices[test_random(&seed) % KL_COUNT(choices)];
        char stops[2][8] = {{0}};
        for (int i = 0; i < 2; i++)
            for (int j = 0; j < 4 + 2 * i; j++) stops[i][j] = "ab"[test_random(&seed) % 2];
        const kl_text_stream_options options = {.tokenizer = tokenizer, STOPS(stops[0], stops[1])};
        char expected[200], *streamed = transcript(options, tokens, KL_COUNT(tokens), "");
        stop_unstreamed(&options, tokens, KL_COUNT(tokens), expected, sizeof expected);
        assert_string_equal(streamed, expected);
        stopped += strchr(streamed, '[') != NULL;
        free(streamed);
    }
    assert_in_range(stopped, 100, 900);
    keel_tokenizer_close(tokenizer);
}

/* At this size, searching or moving the held text at each token would never finish. */
static void a_long_stop_string_that_nearly_matches(void **state) {
    enum { STOP_LENGTH = 1 << 19, COUNT = 3 * STOP_LENGTH };
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    char *stop = memset(test_allocate(STOP_LENGTH + 1, 1), 'a', STOP_LENGTH);
    int32_t *tokens = test_allocate(COUNT, sizeof *tokens);
    for (size_t i = 0; i < COUNT; i++) tokens[i] = 'a';
    tokens[COUNT - 1] = 'b';
    stop[STOP_LENGTH - 1] = 'b';
    char *text = transcript((kl_text_stream_options){.tokenizer = tokenizer, STOPS(stop)}, tokens,
                            COUNT, "");
    assert_int_equal(strcspn(text, "["), COUNT - STOP_LENGTH);
    free(text);
    free(tokens);
    free(stop);
    keel_tokenizer_close(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_whole_characters_come_out),
        cmocka_unit_test(stop_strings_are_held_back),
        cmocka_unit_test(stop_strings_pass_over_a_thought),
        cmocka_unit_test(control_and_unknown_tokens),
        cmocka_unit_test(a_leading_space_is_kept_after_text),
        cmocka_unit_test(streamed_equals_unstreamed),
        cmocka_unit_test(a_long_stop_string_that_nearly_matches),
    };
    return cmocka_run_group_tests(tests, create_folder, remove_folder);
}
