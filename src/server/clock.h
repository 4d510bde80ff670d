/* Time and libevent's timers, in seconds. */
#ifndef KEEL_SERVER_CLOCK_H
#define KEEL_SERVER_CLOCK_H

#include <event2/event.h>
#include <time.h>

static inline double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Also restarts a timer that is running. */
static inline void start_timer(struct event *timer, double seconds) {
    const double year = 365 * 24 * 3600;
    int64_t microseconds = (int64_t)((seconds < year ? seconds : year) * 1e6);
    event_add(timer, &(struct timeval){microseconds / 1000000, microseconds % 1000000});
}

static inline void free_event(struct event *event) {
    if (event) event_free(event);
}

#endif
