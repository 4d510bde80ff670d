/* Turns generated tokens into text that can be sent at once: whole characters only, and nothing
 * that may turn out to be the start of a stop string. */
#ifndef KEEL_TEXT_TEXT_STREAM_H
#define KEEL_TEXT_TEXT_STREAM_H

#include "text/reply/syntax.h"

typedef struct kl_text_stream kl_text_stream;

typedef struct kl_text_stream_options {
    const keel_tokenizer *tokenizer; /* NULL: every token's text is empty */
    const int32_t *prompt;           /* decides whether a leading space is part of the text */
    size_t prompt_count;
    const char *const *stops; /* not empty, valid UTF-8; they must outlive the stream */
    size_t stop_count;
    bool keep_special_tokens;
    bool keep_markers;    /* those of kl_is_reply_marker, even if they are control tokens */
    kl_thinking thinking; /* stop strings do not apply to a thought */
} kl_text_stream_options;

/* Valid until the next call on the stream. */
typedef struct kl_text_piece {
    const char *text; /* valid UTF-8, never NULL */
    size_t length;
    const char *stop; /* the stop string that has just ended the text, or NULL */
} kl_text_piece;

/* Takes all the memory that the stream will need, so that pushing cannot fail. */
keel_status kl_text_stream_create(const kl_text_stream_options *options, kl_text_stream **stream,
                                  keel_error *error);
void kl_text_stream_destroy(kl_text_stream *stream);

kl_text_piece kl_text_stream_push(kl_text_stream *stream, int32_t token);

/* The text that was held back. A cut character becomes U+FFFD. */
kl_text_piece kl_text_stream_finish(kl_text_stream *stream);

#endif
