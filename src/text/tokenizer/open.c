/* Opening the tokenizer in a model's folder or GGUF file. */
#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"
#include "text/tokenizer.h"
#include "text/tokenizer/gguf_reader.h"

static bool has_file(const char *folder, const char *name) {
    const kl_path path = kl_path_join(folder, name);
    return kl_path_exists(path.text);
}

/* The name of a vocabulary in the folder that transformers can convert, or NULL. */
static const char *other_vocabulary(const char *folder) {
    static const char *const names[] = {"tokenizer.model", "tekken.json", "vocab.json",
                                        "merges.txt"};
    for (size_t i = 0; i < KL_COUNT(names); i++)
        if (has_file(folder, names[i])) return names[i];
    return NULL;
}

bool kl_tokenizer_exists(const char *path) {
    return has_file(path, "tokenizer.json") || has_file(path, "tokenizer_config.json") ||
           other_vocabulary(path);
}

/* Parses the value at the cursor into a member of `object`. */
static void keep_member(kl_json_cursor *cursor, const kl_buffer *key, json_t *object) {
    json_t *value = kl_json_read_value(cursor);
    if (json_object_setn_new(object, key->data, key->length, value) != 0) cursor->failed = true;
}

static void outline_model(kl_json_cursor *cursor, kl_buffer *key, kl_model_json *model) {
    for (size_t i = 0; kl_json_next_member(cursor, i, key); i++) {
        const char first = kl_json_peek(cursor);
        const bool is_container = first == '{' || first == '[';
        if (is_container && strcmp(key->data, "vocab") == 0) {
            model->vocab = kl_json_set_aside(cursor);
        } else if (is_container && strcmp(key->data, "merges") == 0) {
            model->merges = kl_json_set_aside(cursor);
        } else {
            keep_member(cursor, key, model->settings);
        }
    }
}

/* Parses all of the file but the vocabulary and the merges. */
static bool outline(kl_span text, json_t *root, kl_model_json *model) {
    kl_json_cursor cursor = {.at = text.data, .end = text.data + text.length};
    kl_buffer key = {0};
    for (size_t i = 0; kl_json_next_member(&cursor, i, &key); i++) {
        if (strcmp(key.data, "model") == 0 && kl_json_peek(&cursor) == '{') {
            outline_model(&cursor, &key, model);
        } else {
            keep_member(&cursor, &key, root);
        }
    }
    free(key.data);
    kl_json_peek(&cursor);
    return !cursor.failed && cursor.at == cursor.end;
}

/* Says where the file is not JSON. Gives KEEL_OK if it is. */
static keel_status check_syntax(const char *path, keel_error *error) {
    json_t *root;
    KL_TRY(kl_load_json_object(path, 0, &root, error));
    json_decref(root);
    return KEEL_OK;
}

static keel_status read_sections(keel_tokenizer *tokenizer, const char *path, kl_span text,
                                 json_t *root, kl_model_json *model, keel_error *error) {
    if (!root || !model->settings) return KL_FAIL_MEMORY(error);
    KL_TRY(kl_check_json_size(path, text.length, error));
    if (!outline(text, root, model)) {
        KL_TRY(check_syntax(path, error));
        return KL_FAIL_MEMORY(error);
    }
    keel_status status = kl_in_context(kl_read_model(tokenizer, model, error), "model", error);
    if (model->vocab.lacked_memory || model->merges.lacked_memory) return KL_FAIL_MEMORY(error);
    if (model->vocab.failed || model->merges.failed) KL_TRY(check_syntax(path, error));
    if (status == KEEL_OK) status = kl_read_added_tokens(tokenizer, root, error);
    if (status == KEEL_OK) status = kl_read_components(tokenizer, root, error);
    if (status == KEEL_OK) status = kl_read_unknown_token(tokenizer, model, error);
    return kl_in_context(status, path, error);
}

static keel_status read_tokenizer_json(keel_tokenizer *tokenizer, const char *path,
                                       keel_error *error) {
    kl_mapping mapping;
    KL_TRY(kl_mapping_open(path, &mapping, error));
    kl_span text;
    text.data = kl_mapping_text(&mapping, &text.length);
    json_t *root = json_object();
    kl_model_json model = {.settings = json_object()};
    const keel_status status = read_sections(tokenizer, path, text, root, &model, error);
    json_decref(root);
    json_decref(model.settings);
    kl_mapping_close(&mapping);
    return status;
}

static keel_status read_folder(keel_tokenizer *tokenizer, const char *folder, keel_error *error) {
    if (kl_path_exists(folder) && !has_file(folder, ".")) {
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "%s: this is a file; give the folder that holds tokenizer.json", folder);
    }
    const kl_path path = kl_path_join(folder, "tokenizer.json");
    const char *other = kl_path_exists(path.text) ? NULL : other_vocabulary(folder);
    if (other) {
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "%s: missing, and Keel does not read %s. Download tokenizer.json, or make "
                       "it by running this in that folder: python -c \"from transformers import "
                       "AutoTokenizer; AutoTokenizer.from_pretrained('.').backend_tokenizer"
                       ".save('tokenizer.json')\"",
                       path.text, other);
    }
    KL_TRY(read_tokenizer_json(tokenizer, path.text, error));
    return kl_read_config(tokenizer, folder, error);
}

static keel_status read_gguf_file(keel_tokenizer *tokenizer, const char *path, keel_error *error) {
    kl_gguf gguf;
    keel_status status = kl_gguf_open(&gguf, path, error);
    if (status == KEEL_OK)
        status = kl_in_context(kl_read_gguf(tokenizer, &gguf, error), path, error);
    kl_gguf_close(&gguf);
    return status;
}

keel_status kl_tokenizer_locate_gguf(const char *path, kl_path *file, keel_error *error) {
    file->text[0] = '\0';
    return kl_tokenizer_exists(path) ? KEEL_OK : kl_gguf_locate(path, file, error);
}

static keel_status read_path(keel_tokenizer *tokenizer, const char *path, keel_error *error) {
    kl_path gguf;
    KL_TRY(kl_tokenizer_locate_gguf(path, &gguf, error));
    KL_TRY(*gguf.text ? read_gguf_file(tokenizer, gguf.text, error)
                      : read_folder(tokenizer, path, error));
    return kl_tokenizer_finish(tokenizer, error);
}

keel_status keel_tokenizer_open(const char *path, keel_tokenizer **tokenizer, keel_error *error) {
    *tokenizer = kl_tokenizer_create();
    if (!*tokenizer) return KL_FAIL_MEMORY(error);
    const keel_status status = read_path(*tokenizer, path, error);
    if (status != KEEL_OK) {
        keel_tokenizer_close(*tokenizer);
        *tokenizer = NULL;
    }
    return status;
}
