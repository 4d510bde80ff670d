#include "support/tiny_model.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/buffer.h"
#include "ops/scalar.h"
#include "support/testing.h"
#include "support/tiny_gguf.h"

typedef struct writer {
    const tiny_model *model;
    uint64_t random;
    json_t *header;
    kl_buffer data;
    char scope[32];
    kl_dtype dtype; /* of the tensor being written */
} writer;

tiny_model tiny_model_default(void) {
    return (tiny_model){.family = "qwen3",
                        .dtype = KL_BF16,
                        .layers = 2,
                        .hidden = 74,
                        .feed_forward = 139,
                        .heads = 6,
                        .kv_heads = 2,
                        .head_size = 22,
                        .vocabulary = 211,
                        .context = 1024,
                        .seed = 1,
                        .attention_interval = 2,
                        .rotary_width = 10,
                        .key_heads = 2,
                        .value_heads = 6,
                        .key_size = 19,
                        .value_size = 21,
                        .taps = 4,
                        .experts = 7,
                        .used_experts = 3,
                        .expert_size = 37,
                        .shared_expert_size = 41,
                        .expert_interval = 1};
}

static bool is_of(const tiny_model *model, const char *part_of_family) {
    return strstr(model->family, part_of_family) != NULL;
}

tiny_model tiny_model_of(const char *family) {
    tiny_model model = tiny_model_default();
    model.family = family;
    if (is_of(&model, "qwen3_5")) model.layers = 4;
    return model;
}

static void append_value(writer *out, float value) {
    if (out->dtype == KL_F32) {
        kl_buffer_append(&out->data, &value, sizeof value);
        return;
    }
    const bool is_bf16 = out->dtype == KL_BF16;
    const uint16_t half = is_bf16 ? kl_to_bf16(value) : kl_to_f16_saturating(value);
    kl_buffer_append(&out->data, &half, sizeof half);
}

/* Lists the bytes from `begin` on as a tensor. */
static void add_entry(writer *out, const char *module, const char *part, json_t *shape,
                      size_t begin) {
    char name[128];
    snprintf(name, sizeof name, "%s%s.%s", out->scope, module, part);
    json_t *entry =
        json_pack("{s:s, s:o, s:[II]}", "dtype", kl_dtype_name(out->dtype), "shape", shape,
                  "data_offsets", (json_int_t)begin, (json_int_t)out->data.length);
    assert_int_equal(json_object_set_new(out->header, name, entry), 0);
    if (out->model->dtype == TINY_MIXED_TYPES) out->dtype = (out->dtype + 1) % KL_FLOAT_TYPE_COUNT;
}

static void add_vector(writer *out, const char *module, const char *part, int32_t length,
                       float mean) {
    const size_t begin = out->data.length;
    for (int32_t i = 0; i < length; i++) {
        append_value(out, mean + 0.3F * test_random_uniform(&out->random));
    }
    add_entry(out, module, part, json_pack("[i]", length), begin);
}

static void add_norm(writer *out, const char *module, int32_t length) {
    add_vector(out, module, "weight", length, is_of(out->model, "qwen3_5") ? 0 : 1);
}

/* The scale gives outputs of about the size of the inputs. Row `nan_row` is NaN, unless it is 0. */
static size_t append_rows(writer *out, int32_t rows, int32_t columns, int32_t nan_row) {
    const size_t begin = out->data.length;
    const float scale = 1.5F / sqrtf((float)columns);
    for (int32_t row = 0; row < rows; row++) {
        for (int32_t column = 0; column < columns; column++) {
            const float value = scale * test_random_uniform(&out->random);
            append_value(out, nan_row > 0 && row == nan_row ? NAN : value);
        }
    }
    return begin;
}

static void add_matrix(writer *out, const char *module, int32_t rows, int32_t columns,
                       int32_t nan_row) {
    const size_t begin = append_rows(out, rows, columns, nan_row);
    add_entry(out, module, "weight", json_pack("[ii]", rows, columns), begin);
}

static void add_stack(writer *out, const char *module, const char *part, int32_t count,
                      int32_t rows, int32_t columns) {
    const size_t begin = append_rows(out, count * rows, columns, 0);
    add_entry(out, module, part, json_pack("[iii]", count, rows, columns), begin);
}

