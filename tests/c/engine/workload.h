/* A seeded mix of requests, each with the result of running it alone. */
#ifndef KEEL_TESTS_ENGINE_WORKLOAD_H
#define KEEL_TESTS_ENGINE_WORKLOAD_H

#include "harness.h"

enum {
    LONGEST_SEQUENCE = 272, /* prompt and output */
    LONGEST_IN_CROWD = 64,
    MOST_JOBS = 256,
    QUARTET = 4 /* the first jobs, whose prompts have 6, 5, 6 and 7 tokens */
};

typedef struct job {
    int32_t prompt[LONGEST_SEQUENCE], stop_token, marks[3];
    keel_logit_bias bias[2];
    keel_request_options options;
    bool never_cancelled;
    transcript solo;
} job;

/* After the quartet comes a crowd of short requests that can all run at once. */
typedef struct workload {
    job jobs[MOST_JOBS];
    int32_t job_count;
    const job *scoring; /* scores a sequence of over 256 tokens, with whole logits */
} workload;

/* Lengths gather around `page_size` and the kernels' tiles and splits, at offsets that change with
 * `round`. Also checks that `solo_engine` scores what it generated with the same bits. */
workload *make_workload(keel_engine *solo_engine, int32_t crowd, int32_t page_size, int32_t round,
                        uint64_t seed);
void free_workload(workload *work);

#endif
