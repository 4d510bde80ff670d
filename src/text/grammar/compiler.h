/* What the parts of one compilation share: its memory, its allowance of work and its failure.
 *
 * A failure sticks. From then on every function that makes something gives NULL, and accepts the
 * NULLs that others gave, so a caller checks only where it looks inside a result. */
#ifndef KEEL_TEXT_GRAMMAR_COMPILER_H
#define KEEL_TEXT_GRAMMAR_COMPILER_H

#include <jansson.h>

#include "base/error.h"
#include "base/sizes.h"
#include "text/tokenizer/piece.h"
#include "text/tokenizer/vocabulary.h"

/* A step is a few nanoseconds of work, or four bytes that the grammar keeps. */
enum { KL_GRAMMAR_STEPS = 16 << 20 };

typedef struct kl_block kl_block;

/* A "json" part that has a "name"; see tracker.h. */
typedef struct kl_named_schema {
    const char *name;
    const struct kl_node *root;
    const struct kl_named_schema *previous;
} kl_named_schema;

typedef struct kl_compiler {
    const keel_tokenizer *tokenizer;
    kl_block *blocks;
    struct kl_node *last_node;
    const kl_named_schema *last_named;
    size_t steps_left;
    bool out_of_steps;
    keel_error error;
    bool located;                         /* the error's message has its path */
    json_t *patterns, *bounds, *products; /* tables of the automata made so far */
    kl_buffer categories;                 /* runs of one Unicode category, made on first use */
} kl_compiler;

static inline bool kl_failed(const kl_compiler *compiler) {
    return compiler->error.status != KEEL_OK;
}

/* Keeps only the first failure. Both give NULL. */
void *kl_refuse(kl_compiler *compiler, keel_status status, const char *format, ...) KL_PRINTF(3);
void *kl_out_of_memory(kl_compiler *compiler);

/* Puts a path before the failure's message, unless it has one: `name`, the JSON pointer from `root`
 * to `value`, and `key` if that is not NULL. */
void kl_locate_failure(kl_compiler *compiler, const char *name, const json_t *root,
                       const json_t *value, const char *key);

/* Forgets the failure, unless memory or the allowance has run out. */
void kl_forgive(kl_compiler *compiler);

/* False if the compilation has failed, now or earlier. */
bool kl_spend(kl_compiler *compiler, size_t steps);

/* Zeroed memory that lives until kl_blocks_free. */
void *kl_allocate(kl_compiler *compiler, size_t count, size_t size);
void *kl_keep(kl_compiler *compiler, const void *bytes, size_t size);
void kl_blocks_free(kl_block *blocks);

/* Appends to a buffer of the caller's. */
bool kl_append(kl_compiler *compiler, kl_buffer *buffer, const void *bytes, size_t size);

/* A JSON object serves as a table from any bytes to pointers. Finding gives NULL if it lacks one.
 */
void *kl_table_find(const json_t *table, kl_span key);
void kl_table_add(kl_compiler *compiler, json_t *table, kl_span key, const void *value);

static inline kl_span kl_json_span(const json_t *string) {
    return (kl_span){json_string_value(string), json_string_length(string)};
}

static inline kl_span kl_c_span(const char *text) {
    return (kl_span){text, strlen(text)};
}

#endif
