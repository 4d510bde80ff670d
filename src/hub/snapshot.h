/* Which of a commit's files Keel needs: checking that the cache has them, and fetching them. */
#ifndef KEEL_HUB_SNAPSHOT_H
#define KEEL_HUB_SNAPSHOT_H

#include "hub/api.h"
#include "hub/cache.h"

typedef struct hub_snapshot {
    const hub_cache *cache;
    hub_commit commit;
    const char *quantization; /* as in hub_name */
    bool with_weights;
} hub_snapshot;

/* Succeeds if the snapshot is complete; else the error names a file that it lacks. Only reads. */
keel_status hub_snapshot_check(const hub_snapshot *snapshot, keel_error *error);

/* What to open in a snapshot that has passed that check: its folder, or a GGUF file. */
keel_status hub_snapshot_locate(const hub_snapshot *snapshot, hub_path *path, keel_error *error);

/* Completes the snapshot, given the commit's `files` from hub_api_list. However it is cut short,
 * it leaves nothing that hub_snapshot_check would newly accept. */
keel_status hub_snapshot_fetch(const hub_snapshot *snapshot, hub_client *client, json_t *files,
                               keel_error *error);

/* Parses a model.safetensors.index.json, which the library takes with a byte order mark too. */
json_t *hub_load_weight_index(const char *path, json_error_t *problem);

#endif
