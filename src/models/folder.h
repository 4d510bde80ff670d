/* Advice for a path that holds a model in some form that Keel does not read. */
#ifndef KEEL_MODELS_FOLDER_H
#define KEEL_MODELS_FOLDER_H

#include "keel.h"

/* Fails unless `path` is a folder, and also if it lacks safetensors weights but has something
 * else in their place. Files that are merely missing are left to their readers. */
keel_status kl_check_model_folder(const char *path, keel_error *error);

#endif
