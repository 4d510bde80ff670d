/* What the engine has produced for a call, kept until it is written. */
#ifndef KEEL_OPENAI_REPLY_H
#define KEEL_OPENAI_REPLY_H

#include <stdatomic.h>

#include "openai/parts.h"
#include "openai/request.h"
#include "openai/translation.h"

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
    reply_parts parts;        /* a chat has these instead of `text` */
    buffer embedding;         /* float */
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
    openai_route route;
    translation translation; /* without its body */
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

    size_t next_to_stream;     /* choices take turns */
    atomic_size_t event_count; /* a failure may be written while a worker writes events */
    bool stream_begun, stream_ended, said_done;
};

/* Records an event of prompt number `index`. If the call cannot go on, fills in its error and
 * returns false. */
bool reply_record(openai_call *call, size_t index, const keel_event *event);

/* Forgets what the choice has gained, now that the client has it. */
void reply_mark_sent(reply_choice *choice);

/* Writes the value of a choice's `logprobs`: the scored_tokens of `echoed`, then of `generated`. */
void write_logprobs(buffer *out, const request *parsed, const buffer *echoed,
                    const buffer *generated);

/* Writes the model, the fingerprint and any warning, and with `seeds` how to replay the call. */
void write_provenance(buffer *out, const openai_call *call, bool seeds);

/* Writes a choice's `message`, or its `delta`, after which its parts must be marked as sent. */
void write_chat_message(buffer *out, const reply_choice *choice, bool chunk);
void mark_chat_message_sent(reply_parts *parts);

void write_embeddings(buffer *out, const openai_call *call);

#endif