static void add_linear(writer *out, const char *module, int32_t rows, int32_t columns, bool bias) {
    add_matrix(out, module, rows, columns, 0);
    if (bias) add_vector(out, module, "bias", rows, 0);
}

static void add_attention(writer *out) {
    const tiny_model *model = out->model;
    const int32_t queries = model->heads * model->head_size;
    const int32_t keys = model->kv_heads * model->head_size;
    const bool bias = is_of(model, "qwen2"), gated = is_of(model, "qwen3_5");
    add_linear(out, "self_attn.q_proj", gated ? 2 * queries : queries, model->hidden, bias);
    add_linear(out, "self_attn.k_proj", keys, model->hidden, bias);
    add_linear(out, "self_attn.v_proj", keys, model->hidden, bias);
    add_linear(out, "self_attn.o_proj", model->hidden, queries, false);
    if (is_of(model, "qwen3")) {
        add_norm(out, "self_attn.q_norm", model->head_size);
        add_norm(out, "self_attn.k_norm", model->head_size);
    }
}

/* The decay is slow, so that a state still tells of tokens some pages back. */
static void add_delta_net(writer *out) {
    const tiny_model *model = out->model;
    const int32_t values = model->value_heads * model->value_size;
    const int32_t channels = 2 * model->key_heads * model->key_size + values;
    add_linear(out, "linear_attn.in_proj_qkv", channels, model->hidden, false);
    add_linear(out, "linear_attn.in_proj_z", values, model->hidden, false);
    add_linear(out, "linear_attn.in_proj_a", model->value_heads, model->hidden, false);
    add_linear(out, "linear_attn.in_proj_b", model->value_heads, model->hidden, false);
    add_stack(out, "linear_attn.conv1d", "weight", channels, 1, model->taps);
    add_vector(out, "linear_attn", "dt_bias", model->value_heads, -1);
    add_vector(out, "linear_attn", "A_log", model->value_heads, -3);
    add_vector(out, "linear_attn.norm", "weight", model->value_size, 1);
    add_linear(out, "linear_attn.out_proj", model->hidden, values, false);
}

static void add_mlp(writer *out, const char *module, int32_t size) {
    static const char *const PARTS[] = {"gate_proj", "up_proj", "down_proj"};
    const int32_t hidden = out->model->hidden;
    for (size_t i = 0; i < 3; i++) {
        char name[64];
        snprintf(name, sizeof name, "%s.%s", module, PARTS[i]);
        add_linear(out, name, i < 2 ? size : hidden, i < 2 ? hidden : size, false);
    }
}

static void add_experts(writer *out) {
    const tiny_model *model = out->model;
    const int32_t count = model->experts, size = model->expert_size;
    add_linear(out, "mlp.gate", count, model->hidden, false);
    if (model->fused_experts) {
        add_stack(out, "mlp.experts", "gate_up_proj", count, 2 * size, model->hidden);
        add_stack(out, "mlp.experts", "down_proj", count, model->hidden, size);
    }
    /* Mixed types come round in three tensors, so they are the same for each expert. */
    for (int32_t expert = 0; !model->fused_experts && expert < count; expert++) {
        char module[32];
        snprintf(module, sizeof module, "mlp.experts.%d", expert);
        add_mlp(out, module, size);
    }
    if (!is_of(model, "qwen3_5")) return;
    add_mlp(out, "mlp.shared_expert", model->shared_expert_size);
    add_linear(out, "mlp.shared_expert_gate", 1, model->hidden, false);
}

static void add_layer(writer *out, int32_t layer) {
    const tiny_model *model = out->model;
    add_norm(out, "input_layernorm", model->hidden);
    if (is_of(model, "qwen3_5") && (layer + 1) % model->attention_interval) {
        add_delta_net(out);
    } else {
        add_attention(out);
    }
    add_norm(out, "post_attention_layernorm", model->hidden);
    if (is_of(model, "moe") && (layer + 1) % model->expert_interval == 0) {
        add_experts(out);
    } else {
        add_mlp(out, "mlp", model->feed_forward);
    }
}

