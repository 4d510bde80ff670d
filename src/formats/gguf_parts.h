/* What the files of the GGUF reader share. */
#ifndef KEEL_FORMATS_GGUF_PARTS_H
#define KEEL_FORMATS_GGUF_PARTS_H

#include <string.h>

#include "base/error.h"
#include "formats/gguf.h"

#define KL_GGUF_MAGIC "GGUF"

/* Reads forward through bytes that are not trusted. Once it has failed it gives only zeros. */
typedef struct kl_gguf_cursor {
    const unsigned char *at, *end;
    bool failed;
} kl_gguf_cursor;

/* The next `count` items of `size` bytes, or NULL. */
static inline const unsigned char *kl_gguf_take(kl_gguf_cursor *cursor, uint64_t count,
                                                size_t size) {
    if (count > (size_t)(cursor->end - cursor->at) / size) cursor->failed = true;
    if (cursor->failed) return NULL;
    cursor->at += count * size;
    return cursor->at - count * size;
}

static inline uint64_t kl_gguf_take_unsigned(kl_gguf_cursor *cursor, size_t size) {
    uint64_t value = 0;
    const unsigned char *bytes = kl_gguf_take(cursor, 1, size);
    if (bytes) memcpy(&value, bytes, size);
    return value;
}

/* The string has no final NUL. `*length` is what the file claims, even on failure. */
static inline const char *kl_gguf_take_string(kl_gguf_cursor *cursor, size_t *length) {
    *length = kl_gguf_take_unsigned(cursor, sizeof(uint64_t));
    return (const char *)kl_gguf_take(cursor, *length, 1);
}

/* Renames "x-00001-of-00003.gguf" to the name of part `part`, which counts from 1. Gives the
 * number of parts that the name states; 0, changing nothing, if it is not such a name. */
int kl_gguf_name_part(kl_path *path, int part);

#endif
