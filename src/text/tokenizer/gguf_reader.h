/* The parts of the reader of a GGUF file's tokenizer. Their messages lack the path. */
#ifndef KEEL_TEXT_TOKENIZER_GGUF_READER_H
#define KEEL_TEXT_TOKENIZER_GGUF_READER_H

#include "formats/gguf.h"
#include "text/tokenizer/reader.h"

/* Everything but kl_tokenizer_finish. */
keel_status kl_read_gguf(keel_tokenizer *tokenizer, const kl_gguf *gguf, keel_error *error);

/* What a kind of vocabulary does where the file is silent. */
typedef struct kl_gguf_habits {
    bool adds_bos;
    bool has_usual_ids; /* <unk>, <s> and </s> are 0, 1 and 2 */
} kl_gguf_habits;

/* Each adds the merges and the components to a tokenizer that has its vocabulary. */
keel_status kl_read_gguf_byte_level(keel_tokenizer *tokenizer, const kl_gguf *gguf,
                                    kl_gguf_habits *habits, keel_error *error);
keel_status kl_read_gguf_sentencepiece(keel_tokenizer *tokenizer, const kl_gguf *gguf,
                                       kl_gguf_habits *habits, keel_error *error);

#endif
