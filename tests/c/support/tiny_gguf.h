/* Writes GGUF files, for tests that need no Python. tiny_model_write comes here for a quantized
 * type. */
#ifndef KEEL_TESTS_TINY_GGUF_H
#define KEEL_TESTS_TINY_GGUF_H

#include "support/tiny_model.h"

/* As a dtype: the matrices take all types in turn, float and quantized. */
#define TINY_EVERY_TYPE (KL_DTYPE_COUNT + 1)

/* Writes the model with seeded random weights, and no tokenizer or EOS token. A matrix whose rows
 * are not whole blocks takes the next type that fits, so sizes should be multiples of 32 or 256. */
void tiny_gguf_write(const tiny_model *model, const char *path);

/* Fills `data` with `count` random weights of any type, whose spread is about `spread`. */
void tiny_random_weights(void *data, kl_dtype dtype, size_t count, float spread, uint64_t *random);

#endif
