/* Reads the files and pipes that commands take. */
#ifndef KEEL_CLI_INPUT_H
#define KEEL_CLI_INPUT_H

#include "openai/buffer.h"

/* The length of the UTF-8 byte order mark that the text starts with, or 0. */
size_t byte_order_mark_length(const char *text, size_t length);

/* Appends a word that may have come from a file, less any mark and white space around it. */
void append_trimmed(buffer *out, const char *word);

/* Turns each CRLF and each lone CR into LF. */
void unify_line_ends(buffer *text);

/* Reads all of standard input. Reports a failure, UTF-16, or more than `limit` bytes. */
bool read_standard_input(buffer *text, size_t limit);

/* Splits a file into lines without ever waiting, so that its owner can wait for other things too.
 */
typedef struct line_reader {
    const char *name;
    int descriptor;
    uint64_t size; /* of a regular file; otherwise 0 */
    size_t longest_line;
    buffer pending;
    size_t start, scanned; /* in `pending`: the next line, and how far it has no newline */
    uint64_t bytes_read, line_count;
    bool at_end;
} line_reader;

typedef struct input_line {
    const char *text; /* valid until the reader is used again */
    size_t length;    /* a line beyond the reader's limit is cut, but stays beyond it */
    uint64_t number;  /* from 1 */
    uint64_t end;     /* its end's offset in the file */
} input_line;

/* "-" is standard input. Reports a failure. */
bool line_reader_open(line_reader *reader, const char *path, size_t longest_line);
void line_reader_close(line_reader *reader);

/* Gives the next line that is not blank, without a byte order mark. If it returns false and the
 * reader is not `at_end`, wait until the descriptor is readable and call line_reader_fill. */
bool line_reader_next(line_reader *reader, input_line *line);

/* Reads once. Reports a failure or UTF-16. */
bool line_reader_fill(line_reader *reader);

#endif
