/* Times prefill and decode for one shape of load. */
#ifndef KEEL_CLI_BENCH_MEASURE_H
#define KEEL_CLI_BENCH_MEASURE_H

#include "cli/bench_common.h"
#include "cli/session.h"

typedef enum bench_figure {
    PREFILL_RATE,        /* prompt tokens a second, until every prompt is in */
    DECODE_RATE,         /* new tokens a second over all requests, once every prompt is in */
    DECODE_BANDWIDTH,    /* GB a second of weights and KV that those steps had to read */
    FIRST_TOKEN_LATENCY, /* milliseconds, the median over the requests */
    PREFILL_SHARE,       /* percent of the arithmetic peak */
    DECODE_SHARE,        /* percent of the memory bandwidth */
    FIGURE_COUNT
} bench_figure;

typedef struct bench_sampling {
    float temperature, top_p;
    int32_t top_logprobs; /* 0 for no logprobs at all */
} bench_sampling;

/* Runs the shape once on new prompts, which `random` seeds. With one token of output there is no
 * decode, and its figures are NaN. Reports any failure and returns an exit status. */
int bench_measure(const session *opened, bench_shape shape, bench_sampling sampling,
                  uint64_t *random, double figures[FIGURE_COUNT]);

/* Sets the two shares from the other figures. A limit that is NaN gives NaN. */
void bench_find_shares(const keel_limits *limits, bench_shape shape, double figures[FIGURE_COUNT]);

#endif
