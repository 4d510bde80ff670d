#include "hub/download.h"

#include "hub/api.h"
#include "hub/failure.h"
#include "terminal/size.h"

#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <unistd.h>

/* A blob under its temporary name, with the hash of what it holds so far. */
typedef struct partial_blob {
    hub_sink sink;
    const hub_file *file;
    hub_path path;
    int descriptor;
    EVP_MD_CTX *hash;
    bool has_old_bytes; /* left by an earlier run */
    int64_t received;   /* leaves out what an earlier run downloaded */
} partial_blob;

static keel_status add_to_hash(partial_blob *blob, const void *data, size_t count,
                               keel_error *error) {
    if (EVP_DigestUpdate(blob->hash, data, count)) return KEEL_OK;
    return HUB_FAIL(error, "libcrypto cannot hash %s", blob->file->name);
}

static keel_status start_hash(partial_blob *blob, keel_error *error) {
    const bool is_git_blob = strlen(blob->file->etag) == HUB_SHA1_DIGITS;
    if (!EVP_DigestInit_ex(blob->hash, is_git_blob ? EVP_sha1() : EVP_sha256(), NULL)) {
        return HUB_FAIL(error, "libcrypto cannot hash %s", blob->file->name);
    }
    if (!is_git_blob) return KEEL_OK;
    char header[32];
    snprintf(header, sizeof header, "blob %" PRId64, blob->file->size);
    return add_to_hash(blob, header, strlen(header) + 1, error);
}

static bool hash_matches(partial_blob *blob) {
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length;
    char text[2 * EVP_MAX_MD_SIZE + 1] = "";
    if (!EVP_DigestFinal_ex(blob->hash, digest, &length)) return false;
    for (size_t i = 0; i < length; i++) snprintf(text + 2 * i, 3, "%02x", digest[i]);
    return strcmp(text, blob->file->etag) == 0;
}

static keel_status start_over(partial_blob *blob, keel_error *error) {
    blob->sink.length = 0;
    blob->has_old_bytes = false;
    if (ftruncate(blob->descriptor, 0) != 0) return HUB_FAIL_ERRNO(error, "write", blob->path.text);
    return start_hash(blob, error);
}

static keel_status hash_old_bytes(partial_blob *blob, keel_error *error) {
    const int64_t length = hub_file_size(blob->path.text);
    if (length <= 0 || length > blob->file->size) return start_over(blob, error);
    fprintf(stderr, "Resuming %s after %" PRId64 " bytes\n", blob->file->name, length);
    blob->has_old_bytes = true;
    HUB_TRY(start_hash(blob, error));
    char piece[1 << 16];
    for (;;) {
        const ssize_t count = read(blob->descriptor, piece, sizeof piece);
        if (count < 0) return HUB_FAIL_ERRNO(error, "read", blob->path.text);
        if (count == 0) return KEEL_OK;
        HUB_TRY(add_to_hash(blob, piece, (size_t)count, error));
        blob->sink.length += count;
    }
}

typedef struct status_text {
    char text[128];
} status_text;

static status_text describe_progress(const partial_blob *blob) {
    const double done = (double)blob->sink.length, size = (double)blob->file->size;
    const double rate = (double)blob->received / (seconds_now() - blob->sink.status.started + 1e-9);
    status_text line;
    snprintf(line.text, sizeof line.text, "  %-40.40s %3d%% of %8s %10s/s", blob->file->name,
             done < size ? (int)(100 * done / size) : 100, format_size(size).text,
             format_size(rate).text);
    return line;
}

static keel_status append(hub_sink *sink, int64_t offset, const char *data, size_t count,
                          keel_error *error) {
    partial_blob *blob = (partial_blob *)sink;
    if (offset != sink->length) HUB_TRY(start_over(blob, error));
    for (size_t done = 0; done < count;) {
        const ssize_t written = write(blob->descriptor, data + done, count - done);
        if (written < 0) return HUB_FAIL_ERRNO(error, "write", blob->path.text);
        done += (size_t)written;
    }
    sink->length += (int64_t)count;
    blob->received += (int64_t)count;
    if (progress_due(&sink->status)) progress_show(&sink->status, describe_progress(blob).text);
    return add_to_hash(blob, data, count, error);
}

static keel_status receive(hub_client *client, partial_blob *blob, keel_error *error) {
    blob->received = 0;
    blob->sink.status = progress_start();
    const keel_status status = hub_api_download(client, blob->file, &blob->sink, error);
    progress_clear(&blob->sink.status);
    fprintf(stderr, "%s\n", describe_progress(blob).text);
    return status;
}

static keel_status receive_and_verify(hub_client *client, partial_blob *blob, keel_error *error) {
    HUB_TRY(hash_old_bytes(blob, error));
    for (;;) {
        HUB_TRY(receive(client, blob, error));
        if (hash_matches(blob)) return KEEL_OK;
        if (!blob->has_old_bytes) break;
        fprintf(stderr, "The resumed %s is damaged; starting over\n", blob->file->name);
        HUB_TRY(start_over(blob, error));
    }
    unlink(blob->path.text);
    return HUB_FAIL(error, "%s arrived damaged: its hash is not %s", blob->file->name,
                    blob->file->etag);
}

/* The caller holds the blob's lock. */
static keel_status download_blob(hub_client *client, const hub_cache *cache, const hub_file *file,
                                 keel_error *error) {
    const hub_path path = hub_blob_path(cache, file->etag);
    if (hub_file_size(path.text) == file->size) return KEEL_OK;
    partial_blob blob = {
        .sink.write = append, .file = file, .path = hub_partial_blob_path(cache, file->etag)};
    blob.descriptor =
        open(blob.path.text, O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (blob.descriptor < 0) return HUB_FAIL_ERRNO(error, "write", blob.path.text);
    blob.hash = EVP_MD_CTX_new();
    keel_status status =
        blob.hash ? receive_and_verify(client, &blob, error) : HUB_FAIL_MEMORY(error);
    if (status == KEEL_OK &&
        (fsync(blob.descriptor) != 0 || rename(blob.path.text, path.text) != 0)) {
        status = HUB_FAIL_ERRNO(error, "write", path.text);
        unlink(blob.path.text); /* What reached the disk is unknown. */
    }
    EVP_MD_CTX_free(blob.hash);
    close(blob.descriptor);
    return status;
}

keel_status hub_download(hub_client *client, const hub_cache *cache, const hub_commit *commit,
                         const char *name, keel_error *error) {
    hub_file file = {.name = name, .commit = *commit};
    HUB_TRY(hub_api_describe(client, &file, error));
    if (hub_file_size(hub_file_path(cache, commit, name).text) == file.size) return KEEL_OK;
    int lock;
    HUB_TRY(hub_cache_lock_blob(cache, name, file.etag, &lock, error));
    keel_status status = download_blob(client, cache, &file, error);
    if (status == KEEL_OK) status = hub_cache_link(cache, commit, name, file.etag, error);
    close(lock);
    return status;
}
