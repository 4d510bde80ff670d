/* What the engine has produced for a call, kept until it is written. */
#ifndef KEEL_OPENAI_REPLY_H
#define KEEL_OPENAI_REPLY_H

#include "openai/request.h"

typedef struct scored_token {
    int32_t token;
    float logprob;      /* NaN for a prompt's first token, which nothing predicts */
    size_t text_offset; /* in characters */
    int32_t top_count;
    keel_token_logprob top[KEEL_MAX_TOP_LOGPROBS];
} scored_token;

/* The part of a reply that a prompt's choices share. */
typedef struct reply_prompt {
    const request_prompt *source;
    keel_request *running;
    buffer scores; /* scored_token, with echo and logprobs */
    uint64_t logits_hash;
    size_t text_characters; /* of the echo */
    int32_t cached_tokens;
    bool heard; /* one of its choices has been */
} reply_prompt;

typedef struct reply_choice {
    reply_prompt *prompt;
    buffer text, ids, scores; /* what no chunk has carried yet */
    size_t token_count, text_characters, next_offset;
    uint64_t logits_hash;
    keel_finish_reason finish_reason;
    const char *stop_string; /* the request's own copy */
    int32_t stop_token;
    bool heard;          /* it has had an event, so its prompt's scores are complete */
    bool opened, closed; /* its first and its last chunk have been written */
} reply_choice;

struct openai_call {
    const openai_service *service;
    request request;
    char id[48];
    int64_t created;

    reply_prompt *prompts;
    reply_choice *choices; /* n for the first prompt, then n for the second, and so on */
    size_t choice_count, unfinished;
    bool failed;
    openai_error error;
    openai_observer *observer; /* may be NULL */
    void *observer_argument;

    size_t next_to_stream; /* choices take turns */
    bool stream_begun, stream_ended;
};

/* Records an event of prompt number `index`. If the call cannot go on, fills in its error and
 * returns false. */
bool reply_record(openai_call *call, size_t index, const keel_event *event);

/* Writes the value of a choice's `logprobs`: the scored_tokens of `echoed`, then of `generated`. */
void write_logprobs(buffer *out, const request *parsed, const buffer *echoed,
                    const buffer *generated);

#endif
