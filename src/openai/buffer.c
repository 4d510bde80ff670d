#include "openai/buffer.h"

#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { LINE_SEPARATOR = 0x2028, PARAGRAPH_SEPARATOR = 0x2029, SMALLEST_CAPACITY = 64 };

void buffer_free(buffer *out) {
    free(out->data);
    *out = (buffer){0};
}

/* Makes room for `extra` more bytes and a NUL. */
static bool reserve(buffer *out, size_t extra) {
    if (out->failed) return false;
    if (extra < out->capacity - out->length) return true;
    size_t capacity = 2 * out->length + extra + SMALLEST_CAPACITY;
    char *data = realloc(out->data, capacity);
    out->failed = !data;
    if (!data) return false;
    out->data = data;
    out->capacity = capacity;
    return true;
}

void buffer_append(buffer *out, const void *bytes, size_t length) {
    if (!reserve(out, length)) return;
    if (length) memcpy(out->data + out->length, bytes, length);
    out->length += length;
    out->data[out->length] = '\0';
}

void buffer_text(buffer *out, const char *text) {
    buffer_append(out, text, strlen(text));
}

void buffer_format(buffer *out, const char *format, ...) {
    size_t length = 0;
    while (reserve(out, length)) {
        size_t room = out->capacity - out->length;
        va_list arguments;
        va_start(arguments, format);
        length = (size_t)vsnprintf(out->data + out->length, room, format, arguments);
        va_end(arguments);
        if (length < room) {
            out->length += length;
            return;
        }
    }
}

void buffer_comma(buffer *out) {
    if (out->length && !strchr("[{", out->data[out->length - 1])) buffer_text(out, ",");
}

void buffer_key(buffer *out, const char *name) {
    buffer_comma(out);
    buffer_text(out, "\"");
    buffer_text(out, name);
    buffer_text(out, "\":");
}

size_t read_character(const char *text, size_t length, int32_t *character) {
    utf8proc_ssize_t size =
        utf8proc_iterate((const utf8proc_uint8_t *)text, (utf8proc_ssize_t)length, character);
    return size > 0 ? (size_t)size : 1;
}

bool is_control_character(int32_t character) {
    return (character >= 0 && character < 0x20) || (character >= 0x7f && character < 0xa0);
}

static bool is_plain_ascii(char byte) {
    return byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\';
}

void buffer_string(buffer *out, const char *text, size_t length) {
    buffer_text(out, "\"");
    for (size_t at = 0, size; at < length; at += size) {
        for (size = 0; at + size < length && is_plain_ascii(text[at + size]);) size++;
        if (size) {
            buffer_append(out, text + at, size);
            continue;
        }
        int32_t character;
        size = read_character(text + at, length - at, &character);
        if (character < 0) {
            buffer_text(out, "\\ufffd");
        } else if (character == '"' || character == '\\') {
            buffer_format(out, "\\%c", character);
        } else if (character == '\n') {
            buffer_text(out, "\\n");
        } else if (is_control_character(character) || character == LINE_SEPARATOR ||
                   character == PARAGRAPH_SEPARATOR) {
            buffer_format(out, "\\u%04x", (unsigned)character);
        } else {
            buffer_append(out, text + at, size);
        }
    }
    buffer_text(out, "\"");
}

void buffer_member(buffer *out, const char *name, const char *text) {
    buffer_key(out, name);
    if (text) {
        buffer_string(out, text, strlen(text));
    } else {
        buffer_text(out, "null");
    }
}

void buffer_float(buffer *out, float value) {
    if (isnan(value)) {
        buffer_text(out, "null");
        return;
    }
    if (isinf(value)) value = copysignf(FLT_MAX, value);
    /* %g drops trailing zeros, so FLT_DIG digits also find any shorter form of a normal float.
     * Most readers go through a double, which rounds twice, so both ways must give the value. */
    char text[32];
    for (int digits = isnormal(value) ? FLT_DIG : 1; digits <= FLT_DECIMAL_DIG; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, (double)value);
        if (strtof(text, NULL) == value && (float)strtod(text, NULL) == value) break;
    }
    buffer_text(out, text);
    if (!strpbrk(text, ".e")) buffer_text(out, ".0");
}

void buffer_ids(buffer *out, const int32_t *ids, size_t count) {
    for (size_t i = 0; i < count; i++) {
        buffer_comma(out);
        buffer_format(out, "%d", ids[i]);
    }
}
