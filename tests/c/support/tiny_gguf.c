#include "support/tiny_gguf.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "base/sizes.h"
#include "ops/scalar.h"
#include "support/testing.h"

enum { VERSION = 3, ALIGNMENT = 32, UINT32 = 4, FLOAT32 = 6, BOOL = 7, STRING = 8 };

/* ---- Weights ---- */

/* Where a block keeps its scale_unit, found by trying each place. */
static size_t find_units(kl_dtype dtype) {
    for (size_t offset = 0;; offset += sizeof(uint16_t)) {
        unsigned char stored[2 * KL_MAX_BLOCK] = {0};
        kl_block block;
        stored[offset] = 1;
        kl_unpack_block(&block, dtype, stored);
        if (block.scale_unit) return offset;
    }
}

static void fill_with_blocks(unsigned char *data, kl_dtype dtype, size_t count, float spread,
                             uint64_t *random) {
    const kl_quantization *form = kl_dtype_quantization(dtype);
    const float levels = (float)(1 << (form->has_table ? 8 : form->code_bits));
    const float scales = (float)(1 << form->scale_bits) / (form->scale_zero ? 4.0F : 1.0F);
    const size_t size = kl_dtype_size(dtype), units_at = find_units(dtype);
    kl_block zeros; /* shows whether the type stores min_unit negated */
    kl_unpack_block(&zeros, dtype, (unsigned char[2 * KL_MAX_BLOCK]){0});
    for (const unsigned char *end = data + kl_dtype_bytes(dtype, count); data < end; data += size) {
        for (size_t i = 0; i < size; i++) data[i] = (unsigned char)test_random(random);
        const float unit = spread * (3.5F + test_random_uniform(random)) / (levels * scales);
        const uint16_t units[] = {kl_to_f16_saturating(unit),
                                  kl_to_f16_saturating(unit * (levels - 1) / 2) ^ zeros.min_unit};
        memcpy(data + units_at, units, form->has_min ? sizeof units : sizeof *units);
    }
}

void tiny_random_weights(void *data, kl_dtype dtype, size_t count, float spread, uint64_t *random) {
    if (kl_dtype_is_quantized(dtype)) {
        fill_with_blocks(data, dtype, count, spread, random);
        return;
    }
    const size_t size = kl_dtype_size(dtype);
    for (size_t i = 0; i < count; i++) {
        const float value = spread * test_random_uniform(random);
        const uint16_t half = dtype == KL_BF16 ? kl_to_bf16(value) : kl_to_f16_saturating(value);
        memcpy((char *)data + i * size, dtype == KL_F32 ? (const void *)&value : &half, size);
    }
}

/* ---- The file ---- */

typedef struct writer {
    const tiny_model *model;
    const char *architecture;
    uint64_t random, key_count, tensor_count;
    kl_buffer keys, tensors, data;
    char scope[24];
    kl_dtype next_type;
} writer;

static void put(kl_buffer *out, uint64_t value, size_t size) {
    kl_buffer_append(out, &value, size);
}

static void put_string(kl_buffer *out, const char *prefix, const char *text) {
    put(out, strlen(prefix) + strlen(text), sizeof(uint64_t));
    kl_buffer_append(out, prefix, strlen(prefix));
    kl_buffer_append(out, text, strlen(text));
}

static void align(kl_buffer *out) {
    while (out->length % ALIGNMENT) put(out, 0, 1);
}

/* A key that starts with a dot belongs to the architecture. Its value must follow. */
static kl_buffer *add_key(writer *out, const char *key, uint32_t type) {
    out->key_count++;
    put_string(&out->keys, *key == '.' ? out->architecture : "", key);
    put(&out->keys, type, sizeof type);
    return &out->keys;
}

static void add_size(writer *out, const char *key, int32_t size) {
    put(add_key(out, key, UINT32), (uint64_t)size, sizeof size);
}

/* `sides` starts with the innermost. Gives the tensor's bytes to fill. */
static void *add_tensor(writer *out, const char *name, kl_dtype dtype, const int32_t *sides,
                        uint32_t rank) {
    out->tensor_count++;
    put_string(&out->tensors, out->scope, name);
    put(&out->tensors, rank, sizeof rank);
    size_t count = 1;
    for (uint32_t i = 0; i < rank; i++) {
        put(&out->tensors, (uint64_t)sides[i], sizeof(uint64_t));
        count *= (size_t)sides[i];
    }
    align(&out->data);
    put(&out->tensors, kl_dtype_gguf_number(dtype), sizeof(uint32_t));
    put(&out->tensors, out->data.length, sizeof(uint64_t));
    const size_t bytes = kl_dtype_bytes(dtype, count);
    if (!kl_buffer_reserve(&out->data, bytes)) abort();
    out->data.length += bytes;
    return out->data.data + out->data.length - bytes;
}

