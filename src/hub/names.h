/* The names that become parts of cache paths. Whether they come from the user, the server or a
 * cached file, they pass one of these checks first, which also bounds their length. */
#ifndef KEEL_HUB_NAMES_H
#define KEEL_HUB_NAMES_H

#include "keel.h"

enum { HUB_PART_MAX = 96, HUB_NAME_MAX = 200, HUB_SHA1_DIGITS = 40, HUB_SHA256_DIGITS = 64 };

typedef struct hub_name {
    char owner[HUB_PART_MAX + 1];
    char model[HUB_PART_MAX + 1];
    char revision[HUB_NAME_MAX + 1];     /* a branch, a tag or a commit */
    char quantization[HUB_NAME_MAX + 1]; /* or a GGUF file's name; "" means safetensors */
} hub_name;

typedef struct hub_commit {
    char id[HUB_SHA1_DIGITS + 1];
} hub_commit;

/* Reads org/name[:quantization][@revision], where the last two may come in either order.
 * `text` is known not to be an existing path, and errors say so. */
keel_status hub_parse_name(const char *text, hub_name *name, keel_error *error);

/* False, leaving `commit` alone, unless `text` is a whole commit id. */
bool hub_parse_commit(const char *text, hub_commit *commit);

/* Whether `text` is exactly `digits` lower-case hexadecimal digits. */
bool hub_is_hash(const char *text, size_t digits);

/* Whether `path`, a file name or a revision, stays below the folder that it is joined to. */
bool hub_is_safe_path(const char *path);

bool hub_ends_with(const char *text, const char *suffix);

#endif
