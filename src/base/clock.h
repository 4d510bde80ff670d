/* The time on CLOCK_MONOTONIC, which may decide how long to wait but never a result. */
#ifndef KEEL_BASE_CLOCK_H
#define KEEL_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

enum { KL_SECOND = 1000000000 };

static inline int64_t kl_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * KL_SECOND + now.tv_nsec;
}

#endif
