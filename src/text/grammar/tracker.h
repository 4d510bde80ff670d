/* Follows a text that is already written through one of a grammar's named schemas. A parser asks it
 * what markup leaves open, and so reads a reply as the grammar meant it. */
#ifndef KEEL_TEXT_GRAMMAR_TRACKER_H
#define KEEL_TEXT_GRAMMAR_TRACKER_H

#include "text/grammar/stacks.h"

/* It starts as zeros. */
typedef struct kl_tracker {
    kl_stacks *stacks;
    kl_set sets[3];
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

#endif
