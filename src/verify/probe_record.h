/* What a probe saw, as a document and a file of logits. docs/probe-records.md gives the format. */
#ifndef KEEL_VERIFY_PROBE_RECORD_H
#define KEEL_VERIFY_PROBE_RECORD_H

#include "verify/receipt.h"

#define PROBE_FORMAT ((document_format){"keel-probe", 1})

typedef enum probe_way {
    PROBE_ALONE,
    PROBE_COMBINED,
    PROBE_MICROBATCHED,
    PROBE_CONCURRENT,
    PROBE_CACHED,
    PROBE_WAYS
} probe_way;

const char *probe_way_name(probe_way way);

/* All the prompts, run one way. */
typedef struct probe_pass {
    probe_way way;
    probe_way first; /* the way that opened this round */
    int32_t repeat;
} probe_pass;

/* A sample is one prompt's result in one pass. Every repeat adds its samples in the same order. */
typedef struct probe_record {
    const char *path; /* NULL if it is not to be saved */
    json_t *document, *samples;
    float *logits; /* [samples][vocabulary]; NULL for a server, whose samples have logprobs */
    size_t vocabulary;
    bool lacked_memory;
} probe_record;

/* Saves an unfinished record at once, which is what a crash then leaves. Free the record in either
 * case, as after probe_record_read. */
keel_status probe_record_start(probe_record *record, const char *path, keel_error *error);
void probe_record_free(probe_record *record);

/* Puts an unfinished record in the place of any that is at `path`. */
keel_status probe_record_supersede(const char *path, keel_error *error);

/* Sets a member of the document or of an object within it, and takes the value over. */
void probe_record_set(probe_record *record, json_t *object, const char *key, json_t *value);

/* Returns the new sample, which the record owns. */
json_t *probe_record_add(probe_record *record, probe_pass pass, int32_t prompt);

/* Saves the record and lists its files in the receipt, which may be NULL. With a `failure`, or if
 * saving fails, the record is not completed, and has the error in place of a verdict. */
keel_status probe_record_finish(probe_record *record, const char *failure, receipt *kept,
                                keel_error *error);

/* Reads a completed record, and its logits if their hash is right. */
keel_status probe_record_read(const char *path, probe_record *record, keel_error *error);

/* Finds the first difference between two records, and the largest. Free the finding in either
 * case. It passes if they are identical. */
keel_status probe_compare(const char *a, const char *b, finding *found, keel_error *error);

#endif
