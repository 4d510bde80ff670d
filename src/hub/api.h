/* The three things that Keel asks of the Hub. */
#ifndef KEEL_HUB_API_H
#define KEEL_HUB_API_H

#include "hub/client.h"

#include <jansson.h>

/* Gives the commit of `revision` and a new JSON object whose keys are the names of its files. The
 * names are not checked. */
keel_status hub_api_list(hub_client *client, const char *revision, hub_commit *commit,
                         json_t **files, keel_error *error);

typedef struct hub_file {
    const char *name;
    hub_commit commit;
    char etag[HUB_SHA256_DIGITS + 1]; /* the content's SHA-256, or its SHA-1 as a git blob */
    int64_t size;
} hub_file;

/* Fills in the etag and size of `file`. */
keel_status hub_api_describe(hub_client *client, hub_file *file, keel_error *error);

/* Gives `sink` the part of `file` that it lacks, and never more than the file's size. */
keel_status hub_api_download(hub_client *client, const hub_file *file, hub_sink *sink,
                             keel_error *error);

#endif
