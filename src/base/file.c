#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "json/json.h"

enum { MAX_JSON_MIB = 256 };

kl_path kl_path_join(const char *folder, const char *name) {
    kl_path path;
    const size_t length = strlen(folder);
    const char *slash = length && folder[length - 1] == '/' ? "" : "/";
    if (snprintf(path.text, sizeof path.text, "%s%s%s", folder, slash, name) >= PATH_MAX) {
        path.text[0] = '\0';
    }
    return path;
}

bool kl_path_exists(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0;
}

static bool starts_with(const kl_mapping *mapping, const char *prefix) {
    return mapping->size >= strlen(prefix) && memcmp(mapping->data, prefix, strlen(prefix)) == 0;
}

/* Gives the cause of a failure, or NULL. */
static const char *map_descriptor(int descriptor, kl_mapping *mapping) {
    struct stat status;
    if (fstat(descriptor, &status) != 0) return strerror(errno);
    if (!S_ISREG(status.st_mode)) return "not a regular file";
    const void *data = "";
    if (status.st_size)
        data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) return strerror(errno);
    *mapping = (kl_mapping){data, (size_t)status.st_size};
    if (!starts_with(mapping, "version https://git-lfs")) return NULL;
    kl_mapping_close(mapping);
    return "this is a Git LFS pointer, not the file itself; run `git lfs pull`";
}

keel_status kl_mapping_open(const char *path, kl_mapping *mapping, keel_error *error) {
    *mapping = (kl_mapping){0};
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return KL_FAIL(error, KEEL_BAD_FILE, "%s: %s", path, strerror(errno));
    const char *cause = map_descriptor(descriptor, mapping);
    close(descriptor);
    return cause ? KL_FAIL(error, KEEL_BAD_FILE, "%s: %s", path, cause) : KEEL_OK;
}

void kl_mapping_close(kl_mapping *mapping) {
    if (mapping->size) munmap((void *)mapping->data, mapping->size);
    *mapping = (kl_mapping){0};
}

void kl_mapping_release(const void *data, size_t size) {
    const size_t before = (uintptr_t)data % (size_t)sysconf(_SC_PAGESIZE);
    madvise((char *)data - before, before + size, MADV_DONTNEED);
}

const char *kl_mapping_text(const kl_mapping *mapping, size_t *length) {
    const size_t mark = starts_with(mapping, "\xEF\xBB\xBF") ? 3 : 0;
    *length = mapping->size - mark;
    return (const char *)mapping->data + mark;
}

keel_status kl_check_json_size(const char *path, size_t size, keel_error *error) {
    if (size <= (size_t)MAX_JSON_MIB << 20) return KEEL_OK;
    return KL_FAIL(error, KEEL_BAD_FILE, "%s: larger than %d MiB", path, MAX_JSON_MIB);
}

keel_status kl_load_json_object(const char *path, size_t flags, json_t **object,
                                keel_error *error) {
    *object = NULL;
    kl_mapping mapping;
    KL_TRY(kl_mapping_open(path, &mapping, error));
    size_t length;
    const char *text = kl_mapping_text(&mapping, &length);
    const keel_status status = kl_check_json_size(path, length, error);
    json_error_t cause;
    json_t *root =
        status == KEEL_OK ? kl_json_parse(text, length, flags | JSON_ALLOW_NUL, &cause) : NULL;
    kl_mapping_close(&mapping);
    KL_TRY(status);
    if (!root && kl_json_lacked_memory(&cause)) return KL_FAIL_MEMORY(error);
    if (!root) {
        return KL_FAIL(error, KEEL_BAD_FILE, "%s: not valid UTF-8 JSON at line %d, column %d: %s",
                       path, cause.line, cause.column, cause.text);
    }
    if (!json_is_object(root)) {
        json_decref(root);
        return KL_FAIL(error, KEEL_BAD_FILE, "%s: expected a JSON object", path);
    }
    *object = root;
    return KEEL_OK;
}
