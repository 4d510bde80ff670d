/* A growing run of bytes. Zero-initialize it. */
#ifndef KEEL_BASE_BUFFER_H
#define KEEL_BASE_BUFFER_H

#include <stdbool.h>
#include <stddef.h>

/* Once an allocation has failed, `failed` stays set and appends do nothing, so a writer may check
 * once at its end. After any successful call a NUL follows the bytes. Free `data` with free. */
typedef struct kl_buffer {
    char *data;
    size_t length, capacity;
    bool failed;
} kl_buffer;

/* Makes room for `extra` more bytes. */
bool kl_buffer_reserve(kl_buffer *buffer, size_t extra);
bool kl_buffer_append(kl_buffer *buffer, const void *bytes, size_t length);

#endif
