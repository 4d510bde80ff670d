#include "openai/reply.h"

#include <math.h>
#include <string.h>

/* An odd multiplier loses no bits, so a change in any one row changes the result. */
static uint64_t chain_hash(uint64_t so_far, uint64_t row) {
    return so_far * UINT64_C(0x9e3779b97f4a7c15) + row;
}

/* Counts the characters that start in these bytes. */
static size_t count_characters(const char *text, size_t length) {
    size_t count = 0;
    for (size_t i = 0; i < length; i++) count += ((unsigned char)text[i] & 0xc0) != 0x80;
    return count;
}

static size_t token_characters(const keel_tokenizer *tokenizer, int32_t token) {
    size_t length = 0;
    const char *bytes = tokenizer ? keel_tokenizer_token_bytes(tokenizer, token, &length) : NULL;
    return bytes ? count_characters(bytes, length) : 0;
}

static size_t decoded_length(const keel_tokenizer *tokenizer, int32_t token, uint32_t flags) {
    char *text;
    size_t length;
    if (keel_tokenizer_decode(tokenizer, &token, 1, flags, &text, &length, NULL)) return 0;
    keel_free(text);
    return length;
}

static bool is_left_out_of_text(const request *parsed, int32_t token) {
    return parsed->tokenizer && !parsed->options.keep_special_tokens &&
           decoded_length(parsed->tokenizer, token, KEEL_DECODE_SKIP_SPECIAL) <
               decoded_length(parsed->tokenizer, token, 0);
}

static void append_score(buffer *scores, const keel_event *event, size_t text_offset) {
    scored_token score = {event->token, event->logprob, text_offset, event->top_count, {{0}}};
    for (int32_t i = 0; i < event->top_count; i++) score.top[i] = event->top[i];
    buffer_append(scores, &score, sizeof score);
}

/* The engine scores every prompt token but the first. */
static void start_prompt_scores(reply_prompt *prompt) {
    if (prompt->scores.length) return;
    keel_event first = {.token = ids_in(&prompt->source->ids)[0], .logprob = NAN};
    append_score(&prompt->scores, &first, 0);
}

/* Counts back from the end of the text, since what a tokenizer adds, a BOS or a space, is in the
 * first tokens but not in the text. */
static void place_prompt_scores(const request *parsed, reply_prompt *prompt) {
    scored_token *scores = (scored_token *)prompt->scores.data;
    size_t offset = prompt->text_characters;
    for (size_t i = prompt->scores.length / sizeof *scores; i-- > 0;) {
        size_t characters = token_characters(parsed->tokenizer, scores[i].token);
        offset -= characters < offset ? characters : offset;
        scores[i].text_offset = offset;
    }
}

static void finish_prompt(const request *parsed, reply_prompt *prompt) {
    const buffer *echo = &prompt->source->text;
    prompt->text_characters = count_characters(echo->data, echo->length);
    if (parsed->echo && parsed->options.logprobs) {
        start_prompt_scores(prompt);
        place_prompt_scores(parsed, prompt);
    }
    prompt->heard = true;
}

/* The ids of calls replay with the rest of a reply, and differ from those of other turns. Some
 * templates put them in the next prompt, so in a greedy reply they must not depend on the seed. */
static uint64_t call_id_seed(const request *parsed, const request_prompt *prompt, int32_t choice) {
    const bool greedy = parsed->options.temperature == 0;
    uint64_t seed = chain_hash(greedy ? 1 : prompt->seed + 1, (uint64_t)choice);
    for (size_t i = 0; i < id_count(&prompt->ids); i++) {
        seed = chain_hash(seed, (uint64_t)ids_in(&prompt->ids)[i]);
        seed ^= seed >> 32;
    }
    return chain_hash(seed, 0);
}

static bool start_choice(const request *parsed, reply_choice *choice, int32_t index) {
    reply_prompt *prompt = choice->prompt;
    if (!prompt->heard) finish_prompt(parsed, prompt);
    buffer_append(&choice->text, prompt->source->text.data, prompt->source->text.length);
    choice->text_characters = choice->next_offset = prompt->text_characters;
    choice->logits_hash = prompt->logits_hash;
    choice->heard = true;
    return !parsed->format ||
           parts_begin(&choice->parts, parsed->format, call_id_seed(parsed, prompt->source, index));
}

static void record_token(const request *parsed, reply_choice *choice, const keel_event *event) {
    choice->token_count++;
    choice->logits_hash = chain_hash(choice->logits_hash, event->logits_hash);
    if (parsed->return_token_ids) buffer_append(&choice->ids, &event->token, sizeof event->token);
    if (!parsed->options.logprobs) return;
    /* Held-back text puts the tokens ahead of the text; U+FFFD for stray bytes puts them behind. */
    if (choice->next_offset < choice->text_characters) {
        choice->next_offset = choice->text_characters;
    }
    append_score(&choice->scores, event, choice->next_offset);
    if (!is_left_out_of_text(parsed, event->token)) {
        choice->next_offset += token_characters(parsed->tokenizer, event->token);
    }
}

static void record_finish(const request *parsed, reply_choice *choice, const keel_event *event) {
    choice->finish_reason = event->finish_reason;
    choice->stop_token = event->stop_token;
    if (event->embedding)
        buffer_append(&choice->embedding, event->embedding,
                      (size_t)event->embedding_size * sizeof(float));
    choice->prompt->cached_tokens = event->cached_tokens;
    for (size_t i = 0; event->stop_string && i < parsed->options.stop_count; i++) {
        const char *stop = parsed->options.stop[i];
        if (strcmp(stop, event->stop_string) == 0) choice->stop_string = stop;
    }
}

void reply_mark_sent(reply_choice *choice) {
    choice->text.length = choice->ids.length = choice->scores.length = 0;
    mark_chat_message_sent(&choice->parts);
    choice->opened = true;
    choice->closed = choice->finish_reason != KEEL_FINISH_NONE;
}

bool reply_record(openai_call *call, size_t index, const keel_event *event) {
    const request *parsed = &call->request;
    reply_prompt *prompt = &call->prompts[index];
    if (event->kind == KEEL_EVENT_PROMPT) {
        prompt->logits_hash = chain_hash(prompt->logits_hash, event->logits_hash);
        if (parsed->options.logprobs) {
            start_prompt_scores(prompt);
            append_score(&prompt->scores, event, 0);
        }
        return true;
    }
    if (event->kind == KEEL_EVENT_FINISH && event->finish_reason == KEEL_FINISH_ERROR) {
        return fail_from_library(&call->error, event->error, NULL);
    }
    reply_choice *choice =
        &call->choices[index * (size_t)parsed->options.n + (size_t)event->choice];
    if (!choice->heard &&
        !start_choice(parsed, choice, parsed->options.first_choice + event->choice))
        return fail_for_memory(&call->error);
    if (event->kind == KEEL_EVENT_FINISH) {
        record_finish(parsed, choice, event);
        call->unfinished--;
    } else {
        record_token(parsed, choice, event);
    }
    if (!parsed->format) {
        buffer_append(&choice->text, event->text, event->text_length);
    } else if (!parts_record(&choice->parts, event)) {
        return fail_for_memory(&call->error);
    }
    choice->text_characters += count_characters(event->text, event->text_length);
    if (event->kind == KEEL_EVENT_RESUMED && parsed->stream) reply_mark_sent(choice);
    bool lost = prompt->scores.failed || choice->text.failed || choice->ids.failed ||
                choice->scores.failed || choice->embedding.failed;
    return !lost || fail_for_memory(&call->error);
}
