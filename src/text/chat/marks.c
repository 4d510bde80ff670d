/* A template renders a message differently once others follow it, so the starts of a chat cannot be
 * rendered to find their ends. The tokens that close a message show them instead. */
#include "text/chat/marks.h"

#include "text/tokenizer.h"

/* The first control token after the last message, or -1. */
static int32_t closing_token(const keel_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                             size_t tail_bytes) {
    int32_t closing = -1;
    while (count--) {
        size_t length;
        keel_tokenizer_token_bytes(tokenizer, tokens[count], &length);
        if (length > tail_bytes) break;
        tail_bytes -= length;
        if (kl_tokenizer_is_control(tokenizer, tokens[count])) closing = tokens[count];
    }
    return closing;
}

/* A new chat shares the first message, an edited question all but the last, and the next turn all.
 */
size_t kl_find_chat_marks(const keel_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                          size_t tail_bytes, int32_t marks[KL_CHAT_MARKS]) {
    const int32_t closing = closing_token(tokenizer, tokens, count, tail_bytes);
    const int32_t eos = keel_tokenizer_special_token(tokenizer, "eos_token");
    size_t found = 0;
    for (size_t i = 0; i < count; i++) {
        if (tokens[i] != closing && tokens[i] != eos) continue;
        if (found == KL_CHAT_MARKS) marks[1] = marks[--found];
        marks[found++] = (int32_t)i + 1;
    }
    return found;
}
