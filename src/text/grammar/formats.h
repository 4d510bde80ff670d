/* The values of JSON Schema's `format`. */
#ifndef KEEL_TEXT_GRAMMAR_FORMATS_H
#define KEEL_TEXT_GRAMMAR_FORMATS_H

#include "text/grammar/dfa.h"

/* The strings of a format. It may leave out rare spellings, but holds nothing invalid. */
const kl_dfa *kl_format_dfa(kl_compiler *compiler, const char *name);

#endif
