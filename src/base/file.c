#include "base/file.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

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