void tiny_model_write_weights(const char *path, const json_t *header, const void *data,
                              size_t size) {
    char *text = json_dumps(header, JSON_COMPACT);
    FILE *file = fopen(path, "wb");
    if (!text || !file) abort();
    const uint64_t length = strlen(text);
    fwrite(&length, sizeof length, 1, file);
    fputs(text, file);
    assert_int_equal(fwrite(data, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
    free(text);
}

static void write_weights(const tiny_model *model, const char *folder) {
    writer out = {.model = model,
                  .random = model->seed,
                  .header = json_object(),
                  .dtype = model->dtype % KL_FLOAT_TYPE_COUNT};
    add_matrix(&out, "model.embed_tokens", model->vocabulary, model->hidden, model->nan_token);
    for (int32_t layer = 0; layer < model->layers; layer++) {
        snprintf(out.scope, sizeof out.scope, "model.layers.%d.", layer);
        add_layer(&out, layer);
    }
    out.scope[0] = '\0';
    add_norm(&out, "model.norm", model->hidden);
    if (!model->tied) add_linear(&out, "lm_head", model->vocabulary, model->hidden, false);
    assert_false(out.data.failed);
    const kl_path path = kl_path_join(folder, "model.safetensors");
    tiny_model_write_weights(path.text, out.header, out.data.data, out.data.length);
    json_decref(out.header);
    free(out.data.data);
}

static json_t *hybrid_settings(const tiny_model *model) {
    /* The width is rounded down, so half an element more makes it exact. */
    const double share = fmin((model->rotary_width + 0.5) / model->head_size, 1);
    return json_pack(
        "{s:i, s:f, s:i, s:i, s:i, s:i, s:i}", "full_attention_interval", model->attention_interval,
        "partial_rotary_factor", share, "linear_num_key_heads", model->key_heads,
        "linear_num_value_heads", model->value_heads, "linear_key_head_dim", model->key_size,
        "linear_value_head_dim", model->value_size, "linear_conv_kernel_dim", model->taps);
}

static json_t *expert_settings(const tiny_model *model) {
    return json_pack("{s:i, s:i, s:i, s:i, s:i, s:b}", "num_experts", model->experts,
                     "num_experts_per_tok", model->used_experts, "moe_intermediate_size",
                     model->expert_size, "shared_expert_intermediate_size",
                     model->shared_expert_size, "decoder_sparse_step", model->expert_interval,
                     "norm_topk_prob", !model->unnormalized_routes);
}

static void write_config(const tiny_model *model, const char *folder) {
    json_t *config =
        json_pack("{s:s, s:i, s:i, s:i, s:i, s:i, s:i, s:i, s:i, s:b, s:n, s:n}", "model_type",
                  model->family, "num_hidden_layers", model->layers, "hidden_size", model->hidden,
                  "intermediate_size", model->feed_forward, "num_attention_heads", model->heads,
                  "num_key_value_heads", model->kv_heads, "head_dim", model->head_size,
                  "vocab_size", model->vocabulary, "max_position_embeddings", model->context,
                  "tie_word_embeddings", model->tied, "sliding_window", "eos_token_id");
    if (is_of(model, "qwen3_5")) json_object_update_new(config, hybrid_settings(model));
    if (is_of(model, "moe")) json_object_update_new(config, expert_settings(model));
    const kl_path path = kl_path_join(folder, "config.json");
    assert_int_equal(json_dump_file(config, path.text, JSON_INDENT(2)), 0);
    json_decref(config);
}

kl_path tiny_model_write(const tiny_model *model) {
    const char *temporary = getenv("TMPDIR");
    kl_path folder = kl_path_join(temporary ? temporary : "/tmp", "keel-model-XXXXXX");
    assert_non_null(mkdtemp(folder.text));
    if (kl_dtype_is_quantized(model->dtype) && model->dtype != TINY_MIXED_TYPES) {
        const kl_path file = kl_path_join(folder.text, "model.gguf");
        tiny_gguf_write(model, file.text);
        return folder;
    }
    write_config(model, folder.text);
    write_weights(model, folder.text);
    return folder;
}

void tiny_model_remove(const kl_path *folder) {
    DIR *directory = opendir(folder->text);
    if (!directory) abort();
    for (const struct dirent *entry; (entry = readdir(directory));) {
        if (entry->d_name[0] != '.') unlinkat(dirfd(directory), entry->d_name, 0);
    }
    closedir(directory);
    assert_int_equal(rmdir(folder->text), 0);
}
