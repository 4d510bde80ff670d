#include "models/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "models/model.h"

kl_path checkpoint_create(const char *family) {
    tiny_model model = tiny_model_default();
    model.family = family;
    return tiny_model_write(&model);
}

static char *requote(const char *text) {
    char *copy = test_allocate(strlen(text) + 1, 1);
    for (size_t i = 0; text[i]; i++) copy[i] = (char)(text[i] == '\'' ? '"' : text[i]);
    return copy;
}

json_t *parse_json(const char *text) {
    char *json = requote(text);
    json_t *value = json_loads(json, 0, NULL);
    free(json);
    if (!value) fail_msg("not JSON: %s", text);
    return value;
}

void write_file(const kl_path *folder, const char *name, const void *bytes, size_t size) {
    const kl_path path = kl_path_join(folder->text, name);
    FILE *file = fopen(path.text, "wb");
    if (!file) abort();
    assert_int_equal(fwrite(bytes, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
}

void write_json(const kl_path *folder, const char *name, const char *text) {
    char *json = requote(text);
    write_file(folder, name, json, strlen(json));
    free(json);
}

void remove_file(const kl_path *folder, const char *name) {
    const kl_path path = kl_path_join(folder->text, name);
    assert_int_equal(unlink(path.text), 0);
}

void patch_config(const kl_path *folder, const char *patch) {
    const kl_path path = kl_path_join(folder->text, "config.json");
    json_t *config = json_load_file(path.text, 0, NULL), *changes = parse_json(patch), *value;
    const char *key;
    json_object_foreach(changes, key, value) {
        if (json_is_string(value) && strcmp(json_string_value(value), "absent") == 0) {
            json_object_del(config, key);
        } else {
            json_object_set(config, key, value);
        }
    }
    assert_int_equal(json_dump_file(config, path.text, 0), 0);
    json_decref(changes);
    json_decref(config);
}

weights_file weights_load(const kl_path *folder) {
    const kl_path path = kl_path_join(folder->text, "model.safetensors");
    kl_mapping mapping;
    keel_error error;
    assert_ok(kl_mapping_open(path.text, &mapping, &error));
    uint64_t length;
    memcpy(&length, mapping.data, sizeof length);
    const char *header = (const char *)mapping.data + sizeof length;
    weights_file file = {.header = json_loadb(header, length, 0, NULL)};
    kl_buffer_append(&file.data, header + length, mapping.size - sizeof length - length);
    kl_mapping_close(&mapping);
    return file;
}

void weights_copy(weights_file *to, const char *new_name, const weights_file *from,
                  const char *name) {
    json_t *entry = json_deep_copy(json_object_get(from->header, name));
    json_int_t begin, end;
    assert_int_equal(json_unpack(entry, "{s:[II]}", "data_offsets", &begin, &end), 0);
    const json_int_t place = (json_int_t)to->data.length;
    json_object_set_new(entry, "data_offsets", json_pack("[II]", place, place + end - begin));
    json_object_set_new(to->header, new_name, entry);
    assert_true(kl_buffer_append(&to->data, from->data.data + begin, (size_t)(end - begin)));
}

void weights_free(weights_file *file) {
    json_decref(file->header);
    free(file->data.data);
}

void weights_save(weights_file *file, const kl_path *folder, const char *name) {
    const kl_path path = kl_path_join(folder->text, name);
    tiny_model_write_weights(path.text, file->header, file->data.data, file->data.length);
    weights_free(file);
}

void edit_tensors(const kl_path *folder, const char *dropped, const char *added,
                  const char *source) {
    weights_file old = weights_load(folder), edited = {.header = json_object()};
    const char *name;
    json_t *entry;
    json_object_foreach(old.header, name, entry) {
        if (!dropped || strcmp(name, dropped) != 0) weights_copy(&edited, name, &old, name);
    }
    if (added) weights_copy(&edited, added, &old, source);
    weights_free(&old);
    weights_save(&edited, folder, "model.safetensors");
}

keel_model *open_model(const kl_path *folder) {
    keel_model *model;
    keel_error error;
    assert_ok(keel_model_open(folder->text, &model, &error));
    return model;
}

void expect_text(const char *text, const char *part) {
    if (!strstr(text, part)) fail_msg("\"%s\" lacks \"%s\"", text, part);
}

void expect_refusal(const char *path, keel_status status, const char *file, const char *cause) {
    keel_model *model;
    keel_error error;
    const keel_status actual = keel_model_open(path, &model, &error);
    if (actual == KEEL_OK) fail_msg("the model opened; expected \"%s\"", cause);
    expect_text(error.message, cause);
    expect_text(error.message, file);
    assert_int_equal(actual, status);
    assert_int_equal(error.status, status);
    assert_null(model);
    assert_int_equal(keel_model_open(path, &model, NULL), status);
}

void expect_warning(const keel_model *model, const char *part) {
    const keel_model_info *info = keel_model_get_info(model);
    assert_int_equal(info->warning_count, 1);
    expect_text(info->warnings[0], part);
}

void expect_same_plans(const keel_model *actual, const keel_model *expected) {
    const kl_plan *a = kl_model_plan(actual), *b = kl_model_plan(expected);
    assert_int_equal(a->op_count, b->op_count);
    for (int32_t i = 0; i < a->op_count; i++) {
        const kl_op *left = &a->ops[i], *right = &b->ops[i];
        assert_string_equal(left->name, right->name);
        const kl_tensor *weight = right->weight;
        if (!weight) continue;
        assert_memory_equal(left->weight->data, weight->data,
                            (size_t)weight->rows * kl_tensor_row_bytes(weight));
        if (right->gain) assert_same_floats(left->gain, right->gain, (size_t)weight->columns);
    }
}
