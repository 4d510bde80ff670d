/* Puts one load on a server and gathers what came of its requests. */
#ifndef KEEL_CLI_BENCH_LOAD_H
#define KEEL_CLI_BENCH_LOAD_H

#include "cli/bench_stream.h"

typedef struct bench_load {
    const char *model;
    bench_shape shape; /* a concurrency of 0 is no limit */
    int32_t requests;
    double rate; /* of Poisson arrivals a second; with 0, a request arrives when there is room */
} bench_load;

typedef enum latency_kind {
    FIRST_TOKEN,
    BETWEEN_TOKENS, /* every gap between two chunks of a reply */
    PER_TOKEN,      /* each reply's mean, after its first token */
    WHOLE_REQUEST,
    LATENCY_KINDS
} latency_kind;

enum { MOST_CAUSES = 5 };

/* Tokens and latencies are those of the completed requests. */
typedef struct load_result {
    int32_t completed, failed;
    int32_t cut_short; /* completed with fewer tokens than were asked for */
    token_counts tokens;
    double seconds;
    double cpu_seconds;                            /* this program's own */
    double p50[LATENCY_KINDS], p99[LATENCY_KINDS]; /* in milliseconds; NaN if there are none */
    struct {
        char text[FAILURE_SIZE];
        int32_t count;
    } causes[MOST_CAUSES]; /* the first different failures; unused ones have a count of 0 */
} load_result;

/* `random` draws the prompts. Returns false, having said so, if memory ran out. */
bool bench_run_load(bench_client *client, const bench_load *load, uint64_t *random,
                    load_result *result);

#endif
