/* The hashes that bind evidence to a model. docs/receipts.md defines them. */
#ifndef KEEL_VERIFY_MODEL_HASHES_H
#define KEEL_VERIFY_MODEL_HASHES_H

#include <limits.h>

#include "verify/sha256.h"

/* Each is sha256_of_role of the files that Keel reads for that purpose, so the tokenizer's is empty
 * for a model without one. A GGUF file holds all three, and they are equal. */
typedef struct model_hashes {
    sha256 weights, config, tokenizer;
    char gguf[PATH_MAX]; /* the file that was meant, even by its folder; empty for safetensors */
    json_t *files;       /* as sha256_list_file lists them */
} model_hashes;

/* `path` is a model's folder or a GGUF file. Reads every byte. Free the result in either case. */
keel_status model_hashes_read(const char *path, model_hashes *hashes, keel_error *error);
void model_hashes_free(model_hashes *hashes);

/* A new {"weights", "config", "tokenizer"}, with null for an empty hash. */
json_t *model_hashes_json(const model_hashes *hashes);

#endif
