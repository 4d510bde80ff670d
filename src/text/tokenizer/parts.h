/* A tokenizer, whatever file it came from. A reader creates one, fills in its parts and finishes
 * it. Text then goes through `raw_tokens`, `normalizer`, `normalized_tokens`, `pre_tokenizer` and
 * `bpe`, in that order. */
#ifndef KEEL_TEXT_TOKENIZER_PARTS_H
#define KEEL_TEXT_TOKENIZER_PARTS_H

#include <jansson.h>
#include <pthread.h>

#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/decoder.h"

struct keel_tokenizer {
    kl_vocabulary vocabulary;
    kl_steps normalizer, pre_tokenizer;
    kl_bpe bpe;
    kl_buffer opening, closing; /* the ids that KEEL_ENCODE_ADD_SPECIAL puts around a text */
    kl_decoder decoder;
    json_t *config, *roles; /* see kl_tokenizer_config and kl_tokenizer_special_tokens */

    kl_added_tokens raw_tokens, normalized_tokens; /* made by kl_tokenizer_finish */

    pthread_mutex_t index_lock;
    struct kl_token_index *index; /* made for the first grammar */
};

/* An empty tokenizer, or NULL if memory runs out. Free it with keel_tokenizer_close. */
keel_tokenizer *kl_tokenizer_create(void);

keel_status kl_tokenizer_finish(keel_tokenizer *tokenizer, keel_error *error);

#endif
