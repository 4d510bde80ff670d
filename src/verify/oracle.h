/* Holds scored tokens against the file that scripts/oracle.py writes. */
#ifndef KEEL_VERIFY_ORACLE_H
#define KEEL_VERIFY_ORACLE_H

#include "verify/anchor.h"

typedef struct oracle_error {
    const buffer *scores; /* the oracle's, or NULL if it lacks the prompt */
    size_t covered;       /* the positions at which it had the same tokens before it */
    float nats;           /* the largest error of a logprob in those */
    size_t position;      /* where that is, and whose */
    int32_t token;
} oracle_error;

/* Free the oracle in either case. */
keel_status oracle_read(const char *path, anchor *oracle, keel_error *error);

oracle_error oracle_compare(const anchor *oracle, const buffer *prompt, const buffer *tokens);

/* The error in nats that rounding alone stays below, for this model and profile. */
float oracle_default_tolerance(const keel_model *model, const char *numerics);

/* Writes a line such as "At case 1, position 9, Keel's logprob of ...". */
void oracle_describe(buffer *text, const char *owner, size_t case_index, const oracle_error *error,
                     float tolerance);

/* Writes "python" and the path of the script that came with this program. */
void oracle_write_program(buffer *text);

typedef struct oracle_output {
    char name[32];
} oracle_output;

/* A name such as "oracle.json" or "oracle-2.json" that is still free in the current folder, since
 * the script never overwrites. */
oracle_output oracle_choose_output(const char *extension);

/* Writes a space and a word, quoted if a shell needs that. */
void write_shell_word(buffer *text, const char *word);

#endif
