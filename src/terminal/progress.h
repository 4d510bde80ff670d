/* A status line on standard error: redrawn in place on a terminal, and seldom repeated in a log. */
#ifndef KEEL_TERMINAL_PROGRESS_H
#define KEEL_TERMINAL_PROGRESS_H

#include <stdbool.h>

enum { PROGRESS_MILLISECONDS = 250 }; /* ask progress_due at least this often */

typedef struct progress {
    bool on_terminal, showing;
    double started, due;
} progress;

/* Seconds on a clock that only goes forward. */
double seconds_now(void);

progress progress_start(void);
bool progress_due(const progress *status);
void progress_show(progress *status, const char *text);

/* Call this before printing anything else that may go to the terminal. */
void progress_clear(progress *status);

#endif
