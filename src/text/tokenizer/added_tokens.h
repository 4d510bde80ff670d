/* Finds the tokens that are taken whole from the text, such as <|im_start|> and <think>. */
#ifndef KEEL_TEXT_TOKENIZER_ADDED_TOKENS_H
#define KEEL_TEXT_TOKENIZER_ADDED_TOKENS_H

#include "text/tokenizer/steps.h"

/* Zero-initialize it. */
typedef struct kl_added_tokens {
    struct kl_added_token *sorted; /* [count] by text */
    size_t count;
    kl_buffer texts;
    bool starts_token[256];
} kl_added_tokens;

/* Collects the added tokens that are looked for in the output of `normalizer`, or, if that is
 * NULL, in raw text. */
keel_status kl_added_tokens_build(kl_added_tokens *added, const kl_vocabulary *vocabulary,
                                  const kl_steps *normalizer, keel_error *error);
void kl_added_tokens_free(kl_added_tokens *added);

/* Zero-initialize it for each piece. */
typedef struct kl_added_match {
    int32_t token;
    size_t start, end; /* with the white space that the token swallows */
    size_t resume;     /* where the search goes on */
} kl_added_match;

/* Moves `match` to the next token: the leftmost, and then the longest. False if there is none. */
bool kl_added_tokens_next(const kl_added_tokens *added, kl_piece piece, kl_added_match *match);

#endif
