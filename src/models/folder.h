/* What kind of model a path holds, and advice if it is a kind that Keel does not read. */
#ifndef KEEL_MODELS_FOLDER_H
#define KEEL_MODELS_FOLDER_H

#include "base/file.h"

/* Sets `*gguf` to the model's first GGUF file, or to "" if `path` is a folder to read safetensors
 * from. Files that are merely missing from a folder are left to their readers. */
keel_status kl_locate_model(const char *path, kl_path *gguf, keel_error *error);

#endif
