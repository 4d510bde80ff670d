/* A template renders a message differently once others follow it, so the starts of a chat cannot be
 * rendered to find their ends. The tokens that close a message show them instead. */
#include "text/chat/marks.h"

#include "text/tokenizer.h"

static size_t count_visible(const char *bytes, size_t length) {
    size_t count = 0;
    for (size_t i = 0; i < length; i++) count += bytes[i] != ' ';
    return count;
}

/* Where the bytes of this origin start that reach up to `end`. */
static size_t start_of(kl_string prompt, size_t end, kl_origin origin) {
    while (end && prompt.origins[end - 1] == origin) end--;
    return end;
}

kl_chat_tails kl_find_chat_tails(kl_run *run, kl_string prompt, kl_string question) {
    kl_chat_tails tails = {0};
    if (!prompt.origins) return tails;
    size_t end = start_of(prompt, prompt.length, KL_FROM_TEMPLATE);
    tails.after_caller = count_visible(prompt.bytes + end, prompt.length - end);
    question = kl_string_strip(run, question, NULL, KL_BOTH_SIDES);
    while (end && question.length && !tails.after_question) {
        const size_t start = start_of(prompt, end, KL_FROM_CALLER);
        const kl_string written = kl_string_slice(prompt, start, end);
        if (kl_string_equals(kl_string_strip(run, written, NULL, KL_BOTH_SIDES), question))
            tails.after_question = count_visible(prompt.bytes + end, prompt.length - end);
        end = start_of(prompt, start, KL_FROM_TEMPLATE);
    }
    return tails;
}

/* The place of the first control token within the last `tail_bytes`, or `count`. */
static size_t closing_place(const keel_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                            size_t tail_bytes) {
    size_t place = count;
    while (count--) {
        size_t length;
        const char *bytes = keel_tokenizer_token_bytes(tokenizer, tokens[count], &length);
        length = count_visible(bytes, length);
        if (length > tail_bytes) break;
        tail_bytes -= length;
        if (kl_tokenizer_is_control(tokenizer, tokens[count])) place = count;
    }
    return place;
}

/* A new chat shares the first message, an edited question all but the last, and the next turn all.
 * The next question shares only up to this one if the template then drops the thoughts since. */
size_t kl_find_chat_marks(const keel_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                          kl_chat_tails tails, int32_t marks[KL_CHAT_MARKS]) {
    const size_t last = closing_place(tokenizer, tokens, count, tails.after_caller);
    const size_t question = closing_place(tokenizer, tokens, count, tails.after_question);
    const int32_t closing = last < count ? tokens[last] : -1;
    const int32_t eos = keel_tokenizer_special_token(tokenizer, "eos_token");
    size_t ends_left = 0, found = 0;
    for (size_t i = 0; i < count; i++) ends_left += tokens[i] == closing || tokens[i] == eos;
    for (size_t i = 0; i < count; i++) {
        const bool ends = tokens[i] == closing || tokens[i] == eos;
        ends_left -= ends;
        if (ends && (!found || i == question || ends_left < 2)) marks[found++] = (int32_t)i + 1;
    }
    return found;
}
