/* Fails each of the library's own allocations in turn. */
#include <string.h>

#include "text/text_stream.h"
#include "tiny_tokenizer.h"

static long allocations_until_failure = -1;

static bool should_fail(void) {
    return allocations_until_failure-- == 0;
}

void *__real_malloc(size_t size), *__wrap_malloc(size_t size);
void *__real_calloc(size_t count, size_t size), *__wrap_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size), *__wrap_realloc(void *memory, size_t size);

void *__wrap_malloc(size_t size) {
    return should_fail() ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size) {
    return should_fail() ? NULL : __real_calloc(count, size);
}

void *__wrap_realloc(void *memory, size_t size) {
    return should_fail() ? NULL : __real_realloc(memory, size);
}

static keel_status use_tokenizer(const kl_path *folder) {
    static const char sample[] = "abc  \u0301\u0323 \U00031350 <think><s>", *const stop = "END";
    keel_tokenizer *tokenizer = NULL;
    kl_text_stream *stream = NULL;
    int32_t *tokens = NULL;
    char *text = NULL;
    size_t count, length;
    keel_status status = keel_tokenizer_open(folder->text, &tokenizer, NULL);
    if (status == KEEL_OK)
        status = keel_tokenizer_encode(tokenizer, sample, strlen(sample),
                                       KEEL_ENCODE_LITERAL_CONTROL, &tokens, &count, NULL);
    if (status == KEEL_OK)
        status = keel_tokenizer_decode(tokenizer, tokens, count, 0, &text, &length, NULL);
    const kl_text_stream_options options = {
        .tokenizer = tokenizer, .stops = &stop, .stop_count = 1};
    if (status == KEEL_OK) status = kl_text_stream_create(&options, &stream, NULL);
    if (status == KEEL_OK) {
        const long before = allocations_until_failure;
        for (size_t i = 0; i < count; i++) kl_text_stream_push(stream, tokens[i]);
        kl_text_stream_finish(stream);
        assert_int_equal(allocations_until_failure, before);
    }
    kl_text_stream_destroy(stream);
    keel_free(text);
    keel_free(tokens);
    keel_tokenizer_close(tokenizer);
    return status;
}

static void every_failure_is_reported(void **state) {
    write_json_file(*state, "tokenizer_config.json",
                    "{`eos_token`: `<e>`, `added_tokens_decoder`: {`265`: {`content`: `<n>`}}}");
    for (int kind = 0; kind < 2; kind++) {
        write_tokenizer(*state, kind ? fallback_json : byte_level_json, NULL, NULL);
        long allowed = 0;
        for (bool failed = true; failed; allowed++) {
            allocations_until_failure = allowed;
            const keel_status status = use_tokenizer(*state);
            failed = allocations_until_failure < 0;
            allocations_until_failure = -1;
            assert_int_equal(status, failed ? KEEL_OUT_OF_MEMORY : KEEL_OK);
        }
        assert_true(allowed > 20);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_failure_is_reported)};
    return cmocka_run_group_tests(tests, create_folder, remove_folder);
}
