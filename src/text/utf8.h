/* Reading, writing and mending UTF-8. */
#ifndef KEEL_TEXT_UTF8_H
#define KEEL_TEXT_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KL_UTF8_REPLACEMENT "\xEF\xBF\xBD"
enum { KL_UTF8_REPLACEMENT_LENGTH = 3, KL_UTF8_LONGEST = 4 };

/* The offset of the first byte that is not part of a valid character, or `length`. */
size_t kl_utf8_valid_length(const char *text, size_t length);

/* The character of valid text that starts, or ends, at `*offset`, which moves across it. */
int32_t kl_utf8_next(const char *text, size_t *offset);
int32_t kl_utf8_previous(const char *text, size_t *offset);

/* Gives the number of bytes written, at most KL_UTF8_LONGEST. */
size_t kl_utf8_write(int32_t character, char *out);

/* Makes valid text of bytes that arrive in pieces. The longest run that could have begun a
 * character becomes one U+FFFD, as in Python and Rust. Zero-initialize it. */
typedef struct kl_utf8_mender {
    unsigned char held[KL_UTF8_LONGEST];
    size_t held_count;
} kl_utf8_mender;

/* The most that pushing `length` bytes and then finishing can write. */
#define KL_UTF8_MENDED_SIZE(length) (((length) + 1) * KL_UTF8_REPLACEMENT_LENGTH)

/* Both give the number of bytes written. */
size_t kl_utf8_mend(kl_utf8_mender *mender, const char *bytes, size_t length, char *out);
size_t kl_utf8_mend_finish(kl_utf8_mender *mender, char *out);

#endif
