/* Runs an anchor's cases through an engine, as requests. */
#ifndef KEEL_VERIFY_CASE_RUN_H
#define KEEL_VERIFY_CASE_RUN_H

#include "openai/openai.h"
#include "verify/anchor.h"

typedef struct case_run {
    buffer tokens;      /* scored_token: as far as it got */
    keel_status status; /* why it was refused or broke off */
    buffer message;
} case_run;

typedef struct case_job {
    const anchor_case *source;
    size_t length; /* the most tokens to generate; 0 leaves that to the request */
    bool forced;   /* generate nothing, but score the case's own tokens */
    case_run *run; /* zeroed */
} case_job;

/* Where a request does not say, it is greedy and its seed is 0. Anchors depend on this. */
openai_service case_service(keel_model *model, keel_engine *engine);

/* Runs every job to its end, whatever becomes of the others. */
void case_run_all(const openai_service *service, const case_job *jobs, size_t count);

void case_run_fail(case_run *run, const keel_error *error);
void case_run_free(case_run *run);

static inline const char *case_run_message(const case_run *run) {
    return run->message.data ? run->message.data : "out of memory";
}

/* Adds a case, still without tokens, for each choice of each prompt of a request. */
keel_status case_add_request(anchor *cases, const openai_service *service, json_t *body,
                             keel_error *error);

#endif
