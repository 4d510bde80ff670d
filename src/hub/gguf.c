#include "hub/gguf.h"

#include "hub/failure.h"

#include <fnmatch.h>
#include <fts.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define NUMBER "[0-9][0-9][0-9][0-9][0-9]"
#define PART_SUFFIX "-00001-of-00001.gguf"
/* Unsloth's own mixes have this before their names, and differ from those without it. */
#define DYNAMIC "UD-"

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, FNM_CASEFOLD) == 0;
}

static bool is_split(const char *file) {
    return matches("*-" NUMBER "-of-" NUMBER ".gguf", file);
}

bool hub_gguf_names_a_model(const char *name) {
    static const char *const OTHERS[] = {".*",       "*mmproj*", "mtp-*",    "eagle3-*",
                                         "dflash-*", "dspark-*", "imatrix*", "*imatrix.gguf"};
    for (size_t i = 0; i < sizeof OTHERS / sizeof *OTHERS; i++) {
        if (matches(OTHERS[i], name)) return false;
    }
    return matches("*.gguf", name);
}

static bool is_model(const char *file) {
    return hub_is_safe_path(file) && hub_gguf_names_a_model(basename(file));
}

typedef struct stem {
    char text[HUB_NAME_MAX + 1];
} stem;

/* A model's file name without its folder, the part's number and ".gguf". */
static stem stem_of(const char *file) {
    stem result;
    const char *name = basename(file);
    const size_t length = strlen(name) - strlen(is_split(name) ? PART_SUFFIX : ".gguf");
    snprintf(result.text, sizeof result.text, "%.*s", (int)length, name);
    return result;
}

static bool follows_dynamic(const char *text, const char *at) {
    const size_t length = strlen(DYNAMIC);
    return (size_t)(at - text) >= length && strncmp(at - length, DYNAMIC, length) == 0;
}

/* Q4_K is not Q4_K_M, and F16 is not BF16. */
static bool is_wanted(const char *file, const char *wanted) {
    if (matches("*.gguf", wanted)) {
        return strcasecmp(file, wanted) == 0 || strcasecmp(basename(file), wanted) == 0;
    }
    const stem name = stem_of(file);
    for (const char *at = name.text; (at = strcasestr(at, wanted)); at++) {
        const char next = at[strlen(wanted)];
        const bool starts_word = at == name.text || strchr("-._", at[-1]);
        if (starts_word && (!next || strchr("-.", next)) && !follows_dynamic(name.text, at))
            return true;
    }
    return false;
}

static bool has_model(json_t *files, const char *wanted) {
    for (void *at = json_object_iter(files); at; at = json_object_iter_next(files, at)) {
        const char *file = json_object_iter_key(at);
        if (is_model(file) && is_wanted(file, wanted)) return true;
    }
    return false;
}

bool hub_gguf_is_only_dynamic(json_t *files, const char *wanted, char dynamic[HUB_NAME_MAX + 1]) {
    const bool fits = snprintf(dynamic, HUB_NAME_MAX + 1, DYNAMIC "%s", wanted) <= HUB_NAME_MAX;
    return fits && !has_model(files, wanted) && has_model(files, dynamic);
}

hub_gguf hub_gguf_part(hub_gguf model, int part) {
    if (!is_split(model.file)) return model;
    char digits[16];
    snprintf(digits, sizeof digits, "-%05d", part);
    memcpy(model.file + strlen(model.file) - strlen(PART_SUFFIX), digits, strlen("-00001"));
    return model;
}

static hub_gguf first_part(const char *file) {
    hub_gguf model = {.parts = 1};
    snprintf(model.file, sizeof model.file, "%s", file);
    if (is_split(file)) model.parts = (int)strtol(strrchr(file, '-') + 1, NULL, 10);
    if (model.parts < 1) model.parts = 1;
    return hub_gguf_part(model, 1);
}

void hub_gguf_list(json_t *files, char *text, size_t size) {
    size_t length = 0;
    *text = '\0';
    for (void *at = json_object_iter(files); at; at = json_object_iter_next(files, at)) {
        const char *file = json_object_iter_key(at);
        if (length >= size || !is_model(file) || strcmp(first_part(file).file, file) != 0) continue;
        const stem name = stem_of(file);
        const char *word = name.text + strlen(name.text);
        while (word > name.text && !strchr("-.", word[-1])) word--;
        if (follows_dynamic(name.text, word)) word -= strlen(DYNAMIC);
        length += (size_t)snprintf(text + length, size - length, "%s%s", length ? ", " : "", word);
    }
}

keel_status hub_gguf_choose(json_t *files, const char *wanted, const char *place, hub_gguf *chosen,
                            keel_error *error) {
    *chosen = (hub_gguf){0};
    for (void *at = json_object_iter(files); at; at = json_object_iter_next(files, at)) {
        const char *file = json_object_iter_key(at);
        if (!is_model(file) || !is_wanted(file, wanted)) continue;
        const hub_gguf found = first_part(file);
        if (chosen->parts && strcmp(stem_of(file).text, stem_of(chosen->file).text) != 0) {
            return HUB_FAIL(error,
                            "%s has several models in %s, such as %s and %s; put the name of one "
                            "file after the colon",
                            place, wanted, chosen->file, found.file);
        }
        /* Some repositories have a model both whole and split. The choice must not depend on the
         * order of the list. */
        if (!chosen->parts || strcmp(found.file, chosen->file) > 0) *chosen = found;
    }
    if (chosen->parts) return KEEL_OK;
    char others[512];
    hub_gguf_list(files, others, sizeof others);
    if (!*others) return HUB_FAIL(error, "%s has no GGUF model", place);
    return HUB_FAIL(error, "%s has no GGUF file for %s, only for %s", place, wanted, others);
}

keel_status hub_list_folder(const char *folder, json_t *files, keel_error *error) {
    FTS *walk = fts_open((char *[]){(char *)folder, NULL},
                         FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL);
    if (!walk) return HUB_FAIL_ERRNO(error, "read", folder);
    int failed = 0;
    for (const FTSENT *entry; (entry = fts_read(walk));) {
        if (entry->fts_level == 0 || (entry->fts_info != FTS_F && entry->fts_info != FTS_SL))
            continue;
        failed |=
            json_object_set_new_nocheck(files, entry->fts_path + strlen(folder) + 1, json_null());
    }
    fts_close(walk);
    return failed ? HUB_FAIL_MEMORY(error) : KEEL_OK;
}
