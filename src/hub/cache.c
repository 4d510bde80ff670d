#include "hub/cache.h"

#include "hub/failure.h"

#include <assert.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

/* ---- Paths ---- */

static HUB_PRINTF(1) hub_path format_path(const char *format, ...) {
    hub_path path;
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    assert(length > 0 && length < PATH_MAX);
    return path;
}

keel_status hub_cache_locate(const hub_name *name, hub_cache *cache, keel_error *error) {
    snprintf(cache->repository, sizeof cache->repository, "models--%s--%s", name->owner,
             name->model);
    return hub_cache_folder(cache->root, error);
}

hub_path hub_snapshot_path(const hub_cache *cache, const hub_commit *commit) {
    return format_path("%s/%s/snapshots/%s", cache->root, cache->repository, commit->id);
}

hub_path hub_file_path(const hub_cache *cache, const hub_commit *commit, const char *file) {
    return format_path("%s/%s", hub_snapshot_path(cache, commit).text, file);
}

hub_path hub_blob_path(const hub_cache *cache, const char *etag) {
    return format_path("%s/%s/blobs/%s", cache->root, cache->repository, etag);
}

hub_path hub_partial_blob_path(const hub_cache *cache, const char *etag) {
    return format_path("%s.incomplete", hub_blob_path(cache, etag).text);
}

hub_path hub_tree_path(const hub_cache *cache, const hub_commit *commit) {
    return format_path("%s/%s/trees/%s.json", cache->root, cache->repository, commit->id);
}

static hub_path ref_path(const hub_cache *cache, const char *revision) {
    return format_path("%s/%s/refs/%s", cache->root, cache->repository, revision);
}

static hub_path absence_path(const hub_cache *cache, const hub_commit *commit, const char *file) {
    return format_path("%s/%s/.no_exist/%s/%s", cache->root, cache->repository, commit->id, file);
}

/* Outside refs/ and snapshots/, where other tools would take a leftover for an entry. The name is
 * random because processes in different containers can share both a cache and a process id. */
static hub_path temporary_path(const hub_cache *cache) {
    uint64_t unique;
    if (getentropy(&unique, sizeof unique) != 0) unique = (uint64_t)getpid();
    return format_path("%s/%s/.%016" PRIx64 ".tmp", cache->root, cache->repository, unique);
}

/* ---- Reading ---- */

int64_t hub_file_size(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : -1;
}

bool hub_cache_read_ref(const hub_cache *cache, const char *revision, hub_commit *commit) {
    if (hub_parse_commit(revision, commit)) return true;
    FILE *file = fopen(ref_path(cache, revision).text, "re");
    if (!file) return false;
    char word[64];
    const bool found = fscanf(file, "%63s", word) == 1 && hub_parse_commit(word, commit);
    fclose(file);
    return found;
}

bool hub_cache_is_marked_absent(const hub_cache *cache, const hub_commit *commit,
                                const char *file) {
    return hub_file_size(absence_path(cache, commit, file).text) >= 0;
}

/* ---- Writing ---- */

static keel_status make_parent_folders(hub_path path, keel_error *error) {
    for (char *slash = strchr(path.text + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path.text, 0777) != 0 && errno != EEXIST) {
            return HUB_FAIL(error, "cannot create %s: %s; HF_HUB_CACHE chooses another folder",
                            path.text, strerror(errno));
        }
        *slash = '/';
    }
    return KEEL_OK;
}

static keel_status move_into_place(const char *temporary, const char *path, keel_error *error) {
    if (rename(temporary, path) == 0) return KEEL_OK;
    const keel_status status = HUB_FAIL_ERRNO(error, "write", path);
    unlink(temporary);
    return status;
}

static keel_status write_file(const hub_cache *cache, hub_path path, const char *text,
                              keel_error *error) {
    const hub_path temporary = temporary_path(cache);
    HUB_TRY(make_parent_folders(path, error));
    FILE *file = fopen(temporary.text, "wxe");
    if (!file) return HUB_FAIL_ERRNO(error, "write", path.text);
    const bool written = fputs(text, file) >= 0 && fflush(file) == 0 && fsync(fileno(file)) == 0;
    if (fclose(file) == 0 && written) return move_into_place(temporary.text, path.text, error);
    const keel_status status = HUB_FAIL_ERRNO(error, "write", path.text);
    unlink(temporary.text);
    return status;
}

keel_status hub_cache_write_ref(const hub_cache *cache, const char *revision,
                                const hub_commit *commit, keel_error *error) {
    hub_commit known;
    if (hub_cache_read_ref(cache, revision, &known) && strcmp(known.id, commit->id) == 0) {
        return KEEL_OK;
    }
    return write_file(cache, ref_path(cache, revision), commit->id, error);
}

keel_status hub_cache_mark_absent(const hub_cache *cache, const hub_commit *commit,
                                  const char *file, keel_error *error) {
    if (hub_cache_is_marked_absent(cache, commit, file)) return KEEL_OK;
    return write_file(cache, absence_path(cache, commit, file), "", error);
}

keel_status hub_cache_link(const hub_cache *cache, const hub_commit *commit, const char *file,
                           const char *etag, keel_error *error) {
    hub_path target = format_path("../../blobs/%s", etag);
    for (const char *slash = strchr(file, '/'); slash; slash = strchr(slash + 1, '/')) {
        target = format_path("../%s", target.text);
    }
    const hub_path path = hub_file_path(cache, commit, file), temporary = temporary_path(cache);
    HUB_TRY(make_parent_folders(path, error));
    if (symlink(target.text, temporary.text) != 0) return HUB_FAIL_ERRNO(error, "link", path.text);
    return move_into_place(temporary.text, path.text, error);
}

/* ---- Locks ---- */

static bool wait_for_lock(int lock, const char *file) {
    if (flock(lock, LOCK_EX | LOCK_NB) == 0) return true;
    if (errno != EWOULDBLOCK) return false;
    fprintf(stderr, "Waiting for another process that is downloading %s\n", file);
    return TEMP_FAILURE_RETRY(flock(lock, LOCK_EX)) == 0;
}

keel_status hub_cache_lock_blob(const hub_cache *cache, const char *file, const char *etag,
                                int *lock, keel_error *error) {
    const hub_path path = format_path("%s/.locks/%s/%s.lock", cache->root, cache->repository, etag);
    HUB_TRY(make_parent_folders(hub_blob_path(cache, etag), error));
    HUB_TRY(make_parent_folders(path, error));
    for (;;) {
        *lock = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0664);
        if (*lock < 0) return HUB_FAIL_ERRNO(error, "create", path.text);
        fchmod(*lock, 0664); /* for a cache that a group shares; only the owner can, or need */
        struct stat status;
        if (!wait_for_lock(*lock, file) || fstat(*lock, &status) != 0) {
            const keel_status failure = HUB_FAIL_ERRNO(error, "lock", path.text);
            close(*lock);
            return failure;
        }
        /* Some versions of Python's filelock delete the file as they let go. */
        if (status.st_nlink > 0) return KEEL_OK;
        close(*lock);
    }
}
