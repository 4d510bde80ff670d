/* Checking what a caller submits. */
#ifndef KEEL_ENGINE_REQUEST_OPTIONS_H
#define KEEL_ENGINE_REQUEST_OPTIONS_H

#include "keel.h"

/* What an engine's requests are checked against and made from. It never changes. */
typedef struct kl_request_setting {
    const keel_model *model;
    const keel_tokenizer *tokenizer; /* NULL if the model has none */
    int32_t tokenizer_eos;           /* -1 if there is none */
    int32_t vocabulary, max_model_len, page_size;
} kl_request_setting;

/* Fills `options` from a caller's struct of any release, with max_tokens cut to the context,
 * top_logprobs to the vocabulary and embedding_size settled. Its pointers are still the caller's.
 */
keel_status kl_read_request_options(const kl_request_setting *setting,
                                    const keel_request_options *given,
                                    keel_request_options *options, keel_error *error);

#endif
