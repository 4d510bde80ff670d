/* The parts of the reader of tokenizer.json and the files beside it. */
#ifndef KEEL_TEXT_TOKENIZER_READER_H
#define KEEL_TEXT_TOKENIZER_READER_H

#include "text/tokenizer/json_cursor.h"
#include "text/tokenizer/parts.h"

/* The "model" of tokenizer.json, with its two large members left as text. */
typedef struct kl_model_json {
    json_t *settings;
    kl_json_cursor vocab, merges; /* `at` is NULL for one that is missing */
} kl_model_json;

keel_status kl_read_model(keel_tokenizer *tokenizer, kl_model_json *model, keel_error *error);

/* The normalizer, pre-tokenizer, post-processor and decoder. */
keel_status kl_read_components(keel_tokenizer *tokenizer, const json_t *root, keel_error *error);

/* Comes after the components: a tokenizer that can spell every byte may name a token it lacks. */
keel_status kl_read_unknown_token(keel_tokenizer *tokenizer, const kl_model_json *model,
                                  keel_error *error);

/* The "added_tokens" of tokenizer.json. */
keel_status kl_read_added_tokens(keel_tokenizer *tokenizer, const json_t *root, keel_error *error);

/* tokenizer_config.json and its older companions, where `folder` has them. */
keel_status kl_read_config(keel_tokenizer *tokenizer, const char *folder, keel_error *error);

/* ---- Fields. A null counts as missing. ---- */

bool kl_is_missing(const json_t *value);
kl_span kl_span_of(const json_t *string);
bool kl_is_text(const json_t *value, const char *text);

/* Leaves `*value` as it is if the field is missing. */
keel_status kl_read_flag(const json_t *object, const char *key, bool *value, keel_error *error);

/* Gives the index in `names` of the field's text, or leaves `*choice` as it is if the field is
 * missing. `names` ends with NULL. */
keel_status kl_read_choice(const json_t *object, const char *key, const char *const *names,
                           int *choice, keel_error *error);

keel_status kl_read_short_text(const json_t *object, const char *key, kl_short_text *text,
                               keel_error *error);

/* Refuses a setting that is not missing, false, zero or empty. */
keel_status kl_require_unset(const json_t *object, const char *key, keel_error *error);

/* Gives `status`, and on failure puts `context` before the message. */
keel_status kl_in_context(keel_status status, const char *context, keel_error *error);

#endif