/* The values lie within about half of `size` from `mean`. */
static void add_vector(writer *out, const char *name, int32_t length, float mean, float size) {
    float *values = add_tensor(out, name, KL_F32, &length, 1);
    for (int32_t i = 0; i < length; i++)
        values[i] = mean + 0.3F * size * test_random_uniform(&out->random);
}

static void add_norm(writer *out, const char *name, int32_t length) {
    add_vector(out, name, length, 1, 1);
}

/* A matrix, or a stack of `count` of them, whose outputs are about the size of its inputs. */
static void add_typed(writer *out, const char *name, kl_dtype dtype, int32_t count, int32_t rows,
                      int32_t columns) {
    void *data = add_tensor(out, name, dtype, (int32_t[]){columns, rows, count}, count ? 3 : 2);
    tiny_random_weights(data, dtype, (size_t)(KL_MAX(count, 1) * rows * columns),
                        1.5F / sqrtf((float)columns), &out->random);
}

static void add_stack(writer *out, const char *name, int32_t count, int32_t rows, int32_t columns) {
    kl_dtype dtype = out->next_type;
    while (columns % kl_dtype_block(dtype)) dtype = (dtype + 1) % KL_DTYPE_COUNT;
    if (out->model->dtype == TINY_EVERY_TYPE) out->next_type = (dtype + 1) % KL_DTYPE_COUNT;
    add_typed(out, name, dtype, count, rows, columns);
}

static void add_matrix(writer *out, const char *name, int32_t rows, int32_t columns) {
    add_stack(out, name, 0, rows, columns);
}

/* ---- The model ---- */

static bool is_of(const writer *out, const char *part_of_family) {
    return strstr(out->model->family, part_of_family) != NULL;
}

static void add_attention(writer *out, int32_t layer) {
    const tiny_model *model = out->model;
    const int32_t queries = model->heads * model->head_size;
    const int32_t keys = model->kv_heads * model->head_size;
    add_matrix(out, "attn_q.weight", is_of(out, "qwen3_5") ? 2 * queries : queries, model->hidden);
    add_matrix(out, "attn_k.weight", keys, model->hidden);
    if (layer + 1 == model->layers && kl_dtype_is_quantized(model->last_value_dtype)) {
        add_typed(out, "attn_v.weight", model->last_value_dtype, 0, keys, model->hidden);
    } else {
        add_matrix(out, "attn_v.weight", keys, model->hidden);
    }
    add_matrix(out, "attn_output.weight", model->hidden, queries);
    if (is_of(out, "qwen2")) {
        add_vector(out, "attn_q.bias", queries, 0, 1);
        add_vector(out, "attn_k.bias", keys, 0, 1);
        add_vector(out, "attn_v.bias", keys, 0, 1);
    } else if (is_of(out, "qwen3")) {
        add_norm(out, "attn_q_norm.weight", model->head_size);
        add_norm(out, "attn_k_norm.weight", model->head_size);
    }
}

/* The decay is slow, so that a state still tells of tokens some pages back. */
static void add_delta_net(writer *out) {
    const tiny_model *model = out->model;
    const int32_t values = model->value_heads * model->value_size;
    const int32_t channels = 2 * model->key_heads * model->key_size + values;
    add_matrix(out, "attn_qkv.weight", channels, model->hidden);
    add_matrix(out, "attn_gate.weight", values, model->hidden);
    add_matrix(out, "ssm_alpha.weight", model->value_heads, model->hidden);
    add_matrix(out, "ssm_beta.weight", model->value_heads, model->hidden);
    add_typed(out, "ssm_conv1d.weight", KL_F32, 0, channels, model->taps);
    add_vector(out, "ssm_dt.bias", model->value_heads, -1, 1);
    add_vector(out, "ssm_a", model->value_heads, -0.05F, 0.05F);
    add_norm(out, "ssm_norm.weight", model->value_size);
    add_matrix(out, "ssm_out.weight", model->hidden, values);
}

/* `kind` is "" for an MLP, "_shexp" for a shared expert, or "_exps" for `count` experts. */
static void add_network(writer *out, const char *kind, int32_t count, int32_t size) {
    static const char *const PARTS[] = {"gate", "up", "down"};
    const int32_t hidden = out->model->hidden;
    for (size_t i = 0; i < KL_COUNT(PARTS); i++) {
        char name[32];
        snprintf(name, sizeof name, "ffn_%s%s.weight", PARTS[i], kind);
        add_stack(out, name, count, i < 2 ? size : hidden, i < 2 ? hidden : size);
    }
}

static void add_experts(writer *out) {
    const tiny_model *model = out->model;
    add_typed(out, "ffn_gate_inp.weight", KL_F32, 0, model->experts, model->hidden);
    add_network(out, "_exps", model->experts, model->expert_size);
    if (!is_of(out, "qwen3_5")) return;
    add_vector(out, "ffn_gate_inp_shexp.weight", model->hidden, 0, 0.3F);
    add_network(out, "_shexp", 0, model->shared_expert_size);
}

