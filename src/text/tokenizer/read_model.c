/* The "model" of tokenizer.json: the vocabulary, the merges and the settings of BPE. */
#include "base/error.h"
#include "text/tokenizer/reader.h"

static keel_status read_settings(kl_bpe *bpe, const json_t *settings, keel_error *error) {
    static const char *const types[] = {"BPE", NULL};
    int type = 0;
    KL_TRY(kl_read_choice(settings, "type", types, &type, error));
    KL_TRY(kl_require_unset(settings, "dropout", error));
    KL_TRY(kl_require_unset(settings, "continuing_subword_prefix", error));
    KL_TRY(kl_require_unset(settings, "end_of_word_suffix", error));
    KL_TRY(kl_read_flag(settings, "ignore_merges", &bpe->ignore_merges, error));
    KL_TRY(kl_read_flag(settings, "byte_fallback", &bpe->byte_fallback, error));
    return kl_read_flag(settings, "fuse_unk", &bpe->fuse_unknown, error);
}

static keel_status read_vocab(kl_vocabulary *vocabulary, kl_json_cursor *cursor, kl_buffer *key,
                              keel_error *error) {
    for (size_t i = 0; kl_json_next_member(cursor, i, key); i++) {
        const kl_span spelling = {key->data, key->length};
        const int64_t id = kl_json_read_integer(cursor);
        KL_TRY(kl_vocabulary_add(vocabulary, spelling, id, KL_TOKEN_IN_MODEL, error));
    }
    if (key->failed) return KL_FAIL_MEMORY(error);
    if (cursor->failed || vocabulary->count == 0)
        return KL_FAIL(error, KEEL_BAD_FILE, "\"vocab\" must be an object from tokens to ids");
    return KEEL_OK;
}

/* Reads ["left", "right"] or the older "left right", and joins the two in `pair`. */
static bool read_pair(kl_json_cursor *cursor, kl_buffer *pair, size_t *left_length) {
    pair->length = 0;
    if (kl_json_peek(cursor) == '[') {
        if (!kl_json_expect(cursor, '[') || !kl_json_read_string(cursor, pair)) return false;
        *left_length = pair->length;
        return kl_json_expect(cursor, ',') && kl_json_read_string(cursor, pair) &&
               kl_json_expect(cursor, ']');
    }
    if (!kl_json_read_string(cursor, pair)) return false;
    char *space = memchr(pair->data, ' ', pair->length);
    if (!space) return false;
    *left_length = (size_t)(space - pair->data);
    const size_t right_length = --pair->length - *left_length;
    memmove(space, space + 1, right_length);
    return !memchr(space, ' ', right_length);
}

static keel_status read_merges(kl_bpe *bpe, kl_json_cursor *cursor, kl_buffer *pair,
                               keel_error *error) {
    for (size_t i = 0; kl_json_next_element(cursor, i); i++) {
        size_t left_length;
        const bool is_pair = read_pair(cursor, pair, &left_length);
        if (pair->failed) return KL_FAIL_MEMORY(error);
        if (!is_pair) return KL_FAIL(error, KEEL_BAD_FILE, "merge %zu is not a pair of tokens", i);
        /* Some files keep the heading of the merges.txt that they were made from. */
        if (pair->length >= 8 && memcmp(pair->data, "#version", 8) == 0) continue;
        KL_TRY(kl_bpe_add_merge(bpe, (kl_span){pair->data, pair->length}, left_length, error));
    }
    return cursor->failed ? KL_FAIL(error, KEEL_BAD_FILE, "\"merges\" must be an array") : KEEL_OK;
}

keel_status kl_read_model(keel_tokenizer *tokenizer, kl_model_json *model, keel_error *error) {
    kl_bpe *bpe = &tokenizer->bpe;
    KL_TRY(read_settings(bpe, model->settings, error));
    kl_buffer scratch = {0};
    keel_status status = read_vocab(&tokenizer->vocabulary, &model->vocab, &scratch, error);
    if (status == KEEL_OK) status = read_merges(bpe, &model->merges, &scratch, error);
    free(scratch.data);
    return status;
}

keel_status kl_read_unknown_token(keel_tokenizer *tokenizer, const kl_model_json *model,
                                  keel_error *error) {
    const json_t *name = json_object_get(model->settings, "unk_token");
    if (kl_is_missing(name)) return KEEL_OK;
    kl_bpe *bpe = &tokenizer->bpe;
    if (json_is_string(name))
        bpe->unknown = kl_vocabulary_find(bpe->vocabulary, kl_span_of(name), KL_TOKEN_IN_MODEL);
    const bool spells_everything = bpe->byte_fallback || tokenizer->decoder.byte_level;
    if (bpe->unknown != KL_NO_TOKEN || spells_everything) return KEEL_OK;
    return KL_FAIL(error, KEEL_BAD_FILE, "the model's \"unk_token\" is not in the vocabulary");
}
