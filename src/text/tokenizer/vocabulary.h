/* The tokens of a model, by id and by spelling. A spelling is a token as its file writes it, such
 * as "Ġthe" or "<0x0A>". */
#ifndef KEEL_TEXT_TOKENIZER_VOCABULARY_H
#define KEEL_TEXT_TOKENIZER_VOCABULARY_H

#include "base/buffer.h"
#include "keel.h"

enum { KL_NO_TOKEN = -1, KL_MAX_TOKENS = 1 << 21 };

typedef struct kl_span {
    const char *data;
    size_t length;
} kl_span;

/* The arguments of "%.*s" that quote a span, or the start of a long one, in a message. */
#define KL_QUOTE(span) (int)((span).length < 100 ? (span).length : 100), (span).data

enum {
    KL_TOKEN_IN_MODEL = 1,    /* BPE may produce it */
    KL_TOKEN_ADDED = 2,       /* found whole in the text, before BPE */
    KL_TOKEN_CONTROL = 4,     /* steers a chat; files call it "special" */
    KL_TOKEN_NORMALIZED = 8,  /* looked for after the normalizer has run, not before */
    KL_TOKEN_LSTRIP = 16,     /* swallows the white space before it */
    KL_TOKEN_RSTRIP = 32,     /* swallows the white space after it */
    KL_TOKEN_SINGLE_WORD = 64 /* not found inside a word */
};

typedef struct kl_token {
    size_t offset, length; /* in `spellings` */
    unsigned flags;        /* 0 for an id that is not in use */
} kl_token;

/* Zero-initialize it. */
typedef struct kl_vocabulary {
    kl_buffer spellings;
    kl_token *tokens; /* [capacity] by id */
    int32_t *slots;   /* [2 * capacity] a hash table of ids */
    size_t capacity;
    int32_t size;  /* one more than the largest id */
    int32_t count; /* ids in use */
} kl_vocabulary;

void kl_vocabulary_free(kl_vocabulary *vocabulary);

/* Refuses an id or a spelling that is taken. `spelling` is valid UTF-8 and `flags` is not 0. */
keel_status kl_vocabulary_add(kl_vocabulary *vocabulary, kl_span spelling, int64_t id,
                              unsigned flags, keel_error *error);

/* The id of the token with this spelling and one of `flags`, or KL_NO_TOKEN. */
int32_t kl_vocabulary_find(const kl_vocabulary *vocabulary, kl_span spelling, unsigned flags);

/* 0 for any id that is not in use. */
unsigned kl_vocabulary_flags(const kl_vocabulary *vocabulary, int32_t id);

/* Valid until the next token is added. */
kl_span kl_vocabulary_spelling(const kl_vocabulary *vocabulary, int32_t id);

#endif
