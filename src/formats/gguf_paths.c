/* Finding a model's GGUF files. */
#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/sizes.h"
#include "formats/gguf_parts.h"

#define NUMBER "[0-9][0-9][0-9][0-9][0-9]"

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, FNM_CASEFOLD) == 0;
}

int kl_gguf_name_part(kl_path *path, int part) {
    if (!matches("*-" NUMBER "-of-" NUMBER ".gguf", path->text)) return 0;
    char *numbers = path->text + strlen(path->text) - strlen("00001-of-00001.gguf");
    char digits[16];
    snprintf(digits, sizeof digits, "%05d", part);
    memcpy(numbers, digits, strlen("00001"));
    return (int)strtol(numbers + strlen("00001-of-"), NULL, 10);
}

/* Repositories keep vision encoders, draft layers and quantization statistics in GGUF too. */
static int is_model(const struct dirent *entry) {
    static const char *const OTHERS[] = {".*",       "*mmproj*", "mtp-*",    "eagle3-*",
                                         "dflash-*", "dspark-*", "imatrix*", "*imatrix.gguf"};
    for (size_t i = 0; i < KL_COUNT(OTHERS); i++) {
        if (matches(OTHERS[i], entry->d_name)) return false;
    }
    return matches("*.gguf", entry->d_name);
}

static keel_status choose(const char *folder, struct dirent **entries, int count, kl_path *file,
                          keel_error *error) {
    for (int i = 0; i < count; i++) {
        kl_path path = kl_path_join(folder, entries[i]->d_name);
        kl_gguf_name_part(&path, 1);
        if (i && strcmp(path.text, file->text) != 0) {
            return KL_FAIL(error, KEEL_BAD_FILE,
                           "%s: this folder holds several GGUF models, such as %s and %s; give the "
                           "file of one",
                           folder, basename(file->text), basename(path.text));
        }
        *file = path;
    }
    return KEEL_OK;
}

static keel_status find_in_folder(const char *folder, kl_path *file, keel_error *error) {
    struct dirent **entries;
    const int count = scandir(folder, &entries, is_model, versionsort);
    if (count < 0) return KL_FAIL(error, KEEL_BAD_FILE, "%s: %s", folder, strerror(errno));
    const keel_status status = choose(folder, entries, count, file, error);
    for (int i = 0; i < count; i++) free(entries[i]);
    free(entries);
    return status;
}

/* Ollama and the Hugging Face cache name files by their hashes. */
static bool starts_as_gguf(const char *path) {
    kl_mapping mapping;
    if (kl_mapping_open(path, &mapping, NULL) != KEEL_OK) return false;
    const size_t length = strlen(KL_GGUF_MAGIC);
    const bool starts = mapping.size >= length && memcmp(mapping.data, KL_GGUF_MAGIC, length) == 0;
    kl_mapping_close(&mapping);
    return starts;
}

keel_status kl_gguf_locate(const char *path, kl_path *file, keel_error *error) {
    file->text[0] = '\0';
    struct stat status;
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode)) {
        return find_in_folder(path, file, error);
    }
    if (!matches("*.gguf", path) && !starts_as_gguf(path)) return KEEL_OK;
    snprintf(file->text, sizeof file->text, "%s", path);
    kl_gguf_name_part(file, 1);
    return KEEL_OK;
}
