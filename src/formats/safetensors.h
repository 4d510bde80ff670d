/* The safetensors format. After a failure, `weights` must still be closed. */
#ifndef KEEL_FORMATS_SAFETENSORS_H
#define KEEL_FORMATS_SAFETENSORS_H

#include "formats/warnings.h"
#include "formats/weights.h"

/* Adds the tensors of one file, unsorted. */
keel_status kl_safetensors_read_file(kl_weights *weights, const char *path, keel_error *error);

/* Whether the folder has either of the two files below, usable or not. */
bool kl_safetensors_exist(const char *folder);

/* Reads the shards that model.safetensors.index.json lists, or else model.safetensors. */
keel_status kl_safetensors_read_folder(kl_weights *weights, const char *folder,
                                       kl_warnings *warnings, keel_error *error);

#endif