static void add_layer(writer *out, int32_t layer) {
    const tiny_model *model = out->model;
    const bool is_hybrid = is_of(out, "qwen3_5");
    snprintf(out->scope, sizeof out->scope, "blk.%d.", layer);
    add_norm(out, "attn_norm.weight", model->hidden);
    if (is_hybrid && (layer + 1) % model->attention_interval) {
        add_delta_net(out);
    } else {
        add_attention(out, layer);
    }
    add_norm(out, is_hybrid ? "post_attention_norm.weight" : "ffn_norm.weight", model->hidden);
    if (is_of(out, "moe") && (layer + 1) % model->expert_interval == 0) {
        add_experts(out);
    } else {
        add_network(out, "", 0, model->feed_forward);
    }
    out->scope[0] = '\0';
}

static void add_settings(writer *out) {
    const tiny_model *model = out->model;
    const float epsilon = 1e-6F;
    put_string(add_key(out, "general.architecture", STRING), "", out->architecture);
    kl_buffer_append(add_key(out, ".attention.layer_norm_rms_epsilon", FLOAT32), &epsilon,
                     sizeof epsilon);
    add_size(out, ".block_count", model->layers);
    add_size(out, ".context_length", model->context);
    add_size(out, ".embedding_length", model->hidden);
    add_size(out, ".feed_forward_length", model->feed_forward);
    add_size(out, ".attention.head_count", model->heads);
    add_size(out, ".attention.head_count_kv", model->kv_heads);
    add_size(out, ".attention.key_length", model->head_size);
    if (is_of(out, "qwen3_5")) {
        add_size(out, ".rope.dimension_count", model->rotary_width);
        add_size(out, ".ssm.group_count", model->key_heads);
        add_size(out, ".ssm.time_step_rank", model->value_heads);
        add_size(out, ".ssm.state_size", model->key_size);
        add_size(out, ".ssm.inner_size", model->value_heads * model->value_size);
        add_size(out, ".ssm.conv_kernel", model->taps);
    }
    if (is_of(out, "moe")) {
        add_size(out, ".expert_count", model->experts);
        add_size(out, ".expert_used_count", model->used_experts);
        add_size(out, ".expert_feed_forward_length", model->expert_size);
        add_size(out, ".expert_shared_feed_forward_length", model->shared_expert_size);
        put(add_key(out, ".expert_weights_norm", BOOL), !model->unnormalized_routes, 1);
    }
}

static const char *architecture_of(const char *family) {
    static const char *const NAMES[][2] = {{"mistral", "llama"},
                                           {"qwen3_moe", "qwen3moe"},
                                           {"qwen3_5", "qwen35"},
                                           {"qwen3_5_moe", "qwen35moe"}};
    for (size_t i = 0; i < KL_COUNT(NAMES); i++) {
        if (strcmp(family, NAMES[i][0]) == 0) return NAMES[i][1];
    }
    return family;
}

static void save(const writer *out, const char *path) {
    kl_buffer whole = {0};
    kl_buffer_append(&whole, "GGUF", strlen("GGUF"));
    put(&whole, VERSION, sizeof(uint32_t));
    put(&whole, out->tensor_count, sizeof out->tensor_count);
    put(&whole, out->key_count, sizeof out->key_count);
    kl_buffer_append(&whole, out->keys.data, out->keys.length);
    kl_buffer_append(&whole, out->tensors.data, out->tensors.length);
    align(&whole);
    assert_true(kl_buffer_append(&whole, out->data.data, out->data.length));
    FILE *file = fopen(path, "wb");
    if (!file) abort();
    assert_int_equal(fwrite(whole.data, 1, whole.length, file), whole.length);
    assert_int_equal(fclose(file), 0);
    free(whole.data);
}

void tiny_gguf_write(const tiny_model *model, const char *path) {
    assert_int_equal(model->nan_token, 0);
    writer out = {.model = model,
                  .architecture = architecture_of(model->family),
                  .random = model->seed,
                  .next_type =
                      model->dtype < KL_DTYPE_COUNT ? model->dtype : model->seed % KL_DTYPE_COUNT};
    add_settings(&out);
    add_matrix(&out, "token_embd.weight", model->vocabulary, model->hidden);
    for (int32_t layer = 0; layer < model->layers; layer++) add_layer(&out, layer);
    add_norm(&out, "output_norm.weight", model->hidden);
    if (!model->tied) add_matrix(&out, "output.weight", model->vocabulary, model->hidden);
    save(&out, path);
    free(out.keys.data);
    free(out.tensors.data);
    free(out.data.data);
}
