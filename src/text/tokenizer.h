/* What the rest of the library needs from a tokenizer, beyond keel.h. */
#ifndef KEEL_TEXT_TOKENIZER_H
#define KEEL_TEXT_TOKENIZER_H

#include <jansson.h>

#include "formats/gguf.h"

/* Whether the folder at `path`, or the file, has a tokenizer, usable or not. */
bool kl_tokenizer_exists(const char *path);
bool kl_gguf_has_tokenizer(const kl_gguf *gguf);

/* As kl_gguf_locate, but a folder with a tokenizer of its own means no GGUF file. */
keel_status kl_tokenizer_locate_gguf(const char *path, kl_path *file, keel_error *error);

/* As keel_tokenizer_encode_within. `literal` is NULL or has one flag for each byte of `text`: a
 * control token that covers a flagged byte is spelled as plain text. */
keel_status kl_tokenizer_encode_marked(const keel_tokenizer *tokenizer, const char *text,
                                       size_t length, const uint8_t *literal, uint32_t flags,
                                       size_t token_limit, int32_t **tokens, size_t *count,
                                       keel_error *error);

bool kl_tokenizer_is_control(const keel_tokenizer *tokenizer, int32_t token);

/* tokenizer_config.json; an empty object if there is none. Borrowed, and read-only. */
const json_t *kl_tokenizer_config(const keel_tokenizer *tokenizer);

/* An object from roles ("bos_token") to token texts: the variables that transformers gives a chat
 * template. Borrowed, and read-only. */
const json_t *kl_tokenizer_special_tokens(const keel_tokenizer *tokenizer);

#endif
