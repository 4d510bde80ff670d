#include "hub/snapshot.h"

#include "hub/download.h"
#include "hub/failure.h"
#include "hub/gguf.h"

#include <sys/stat.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define CONFIG "config.json"
#define TOKENIZER "tokenizer.json"
#define WEIGHTS "model.safetensors"
#define WEIGHT_INDEX "model.safetensors.index.json"

/* In the order of download. Other tools' snapshots often do not say whether the optional files
 * exist, so a snapshot counts as complete without them; hence the tokenizer, which must be
 * accounted for, comes after them. */
static const char *const small_files[] = {
    CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    TOKENIZER,
};
enum { SMALL_FILE_COUNT = sizeof small_files / sizeof *small_files };

static bool has_file(const hub_snapshot *snapshot, const char *file) {
    return hub_file_size(hub_file_path(snapshot->cache, &snapshot->commit, file).text) >= 0;
}

/* Adds the shards that a weight index names to the keys of `shards`. */
static keel_status collect_shards(json_t *index, json_t *shards, keel_error *error) {
    json_t *map = json_object_get(index, "weight_map");
    if (json_object_size(map) == 0) return HUB_FAIL(error, WEIGHT_INDEX " has no weight_map");
    for (void *entry = json_object_iter(map); entry; entry = json_object_iter_next(map, entry)) {
        const char *shard = json_string_value(json_object_iter_value(entry));
        if (!shard || !hub_is_safe_path(shard)) {
            return HUB_FAIL(error, WEIGHT_INDEX " puts %.200s in no file of the repository",
                            json_object_iter_key(entry));
        }
        if (json_object_set_new(shards, shard, json_null())) return HUB_FAIL_MEMORY(error);
    }
    return KEEL_OK;
}

json_t *hub_load_weight_index(const char *path, json_error_t *problem) {
    *problem = (json_error_t){.text = "it cannot be opened"};
    FILE *file = fopen(path, "re");
    if (!file) return NULL;
    char start[sizeof BYTE_ORDER_MARK];
    if (!fgets(start, sizeof start, file) || strcmp(start, BYTE_ORDER_MARK) != 0) rewind(file);
    json_t *index = json_loadf(file, JSON_DECODE_INT_AS_REAL, problem);
    fclose(file);
    return index;
}

static keel_status read_shard_names(const hub_snapshot *snapshot, json_t *shards,
                                    keel_error *error) {
    const hub_path path = hub_file_path(snapshot->cache, &snapshot->commit, WEIGHT_INDEX);
    json_error_t problem;
    json_t *index = hub_load_weight_index(path.text, &problem);
    if (!index) return HUB_FAIL(error, WEIGHT_INDEX ", line %d: %s", problem.line, problem.text);
    const keel_status status = collect_shards(index, shards, error);
    json_decref(index);
    return status;
}

/* ---- Checking ---- */

static keel_status require_file(const hub_snapshot *snapshot, const char *file, keel_error *error) {
    return has_file(snapshot, file) ? KEEL_OK : HUB_FAIL(error, "%s is missing", file);
}

/* `listed` is huggingface_hub's list of the commit's files, or NULL if the cache has none. */
static bool is_expected(const hub_snapshot *snapshot, const json_t *listed, const char *file) {
    const bool is_config = strcmp(file, CONFIG) == 0, is_tokenizer = strcmp(file, TOKENIZER) == 0;
    if (snapshot->with_weights ? is_config : is_tokenizer) return true;
    struct stat link; /* A link whose blob is gone still shows that the commit has the file. */
    if (lstat(hub_file_path(snapshot->cache, &snapshot->commit, file).text, &link) == 0)
        return true;
    if (listed) return json_object_get(listed, file);
    return is_tokenizer && !hub_cache_is_marked_absent(snapshot->cache, &snapshot->commit, file);
}

