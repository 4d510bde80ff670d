#include "text/tokenizer.h"

#include "base/error.h"
#include "text/grammar/token_index.h"
#include "text/tokenizer/parts.h"

keel_tokenizer *kl_tokenizer_create(void) {
    keel_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    if (!tokenizer) return NULL;
    pthread_mutex_init(&tokenizer->index_lock, NULL);
    tokenizer->bpe = (kl_bpe){.vocabulary = &tokenizer->vocabulary, .unknown = KL_NO_TOKEN};
    tokenizer->config = json_object();
    tokenizer->roles = json_object();
    if (tokenizer->config && tokenizer->roles) return tokenizer;
    keel_tokenizer_close(tokenizer);
    return NULL;
}

keel_status kl_tokenizer_finish(keel_tokenizer *tokenizer, keel_error *error) {
    const kl_vocabulary *vocabulary = &tokenizer->vocabulary;
    const kl_steps *normalizer = &tokenizer->normalizer;
    KL_TRY(kl_bpe_finish(&tokenizer->bpe, error));
    KL_TRY(kl_added_tokens_build(&tokenizer->raw_tokens, vocabulary, NULL, error));
    KL_TRY(kl_added_tokens_build(&tokenizer->normalized_tokens, vocabulary, normalizer, error));
    return kl_decoder_finish(&tokenizer->decoder, vocabulary, normalizer, error);
}

void keel_tokenizer_close(keel_tokenizer *tokenizer) {
    if (!tokenizer) return;
    kl_vocabulary_free(&tokenizer->vocabulary);
    kl_steps_free(&tokenizer->normalizer);
    kl_steps_free(&tokenizer->pre_tokenizer);
    kl_bpe_free(&tokenizer->bpe);
    free(tokenizer->opening.data);
    free(tokenizer->closing.data);
    kl_decoder_free(&tokenizer->decoder);
    json_decref(tokenizer->config);
    json_decref(tokenizer->roles);
    kl_added_tokens_free(&tokenizer->raw_tokens);
    kl_added_tokens_free(&tokenizer->normalized_tokens);
    kl_token_index_free(tokenizer->index);
    pthread_mutex_destroy(&tokenizer->index_lock);
    free(tokenizer);
}

int32_t keel_tokenizer_size(const keel_tokenizer *tokenizer) {
    return tokenizer->vocabulary.size;
}

keel_status keel_tokenizer_decode(const keel_tokenizer *tokenizer, const int32_t *tokens,
                                  size_t count, uint32_t flags, char **text, size_t *length,
                                  keel_error *error) {
    *text = NULL;
    if (length) *length = 0;
    if (flags & ~(uint32_t)KEEL_DECODE_SKIP_SPECIAL)
        return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "flags", "unknown flags in %#x", flags);
    kl_buffer decoded = {0};
    if (!kl_decode_text(&tokenizer->decoder, tokens, count, flags & KEEL_DECODE_SKIP_SPECIAL,
                        &decoded))
        return KL_FAIL_MEMORY(error);
    *text = decoded.data;
    if (length) *length = decoded.length;
    return KEEL_OK;
}

const char *keel_tokenizer_token_bytes(const keel_tokenizer *tokenizer, int32_t token,
                                       size_t *length) {
    kl_span bytes = {0};
    if (kl_vocabulary_flags(&tokenizer->vocabulary, token))
        bytes = kl_decoder_token_bytes(&tokenizer->decoder, token);
    *length = bytes.length;
    return bytes.data;
}

int32_t keel_tokenizer_special_token(const keel_tokenizer *tokenizer, const char *role) {
    const json_t *text = json_object_get(tokenizer->roles, role);
    if (!text) return KL_NO_TOKEN;
    const kl_span spelling = {json_string_value(text), json_string_length(text)};
    return kl_vocabulary_find(&tokenizer->vocabulary, spelling, KL_TOKEN_IN_MODEL | KL_TOKEN_ADDED);
}

bool kl_tokenizer_is_control(const keel_tokenizer *tokenizer, int32_t token) {
    return kl_vocabulary_flags(&tokenizer->vocabulary, token) & KL_TOKEN_CONTROL;
}

const json_t *kl_tokenizer_config(const keel_tokenizer *tokenizer) {
    return tokenizer->config;
}

const json_t *kl_tokenizer_special_tokens(const keel_tokenizer *tokenizer) {
    return tokenizer->roles;
}
