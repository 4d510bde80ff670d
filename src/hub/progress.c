#include "hub/progress.h"

#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define TERMINAL_INTERVAL_SECONDS 0.1
#define LOG_INTERVAL_SECONDS 10.0
#define CLEAR_LINE "\r\033[K"

typedef struct size_text {
    char text[32];
} size_text;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static size_text format_size(double bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB"};
    size_t unit = 0;
    for (; bytes >= 999.95 && unit + 1 < sizeof units / sizeof *units; unit++) bytes /= 1000;
    size_text result;
    snprintf(result.text, sizeof result.text, "%.*f %s", unit ? 1 : 0, bytes, units[unit]);
    return result;
}

/* At most 80 columns, since a line that wraps cannot be redrawn. */
static void show(const hub_progress *progress, int64_t done, const char *end) {
    const int percent =
        done < progress->size ? (int)(100. * (double)done / (double)progress->size) : 100;
    const double rate = (double)progress->received / (now() - progress->started_at + 1e-9);
    fprintf(stderr, "%s  %-40.40s %3d%% of %8s %10s/s%s", progress->on_terminal ? CLEAR_LINE : "",
            progress->file, percent, format_size((double)progress->size).text,
            format_size(rate).text, end);
}

hub_progress hub_progress_start(const char *file, int64_t size) {
    const double time = now();
    return (hub_progress){.file = file,
                          .size = size,
                          .started_at = time,
                          .shown_at = time,
                          .on_terminal = isatty(STDERR_FILENO)};
}

void hub_progress_advance(hub_progress *progress, int64_t count, int64_t done) {
    progress->received += count;
    const double time = now();
    const double interval =
        progress->on_terminal ? TERMINAL_INTERVAL_SECONDS : LOG_INTERVAL_SECONDS;
    if (time - progress->shown_at < interval) return;
    progress->shown_at = time;
    show(progress, done, progress->on_terminal ? "" : "\n");
}

void hub_progress_finish(const hub_progress *progress, int64_t done) {
    show(progress, done, "\n");
}

void hub_progress_clear(void) {
    if (isatty(STDERR_FILENO)) fputs(CLEAR_LINE, stderr);
}
