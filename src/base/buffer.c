#include "base/buffer.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"

bool kl_buffer_reserve(kl_buffer *buffer, size_t extra) {
    if (extra >= SIZE_MAX / 2 - buffer->length) buffer->failed = true;
    if (buffer->failed) return false;
    const size_t needed = buffer->length + extra + 1;
    if (needed > buffer->capacity) {
        const size_t capacity = KL_MAX(needed, 2 * buffer->capacity + 32);
        char *data = realloc(buffer->data, capacity);
        if (!data) {
            buffer->failed = true;
            return false;
        }
        buffer->data = data;
        buffer->capacity = capacity;
    }
    buffer->data[buffer->length] = '\0';
    return true;
}

bool kl_buffer_append(kl_buffer *buffer, const void *bytes, size_t length) {
    if (!kl_buffer_reserve(buffer, length)) return false;
    if (length) memcpy(buffer->data + buffer->length, bytes, length);
    buffer->length += length;
    buffer->data[buffer->length] = '\0';
    return true;
}
