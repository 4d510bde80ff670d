/* The tokenizers library matches regexes by Unicode 16 and normalizes by Unicode 9, whereas PCRE2
 * and utf8proc know whichever version the system has, from 14 on. These functions bridge the gap,
 * so that a text's tokens do not depend on the system. */
#ifndef KEEL_TEXT_TOKENIZER_UNICODE_VERSIONS_H
#define KEEL_TEXT_TOKENIZER_UNICODE_VERSIONS_H

#include <stdbool.h>
#include <stdint.h>

/* For a character of Unicode 15 or 16, an older one of the same class and the same length in
 * UTF-8. Any other character stands for itself. */
int32_t kl_stand_in(int32_t character);

/* Whether normalization must leave the character alone, as Unicode 9 would. */
bool kl_is_too_new_to_normalize(int32_t character);

#endif
