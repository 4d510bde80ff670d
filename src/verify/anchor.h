/* Prompts and the tokens that followed them: Keel's anchors, other engines' tokens, and the
 * oracle's scores. docs/anchors.md gives the formats. */
#ifndef KEEL_VERIFY_ANCHOR_H
#define KEEL_VERIFY_ANCHOR_H

#include "verify/document.h"

#define ANCHOR_FORMAT ((document_format){"keel-anchor", 1})
#define ORACLE_FORMAT ((document_format){"keel-oracle", 1})

/* As a position: there is none. It comes after every real one. */
#define NOWHERE SIZE_MAX

enum { ANCHOR_MOST_CASES = 10000 };

/* What is not known is zero. */
typedef struct scored_token {
    int32_t token;
    float logprob;
    uint64_t logits_hash;
    int32_t top_count;
    keel_token_logprob top[KEEL_MAX_TOP_LOGPROBS]; /* likeliest first */
} scored_token;

typedef struct anchor_case {
    buffer prompt;   /* int32_t; empty if the file does not give it */
    buffer tokens;   /* scored_token */
    json_t *request; /* the body, with one prompt, that made it; NULL for another engine's tokens */
    int32_t choice;  /* of that request's */
} anchor_case;

/* Each function that fills in an anchor does so in either case: free it. */
typedef struct anchor {
    char path[PATH_MAX];
    json_t *document;     /* NULL for another engine's tokens */
    buffer cases;         /* anchor_case */
    size_t repeats;       /* consecutive cases that are runs of one prompt */
    json_t *prompt_files; /* the paths of those that were read beside an .npy file */
    json_t *by_prompt;    /* of an oracle: from a prompt's bytes to the indices of its cases */
} anchor;

static inline size_t case_count(const anchor *cases) {
    return cases->cases.length / sizeof(anchor_case);
}

static inline anchor_case *case_at(const anchor *cases, size_t index) {
    return (anchor_case *)cases->cases.data + index;
}

static inline size_t token_count(const buffer *tokens) {
    return tokens->length / sizeof(scored_token);
}

static inline const scored_token *token_at(const buffer *tokens, size_t position) {
    return position < token_count(tokens) ? (const scored_token *)tokens->data + position : NULL;
}

/* Reads an anchor of Keel's, JSON lines of tokens, or the npy layout by its file or folder. */
keel_status anchor_read(const char *path, anchor *read, keel_error *error);

/* Reads a file of ANCHOR_FORMAT or ORACLE_FORMAT. */
keel_status anchor_read_document(const char *path, document_format format, anchor *read,
                                 keel_error *error);

/* Adds an empty case, valid until the next is added. */
keel_status anchor_add_case(anchor *cases, anchor_case **added, keel_error *error);

/* Fills in a case from the "prompt" and "token_ids" of an object. */
keel_status anchor_read_ids(const json_t *object, anchor_case *read, keel_error *error);

/* Adds "cases" to the document, and writes it. */
keel_status anchor_write(const anchor *cases, const char *path, output_mode mode,
                         keel_error *error);

void anchor_free(anchor *cases);

/* The first position at which two lists of scored_token differ in length or token, or NOWHERE. */
size_t first_token_difference(const buffer *a, const buffer *b);

/* The same, but any bit of a hash or a logprob counts too. */
size_t first_difference(const buffer *a, const buffer *b);

/* Whether the position lists this token, as its own or among the likeliest. */
bool find_logprob(const scored_token *scores, int32_t token, float *logprob);

/* Each writes a line for whatever differs, and returns whether nothing does. The first takes two
 * results of model_hashes_json, and the second two objects with an anchor's profile.
 * `owners` are such as "the anchor's". */
bool anchor_compare_models(const json_t *a, const json_t *b, const char *const owners[2],
                           buffer *text);
bool anchor_compare_profiles(const json_t *a, const json_t *b, const char *const owners[2],
                             buffer *text);

bool same_bytes(const buffer *a, const buffer *b);

/* A new number, or null for NOWHERE; and a new token id, or null for NULL. */
json_t *position_json(size_t position);
json_t *token_json(const scored_token *scored);

#endif
