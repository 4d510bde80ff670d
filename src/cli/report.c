#include "cli/report.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>

void print_harmless(FILE *stream, const char *text, size_t length) {
    size_t printed = 0;
    for (size_t at = 0, size; at < length; at += size) {
        int32_t character;
        size = read_character(text + at, length - at, &character);
        if (character == '\n' || character == '\t') continue;
        if (character >= 0 && !is_control_character(character)) continue;
        fwrite(text + printed, 1, at - printed, stream);
        fprintf(stream, "\\x%02x", character < 0 ? (unsigned char)text[at] : (unsigned)character);
        printed = at + size;
    }
    fwrite(text + printed, 1, length - printed, stream);
}

void report(const char *format, ...) {
    char message[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fputs("keel: ", stderr);
    print_harmless(stderr, message, strlen(message));
    fputc('\n', stderr);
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

bool print_line(buffer *line) {
    buffer_text(line, "\n");
    bool whole = !line->failed;
    if (whole) {
        fwrite(line->data, 1, line->length, stdout);
    } else {
        report("out of memory");
    }
    bool printed = whole && flush_output();
    buffer_free(line);
    return printed;
}
