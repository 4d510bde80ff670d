/* What the tokenizers library takes characters to be. */
#ifndef KEEL_TEXT_TOKENIZER_UNICODE_H
#define KEEL_TEXT_TOKENIZER_UNICODE_H

#include <stdbool.h>
#include <stdint.h>

bool kl_is_white_space(int32_t character);
bool kl_is_word_character(int32_t character);

/* Byte-level vocabularies spell each byte as one printable character. */
int32_t kl_character_of_byte(unsigned char byte);
int kl_byte_of_character(int32_t character); /* -1 if it spells none */

#endif
