/* What a reply to one prompt may hold. */
#ifndef KEEL_TEXT_REPLY_FORMAT_H
#define KEEL_TEXT_REPLY_FORMAT_H

#include <jansson.h>

#include "text/reply/syntax.h"

typedef struct kl_tool {
    const char *name;
    json_t *parameters;   /* may be NULL */
    char schema_name[48]; /* in the grammar and its messages */
    bool strict;
} kl_tool;

struct keel_reply_format {
    kl_thinking thinking;
    keel_tool_format tool_format;
    json_t *declared; /* owns what the tools point to */
    kl_tool *tools;   /* those that may be called */
    size_t tool_count;
    bool calls_required, single_call;
    bool answer_constrained; /* then a call cannot follow text */
    keel_grammar *grammar;   /* NULL if any text will do */
};

/* The description of the whole reply for KEEL_GRAMMAR_PARTS, or NULL if there is no memory.
 * `answer` may be NULL. */
json_t *kl_reply_grammar(const keel_reply_format *format, json_t *answer,
                         const keel_reply_options *options);

#endif
