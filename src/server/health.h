/* Tells an engine that is stuck or broken from one that is only busy. */
#ifndef KEEL_SERVER_HEALTH_H
#define KEEL_SERVER_HEALTH_H

#include "openai/openai.h"

/* Zero-initialize it. */
typedef struct health {
    uint64_t steps;
    bool busy;
    double since; /* when it was first seen busy at that count of steps */
} health;

/* Whether the engine is well. A stall is timed from the first look that finds the step running, so
 * look regularly. A `stall_timeout` of 0 allows a step any time. */
bool health_check(health *seen, const keel_engine_stats *stats, double now, double stall_timeout,
                  openai_error *error);

#endif
