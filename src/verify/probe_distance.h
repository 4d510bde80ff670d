/* How far one sample lies from another, and whether rounding can explain that. */
#ifndef KEEL_VERIFY_PROBE_DISTANCE_H
#define KEEL_VERIFY_PROBE_DISTANCE_H

#include "verify/probe_record.h"

enum { PROBE_TOP = 5 }; /* how many of the likeliest tokens the logprob gap looks at */

#define PROBE_DRIFT_LIMIT 2.0f /* nats */

typedef enum probe_result { PROBE_IDENTICAL, PROBE_DRIFT, PROBE_CORRUPTION } probe_result;

const char *probe_result_name(probe_result result);

typedef struct probe_distance {
    probe_result result;
    bool equal;         /* bit for bit, even if both are invalid */
    float logprob_gap;  /* the largest change among either's likeliest tokens; NaN if invalid */
    float relative_rms; /* of all the logits' changes, over their spread; NaN for a server */
    /* The first difference: a logit's index, or a place among a server's generated tokens. */
    size_t first;
    bool unrelated; /* somewhere a server's two lists of likeliest tokens have none in common */
    /* How two of a server's replies differ although their tokens never part, or NULL. */
    const char *mismatch;
} probe_distance;

/* Whether a sample could come from a working model: no NaN, no +inf, and not all one value. */
bool probe_is_valid(const probe_record *record, size_t sample);

/* The records must be of one kind and vocabulary. A gap above `drift_limit` is corruption. */
probe_distance probe_measure(const probe_record *a, size_t a_sample, const probe_record *b,
                             size_t b_sample, float drift_limit);

/* The index of the largest logit. */
int32_t probe_best_token(const float *logits, size_t count);

#endif
