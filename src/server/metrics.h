/* Figures for Prometheus, under vLLM's names. Only the loop's thread touches them. */
#ifndef KEEL_SERVER_METRICS_H
#define KEEL_SERVER_METRICS_H

#include "server/http/http.h"

typedef enum latency { TO_FIRST_TOKEN, BETWEEN_TOKENS, END_TO_END, LATENCY_COUNT } latency;

enum { MOST_BUCKETS = 24 };

typedef struct histogram {
    uint64_t counts[MOST_BUCKETS]; /* each bucket's own, not yet summed */
    double sum;
} histogram;

/* Zero-initialize it. */
typedef struct metrics {
    histogram latencies[LATENCY_COUNT];
    uint64_t stopped, cut_off, failed; /* choices */
    uint64_t hang_ups;
} metrics;

void metrics_observe(metrics *figures, latency kind, double seconds);
void metrics_count_finish(metrics *figures, keel_finish_reason reason);

/* Writes these and the engine's in Prometheus's text format. */
void metrics_write(buffer *out, const metrics *figures, const openai_service *service,
                   http_load load);

#endif