static keel_status check_small_files(const hub_snapshot *snapshot, keel_error *error) {
    json_t *tree = json_load_file(hub_tree_path(snapshot->cache, &snapshot->commit).text, 0, NULL);
    const json_t *listed = json_object_get(tree, "files");
    keel_status status = KEEL_OK;
    for (size_t i = 0; status == KEEL_OK && i < SMALL_FILE_COUNT; i++) {
        if (is_expected(snapshot, listed, small_files[i])) {
            status = require_file(snapshot, small_files[i], error);
        }
    }
    json_decref(tree);
    return status;
}

static keel_status check_shards(const hub_snapshot *snapshot, json_t *shards, keel_error *error) {
    HUB_TRY(read_shard_names(snapshot, shards, error));
    for (void *at = json_object_iter(shards); at; at = json_object_iter_next(shards, at)) {
        HUB_TRY(require_file(snapshot, json_object_iter_key(at), error));
    }
    return KEEL_OK;
}

/* The first part has the tokenizer. */
static int needed_parts(const hub_snapshot *snapshot, const hub_gguf *model) {
    return snapshot->with_weights ? model->parts : 1;
}

/* The cache has only some of the commit's files, so it takes a mark to show that the commit has no
 * plain file of a quantization. */
static keel_status find_cached_gguf(const hub_snapshot *snapshot, hub_gguf *model,
                                    keel_error *error) {
    json_t *files = json_object();
    keel_status status =
        hub_list_folder(hub_snapshot_path(snapshot->cache, &snapshot->commit).text, files, error);
    const char *wanted = snapshot->quantization;
    char dynamic[HUB_NAME_MAX + 1];
    if (hub_gguf_is_only_dynamic(files, wanted, dynamic) &&
        hub_cache_is_marked_absent(snapshot->cache, &snapshot->commit, wanted)) {
        wanted = dynamic;
    }
    if (status == KEEL_OK) status = hub_gguf_choose(files, wanted, "the cache", model, error);
    json_decref(files);
    return status;
}

static keel_status check_gguf(const hub_snapshot *snapshot, keel_error *error) {
    hub_gguf model;
    HUB_TRY(find_cached_gguf(snapshot, &model, error));
    for (int part = 1; part <= needed_parts(snapshot, &model); part++) {
        HUB_TRY(require_file(snapshot, hub_gguf_part(model, part).file, error));
    }
    return KEEL_OK;
}

keel_status hub_snapshot_locate(const hub_snapshot *snapshot, hub_path *path, keel_error *error) {
    *path = hub_snapshot_path(snapshot->cache, &snapshot->commit);
    if (!*snapshot->quantization) return KEEL_OK;
    hub_gguf model;
    HUB_TRY(find_cached_gguf(snapshot, &model, error));
    *path = hub_file_path(snapshot->cache, &snapshot->commit, model.file);
    return KEEL_OK;
}

keel_status hub_snapshot_check(const hub_snapshot *snapshot, keel_error *error) {
    if (*snapshot->quantization) return check_gguf(snapshot, error);
    HUB_TRY(check_small_files(snapshot, error));
    if (!snapshot->with_weights || has_file(snapshot, WEIGHTS)) return KEEL_OK;
    if (!has_file(snapshot, WEIGHT_INDEX)) return HUB_FAIL(error, "the weights are missing");
    json_t *shards = json_object();
    const keel_status status = check_shards(snapshot, shards, error);
    json_decref(shards);
    return status;
}

/* ---- Fetching ---- */

static bool has_file_ending(json_t *files, const char *suffix) {
    for (void *at = json_object_iter(files); at; at = json_object_iter_next(files, at)) {
        if (hub_ends_with(json_object_iter_key(at), suffix)) return true;
    }
    return false;
}

static const char *describe_other_weights(json_t *files) {
    if (json_object_get(files, "adapter_config.json")) return "; it holds an adapter, not a model";
    if (has_file_ending(files, ".bin")) return "; its PyTorch .bin files are not supported";
    return "";
}

