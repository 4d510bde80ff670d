/* A growing run of bytes, and JSON written into it. Replies are written as text, since a tree of
 * values would be slower and could not print a float in its shortest form. */
#ifndef KEEL_OPENAI_BUFFER_H
#define KEEL_OPENAI_BUFFER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Zero-initialize it. Once an allocation has failed, `failed` stays set and appends do nothing, so
 * a writer may check once at its end. A NUL follows the bytes of every successful append. */
typedef struct buffer {
    char *data;
    size_t length, capacity;
    bool failed;
} buffer;

void buffer_free(buffer *out);
void buffer_append(buffer *out, const void *bytes, size_t length);
void buffer_text(buffer *out, const char *text);
void buffer_format(buffer *out, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Writes a comma unless a JSON array or object has just been opened. */
void buffer_comma(buffer *out);

/* Writes a comma if one is due, and "name":. The name needs no escapes. */
void buffer_key(buffer *out, const char *name);

/* Writes a quoted string. Bytes that are not UTF-8 become U+FFFD, and every control character is
 * escaped, so the result is safe on a terminal and holds no line break of any kind. */
void buffer_string(buffer *out, const char *text, size_t length);

/* Writes a key and a string, or null for NULL. */
void buffer_member(buffer *out, const char *name, const char *text);

/* Writes the fewest digits that read back as the same float, or null for NaN. An infinity becomes
 * the largest finite float of its sign. */
void buffer_float(buffer *out, float value);

/* Writes the ids as elements of an array that is already open. */
void buffer_ids(buffer *out, const int32_t *ids, size_t count);

/* Reads the character at the start of `text` and returns its size. A byte that starts no UTF-8
 * character has size 1 and gives -1. */
size_t read_character(const char *text, size_t length, int32_t *character);

/* Whether this is a C0 or C1 control character, or DEL. */
bool is_control_character(int32_t character);

#endif
