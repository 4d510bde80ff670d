/* Unicode normalization form C. */
#ifndef KEEL_TEXT_TOKENIZER_NFC_H
#define KEEL_TEXT_TOKENIZER_NFC_H

#include "text/tokenizer/piece.h"

/* A quick test that passes Latin text without combining marks. */
bool kl_is_plainly_nfc(kl_piece piece);

/* Running out of memory shows in the writer's buffers. */
void kl_write_nfc(kl_piece piece, kl_piece_writer *writer);

#endif
