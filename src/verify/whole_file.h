/* Reading a file that is not JSON. */
#ifndef KEEL_VERIFY_WHOLE_FILE_H
#define KEEL_VERIFY_WHOLE_FILE_H

#include "keel.h"
#include "openai/buffer.h"

/* Appends a regular file of at most `most_bytes` to `bytes`. Free that in either case. */
keel_status read_whole_file(const char *path, size_t most_bytes, buffer *bytes, keel_error *error);

/* Whether this is a regular file that starts with `magic`. */
bool file_starts_with(const char *path, const char *magic);

#endif
