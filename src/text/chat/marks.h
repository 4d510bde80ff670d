/* Where a later prompt is likely to part from a chat's. */
#ifndef KEEL_TEXT_CHAT_MARKS_H
#define KEEL_TEXT_CHAT_MARKS_H

#include "keel.h"

enum { KL_CHAT_MARKS = 3 };

/* Fills in, ascending, where the first message and the last two end, and gives their number. The
 * last `tail_bytes` of the prompt's text are those after all that the caller wrote. */
size_t kl_find_chat_marks(const keel_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                          size_t tail_bytes, int32_t marks[KL_CHAT_MARKS]);

#endif
