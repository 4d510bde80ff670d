/* A stretch of text on its way to becoming tokens. */
#ifndef KEEL_TEXT_TOKENIZER_PIECE_H
#define KEEL_TEXT_TOKENIZER_PIECE_H

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"

typedef struct kl_piece {
    const char *text; /* valid UTF-8 */
    size_t length;
    const uint8_t *literal; /* NULL, or for each byte whether a control token may not cover it */
    bool at_start;          /* of the whole text */
} kl_piece;

static inline kl_piece kl_piece_slice(kl_piece piece, size_t start, size_t end) {
    return (kl_piece){piece.text + start, end - start, piece.literal ? piece.literal + start : NULL,
                      piece.at_start && start == 0};
}

static inline bool kl_piece_is_literal(kl_piece piece, size_t offset) {
    return piece.literal && piece.literal[offset];
}

/* Holds a rewritten piece. Zero-initialize it. */
typedef struct kl_piece_writer {
    kl_buffer text, literal;
    bool keeps_literal;
} kl_piece_writer;

static inline void kl_piece_write(kl_piece_writer *writer, const char *text, size_t length,
                                  bool literal) {
    kl_buffer_append(&writer->text, text, length);
    if (!writer->keeps_literal || !kl_buffer_reserve(&writer->literal, length)) return;
    memset(writer->literal.data + writer->literal.length, literal, length);
    writer->literal.length += length;
}

static inline void kl_piece_writer_free(kl_piece_writer *writer) {
    free(writer->text.data);
    free(writer->literal.data);
}

#endif
