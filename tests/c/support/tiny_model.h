/* Writes a checkpoint with seeded random weights and no tokenizer, for tests that need no Python.
 */
#ifndef KEEL_TESTS_TINY_MODEL_H
#define KEEL_TESTS_TINY_MODEL_H

#include "base/file.h"
#include "base/tensor.h"

/* As a dtype: no two neighbouring tensors have the same one. */
#define TINY_MIXED_TYPES KL_DTYPE_COUNT

typedef struct tiny_model {
    /* "qwen3" (head norms), "qwen2" (biases), "llama", "mistral", "qwen3_moe" (experts), "qwen3_5"
     * (gated attention and Gated DeltaNet) or "qwen3_5_moe" (all three, and a shared expert) */
    const char *family;
    kl_dtype dtype;
    /* If quantized, the type of the last layer's value matrix. Only in a GGUF file. */
    kl_dtype last_value_dtype;
    int32_t layers, hidden, feed_forward, heads, kv_heads, head_size, vocabulary, context;
    uint64_t seed;
    /* If positive, this token's embedding is NaN. Only for an untied model. */
    int32_t nan_token;

    /* These count in the families that have them. */
    int32_t attention_interval; /* the last of every so many layers has attention */
    int32_t rotary_width, key_heads, value_heads, key_size, value_size, taps;
    int32_t experts, used_experts, expert_size, shared_expert_size;
    int32_t expert_interval;  /* qwen3_moe: the last of every so many layers has experts */
    bool unnormalized_routes; /* qwen3_moe */
    bool fused_experts;       /* one tensor for all of a layer's gates and ups, one for its downs */

    bool tied; /* in any family: the head is the embedding */
} tiny_model;

/* A two-layer BF16 Qwen3 of odd sizes, to use as it is or to change. */
tiny_model tiny_model_default(void);

/* Likewise for any family. A hybrid has four layers, of which the second and fourth attend. */
tiny_model tiny_model_of(const char *family);

/* Writes the model to a new temporary folder. It has no EOS token. A quantized type, or
 * TINY_EVERY_TYPE, gives a GGUF file: see tiny_gguf.h. */
kl_path tiny_model_write(const tiny_model *model);

/* Writes a safetensors file with this header and these bytes, whether or not they agree. */
void tiny_model_write_weights(const char *path, const json_t *header, const void *data,
                              size_t size);

/* Removes a model's folder and the files in it. */
void tiny_model_remove(const kl_path *folder);

#endif
