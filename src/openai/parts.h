/* A chat's choice as a series of thoughts, texts and tool calls. Every route writes from these. */
#ifndef KEEL_OPENAI_PARTS_H
#define KEEL_OPENAI_PARTS_H

#include "keel.h"
#include "openai/buffer.h"

typedef enum part_kind { PART_REASONING, PART_CONTENT, PART_CALL } part_kind;

typedef struct reply_part {
    part_kind kind;
    buffer text;    /* all of it; a call's arguments */
    size_t sent;    /* bytes of it that a stream has carried */
    bool announced; /* by a stream */

    /* Of a call. */
    buffer name;
    char id[24];
    size_t call_index;
    bool complete;
} reply_part;

/* Zero-initialize it. It must not move once it has a parser. */
typedef struct reply_parts {
    keel_reply_parser *parser;
    buffer list; /* reply_part */
    uint64_t id_seed;
    size_t call_count, first_unclosed, unsent_bytes, reasoning_tokens;
    bool failed;
} reply_parts;

static inline size_t part_count(const reply_parts *parts) {
    return parts->list.length / sizeof(reply_part);
}

static inline reply_part *part_at(const reply_parts *parts, size_t index) {
    return (reply_part *)parts->list.data + index;
}

/* The calls' ids follow from `id_seed`. These two return false if there is no memory. */
bool parts_begin(reply_parts *parts, const keel_reply_format *format, uint64_t id_seed);
bool parts_record(reply_parts *parts, const keel_event *event);
void parts_free(reply_parts *parts);

/* Whether there are calls, and all of them are whole. */
bool parts_end_in_calls(const reply_parts *parts);

/* Writes what a part has gained as a JSON string. */
void write_unsent_text(buffer *out, const reply_part *part);
void mark_sent(reply_parts *parts, reply_part *part);

#endif
