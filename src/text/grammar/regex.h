/* Regular expressions, in the syntax that JSON Schema and Python share. */
#ifndef KEEL_TEXT_GRAMMAR_REGEX_H
#define KEEL_TEXT_GRAMMAR_REGEX_H

#include "text/grammar/dfa.h"

enum { KL_MAX_PATTERN_STATES = 20000 };

/* The texts that a pattern of valid UTF-8 matches as a whole, and those that hold a match. */
const kl_dfa *kl_regex_whole(kl_compiler *compiler, kl_span pattern);
const kl_dfa *kl_regex_search(kl_compiler *compiler, kl_span pattern);

/* The texts that, with `marker` after them, hold it only at their end, even if they follow its
 * first `begun` bytes. */
const kl_dfa *kl_texts_before(kl_compiler *compiler, kl_span marker, size_t begun);

#endif
