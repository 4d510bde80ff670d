/* One file's progress on standard error: a line redrawn in place on a terminal, and a line now and
 * then in a log. */
#ifndef KEEL_HUB_PROGRESS_H
#define KEEL_HUB_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct hub_progress {
    const char *file;
    int64_t size, received; /* `received` leaves out what an earlier run downloaded */
    double started_at, shown_at;
    bool on_terminal;
} hub_progress;

hub_progress hub_progress_start(const char *file, int64_t size);

/* `count` more bytes have arrived, and the file now has `done`. */
void hub_progress_advance(hub_progress *progress, int64_t count, int64_t done);

/* Shows where the file stands and ends the line. */
void hub_progress_finish(const hub_progress *progress, int64_t done);

/* Takes an unfinished line off the terminal, to make way for a message. */
void hub_progress_clear(void);

#endif
