/* SHA-256, as sha256sum prints it. */
#ifndef KEEL_VERIFY_SHA256_H
#define KEEL_VERIFY_SHA256_H

#include <jansson.h>

#include "keel.h"

enum { SHA256_DIGITS = 64 };

typedef struct sha256 {
    char text[SHA256_DIGITS + 1];
} sha256;

keel_status sha256_of_bytes(const void *bytes, size_t count, sha256 *hash, keel_error *error);

/* Refuses anything but a regular file. */
keel_status sha256_of_file(const char *path, sha256 *hash, uint64_t *size, keel_error *error);

/* Appends {"role", "path", "bytes", "sha256"} to the array `files`. The path is made absolute. */
keel_status sha256_list_file(json_t *files, const char *role, const char *path, keel_error *error);

/* One hash for the listed files that have a role: empty for none, the file's own for one, and for
 * several that of their hashes, sorted, one a line. Names and places thus do not count. */
keel_status sha256_of_role(const json_t *files, const char *role, sha256 *hash, keel_error *error);

#endif
