/* Responses and Messages stream alike: named events that open, extend and close each part. */
#ifndef KEEL_OPENAI_TYPED_EVENTS_H
#define KEEL_OPENAI_TYPED_EVENTS_H

#include "openai/reply.h"

typedef void part_writer(buffer *out, openai_call *call, size_t index);

typedef struct typed_api {
    void (*write_whole)(buffer *out, const openai_call *call);
    void (*begin_stream)(buffer *out, openai_call *call);
    part_writer *open_part, *extend_part, *close_part;
    void (*end_stream)(buffer *out, openai_call *call);
} typed_api;

extern const typed_api responses_api, messages_api;

/* The event that ends a failed stream of Responses. */
void write_responses_failure(buffer *out, const openai_call *call, const openai_error *error);

/* Starts an event and its JSON, whose first member is its type. */
void begin_event(buffer *out, const char *type);
void end_event(buffer *out);

/* Writes every event that is due, and returns whether there was any. */
bool write_typed_events(buffer *out, openai_call *call, const typed_api *api);

#endif
