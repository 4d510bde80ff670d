/* Immutable UTF-8 strings that know where each of their bytes came from. */
#ifndef KEEL_TEXT_JINJA_STRING_H
#define KEEL_TEXT_JINJA_STRING_H

#include <string.h>

#include "base/sizes.h"
#include "text/jinja/run.h"

typedef enum kl_origin { KL_FROM_TEMPLATE = 0, KL_FROM_CALLER = 1 } kl_origin;

/* A view of valid UTF-8, with no final NUL. All zeros is the empty string. */
typedef struct kl_string {
    const char *bytes;
    uint8_t *origins; /* a kl_origin for each byte; NULL if all are the template's */
    size_t length;
} kl_string;

/* The arguments of "%.*s", cut to a length that suits a message. */
#define KL_QUOTE(string) (int)KL_MIN((string).length, 200), ((string).length ? (string).bytes : "")

/* A view of template text that outlives the run. */
static inline kl_string kl_string_of(const char *text) {
    return (kl_string){text, NULL, strlen(text)};
}

kl_string kl_string_slice(kl_string string, size_t start, size_t end);
kl_origin kl_string_origin(kl_string string, size_t offset);

/* These make `*string` a longer string and leave its other copies as they were. A series of
 * appends takes linear time. */
void kl_string_append(kl_run *run, kl_string *string, kl_string tail);
void kl_string_append_bytes(kl_run *run, kl_string *string, const char *bytes, size_t length,
                            kl_origin origin);
void kl_string_append_text(kl_run *run, kl_string *string, const char *text);
void kl_string_append_character(kl_run *run, kl_string *string, int32_t character,
                                kl_origin origin);
/* For numbers and escapes: at most 511 bytes. */
void kl_string_append_format(kl_run *run, kl_string *string, kl_origin origin, const char *format,
                             ...) KL_PRINTF(4);

/* A copy with a final NUL. */
char *kl_string_terminated(kl_run *run, kl_string string);

static inline bool kl_string_equals(kl_string a, kl_string b) {
    return a.length == b.length && (!a.length || memcmp(a.bytes, b.bytes, a.length) == 0);
}

static inline bool kl_string_is(kl_string string, const char *text) {
    return kl_string_equals(string, kl_string_of(text));
}

bool kl_string_has_at(kl_string string, size_t offset, kl_string part);

/* The offset of the first match at or after `from`, or of the last match; SIZE_MAX for none. */
size_t kl_string_find(kl_run *run, kl_string string, kl_string part, size_t from);
size_t kl_string_find_last(kl_run *run, kl_string string, kl_string part);

/* Decodes the character at `*offset` and steps over it, or steps back over the one before. */
int32_t kl_string_next(kl_string string, size_t *offset);
int32_t kl_string_previous(kl_string string, size_t *offset);

size_t kl_string_count_characters(kl_run *run, kl_string string);

/* The offset of the character at `index`, or the length if there are too few. */
size_t kl_string_offset_of(kl_run *run, kl_string string, size_t index);

#endif
