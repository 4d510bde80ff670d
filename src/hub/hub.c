#include "hub/hub.h"

#include "hub/failure.h"
#include "hub/snapshot.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

typedef enum hub_goal { GET_TOKENIZER, GET_MODEL, GET_LATEST_MODEL } hub_goal;

/* The ref moves last, so an update that fails leaves the earlier snapshot in use. */
static keel_status fetch(hub_client *client, const hub_name *name, const char *revision,
                         hub_snapshot *snapshot, keel_error *error) {
    json_t *files;
    HUB_TRY(hub_api_list(client, revision, &snapshot->commit, &files, error));
    keel_status status;
    if (hub_is_hash(revision, HUB_SHA1_DIGITS) && strcmp(revision, snapshot->commit.id) != 0) {
        status = HUB_FAIL(error, "asked for commit %s, the server offered %s", revision,
                          snapshot->commit.id);
    } else {
        fprintf(stderr, "%s %s/%s at commit %.12s\n",
                hub_snapshot_check(snapshot, NULL) == KEEL_OK ? "Already have" : "Downloading",
                name->owner, name->model, snapshot->commit.id);
        status = hub_snapshot_fetch(snapshot, client, files, error);
    }
    json_decref(files);
    HUB_TRY(status);
    return hub_cache_write_ref(snapshot->cache, revision, &snapshot->commit, error);
}

static keel_status fail_offline(const hub_snapshot *snapshot, bool is_known, keel_error *error) {
    if (!is_known) {
        return HUB_FAIL(error, "no such folder, not in the cache at %s, and %s forbids downloading",
                        snapshot->cache->root, hub_offline_variable());
    }
    return HUB_FAIL(error, "%s in %s, and %s forbids downloading", error->message,
                    hub_snapshot_path(snapshot->cache, &snapshot->commit).text,
                    hub_offline_variable());
}

static keel_status find_snapshot(const hub_name *name, hub_goal goal, hub_snapshot *snapshot,
                                 keel_error *error) {
    const bool is_known = hub_cache_read_ref(snapshot->cache, name->revision, &snapshot->commit);
    const bool is_complete = is_known && hub_snapshot_check(snapshot, error) == KEEL_OK;
    if (is_complete && (goal != GET_LATEST_MODEL || hub_offline_variable())) return KEEL_OK;
    if (hub_offline_variable()) return fail_offline(snapshot, is_known, error);

    const hub_commit cached = snapshot->commit;
    const bool keep_commit = is_known && goal != GET_LATEST_MODEL;
    if (keep_commit && access(hub_snapshot_path(snapshot->cache, &cached).text, F_OK) == 0) {
        fprintf(stderr, "The cached copy is incomplete: %s\n", error->message);
    }
    hub_client *client;
    HUB_TRY(hub_client_create(name, &client, error));
    keel_status status =
        fetch(client, name, keep_commit ? cached.id : name->revision, snapshot, error);
    const bool is_unreachable = status != KEEL_OK && hub_client_is_unreachable(client);
    hub_client_destroy(client);
    if (is_unreachable && is_complete && strcmp(cached.id, snapshot->commit.id) == 0) {
        fprintf(stderr, "Using the cached copy, which may not be the latest: %s\n", error->message);
        return KEEL_OK;
    }
    if (status == KEEL_OK || *snapshot->commit.id) return status;
    /* Nothing knows this name, so it may be a mistyped path. */
    return HUB_FAIL_AS(error, status, "no such folder or cached model, and %s", error->message);
}

static keel_status copy_path(const char *text, char **path, keel_error *error) {
    *path = strdup(text);
    return *path ? KEEL_OK : HUB_FAIL_MEMORY(error);
}

/* A few repositories are named like GGUF files too, so the folder decides. */
static bool is_missing_gguf(const hub_name *name) {
    const char *extension = strrchr(name->model, '.');
    return extension && strcasecmp(extension, ".gguf") == 0 && access(name->owner, F_OK) == 0;
}

static keel_status resolve(const char *model, hub_goal goal, char **path, keel_error *error) {
    *path = NULL;
    struct stat existing;
    if (stat(model, &existing) == 0) return copy_path(model, path, error);
    if (errno != ENOENT && errno != ENOTDIR) {
        return HUB_FAIL(error, "%.700s: %s", model, strerror(errno));
    }
    hub_name name;
    hub_cache cache;
    HUB_TRY(hub_parse_name(model, &name, error));
    if (is_missing_gguf(&name)) return HUB_FAIL(error, "%.700s: no such file", model);
    HUB_TRY(hub_cache_locate(&name, &cache, error));
    hub_snapshot snapshot = {
        .cache = &cache, .quantization = name.quantization, .with_weights = goal != GET_TOKENIZER};
    keel_error cause;
    hub_path found;
    keel_status status = find_snapshot(&name, goal, &snapshot, &cause);
    if (status == KEEL_OK) status = hub_snapshot_locate(&snapshot, &found, &cause);
    if (status != KEEL_OK) return HUB_FAIL_AS(error, status, "%s: %s", model, cause.message);
    return copy_path(found.text, path, error);
}

keel_status hub_resolve(const char *model, char **path, keel_error *error) {
    return resolve(model, GET_MODEL, path, error);
}

keel_status hub_resolve_tokenizer(const char *model, char **path, keel_error *error) {
    return resolve(model, GET_TOKENIZER, path, error);
}

keel_status hub_pull(const char *model, char **path, keel_error *error) {
    return resolve(model, GET_LATEST_MODEL, path, error);
}
