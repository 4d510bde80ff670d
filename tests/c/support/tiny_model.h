/* Writes a checkpoint with seeded random weights and no tokenizer, for tests that need no Python.
 */
#ifndef KEEL_TESTS_TINY_MODEL_H
#define KEEL_TESTS_TINY_MODEL_H

#include "base/file.h"
#include "base/tensor.h"

/* As a dtype: no two neighbouring tensors have the same one. */
#define TINY_MIXED_TYPES KL_DTYPE_COUNT

typedef struct tiny_model {
    const char *family; /* "qwen3" (head norms), "qwen2" (biases), "llama" or "mistral" */
    kl_dtype dtype;
    int32_t layers, hidden, feed_forward, heads, kv_heads, head_size, vocabulary, context;
    bool tied;
    uint64_t seed;
    /* If positive, this token's embedding is NaN. Only for an untied model. */
    int32_t nan_token;
} tiny_model;

/* A two-layer BF16 Qwen3 of odd sizes, to use as it is or to change. */
tiny_model tiny_model_default(void);

/* Writes the model to a new temporary folder. It has no EOS token. */
kl_path tiny_model_write(const tiny_model *model);

/* Writes a safetensors file with this header and these bytes, whether or not they agree. */
void tiny_model_write_weights(const char *path, const json_t *header, const void *data,
                              size_t size);

/* Removes a model's folder and the files in it. */
void tiny_model_remove(const kl_path *folder);

#endif
