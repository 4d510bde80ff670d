#include "support/tiny_model.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/buffer.h"
#include "ops/scalar.h"
#include "support/testing.h"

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
                        .seed = 1};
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
    add_vector(out, module, "weight", length, 1);
}

/* The scale gives outputs of about the size of the inputs. Row `nan_row` is NaN, unless it is 0. */
static void add_matrix(writer *out, const char *module, int32_t rows, int32_t columns,
                       int32_t nan_row) {
    const size_t begin = out->data.length;
    const float scale = 1.5F / sqrtf((float)columns);
    for (int32_t row = 0; row < rows; row++) {
        for (int32_t column = 0; column < columns; column++) {
            const float value = scale * test_random_uniform(&out->random);
            append_value(out, nan_row > 0 && row == nan_row ? NAN : value);
        }
    }
    add_entry(out, module, "weight", json_pack("[ii]", rows, columns), begin);
}

static void add_linear(writer *out, const char *module, int32_t rows, int32_t columns, bool bias) {
    add_matrix(out, module, rows, columns, 0);
    if (bias) add_vector(out, module, "bias", rows, 0);
}

static void add_layer(writer *out) {
    const tiny_model *model = out->model;
    const int32_t queries = model->heads * model->head_size;
    const int32_t keys = model->kv_heads * model->head_size;
    const bool bias = strcmp(model->family, "qwen2") == 0;
    add_norm(out, "input_layernorm", model->hidden);
    add_linear(out, "self_attn.q_proj", queries, model->hidden, bias);
    add_linear(out, "self_attn.k_proj", keys, model->hidden, bias);
    add_linear(out, "self_attn.v_proj", keys, model->hidden, bias);
    add_linear(out, "self_attn.o_proj", model->hidden, queries, false);
    if (strcmp(model->family, "qwen3") == 0) {
        add_norm(out, "self_attn.q_norm", model->head_size);
        add_norm(out, "self_attn.k_norm", model->head_size);
    }
    add_norm(out, "post_attention_layernorm", model->hidden);
    add_linear(out, "mlp.gate_proj", model->feed_forward, model->hidden, false);
    add_linear(out, "mlp.up_proj", model->feed_forward, model->hidden, false);
    add_linear(out, "mlp.down_proj", model->hidden, model->feed_forward, false);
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
        add_layer(&out);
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

static void write_config(const tiny_model *model, const char *folder) {
    json_t *config =
        json_pack("{s:s, s:i, s:i, s:i, s:i, s:i, s:i, s:i, s:i, s:b, s:n, s:n}", "model_type",
                  model->family, "num_hidden_layers", model->layers, "hidden_size", model->hidden,
                  "intermediate_size", model->feed_forward, "num_attention_heads", model->heads,
                  "num_key_value_heads", model->kv_heads, "head_dim", model->head_size,
                  "vocab_size", model->vocabulary, "max_position_embeddings", model->context,
                  "tie_word_embeddings", model->tied, "sliding_window", "eos_token_id");
    const kl_path path = kl_path_join(folder, "config.json");
    assert_int_equal(json_dump_file(config, path.text, JSON_INDENT(2)), 0);
    json_decref(config);
}

kl_path tiny_model_write(const tiny_model *model) {
    const char *temporary = getenv("TMPDIR");
    kl_path folder = kl_path_join(temporary ? temporary : "/tmp", "keel-model-XXXXXX");
    assert_non_null(mkdtemp(folder.text));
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
