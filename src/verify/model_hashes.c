#include "verify/model_hashes.h"

#include <dirent.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "hub/gguf.h"
#include "hub/snapshot.h"
#include "verify/failure.h"

#define SINGLE_FILE "model.safetensors"
#define INDEX_FILE "model.safetensors.index.json"
#define FIVE_DIGITS "[0-9][0-9][0-9][0-9][0-9]"

static const struct {
    const char *role, *name;
} SMALL_FILES[] = {
    {"config", "config.json"},
    {"config", "generation_config.json"},
    {"tokenizer", "tokenizer.json"},
    {"tokenizer", "tokenizer_config.json"},
    {"tokenizer", "special_tokens_map.json"},
    {"tokenizer", "chat_template.jinja"},
    {"tokenizer", "chat_template.json"},
    {"tokenizer", "additional_chat_templates/tool_use.jinja"},
};

typedef struct file_path {
    char text[2 * PATH_MAX];
} file_path;

static file_path join(const char *folder, const char *name) {
    file_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
    return path;
}

static bool exists(file_path path) {
    return access(path.text, F_OK) == 0;
}

static keel_status list_shards(json_t *files, const char *folder, json_t *weight_map,
                               keel_error *error) {
    json_t *seen = json_object(), *shard;
    const char *tensor;
    keel_status status = KEEL_OK;
    json_object_foreach(weight_map, tensor, shard) {
        const char *name = json_string_value(shard);
        if (status != KEEL_OK || !name || json_object_get(seen, name)) continue;
        status = json_object_set(seen, name, shard) == 0
                     ? sha256_list_file(files, "weights", join(folder, name).text, error)
                     : VERIFY_FAIL_MEMORY(error);
    }
    json_decref(seen);
    return status;
}

static keel_status list_safetensors(json_t *files, const char *folder, keel_error *error) {
    const file_path index_path = join(folder, INDEX_FILE);
    if (!exists(index_path)) {
        return sha256_list_file(files, "weights", join(folder, SINGLE_FILE).text, error);
    }
    json_t *index = hub_load_weight_index(index_path.text, &(json_error_t){0});
    json_t *weight_map = json_object_get(index, "weight_map");
    const keel_status status = json_object_size(weight_map)
                                   ? list_shards(files, folder, weight_map, error)
                                   : VERIFY_FAIL(error, "%s lists no weights", index_path.text);
    json_decref(index);
    return status;
}

static keel_status hash_folder(const char *folder, model_hashes *hashes, keel_error *error) {
    VERIFY_TRY(list_safetensors(hashes->files, folder, error));
    for (size_t i = 0; i < sizeof SMALL_FILES / sizeof *SMALL_FILES; i++) {
        const file_path path = join(folder, SMALL_FILES[i].name);
        if (!exists(path)) continue;
        VERIFY_TRY(sha256_list_file(hashes->files, SMALL_FILES[i].role, path.text, error));
    }
    VERIFY_TRY(sha256_of_role(hashes->files, "weights", &hashes->weights, error));
    VERIFY_TRY(sha256_of_role(hashes->files, "config", &hashes->config, error));
    return sha256_of_role(hashes->files, "tokenizer", &hashes->tokenizer, error);
}

/* Any part of a split model stands for them all. */
static keel_status list_gguf_parts(json_t *files, const char *path, keel_error *error) {
    if (fnmatch("*-" FIVE_DIGITS "-of-" FIVE_DIGITS ".gguf", path, 0) != 0) {
        return sha256_list_file(files, "weights", path, error);
    }
    const int stem = (int)(strlen(path) - strlen("-00001-of-00002.gguf"));
    const long parts = strtol(strrchr(path, '-') + 1, NULL, 10);
    for (long part = 1; part <= parts; part++) {
        file_path next;
        snprintf(next.text, sizeof next.text, "%.*s-%05ld-of-%05ld.gguf", stem, path, part, parts);
        VERIFY_TRY(sha256_list_file(files, "weights", next.text, error));
    }
    return KEEL_OK;
}

static keel_status hash_gguf(const char *path, model_hashes *hashes, keel_error *error) {
    snprintf(hashes->gguf, sizeof hashes->gguf, "%.*s", PATH_MAX - 1, path);
    VERIFY_TRY(list_gguf_parts(hashes->files, path, error));
    VERIFY_TRY(sha256_of_role(hashes->files, "weights", &hashes->weights, error));
    hashes->config = hashes->tokenizer = hashes->weights;
    return KEEL_OK;
}

/* The GGUF file that a path stands for; empty for a folder of safetensors. */
static file_path find_gguf(const char *path) {
    file_path found = {""};
    if (exists(join(path, INDEX_FILE)) || exists(join(path, SINGLE_FILE))) return found;
    DIR *folder = opendir(path);
    if (!folder) {
        snprintf(found.text, sizeof found.text, "%s", path);
        return found;
    }
    for (const struct dirent *entry; !found.text[0] && (entry = readdir(folder));) {
        if (hub_gguf_names_a_model(entry->d_name)) found = join(path, entry->d_name);
    }
    closedir(folder);
    return found;
}

keel_status model_hashes_read(const char *path, model_hashes *hashes, keel_error *error) {
    *hashes = (model_hashes){.files = json_array()};
    const file_path gguf = find_gguf(path);
    return gguf.text[0] ? hash_gguf(gguf.text, hashes, error) : hash_folder(path, hashes, error);
}

void model_hashes_free(model_hashes *hashes) {
    json_decref(hashes->files);
    *hashes = (model_hashes){0};
}

static const char *text_or_null(const sha256 *hash) {
    return hash->text[0] ? hash->text : NULL;
}

json_t *model_hashes_json(const model_hashes *hashes) {
    return json_pack("{ss? ss? ss?}", "weights", text_or_null(&hashes->weights), "config",
                     text_or_null(&hashes->config), "tokenizer", text_or_null(&hashes->tokenizer));
}
