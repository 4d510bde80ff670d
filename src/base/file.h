/* Reading the files of a model. Every failure is KEEL_BAD_FILE and names the path. */
#ifndef KEEL_BASE_FILE_H
#define KEEL_BASE_FILE_H

#include <jansson.h>
#include <limits.h>

#include "base/mapping.h"

typedef struct kl_path {
    char text[PATH_MAX];
} kl_path;

/* A path that is too long comes out as one that cannot be opened. */
kl_path kl_path_join(const char *folder, const char *name);

/* True also for a dangling link, so that a broken download is an error and not an absent file. */
bool kl_path_exists(const char *path);

/* Fails if a file is too large for us to parse as JSON. */
keel_status kl_check_json_size(const char *path, size_t size, keel_error *error);

/* Parses a file that holds one JSON object, with Jansson's decoding `flags`. */
keel_status kl_load_json_object(const char *path, size_t flags, json_t **object, keel_error *error);

#endif
