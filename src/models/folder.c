#include "models/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <sys/stat.h>

#include "base/sizes.h"
#include "formats/gguf.h"
#include "formats/safetensors.h"

static const struct {
    const char *pattern, *advice;
} OTHER_FORMS[] = {
    {"pytorch_model*.bin", "PyTorch pickles are not supported; load the model with transformers "
                           "and call save_pretrained, which writes model.safetensors"},
    {"adapter_config.json", "adapters are not supported; merge this one into its base model"},
    {"consolidated.*", "this layout is not supported; use the model's transformers version"},
};

static keel_status refuse_other_form(const char *path, keel_error *error) {
    for (size_t i = 0; i < KL_COUNT(OTHER_FORMS); i++) {
        if (fnmatch(OTHER_FORMS[i].pattern, basename(path), 0) != 0) continue;
        return KL_FAIL(error, KEEL_UNSUPPORTED, "%s: %s", path, OTHER_FORMS[i].advice);
    }
    return KEEL_OK;
}

/* Repositories give each large quantization a folder, and downloads keep it. */
static keel_status refuse_gguf_below(const char *path, keel_error *error) {
    struct stat status;
    if (*basename(path) == '.' || stat(path, &status) != 0 || !S_ISDIR(status.st_mode))
        return KEEL_OK;
    kl_path gguf;
    kl_gguf_locate(path, &gguf, NULL);
    if (!*gguf.text) return KEEL_OK;
    return KL_FAIL(error, KEEL_BAD_FILE,
                   "%s: folders within a folder are not searched for a model; give this file",
                   gguf.text);
}

static keel_status refuse_other_forms_in(const char *folder, keel_error *error) {
    DIR *directory = opendir(folder);
    if (!directory) return KL_FAIL(error, KEEL_BAD_FILE, "%s: %s", folder, strerror(errno));
    keel_status status = KEEL_OK;
    for (const struct dirent *entry; status == KEEL_OK && (entry = readdir(directory));) {
        const kl_path path = kl_path_join(folder, entry->d_name);
        status = refuse_other_form(path.text, error);
        if (status == KEEL_OK) status = refuse_gguf_below(path.text, error);
    }
    closedir(directory);
    return status;
}

keel_status kl_locate_model(const char *path, kl_path *gguf, keel_error *error) {
    gguf->text[0] = '\0';
    struct stat status;
    if (stat(path, &status) != 0) {
        return KL_FAIL(error, KEEL_BAD_FILE, "%s: %s", path, strerror(errno));
    }
    if (kl_safetensors_exist(path)) return KEEL_OK;
    KL_TRY(kl_gguf_locate(path, gguf, error));
    if (*gguf->text) return KEEL_OK;
    if (!S_ISDIR(status.st_mode)) {
        KL_TRY(refuse_other_form(path, error));
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "%s: this is not a GGUF file; for safetensors, give the folder that holds "
                       "config.json and the weights",
                       path);
    }
    return refuse_other_forms_in(path, error);
}
