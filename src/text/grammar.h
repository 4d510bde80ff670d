/* What the rest of the library needs from a grammar, beyond keel.h. */
#ifndef KEEL_TEXT_GRAMMAR_H
#define KEEL_TEXT_GRAMMAR_H

#include "keel.h"

/* The tokenizer that the grammar was compiled for. */
const keel_tokenizer *kl_grammar_tokenizer(const keel_grammar *grammar);

#endif
