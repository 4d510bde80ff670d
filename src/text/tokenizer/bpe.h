/* Byte-pair encoding: a word's characters become tokens, and neighbours merge in order of rank. */
#ifndef KEEL_TEXT_TOKENIZER_BPE_H
#define KEEL_TEXT_TOKENIZER_BPE_H

#include "text/tokenizer/vocabulary.h"

/* Covers the alphabet of byte-level vocabularies. */
enum { KL_BPE_COMMON_CHARACTERS = 0x180 };

/* Set the first five fields, add the merges, and then finish it. */
typedef struct kl_bpe {
    const kl_vocabulary *vocabulary;
    bool ignore_merges; /* a word that is itself a token is taken whole */
    bool byte_fallback; /* a character that is no token is spelled in tokens such as <0x0A> */
    int32_t unknown;    /* stands for a character that cannot be spelled; KL_NO_TOKEN drops it */
    bool fuse_unknown;  /* one such token stands for a whole run */

    kl_buffer merges; /* by rank */
    uint32_t *ranks;  /* [rank_mask + 1] a hash table from pairs of tokens */
    size_t rank_mask;
    size_t longest_token; /* in bytes of its spelling */
    int32_t character_tokens[KL_BPE_COMMON_CHARACTERS], byte_tokens[256];
} kl_bpe;

void kl_bpe_free(kl_bpe *bpe);

/* Adds the next merge. `pair` is the two spellings joined, the first `left_length` bytes long. */
keel_status kl_bpe_add_merge(kl_bpe *bpe, kl_span pair, size_t left_length, keel_error *error);
keel_status kl_bpe_finish(kl_bpe *bpe, keel_error *error);

/* Memory that serves one word after another. Zero-initialize it. */
typedef struct kl_bpe_scratch {
    kl_buffer symbols, queue;
} kl_bpe_scratch;

void kl_bpe_scratch_free(kl_bpe_scratch *scratch);

/* A lower bound on the tokens of `word`, which takes no memory. It counts no further than `enough`.
 */
size_t kl_bpe_fewest_tokens(const kl_bpe *bpe, kl_span word, size_t enough);

/* Appends the ids of `word` to `tokens`, in O(n log n). With `avoid_control` no merge gives a
 * control token. False if memory runs out. */
bool kl_bpe_encode(const kl_bpe *bpe, kl_span word, bool avoid_control, kl_bpe_scratch *scratch,
                   kl_buffer *tokens);

#endif
