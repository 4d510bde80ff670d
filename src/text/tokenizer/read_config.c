/* Added tokens and their roles: first those of tokenizer.json, and then what transformers adds from
 * tokenizer_config.json and special_tokens_map.json. */
#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"
#include "text/tokenizer/reader.h"

/* The text of a token that is written as a string or as an object; NULL if it has none. */
static json_t *content_of(json_t *token) {
    json_t *content = json_is_object(token) ? json_object_get(token, "content") : token;
    return json_is_string(content) ? content : NULL;
}

/* `special` is what a token is that does not say. */
static keel_status read_token_flags(const json_t *token, bool special, unsigned *flags,
                                    keel_error *error) {
    KL_TRY(kl_read_flag(token, "special", &special, error));
    bool normalized = !special, lstrip = false, rstrip = false, single_word = false;
    KL_TRY(kl_read_flag(token, "normalized", &normalized, error));
    KL_TRY(kl_read_flag(token, "lstrip", &lstrip, error));
    KL_TRY(kl_read_flag(token, "rstrip", &rstrip, error));
    KL_TRY(kl_read_flag(token, "single_word", &single_word, error));
    *flags = KL_TOKEN_ADDED | (special ? KL_TOKEN_CONTROL : 0) |
             (normalized ? KL_TOKEN_NORMALIZED : 0) | (lstrip ? KL_TOKEN_LSTRIP : 0) |
             (rstrip ? KL_TOKEN_RSTRIP : 0) | (single_word ? KL_TOKEN_SINGLE_WORD : 0);
    return KEEL_OK;
}

/* As in the tokenizers library, a new token takes the next id whatever its file says, and a known
 * one takes the new flags but never ceases to be a control token. */
static keel_status add_token(kl_vocabulary *vocabulary, kl_span text, unsigned flags,
                             keel_error *error) {
    if (text.length == 0) return KEEL_OK;
    const int32_t id = kl_vocabulary_find(vocabulary, text, KL_TOKEN_IN_MODEL | KL_TOKEN_ADDED);
    if (id == KL_NO_TOKEN)
        return kl_vocabulary_add(vocabulary, text, vocabulary->count, flags, error);
    kl_token *known = &vocabulary->tokens[id];
    known->flags = (known->flags & (KL_TOKEN_IN_MODEL | KL_TOKEN_CONTROL)) | flags;
    return KEEL_OK;
}

static keel_status read_token(json_t *token, bool special, kl_span *text, unsigned *flags,
                              keel_error *error) {
    *text = kl_span_of(content_of(token));
    if (!text->data) return KL_FAIL(error, KEEL_BAD_FILE, "a token has no text");
    return read_token_flags(token, special, flags, error);
}

static keel_status add_token_list(kl_vocabulary *vocabulary, const json_t *list,
                                  keel_error *error) {
    if (!kl_is_missing(list) && !json_is_array(list))
        return KL_FAIL(error, KEEL_BAD_FILE, "expected an array");
    for (size_t i = 0; i < json_array_size(list); i++) {
        kl_span text;
        unsigned flags;
        KL_TRY(read_token(json_array_get(list, i), false, &text, &flags, error));
        KL_TRY(add_token(vocabulary, text, flags, error));
    }
    return KEEL_OK;
}

keel_status kl_read_added_tokens(keel_tokenizer *tokenizer, const json_t *root, keel_error *error) {
    const json_t *list = json_object_get(root, "added_tokens");
    return kl_in_context(add_token_list(&tokenizer->vocabulary, list, error), "added_tokens",
                         error);
}

/* ---- The files beside tokenizer.json ---- */

/* A token that is named as special is added as one, unless it has been added before. */
static keel_status add_special_token(kl_vocabulary *vocabulary, json_t *token, keel_error *error) {
    kl_span text;
    unsigned flags;
    KL_TRY(read_token(token, true, &text, &flags, error));
    if (kl_vocabulary_find(vocabulary, text, KL_TOKEN_ADDED) != KL_NO_TOKEN) return KEEL_OK;
    return add_token(vocabulary, text, flags | KL_TOKEN_CONTROL, error);
}

