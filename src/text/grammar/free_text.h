/* Any tokens at all, watched for markers. */
#ifndef KEEL_TEXT_GRAMMAR_FREE_TEXT_H
#define KEEL_TEXT_GRAMMAR_FREE_TEXT_H

#include "text/grammar/compiler.h"

enum { KL_MAX_MARKER_BYTES = 4096 }; /* of all the markers of one stretch */

typedef struct kl_marker {
    kl_span text;
    int32_t token;              /* the added token that spells it, or KL_NO_TOKEN */
    const struct kl_node *then; /* takes the free text's place after it; NULL if it is forbidden */
} kl_marker;

/* The longest start of a marker that the text ends with. */
typedef struct kl_marker_state {
    uint16_t next[256];
    const kl_marker *found; /* if that is all of the marker */
    bool open;              /* no plain text completes a marker from here */
} kl_marker_state;

typedef struct kl_free_text {
    const kl_marker *markers;
    size_t marker_count;
    const kl_marker_state *states;
    bool may_end;                  /* without any marker */
    uint32_t most_tokens;          /* after which `closing` takes the free text's place */
    const struct kl_node *closing; /* NULL if there is no such limit */
} kl_free_text;

/* Makes `states` from the markers, none of which may be empty or hold another. */
void kl_free_text_prepare(kl_compiler *compiler, kl_free_text *text);

#endif
