/* From tokens back to bytes. Each token's bytes are worked out once, when the tokenizer opens. */
#ifndef KEEL_TEXT_TOKENIZER_DECODER_H
#define KEEL_TEXT_TOKENIZER_DECODER_H

#include "text/tokenizer/steps.h"

/* How the space that a SentencePiece-style vocabulary puts before a text comes off again. */
typedef enum kl_text_start {
    KL_START_UNCHANGED,
    KL_START_LOSES_SPACE,      /* the text loses one leading space */
    KL_START_LOSES_REPLACEMENT /* in the first token, `replace` writes nothing */
} kl_text_start;

/* Zero-initialize it, set the first five fields, and then finish it. */
typedef struct kl_decoder {
    bool byte_level;    /* each character of a spelling stands for one byte */
    bool byte_fallback; /* a token such as <0x0A> stands for one byte */
    bool spaced;        /* a space comes before each token */
    kl_step replace;    /* applies to every spelling, unless its `from` is empty */
    kl_text_start start;

    const kl_vocabulary *vocabulary;
    kl_buffer bytes;
    size_t *offsets; /* [vocabulary->size + 1] in `bytes` */
    size_t longest;  /* no token gives more bytes */
} kl_decoder;

/* A normalized added token decodes to what `normalizer` makes of it. */
keel_status kl_decoder_finish(kl_decoder *decoder, const kl_vocabulary *vocabulary,
                              const kl_steps *normalizer, keel_error *error);
void kl_decoder_free(kl_decoder *decoder);

/* `token` is in the vocabulary. */
kl_span kl_decoder_token_bytes(const kl_decoder *decoder, int32_t token);

/* The progress of one text. */
typedef struct kl_decoding {
    bool skip_control;
    bool started;
} kl_decoding;

/* Writes the bytes that `token`, which may be any id, adds to the text, and gives their number. */
size_t kl_decode_token(const kl_decoder *decoder, kl_decoding *decoding, int32_t token, char *out);

/* Appends a whole text to `text`, as valid UTF-8. False if memory runs out. */
bool kl_decode_text(const kl_decoder *decoder, const int32_t *tokens, size_t count,
                    bool skip_control, kl_buffer *text);

#endif
