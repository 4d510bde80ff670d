/* The inside of a keel_grammar. */
#ifndef KEEL_TEXT_GRAMMAR_COMPILED_H
#define KEEL_TEXT_GRAMMAR_COMPILED_H

#include <stdatomic.h>

#include "text/grammar/node.h"
#include "text/grammar/token_index.h"

struct keel_grammar {
    atomic_int owners;
    const keel_tokenizer *tokenizer;
    const kl_token_index *index;
    const kl_node *root;
    const kl_named_schema *last_named;
    kl_block *blocks;
};

/* Adds an owner, who calls keel_grammar_release. */
keel_grammar *kl_grammar_retain(const keel_grammar *grammar);

#endif
