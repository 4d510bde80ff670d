/* Picking the GGUF files of one quantization, from a repository or from the cache. */
#ifndef KEEL_HUB_GGUF_H
#define KEEL_HUB_GGUF_H

#include <jansson.h>

#include "hub/names.h"

typedef struct hub_gguf {
    char file[HUB_NAME_MAX + 1]; /* of one part */
    int parts;                   /* 1 if the model is not split */
} hub_gguf;

/* False for the vision encoders, draft layers and quantization statistics that lie beside a model.
 * The library passes over the same names when it is given a folder. */
bool hub_gguf_names_a_model(const char *name);

/* Picks the first part of the model that `wanted`, a quantization or a file name, means among the
 * keys of `files`. A failure says what `place`, such as "the repository", has instead. */
keel_status hub_gguf_choose(json_t *files, const char *wanted, const char *place, hub_gguf *chosen,
                            keel_error *error);

/* Gives `wanted` with Unsloth's "UD-" before it, if `files` has that quantization only so. */
bool hub_gguf_is_only_dynamic(json_t *files, const char *wanted, char dynamic[HUB_NAME_MAX + 1]);

/* `part` counts from 1. */
hub_gguf hub_gguf_part(hub_gguf model, int part);

/* The quantizations among the keys of `files`, in words that are cut to fit; "" if none. */
void hub_gguf_list(json_t *files, char *text, size_t size);

/* Adds the files in a snapshot's folder and those below it to the keys of `files`. */
keel_status hub_list_folder(const char *folder, json_t *files, keel_error *error);

#endif
