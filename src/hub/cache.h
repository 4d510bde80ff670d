/* One repository's part of the Hugging Face cache:
 *
 *   models--ORG--NAME/blobs/ETAG              a file's content, named by its hash
 *   models--ORG--NAME/snapshots/COMMIT/FILE   a relative link to a blob
 *   models--ORG--NAME/refs/REVISION           the commit of a branch or tag
 *   models--ORG--NAME/.no_exist/COMMIT/FILE   says that the commit has no such file
 *   models--ORG--NAME/trees/COMMIT.json       huggingface_hub's list of the commit's files
 *   .locks/models--ORG--NAME/ETAG.lock        held with flock while a blob is written
 *
 * Every name given to these functions has passed a check of names.h. */
#ifndef KEEL_HUB_CACHE_H
#define KEEL_HUB_CACHE_H

#include "hub/names.h"
#include "hub/settings.h"

#include <limits.h>

typedef struct hub_cache {
    char root[HUB_SETTING_SIZE];
    char repository[2 * HUB_PART_MAX + sizeof "models----"];
} hub_cache;

/* Always large enough, since every part of a path has a bounded length. */
typedef struct hub_path {
    char text[PATH_MAX];
} hub_path;

/* Touches no file. */
keel_status hub_cache_locate(const hub_name *name, hub_cache *cache, keel_error *error);

hub_path hub_snapshot_path(const hub_cache *cache, const hub_commit *commit);
hub_path hub_file_path(const hub_cache *cache, const hub_commit *commit, const char *file);
hub_path hub_blob_path(const hub_cache *cache, const char *etag);
hub_path hub_partial_blob_path(const hub_cache *cache, const char *etag);
hub_path hub_tree_path(const hub_cache *cache, const hub_commit *commit);

/* The size of the regular file that `path` leads to, or -1. */
int64_t hub_file_size(const char *path);

/* False if the cache does not know which commit `revision` is. */
bool hub_cache_read_ref(const hub_cache *cache, const char *revision, hub_commit *commit);
bool hub_cache_is_marked_absent(const hub_cache *cache, const hub_commit *commit, const char *file);

/* Each of these takes effect whole or not at all, and writes nothing if it already holds. */
keel_status hub_cache_write_ref(const hub_cache *cache, const char *revision,
                                const hub_commit *commit, keel_error *error);
keel_status hub_cache_mark_absent(const hub_cache *cache, const hub_commit *commit,
                                  const char *file, keel_error *error);
keel_status hub_cache_link(const hub_cache *cache, const hub_commit *commit, const char *file,
                           const char *etag, keel_error *error);

/* Waits for the right to write the blob of `file`, and makes its folder. Closing `*lock` gives the
 * right up. */
keel_status hub_cache_lock_blob(const hub_cache *cache, const char *file, const char *etag,
                                int *lock, keel_error *error);

#endif
