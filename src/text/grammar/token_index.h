/* A vocabulary, arranged for making masks.
 *
 * Inside a JSON string or free text, nearly every token is allowed, and those are the same each
 * time: the plain ones. They come from a ready mask, and only the trie of the others is walked.
 * Likewise, a pattern often takes all words of up to some length. */
#ifndef KEEL_TEXT_GRAMMAR_TOKEN_INDEX_H
#define KEEL_TEXT_GRAMMAR_TOKEN_INDEX_H

#include "keel.h"

enum { KL_LONGEST_PLAIN = 32 /* characters in a plain token */, KL_WORD_GROUPS = 4 };

/* Plain characters end no JSON string, line or tag. */
static inline bool kl_is_plain(int32_t character) {
    return character >= ' ' && character != '"' && character != '\\' && character != '>' &&
           character != 0x2028 && character != 0x2029;
}

/* The first plain character from `character` on. */
int32_t kl_next_plain(int32_t character);

/* A node comes just before its subtree. Tokens with equal bytes get sibling nodes. */
typedef struct kl_trie_node {
    uint32_t byte : 8, depth : 24; /* the first byte of a token is at depth 0 */
    uint32_t end;                  /* the node after its subtree */
    int32_t token;                 /* the one that ends here, or -1 */
} kl_trie_node;

typedef struct kl_trie {
    kl_trie_node *nodes;
    uint32_t count;
} kl_trie;

/* The plain tokens that have only these letters, and are in no earlier group. */
typedef struct kl_word_group {
    const char *letters;
    kl_trie trie;
    uint32_t *masks; /* as `plain_masks` */
} kl_word_group;

typedef struct kl_token_index {
    kl_word_group groups[KL_WORD_GROUPS];
    kl_trie other_plain, not_plain;
    size_t longest;        /* bytes in a token */
    size_t words;          /* in a mask of the tokenizer's ids */
    uint32_t *plain_masks; /* [KL_LONGEST_PLAIN + 1][words] those of up to so many characters */
    uint32_t *text_mask;   /* the tokens of all the tries: not control tokens, nor unused ids */
} kl_token_index;

/* The tokenizer's own, made on first use; NULL if memory runs out. Thread-safe. */
const kl_token_index *kl_token_index_of(const keel_tokenizer *tokenizer);
void kl_token_index_free(kl_token_index *index);

static inline void kl_allow_token(uint32_t *mask, int32_t token) {
    mask[(uint32_t)token / 32] |= 1U << (uint32_t)token % 32;
}

static inline bool kl_is_text_token(const kl_token_index *index, int32_t token) {
    return (size_t)token / 32 < index->words && index->text_mask[token / 32] >> token % 32 & 1;
}

#endif