static keel_status set_role(json_t *named, const char *role, json_t *token, keel_error *error) {
    if (!json_is_null(token) && !content_of(token))
        return KL_FAIL(error, KEEL_BAD_FILE, "\"%s\" must be a token or null", role);
    return json_object_set(named, role, token) == 0 ? KEEL_OK : KL_FAIL_MEMORY(error);
}

/* The special tokens that the files name. */
typedef struct named_tokens {
    json_t *by_role; /* tokens or nulls, in the order in which new ones get their ids */
    json_t *extra;   /* those without a role */
} named_tokens;

static keel_status collect_named_tokens(named_tokens *named, json_t *file, keel_error *error) {
    const char *key;
    json_t *value;
    json_object_foreach(file, key, value) {
        const char *suffix = strrchr(key, '_');
        const bool is_own_role = suffix && strcmp(suffix, "_token") == 0 && content_of(value);
        if (is_own_role || json_object_get(named->by_role, key))
            KL_TRY(set_role(named->by_role, key, value, error));
    }
    json_t *extra = json_object_get(file, "extra_special_tokens");
    json_object_foreach(extra, key, value) {
        KL_TRY(set_role(named->by_role, key, value, error));
    }
    if (json_array_size(extra) == 0 && json_array_size(named->extra) == 0)
        extra = json_object_get(file, "additional_special_tokens");
    for (size_t i = 0; i < json_array_size(extra); i++) {
        json_t *token = json_array_get(extra, i);
        if (!content_of(token)) return KL_FAIL(error, KEEL_BAD_FILE, "a special token has no text");
        if (json_array_append(named->extra, token) != 0) return KL_FAIL_MEMORY(error);
    }
    return KEEL_OK;
}

static keel_status add_named_tokens(keel_tokenizer *tokenizer, const named_tokens *named,
                                    keel_error *error) {
    const char *role;
    json_t *token;
    json_object_foreach(named->by_role, role, token) {
        if (json_is_null(token)) continue;
        KL_TRY(add_special_token(&tokenizer->vocabulary, token, error));
        if (json_object_set(tokenizer->roles, role, content_of(token)) != 0)
            return KL_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < json_array_size(named->extra); i++)
        KL_TRY(add_special_token(&tokenizer->vocabulary, json_array_get(named->extra, i), error));
    return KEEL_OK;
}

static bool has_role(const named_tokens *named, const json_t *text) {
    const char *role;
    json_t *token;
    json_object_foreach(named->by_role, role, token) {
        if (json_equal(content_of(token), text)) return true;
    }
    return false;
}

typedef struct listed_token {
    long id;
    json_t *token;
} listed_token;

static int compare_ids(const void *first, const void *second) {
    const listed_token *a = first, *b = second;
    return (a->id > b->id) - (a->id < b->id);
}

/* A listed token that differs from tokenizer.json's wins, and is special if it has a role. */
static keel_status add_listed_token(kl_vocabulary *vocabulary, const named_tokens *named,
                                    json_t *token, keel_error *error) {
    kl_span text;
    unsigned flags;
    KL_TRY(read_token(token, false, &text, &flags, error));
    const int32_t id = kl_vocabulary_find(vocabulary, text, KL_TOKEN_ADDED);
    if ((kl_vocabulary_flags(vocabulary, id) & ~(unsigned)KL_TOKEN_IN_MODEL) == flags)
        return KEEL_OK;
    if (has_role(named, content_of(token))) flags |= KL_TOKEN_CONTROL;
    return add_token(vocabulary, text, flags, error);
}

