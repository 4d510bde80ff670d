/* The rows of a first prefill, and their partition into microbatches. */
#ifndef KEEL_VERIFY_PROBE_PLAN_H
#define KEEL_VERIFY_PROBE_PLAN_H

#include "keel.h"

enum { PROBE_MOST_PROMPTS = 16, PROBE_MOST_ROWS = 65536 };

typedef struct probe_prompts {
    int32_t count, lengths[PROBE_MOST_PROMPTS];
    int32_t *tokens; /* of each prompt in turn */
} probe_prompts;

typedef struct probe_plan {
    int32_t row_count, microbatch_count;
    int32_t last_rows[PROBE_MOST_PROMPTS]; /* in `combined`; only these want logits */
    keel_row *combined;                    /* [row_count]: each prompt in turn, as its sequence */
    keel_row *microbatched;                /* [row_count]: the same rows, a microbatch at a time */
    int32_t *microbatches;                 /* [microbatch_count]: their sizes */
} probe_plan;

/* No microbatch has more than `limit` rows, which is at least the number of prompts. Free the plan
 * in either case. */
keel_status probe_plan_make(const probe_prompts *prompts, int32_t limit, probe_plan *plan,
                            keel_error *error);
void probe_plan_free(probe_plan *plan);

#endif
