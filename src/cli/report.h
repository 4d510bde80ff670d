/* Output, messages on standard error, and the exit status that goes with them. */
#ifndef KEEL_CLI_REPORT_H
#define KEEL_CLI_REPORT_H

#include <stdio.h>

#include "keel.h"
#include "openai/buffer.h"

enum {
    EXIT_OK = 0,
    EXIT_FAILED = 1,   /* a check or a request failed */
    EXIT_BAD_INPUT = 2 /* bad usage, or input that the command cannot start on */
};

/* Prints text from a model or a file so that it cannot drive a terminal: control characters other
 * than newline and tab, and bytes that are not UTF-8, are spelled out as \x1b. */
void print_harmless(FILE *stream, const char *text, size_t length);

/* Prints "keel: " and the message on a line. */
void report(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Prints a library error and returns the exit status for it. */
int report_error(const keel_error *error);

/* Flushes standard output. If any write to it has failed, says so and returns false. */
bool flush_output(void);

/* Prints the buffer and a newline, flushes, and frees it. On failure says so and returns false. */
bool print_line(buffer *line);

#endif
