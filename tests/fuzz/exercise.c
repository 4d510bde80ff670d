#include "exercise.h"

#include "fuzz.h"
#include "support/testing.h"
#include "text/text_stream.h"

static void decode_and_stream(const keel_tokenizer *tokenizer, const int32_t *tokens,
                              size_t count) {
    keel_error error;
    char *text;
    size_t length;
    FUZZ_MUST(keel_tokenizer_decode(tokenizer, tokens, count, 0, &text, &length, &error));
    assert(fuzz_is_utf8(text, length));
    keel_free(text);

    const kl_text_stream_options options = {
        .tokenizer = tokenizer, .stops = (const char *[]){"bé", "\n\n"}, .stop_count = 2};
    kl_text_stream *stream;
    FUZZ_MUST(kl_text_stream_create(&options, &stream, &error));
    kl_text_piece piece = {0};
    for (size_t i = 0; i <= count && !piece.stop; i++) {
        piece = i < count ? kl_text_stream_push(stream, tokens[i]) : kl_text_stream_finish(stream);
        assert(fuzz_is_utf8(piece.text, piece.length));
    }
    kl_text_stream_destroy(stream);
}

static void encode(const keel_tokenizer *tokenizer, const char *text, size_t length,
                   uint32_t flags) {
    keel_error error;
    int32_t *tokens;
    size_t count;
    if (!fuzz_succeeded(
            keel_tokenizer_encode(tokenizer, text, length, flags, &tokens, &count, &error), &error))
        return;
    for (size_t i = 0; i < count; i++) {
        assert(tokens[i] >= 0 && tokens[i] < keel_tokenizer_size(tokenizer));
    }
    decode_and_stream(tokenizer, tokens, count);
    keel_free(tokens);
}

void exercise_tokenizer(const keel_tokenizer *tokenizer, const char *more, size_t length) {
    static const char text[] =
        " abc ab\r\n\n  It's 1234 e\u0301\u00e9▁🦊<s><|end|> <think>ba </s>";
    encode(tokenizer, text, sizeof text, KEEL_ENCODE_ADD_SPECIAL);
    encode(tokenizer, more, length, 0);
    encode(tokenizer, more, length, KEEL_ENCODE_LITERAL_CONTROL);

    uint64_t random = fuzz_hash(more, length);
    int32_t tokens[32];
    for (size_t i = 0; i < KL_COUNT(tokens); i++) {
        tokens[i] = test_random_between(&random, -1, keel_tokenizer_size(tokenizer));
    }
    decode_and_stream(tokenizer, tokens, KL_COUNT(tokens));
}

void exercise_template(const char *path, const keel_tokenizer *tokenizer) {
    keel_error error;
    keel_chat_template *chat_template;
    if (!fuzz_succeeded(keel_chat_template_open(path, tokenizer, &chat_template, &error), &error))
        return;
    const keel_chat chat = {.size = sizeof chat,
                            .messages = "[{\"role\": \"user\", \"content\": \"a <s> b\"}]"};
    int32_t *tokens;
    size_t count;
    if (fuzz_succeeded(keel_chat_encode(chat_template, &chat, &tokens, &count, &error), &error))
        keel_free(tokens);
    keel_chat_template_close(chat_template);
}

/* The hash of the logits after two tokens, or 0 if they are refused. */
static uint64_t run_two_tokens(keel_model *model, const char *instruction_set) {
    const keel_options options = {.size = sizeof options,
                                  .device = "cpu",
                                  .cpu_isa = instruction_set,
                                  .threads = 1,
                                  .max_model_len = 2,
                                  .max_num_seqs = 1,
                                  .max_num_batched_tokens = 2};
    const int32_t vocabulary = keel_model_get_info(model)->vocabulary_size;
    const keel_row rows[] = {{.token = vocabulary - 1}, {.position = 1, .wants_logits = 1}};
    keel_error error;
    keel_context *context;
    if (!fuzz_succeeded(keel_context_create(model, &options, &context, &error), &error)) return 0;
    const float *logits;
    const bool ran = fuzz_succeeded(keel_context_forward(context, rows, 2, &error), &error) &&
                     fuzz_succeeded(keel_context_get_logits(context, 1, &logits, &error), &error);
    const uint64_t hash = ran ? keel_hash_logits(logits, (size_t)vocabulary) : 0;
    keel_context_destroy(context);
    return hash;
}

void exercise_model(const char *path) {
    keel_error error;
    keel_model *model;
    if (!fuzz_succeeded(keel_model_open(path, &model, &error), &error)) return;
    keel_model_digest(model);
    assert(run_two_tokens(model, "auto") == run_two_tokens(model, "scalar"));
    keel_model_close(model);
}

tiny_model seed_model(size_t index) {
    static const char *const families[] = {"qwen3",     "qwen2",   "llama",      "mistral",
                                           "qwen3_moe", "qwen3_5", "qwen3_5_moe"};
    tiny_model model = tiny_model_of(families[index % KL_COUNT(families)]);
    uint64_t random = model.seed = index;
    int32_t *const sizes[] = {&model.hidden,      &model.feed_forward, &model.kv_heads,
                              &model.key_heads,   &model.key_size,     &model.value_size,
                              &model.expert_size, &model.experts,      &model.shared_expert_size};
    for (size_t i = 0; i < KL_COUNT(sizes); i++) *sizes[i] = test_random_between(&random, 1, 3);
    model.layers = strstr(model.family, "qwen3_5") ? 2 : 1;
    model.heads = model.kv_heads;
    model.value_heads = 2 * model.key_heads;
    model.head_size = 4;
    model.rotary_width = 2;
    model.used_experts = 1;
    model.vocabulary = 12;
    model.tied = index % 2;
    model.fused_experts = index % 4 < 2;
    return model;
}
