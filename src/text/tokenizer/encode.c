/* Text to tokens. Each stage hands its pieces straight to the next, so no list of them is kept. */
#include "base/error.h"
#include "text/tokenizer.h"
#include "text/tokenizer/parts.h"
#include "text/utf8.h"

enum { MAX_TEXT_BYTES = 256 << 20 };

typedef struct encoder {
    const keel_tokenizer *tokenizer;
    kl_steps_scratch normalizing, splitting;
    kl_bpe_scratch merging;
    bool avoid_control;
    size_t token_limit;
    kl_buffer tokens;
} encoder;

static keel_status check_count(const encoder *state, size_t coming, keel_error *error) {
    if (state->tokens.length / sizeof(int32_t) + coming <= state->token_limit) return KEEL_OK;
    return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "token_limit",
                         "the text has more than %zu tokens", state->token_limit);
}

static keel_status encode_word(void *context, kl_piece word, keel_error *error) {
    encoder *state = context;
    const kl_bpe *bpe = &state->tokenizer->bpe;
    const kl_span text = {word.text, word.length};
    /* Merging takes 32 bytes for each of a word's, and some vocabularies see a text as one word. */
    const size_t limit = state->token_limit;
    KL_TRY(check_count(state, text.length > limit ? kl_bpe_fewest_tokens(bpe, text, limit + 1) : 0,
                       error));
    const bool done =
        kl_bpe_encode(bpe, text, state->avoid_control, &state->merging, &state->tokens);
    return done ? KEEL_OK : KL_FAIL_MEMORY(error);
}

static keel_status split_into_words(void *context, kl_piece piece, keel_error *error) {
    encoder *state = context;
    /* A vocabulary may also be able to reach a control token by merges. */
    state->avoid_control = false;
    for (size_t i = 0; piece.literal && i < piece.length && !state->avoid_control; i++)
        state->avoid_control = piece.literal[i];
    piece.literal = NULL;
    return kl_steps_run(&state->tokenizer->pre_tokenizer, piece, &state->splitting, encode_word,
                        state, error);
}

/* Takes the added tokens out of `piece`, and hands the text between them to `consume`. */
static keel_status take_added_tokens(encoder *state, const kl_added_tokens *added, kl_piece piece,
                                     kl_piece_consumer *consume, keel_error *error) {
    size_t done = 0;
    for (kl_added_match match = {0}; kl_added_tokens_next(added, piece, &match); done = match.end) {
        if (done < match.start)
            KL_TRY(consume(state, kl_piece_slice(piece, done, match.start), error));
        kl_buffer_append(&state->tokens, &match.token, sizeof match.token);
        KL_TRY(check_count(state, 0, error));
    }
    if (done == piece.length) return KEEL_OK;
    return consume(state, kl_piece_slice(piece, done, piece.length), error);
}

static keel_status encode_normalized(void *context, kl_piece piece, keel_error *error) {
    encoder *state = context;
    return take_added_tokens(state, &state->tokenizer->normalized_tokens, piece, split_into_words,
                             error);
}

static keel_status normalize(void *context, kl_piece piece, keel_error *error) {
    encoder *state = context;
    return kl_steps_run(&state->tokenizer->normalizer, piece, &state->normalizing,
                        encode_normalized, state, error);
}

static keel_status encode(const keel_tokenizer *tokenizer, kl_piece text, bool add_special,
                          size_t token_limit, int32_t **tokens, size_t *count, keel_error *error) {
    encoder state = {.tokenizer = tokenizer, .token_limit = token_limit ? token_limit : SIZE_MAX};
    const kl_buffer *opening = &tokenizer->opening, *closing = &tokenizer->closing;
    kl_buffer_append(&state.tokens, opening->data, add_special ? opening->length : 0);
    keel_status status = take_added_tokens(&state, &tokenizer->raw_tokens, text, normalize, error);
    kl_buffer_append(&state.tokens, closing->data, add_special ? closing->length : 0);
    kl_steps_scratch_free(&state.normalizing);
    kl_steps_scratch_free(&state.splitting);
    kl_bpe_scratch_free(&state.merging);
    if (status == KEEL_OK && state.tokens.failed) status = KL_FAIL_MEMORY(error);
    if (status == KEEL_OK) status = check_count(&state, 0, error);
    if (status != KEEL_OK) {
        free(state.tokens.data);
        return status;
    }
    *tokens = (int32_t *)state.tokens.data;
    *count = state.tokens.length / sizeof **tokens;
    return KEEL_OK;
}

static keel_status check_arguments(const char *text, size_t length, uint32_t flags,
                                   keel_error *error) {
    if (flags & ~(uint32_t)(KEEL_ENCODE_ADD_SPECIAL | KEEL_ENCODE_LITERAL_CONTROL))
        return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "flags", "unknown flags in %#x", flags);
    if (length > MAX_TEXT_BYTES) {
        return KL_FAIL(error, KEEL_INVALID_ARGUMENT, "the text has %zu bytes; the limit is %d",
                       length, MAX_TEXT_BYTES);
    }
    const size_t valid = kl_utf8_valid_length(text, length);
    if (valid == length) return KEEL_OK;
    return KL_FAIL(error, KEEL_INVALID_ARGUMENT,
                   "the text is not valid UTF-8: byte 0x%02X at offset %zu",
                   (unsigned char)text[valid], valid);
}

keel_status kl_tokenizer_encode_marked(const keel_tokenizer *tokenizer, const char *text,
                                       size_t length, const uint8_t *literal, uint32_t flags,
                                       size_t token_limit, int32_t **tokens, size_t *count,
                                       keel_error *error) {
    *tokens = NULL;
    *count = 0;
    KL_TRY(check_arguments(text, length, flags, error));
    uint8_t *all_literal = NULL;
    if (flags & KEEL_ENCODE_LITERAL_CONTROL) {
        all_literal = malloc(length + 1);
        if (!all_literal) return KL_FAIL_MEMORY(error);
        literal = memset(all_literal, 1, length);
    }
    const keel_status status =
        encode(tokenizer, (kl_piece){text, length, literal, true}, flags & KEEL_ENCODE_ADD_SPECIAL,
               token_limit, tokens, count, error);
    free(all_literal);
    return status;
}

keel_status keel_tokenizer_encode(const keel_tokenizer *tokenizer, const char *text, size_t length,
                                  uint32_t flags, int32_t **tokens, size_t *count,
                                  keel_error *error) {
    return keel_tokenizer_encode_within(tokenizer, text, length, flags, 0, tokens, count, error);
}

keel_status keel_tokenizer_encode_within(const keel_tokenizer *tokenizer, const char *text,
                                         size_t length, uint32_t flags, size_t token_limit,
                                         int32_t **tokens, size_t *count, keel_error *error) {
    return kl_tokenizer_encode_marked(tokenizer, text, length, NULL, flags, token_limit, tokens,
                                      count, error);
}
