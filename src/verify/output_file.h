/* A file that appears whole or not at all: it is written under another name, then renamed. */
#ifndef KEEL_VERIFY_OUTPUT_FILE_H
#define KEEL_VERIFY_OUTPUT_FILE_H

#include <limits.h>
#include <stdio.h>

#include "keel.h"

typedef enum output_mode {
    OUTPUT_NEW,    /* never overwrite, even a file that appears meanwhile */
    OUTPUT_REPLACE /* overwrite a regular file, but no link or device */
} output_mode;

typedef struct output_file {
    FILE *stream; /* write to it unchecked: output_commit notices a failure */
    const char *path;
    output_mode mode;
    char temporary[PATH_MAX];
} output_file;

/* Keeps a mistyped name from destroying a file: fails if `path` has content, unless that is of the
 * `kind` about to be written. */
keel_status output_check_replaceable(const char *path, bool is_of_kind, const char *kind,
                                     keel_error *error);

/* Fails at once if the mode forbids the path. `path` must outlive the file. */
keel_status output_open(output_file *file, const char *path, output_mode mode, keel_error *error);

/* Puts the file on disk under its name. It is closed afterwards, whatever the result. */
keel_status output_commit(output_file *file, keel_error *error);

/* Closes the file and leaves no trace. Does nothing to one that is closed or zeroed. */
void output_abandon(output_file *file);

/* Opens, writes and commits. */
keel_status output_write(const char *path, output_mode mode, const void *bytes, size_t count,
                         keel_error *error);

#endif
