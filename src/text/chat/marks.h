/* Where a later prompt is likely to part from a chat's. */
#ifndef KEEL_TEXT_CHAT_MARKS_H
#define KEEL_TEXT_CHAT_MARKS_H

#include "text/jinja/string_ops.h"

enum { KL_CHAT_MARKS = 4 };

/* Counted in bytes from the end of a prompt's text, without spaces, which a tokenizer may add. */
typedef struct kl_chat_tails {
    size_t after_caller;   /* all that the caller wrote lies before this */
    size_t after_question; /* the user's last message does; 0 if that is not known */
} kl_chat_tails;

/* `question` is the text of the user's last message. */
kl_chat_tails kl_find_chat_tails(kl_run *run, kl_string prompt, kl_string question);

/* Fills in, ascending, where the first message, the user's last and the last two end, and gives
 * their number. */
size_t kl_find_chat_marks(const keel_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                          kl_chat_tails tails, int32_t marks[KL_CHAT_MARKS]);

#endif
