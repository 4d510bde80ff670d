/* Walks over JSON text without building a tree. A vocabulary and its merges are half a million
 * small values, whose tree would cost Jansson a second and a hundred megabytes. Anything but
 * punctuation and a string or an integer in its plainest form is still parsed in full. */
#ifndef KEEL_TEXT_TOKENIZER_JSON_CURSOR_H
#define KEEL_TEXT_TOKENIZER_JSON_CURSOR_H

#include <jansson.h>

#include "base/buffer.h"

/* Once the text is not what a call expects, `failed` stays set and no call finds anything. */
typedef struct kl_json_cursor {
    const char *at, *end;
    bool failed, lacked_memory;
} kl_json_cursor;

/* The next byte that is not white space; NUL at the end or after a failure. */
char kl_json_peek(kl_json_cursor *cursor);

/* Steps over the punctuation `mark`. */
bool kl_json_expect(kl_json_cursor *cursor, char mark);

/* Steps to the element `index` of an array, or over the bracket that closes it and gives false. */
bool kl_json_next_element(kl_json_cursor *cursor, size_t index);

/* Likewise steps to the value of an object's member, and puts its name in `key`. */
bool kl_json_next_member(kl_json_cursor *cursor, size_t index, kl_buffer *key);

/* Appends a string's text to `out`. */
bool kl_json_read_string(kl_json_cursor *cursor, kl_buffer *out);

/* Reads any value, and gives -1 unless it is an integer. */
int64_t kl_json_read_integer(kl_json_cursor *cursor);

/* A new reference, or NULL. */
json_t *kl_json_read_value(kl_json_cursor *cursor);

/* Steps over an array or an object without checking its inside, and gives a cursor for it. */
kl_json_cursor kl_json_set_aside(kl_json_cursor *cursor);

#endif
