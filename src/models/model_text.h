/* A model's own tokenizer and chat template. A large tokenizer takes as long to parse as the
 * weights take to load, so it gets a thread. */
#ifndef KEEL_MODELS_MODEL_TEXT_H
#define KEEL_MODELS_MODEL_TEXT_H

#include "models/config.h"

typedef struct kl_model_text kl_model_text;

/* `path` is the model's folder or GGUF file. Destroy `*text` even if this fails. */
keel_status kl_model_text_start(const char *path, const kl_config *config, bool has_tokenizer,
                                kl_model_text **text, keel_error *error);
void kl_model_text_destroy(kl_model_text *text);

/* These behave as keel_model_get_tokenizer and keel_model_get_chat_template. */
keel_status kl_model_text_tokenizer(kl_model_text *text, const keel_tokenizer **tokenizer,
                                    keel_error *error);
keel_status kl_model_text_chat_template(kl_model_text *text,
                                        const keel_chat_template **chat_template,
                                        keel_error *error);

#endif
