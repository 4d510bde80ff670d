/* Follows a text that is already written through one of a grammar's named schemas. A parser asks it
 * what markup leaves open, and so reads a reply as the grammar meant it. */
#ifndef KEEL_TEXT_GRAMMAR_TRACKER_H
#define KEEL_TEXT_GRAMMAR_TRACKER_H

#include "text/grammar/stacks.h"

/* It starts as zeros. */
typedef struct kl_tracker {
    kl_stacks *stacks;
    kl_set sets[6];
    bool rival_leads; /* where the text could last have ended, only the rival allowed that */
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

/* At the start of a value: keeps where it leads as a string, the rival of its reading as JSON. Only
 * what follows the value can choose between the two. */
void kl_tracker_keep_rival(kl_tracker *tracker, kl_span value, kl_span closing);

/* After that value was read as JSON. False if no later text can favour the rival. */
bool kl_tracker_begin_contest(kl_tracker *tracker);

/* Looks at the next bytes without moving. False once no later text can change the outcome. */
bool kl_tracker_look_ahead(kl_tracker *tracker, kl_span text);

/* True if the rival has won, and the tracker then stands after the string. */
bool kl_tracker_end_contest(kl_tracker *tracker);

#endif
