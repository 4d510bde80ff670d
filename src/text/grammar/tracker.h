/* Follows a text that is already written through one of a grammar's named schemas. A parser asks it
 * what markup leaves open, and so reads a reply as the grammar meant it. */
#ifndef KEEL_TEXT_GRAMMAR_TRACKER_H
#define KEEL_TEXT_GRAMMAR_TRACKER_H

#include "text/grammar/stacks.h"

/* It starts as zeros. */
typedef struct kl_tracker {
    kl_stacks *stacks;
    kl_set sets[7];
    int contests; /* since the start */
} kl_tracker;

/* Goes to the start of the first schema with this "name". False if there is no memory. */
bool kl_tracker_start(kl_tracker *tracker, const keel_grammar *grammar, const char *name);
void kl_tracker_free(kl_tracker *tracker);

/* False if the schema does not allow the text so far. The tracker is then lost. */
bool kl_tracker_read(kl_tracker *tracker, kl_span text);
bool kl_tracker_is_complete(const kl_tracker *tracker);

/* Remembers this place or, if lost, returns to the last one that it remembered. */
void kl_tracker_settle(kl_tracker *tracker);

/* ---- At the start of a value in "tags" ---- */

bool kl_tracker_allows_string(const kl_tracker *tracker);
bool kl_tracker_allows_json(kl_tracker *tracker);

/* Whether the first text, which is not empty, may be the whole string. It stays where it is. */
bool kl_tracker_allows_as_string(kl_tracker *tracker, kl_span value, kl_span closing);

/* Reads both texts if the first is a value other than a string. Otherwise it stays where it is. */
bool kl_tracker_try_json(kl_tracker *tracker, kl_span value, kl_span closing);

/* ---- A value that is JSON in one branch of the schema and a string in another ---- */

typedef enum kl_reading { KL_AS_JSON, KL_AS_STRING, KL_UNDECIDED } kl_reading;

/* After kl_tracker_try_json has read a value, tries its text as a string, the rival reading. While
 * the outcome is undecided, give look_ahead the bytes that follow, or call look_at_end if the text
 * is over where it may be. JSON wins if both are allowed or neither is. The tracker stays after the
 * value, in the reading that won. */
kl_reading kl_tracker_begin_contest(kl_tracker *tracker, kl_span value, kl_span closing);
kl_reading kl_tracker_look_ahead(kl_tracker *tracker, char byte);
kl_reading kl_tracker_look_at_end(kl_tracker *tracker);

/* Whether the text may end after the bytes that were looked at, in either reading. */
bool kl_tracker_may_end_ahead(const kl_tracker *tracker);

#endif
