/* A file in memory. Every failure is KEEL_BAD_FILE and names the path. */
#ifndef KEEL_BASE_MAPPING_H
#define KEEL_BASE_MAPPING_H

#include "keel.h"

typedef struct kl_mapping {
    const unsigned char *data; /* never NULL once open, even for an empty file */
    size_t size;
} kl_mapping;

/* Maps a regular file read-only. Refuses a Git LFS pointer that stands in for the real file. */
keel_status kl_mapping_open(const char *path, kl_mapping *mapping, keel_error *error);
void kl_mapping_close(kl_mapping *mapping);

/* Takes all that reading part of a mapping made resident out of the resident set. It stays
 * readable. */
void kl_mapping_release(const kl_mapping *mapping, const void *data, size_t size);

/* The mapped text, less any byte order mark. */
const char *kl_mapping_text(const kl_mapping *mapping, size_t *length);

#endif