/* Refuses a repository that Keel cannot use before anything is written. */
static keel_status check_listing(const hub_snapshot *snapshot, json_t *files, keel_error *error) {
    const bool has_weights =
        json_object_get(files, WEIGHTS) || json_object_get(files, WEIGHT_INDEX);
    const char *essential = snapshot->with_weights ? CONFIG : TOKENIZER;
    const bool is_usable =
        json_object_get(files, essential) && (has_weights || !snapshot->with_weights);
    if (is_usable) return KEEL_OK;
    char quantizations[512];
    hub_gguf_list(files, quantizations, sizeof quantizations);
    if (*quantizations) {
        return HUB_FAIL_AS(
            error, KEEL_INVALID_ARGUMENT,
            "the repository holds GGUF files; add a colon and one of these to its name: %s",
            quantizations);
    }
    if (snapshot->with_weights && !has_weights) {
        return HUB_FAIL_AS(error, KEEL_UNSUPPORTED,
                           "the repository has no safetensors weights (" WEIGHTS " or " WEIGHT_INDEX
                           ")%s",
                           describe_other_weights(files));
    }
    return HUB_FAIL_AS(error, KEEL_UNSUPPORTED, "the repository has no %s", essential);
}

static keel_status fetch_shards(const hub_snapshot *snapshot, hub_client *client,
                                const json_t *files, json_t *shards, keel_error *error) {
    HUB_TRY(hub_download(client, snapshot->cache, &snapshot->commit, WEIGHT_INDEX, error));
    HUB_TRY(read_shard_names(snapshot, shards, error));
    for (void *at = json_object_iter(shards); at; at = json_object_iter_next(shards, at)) {
        const char *shard = json_object_iter_key(at);
        if (!json_object_get(files, shard)) {
            return HUB_FAIL(error, WEIGHT_INDEX " names %s, which the repository lacks", shard);
        }
    }
    for (void *at = json_object_iter(shards); at; at = json_object_iter_next(shards, at)) {
        const char *shard = json_object_iter_key(at);
        HUB_TRY(hub_download(client, snapshot->cache, &snapshot->commit, shard, error));
    }
    return KEEL_OK;
}

static keel_status fetch_gguf(const hub_snapshot *snapshot, hub_client *client, json_t *files,
                              keel_error *error) {
    const char *wanted = snapshot->quantization;
    char dynamic[HUB_NAME_MAX + 1];
    const bool is_dynamic = hub_gguf_is_only_dynamic(files, wanted, dynamic);
    hub_gguf model;
    HUB_TRY(hub_gguf_choose(files, is_dynamic ? dynamic : wanted, "the repository", &model, error));
    for (int part = 1; part <= model.parts; part++) {
        const hub_gguf each = hub_gguf_part(model, part);
        if (!json_object_get(files, each.file))
            return HUB_FAIL(error, "the repository lacks %s", each.file);
    }
    for (int part = 1; part <= needed_parts(snapshot, &model); part++) {
        HUB_TRY(hub_download(client, snapshot->cache, &snapshot->commit,
                             hub_gguf_part(model, part).file, error));
    }
    if (!is_dynamic) return KEEL_OK;
    return hub_cache_mark_absent(snapshot->cache, &snapshot->commit, wanted, error);
}

keel_status hub_snapshot_fetch(const hub_snapshot *snapshot, hub_client *client, json_t *files,
                               keel_error *error) {
    const hub_cache *cache = snapshot->cache;
    const hub_commit *commit = &snapshot->commit;
    if (*snapshot->quantization) return fetch_gguf(snapshot, client, files, error);
    HUB_TRY(check_listing(snapshot, files, error));
    for (size_t i = 0; i < SMALL_FILE_COUNT; i++) {
        const char *file = small_files[i];
        HUB_TRY(json_object_get(files, file) ? hub_download(client, cache, commit, file, error)
                                             : hub_cache_mark_absent(cache, commit, file, error));
    }
    if (!snapshot->with_weights) return KEEL_OK;
    if (json_object_get(files, WEIGHTS)) return hub_download(client, cache, commit, WEIGHTS, error);
    HUB_TRY(hub_cache_mark_absent(cache, commit, WEIGHTS, error));
    json_t *shards = json_object();
    const keel_status status = fetch_shards(snapshot, client, files, shards, error);
    json_decref(shards);
    return status;
}
