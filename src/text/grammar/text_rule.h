/* Characters that an automaton matches, within limits on their number, read a byte at a time.
 * Counting, UTF-8 and JSON's escapes are done while reading, and add no states to the automaton. */
#ifndef KEEL_TEXT_GRAMMAR_TEXT_RULE_H
#define KEEL_TEXT_GRAMMAR_TEXT_RULE_H

#include "text/grammar/dfa.h"

#define KL_UNLIMITED UINT32_MAX

typedef enum kl_spelling {
    KL_SPELL_RAW,       /* UTF-8 */
    KL_SPELL_JSON,      /* a JSON string, with its quotes */
    KL_SPELL_PLAIN_JSON /* likewise, but printable ASCII has no needless escapes */
} kl_spelling;

typedef struct kl_text_rule {
    const kl_dfa *dfa;
    kl_spelling spelling;
    uint32_t least, most; /* characters */
    /* [least + 1][states] How many more characters it takes to end, by the number read so far and
     * the state; KL_UNLIMITED if none will do. */
    const uint32_t *shortest;
    const bool *open; /* [states] any plain text may follow, as far as `most` allows */
} kl_text_rule;

/* Fills in the two tables. */
void kl_text_rule_prepare(kl_compiler *compiler, kl_text_rule *rule);
bool kl_text_rule_is_possible(const kl_text_rule *rule);

/* A place inside a node; all zero at its start. In a text rule these are the automaton's state, the
 * characters that count towards a limit, and the unfinished character. */
typedef struct kl_place {
    uint32_t at, count, partial;
} kl_place;

/* Moves past a byte, unless the rule could not be finished after it. */
bool kl_text_rule_read(const kl_text_rule *rule, kl_place *place, uint8_t byte);

bool kl_text_rule_may_end(const kl_text_rule *rule, kl_place place);
bool kl_text_rule_may_go_on(const kl_text_rule *rule, kl_place place);

/* A number of characters such that the rule can read any plain text up to that length and no longer
 * one, or else 0. See kl_is_plain. */
uint32_t kl_text_rule_plain_room(const kl_text_rule *rule, kl_place place);

/* The same place, or one that is met more often and is no different for the next `reach` bytes. */
kl_place kl_text_rule_usual_place(const kl_text_rule *rule, kl_place place, size_t reach);

#endif
