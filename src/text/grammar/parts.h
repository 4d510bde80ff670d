/* The JSON description that puts a grammar together; docs/structured-output.md lists its parts. */
#ifndef KEEL_TEXT_GRAMMAR_PARTS_H
#define KEEL_TEXT_GRAMMAR_PARTS_H

#include "text/grammar/node.h"

const kl_node *kl_compile_parts(kl_compiler *compiler, json_t *description);

/* One of an array of strings. */
const kl_node *kl_compile_choice(kl_compiler *compiler, const json_t *texts);

#endif
