/* Using a tokenizer or a model that a fuzzer's input has loaded. */
#ifndef KEEL_TESTS_EXERCISE_H
#define KEEL_TESTS_EXERCISE_H

#include "support/tiny_model.h"

/* Encodes some text of its own and `more`, which is UTF-8. Decodes and streams the tokens. */
void exercise_tokenizer(const keel_tokenizer *tokenizer, const char *more, size_t length);

/* Renders a chat, if there is a template. */
void exercise_template(const char *path, const keel_tokenizer *tokenizer);

/* If the model opens, the tuned kernels must give the logits of the scalar reference. */
void exercise_model(const char *path);

/* The smallest models of each family in turn, with shapes from the index. */
enum { SEED_MODELS = 28 };
tiny_model seed_model(size_t index);

#endif
