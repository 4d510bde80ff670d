/* Finding the safetensors files of a model's folder. */
#include <string.h>

#include "formats/safetensors.h"

#define SINGLE_FILE "model.safetensors"
#define INDEX_FILE "model.safetensors.index.json"

enum { MAX_SHARDS = 4096 };

static bool is_mapped(const kl_weights *weights, const kl_path *path) {
    for (const kl_weights_file *file = weights->files; file; file = file->next) {
        if (strcmp(file->path.text, path->text) == 0) return true;
    }
    return false;
}

/* Saving a model whole over its shards can leave their index behind. */
static keel_status refuse_missing_shard(const char *folder, const char *index, const char *shard,
                                        keel_error *error) {
    const kl_path single = kl_path_join(folder, SINGLE_FILE);
    return KL_FAIL(error, KEEL_BAD_FILE, "%s: the shard %s is missing; download it again%s", index,
                   shard,
                   kl_path_exists(single.text) ? ", or delete this index to use " SINGLE_FILE : "");
}

static keel_status read_shards(kl_weights *weights, const char *folder, json_t *weight_map,
                               keel_error *error) {
    const char *index = weights->listing.text, *name;
    json_t *value;
    size_t shard_count = 0;
    if (!json_object_size(weight_map)) {
        return KL_FAIL(error, KEEL_BAD_FILE, "%s: weight_map is missing or empty", index);
    }
    json_object_foreach(weight_map, name, value) {
        const char *shard = json_string_value(value);
        if (!shard || !*shard || strchr(shard, '/')) {
            return KL_FAIL(error, KEEL_BAD_FILE,
                           "%s: the shard of tensor %s must be a file name in the same folder",
                           index, name);
        }
        const kl_path path = kl_path_join(folder, shard);
        if (is_mapped(weights, &path)) continue;
        if (++shard_count > MAX_SHARDS) {
            return KL_FAIL(error, KEEL_UNSUPPORTED, "%s: more than %d shards", index, MAX_SHARDS);
        }
        if (!kl_path_exists(path.text)) return refuse_missing_shard(folder, index, shard, error);
        KL_TRY(kl_safetensors_read_file(weights, path.text, error));
    }
    return kl_weights_sort(weights, error);
}

static keel_status check_index(const kl_weights *weights, const char *folder, json_t *weight_map,
                               keel_error *error) {
    const char *name;
    json_t *shard;
    json_object_foreach(weight_map, name, shard) {
        const kl_path path = kl_path_join(folder, json_string_value(shard));
        const kl_stored_tensor *stored = kl_weights_find(weights, name);
        if (stored && strcmp(stored->file->path.text, path.text) == 0) continue;
        return KL_FAIL(error, KEEL_BAD_FILE, "%s: tensor %s is missing, though %s puts it here",
                       path.text, name, INDEX_FILE);
    }
    return KEEL_OK;
}

static keel_status read_index(kl_weights *weights, const char *folder, keel_error *error) {
    json_t *index;
    KL_TRY(kl_load_json_object(weights->listing.text, JSON_DECODE_INT_AS_REAL, &index, error));
    json_t *weight_map = json_object_get(index, "weight_map");
    keel_status status = read_shards(weights, folder, weight_map, error);
    if (status == KEEL_OK) status = check_index(weights, folder, weight_map, error);
    json_decref(index);
    return status;
}

bool kl_safetensors_exist(const char *folder) {
    const kl_path index = kl_path_join(folder, INDEX_FILE);
    const kl_path single = kl_path_join(folder, SINGLE_FILE);
    return kl_path_exists(index.text) || kl_path_exists(single.text);
}

keel_status kl_safetensors_read_folder(kl_weights *weights, const char *folder,
                                       kl_warnings *warnings, keel_error *error) {
    const kl_path index = kl_path_join(folder, INDEX_FILE);
    const kl_path single = kl_path_join(folder, SINGLE_FILE);
    if (kl_path_exists(index.text)) {
        weights->listing = index;
        KL_TRY(read_index(weights, folder, error));
        if (kl_path_exists(single.text) && !is_mapped(weights, &single)) {
            kl_warn(warnings, "%s: not read, because " INDEX_FILE " does not list it", single.text);
        }
        return KEEL_OK;
    }
    if (!kl_path_exists(single.text)) {
        return KL_FAIL(
            error, KEEL_BAD_FILE,
            "%s: the weights are missing: there is no " SINGLE_FILE " and no " INDEX_FILE, folder);
    }
    weights->listing = single;
    KL_TRY(kl_safetensors_read_file(weights, single.text, error));
    return kl_weights_sort(weights, error);
}
