/* What every GGUF tokenizer has: tokens, their types and their roles. */
#include "text/tokenizer/gguf_reader.h"

#include <math.h>

#include "base/error.h"
#include "base/sizes.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

#define MODEL "tokenizer.ggml.model"
#define TOKENS "tokenizer.ggml.tokens"
#define TYPES "tokenizer.ggml.token_type"

bool kl_gguf_has_tokenizer(const kl_gguf *gguf) {
    const json_t *model = json_object_get(gguf->metadata, MODEL);
    return model && !kl_is_text(model, "none") && !kl_is_text(model, "no_vocab");
}

/* The unused ones pad the vocabulary to the model's width, and get no flags. */
static unsigned flags_of(double type) {
    if (type == KL_GGUF_UNUSED) return 0;
    if (type == KL_GGUF_USER_DEFINED) return KL_TOKEN_IN_MODEL | KL_TOKEN_ADDED;
    if (type != KL_GGUF_CONTROL && type != KL_GGUF_UNKNOWN) return KL_TOKEN_IN_MODEL;
    return KL_TOKEN_IN_MODEL | KL_TOKEN_ADDED | KL_TOKEN_CONTROL;
}

static keel_status read_tokens(kl_vocabulary *vocabulary, const kl_gguf *gguf, keel_error *error) {
    kl_gguf_array tokens, types;
    KL_TRY(kl_gguf_find_array(gguf, TOKENS, KL_GGUF_STRINGS, &tokens, error));
    KL_TRY(kl_gguf_find_array(gguf, TYPES, KL_GGUF_NUMBERS, &types, error));
    if (types.count && types.count != tokens.count) {
        return KL_FAIL(error, KEEL_BAD_FILE, TYPES " has %zu items for %zu tokens", types.count,
                       tokens.count);
    }
    for (size_t id = 0; id < tokens.count; id++) {
        kl_span spelling;
        spelling.data = kl_gguf_next_string(&tokens, &spelling.length);
        const unsigned flags = flags_of(types.count ? kl_gguf_next_number(&types) : KL_GGUF_NORMAL);
        if (!flags || !spelling.length) continue;
        if (kl_utf8_valid_length(spelling.data, spelling.length) != spelling.length) {
            return KL_FAIL(error, KEEL_BAD_FILE, TOKENS ": token %zu is not valid UTF-8", id);
        }
        const keel_status status =
            kl_vocabulary_add(vocabulary, spelling, (int64_t)id, flags, error);
        KL_TRY(kl_in_context(status, TOKENS, error));
    }
    if (vocabulary->count) return KEEL_OK;
    return KL_FAIL(error, KEEL_BAD_FILE, TOKENS " is missing or empty");
}

/* Like llama.cpp, this passes over an id that is no token: files often say "none" with -1. */
static keel_status read_role(keel_tokenizer *tokenizer, const kl_gguf *gguf, const char *role,
                             const char *key, double usual_id, keel_error *error) {
    const json_t *value = json_object_get(gguf->metadata, key);
    const double id = value ? json_number_value(value) : usual_id;
    if (value && (!json_is_number(value) || id != floor(id))) {
        return KL_FAIL(error, KEEL_BAD_FILE, "%s must be a token id", key);
    }
    const kl_vocabulary *vocabulary = &tokenizer->vocabulary;
    if (id < 0 || id >= vocabulary->size || !kl_vocabulary_flags(vocabulary, (int32_t)id))
        return KEEL_OK;
    const kl_span text = kl_vocabulary_spelling(vocabulary, (int32_t)id);
    if (json_object_set_new(tokenizer->roles, role, json_stringn(text.data, text.length)) != 0)
        return KL_FAIL_MEMORY(error);
    return KEEL_OK;
}

static keel_status read_roles(keel_tokenizer *tokenizer, const kl_gguf *gguf, bool has_usual_ids,
                              keel_error *error) {
    static const struct {
        const char *role, *key;
        int32_t usual_id;
    } ROLES[] = {
        {"unk_token", "tokenizer.ggml.unknown_token_id", 0},
        {"bos_token", "tokenizer.ggml.bos_token_id", 1},
        {"eos_token", "tokenizer.ggml.eos_token_id", 2},
        {"sep_token", "tokenizer.ggml.seperator_token_id", KL_NO_TOKEN}, /* so spelled */
        {"pad_token", "tokenizer.ggml.padding_token_id", KL_NO_TOKEN},
        {"mask_token", "tokenizer.ggml.mask_token_id", KL_NO_TOKEN},
    };
    for (size_t i = 0; i < KL_COUNT(ROLES); i++) {
        const int32_t usual_id = has_usual_ids ? ROLES[i].usual_id : KL_NO_TOKEN;
        KL_TRY(read_role(tokenizer, gguf, ROLES[i].role, ROLES[i].key, usual_id, error));
    }
    return KEEL_OK;
}

/* Puts the token in `role` on one side of a text, if `key` or else `usual` says so. */
static keel_status read_side(const keel_tokenizer *tokenizer, const kl_gguf *gguf, const char *key,
                             bool usual, const char *role, kl_buffer *side, keel_error *error) {
    bool adds = usual;
    KL_TRY(kl_read_flag(gguf->metadata, key, &adds, error));
    const int32_t token = keel_tokenizer_special_token(tokenizer, role);
    if (!adds || token == KL_NO_TOKEN) return KEEL_OK;
    return kl_buffer_append(side, &token, sizeof token) ? KEEL_OK : KL_FAIL_MEMORY(error);
}

keel_status kl_read_gguf(keel_tokenizer *tokenizer, const kl_gguf *gguf, keel_error *error) {
    enum { BYTE_LEVEL, SENTENCEPIECE };
    static const char *const models[] = {"gpt2", "llama", NULL};
    if (!kl_gguf_has_tokenizer(gguf)) {
        return KL_FAIL(error, KEEL_BAD_FILE, "this file has no tokenizer");
    }
    int model = BYTE_LEVEL;
    KL_TRY(kl_read_choice(gguf->metadata, MODEL, models, &model, error));
    KL_TRY(read_tokens(&tokenizer->vocabulary, gguf, error));
    kl_gguf_habits habits;
    KL_TRY(model == BYTE_LEVEL ? kl_read_gguf_byte_level(tokenizer, gguf, &habits, error)
                               : kl_read_gguf_sentencepiece(tokenizer, gguf, &habits, error));
    KL_TRY(read_roles(tokenizer, gguf, habits.has_usual_ids, error));
    if (model == SENTENCEPIECE)
        tokenizer->bpe.unknown = keel_tokenizer_special_token(tokenizer, "unk_token");
    KL_TRY(read_side(tokenizer, gguf, "tokenizer.ggml.add_bos_token", habits.adds_bos, "bos_token",
                     &tokenizer->opening, error));
    return read_side(tokenizer, gguf, "tokenizer.ggml.add_eos_token", false, "eos_token",
                     &tokenizer->closing, error);
}