/* Adds the tokens of "added_tokens_decoder", an object from ids to tokens, in order of id. */
static keel_status add_listed_tokens(kl_vocabulary *vocabulary, const named_tokens *named,
                                     json_t *listed, keel_error *error) {
    if (!json_is_object(listed)) return KL_FAIL(error, KEEL_BAD_FILE, "expected an object");
    listed_token *sorted = calloc(json_object_size(listed) + 1, sizeof *sorted);
    if (!sorted) return KL_FAIL_MEMORY(error);
    keel_status status = KEEL_OK;
    size_t count = 0;
    const char *key;
    json_t *token;
    json_object_foreach(listed, key, token) {
        char *end;
        sorted[count++] = (listed_token){strtol(key, &end, 10), token};
        if (end == key || *end) status = KL_FAIL(error, KEEL_BAD_FILE, "\"%s\" is not an id", key);
    }
    qsort(sorted, count, sizeof *sorted, compare_ids);
    for (size_t i = 0; i < count && status == KEEL_OK; i++)
        status = add_listed_token(vocabulary, named, sorted[i].token, error);
    free(sorted);
    return status;
}

/* Leaves `*object` as it is if there is no such file. */
static keel_status load_if_present(const char *path, json_t **object, keel_error *error) {
    if (!kl_path_exists(path)) return KEEL_OK;
    json_decref(*object);
    /* "model_max_length" is often too large for an integer. */
    return kl_load_json_object(path, JSON_DECODE_INT_AS_REAL, object, error);
}

static keel_status read_special_tokens_map(const char *folder, named_tokens *named,
                                           keel_error *error) {
    const kl_path path = kl_path_join(folder, "special_tokens_map.json");
    json_t *map = NULL;
    KL_TRY(load_if_present(path.text, &map, error));
    const keel_status status = collect_named_tokens(named, map, error);
    json_decref(map);
    return kl_in_context(status, path.text, error);
}

/* transformers would add what this file has beyond tokenizer.json. */
static keel_status check_added_tokens_file(const kl_vocabulary *vocabulary, const char *folder,
                                           keel_error *error) {
    const kl_path path = kl_path_join(folder, "added_tokens.json");
    json_t *ids = NULL;
    KL_TRY(load_if_present(path.text, &ids, error));
    keel_status status = KEEL_OK;
    const char *text;
    json_t *id;
    json_object_foreach(ids, text, id) {
        if (kl_vocabulary_find(vocabulary, (kl_span){text, strlen(text)}, KL_TOKEN_ADDED) >= 0)
            continue;
        status =
            KL_FAIL(error, KEEL_BAD_FILE,
                    "%s: \"%s\" is not among the added tokens of tokenizer.json", path.text, text);
        break;
    }
    json_decref(ids);
    return status;
}

static keel_status read_settings(json_t *config, named_tokens *named, keel_error *error) {
    static const char *const refused[] = {
        "split_special_tokens", "fix_mistral_regex",
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"};
    for (size_t i = 0; i < KL_COUNT(refused); i++)
        KL_TRY(kl_require_unset(config, refused[i], error));
    return collect_named_tokens(named, config, error);
}

static keel_status read_files(keel_tokenizer *tokenizer, const char *folder, named_tokens *named,
                              keel_error *error) {
    if (!named->by_role || !named->extra) return KL_FAIL_MEMORY(error);
    const kl_path path = kl_path_join(folder, "tokenizer_config.json");
    KL_TRY(load_if_present(path.text, &tokenizer->config, error));
    KL_TRY(kl_in_context(read_settings(tokenizer->config, named, error), path.text, error));
    json_t *listed = json_object_get(tokenizer->config, "added_tokens_decoder");
    if (kl_is_missing(listed)) {
        KL_TRY(read_special_tokens_map(folder, named, error));
        KL_TRY(check_added_tokens_file(&tokenizer->vocabulary, folder, error));
    } else {
        const keel_status status = add_listed_tokens(&tokenizer->vocabulary, named, listed, error);
        KL_TRY(
            kl_in_context(kl_in_context(status, "added_tokens_decoder", error), path.text, error));
    }
    return kl_in_context(add_named_tokens(tokenizer, named, error), path.text, error);
}

keel_status kl_read_config(keel_tokenizer *tokenizer, const char *folder, keel_error *error) {
    named_tokens named = {json_pack("{snsnsnsnsnsnsn}", "bos_token", "eos_token", "unk_token",
                                    "sep_token", "pad_token", "cls_token", "mask_token"),
                          json_array()};
    const keel_status status = read_files(tokenizer, folder, &named, error);
    json_decref(named.by_role);
    json_decref(named.extra);
    return status;
}
