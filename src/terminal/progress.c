#include "terminal/progress.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { LOG_SECONDS = 10, USUAL_COLUMNS = 80 };

static const char ERASE_LINE[] = "\r\x1b[K";

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void schedule(progress *status) {
    status->due = seconds_now() + (status->on_terminal ? PROGRESS_MILLISECONDS / 1e3 : LOG_SECONDS);
}

progress progress_start(void) {
    progress status = {.on_terminal = isatty(STDERR_FILENO), .started = seconds_now()};
    schedule(&status);
    return status;
}

bool progress_due(const progress *status) {
    return seconds_now() >= status->due;
}

void progress_show(progress *status, const char *text) {
    schedule(status);
    if (!status->on_terminal) {
        fprintf(stderr, "%s\n", text);
        return;
    }
    /* A line that wrapped could not be erased. */
    struct winsize size = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
    fprintf(stderr, "%s%.*s", ERASE_LINE, (size.ws_col ? size.ws_col : USUAL_COLUMNS) - 1, text);
    status->showing = true;
}

void progress_clear(progress *status) {
    if (status->showing) fputs(ERASE_LINE, stderr);
    status->showing = false;
}
