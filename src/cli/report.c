#include "cli/report.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void report(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("keel: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
}

int report_error(const keel_error *error) {
    report("%s", error->message);
    bool failed_running = error->status == KEEL_DEVICE_FAILURE || error->status == KEEL_NOT_FINITE;
    return failed_running ? EXIT_FAILED : EXIT_BAD_INPUT;
}

bool flush_output(void) {
    if (fflush(stdout) == 0 && !ferror(stdout)) return true;
    report("cannot write to standard output: %s", strerror(errno));
    return false;
}
