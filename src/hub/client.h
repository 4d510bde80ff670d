/* The three requests that Keel makes of the Hub, for one repository. Each follows redirects and
 * retries failures that may pass. */
#ifndef KEEL_HUB_CLIENT_H
#define KEEL_HUB_CLIENT_H

#include "hub/names.h"

#include <jansson.h>

typedef struct hub_client hub_client;

/* Opens no connection yet. `name` must outlive the client. */
keel_status hub_client_create(const hub_name *name, hub_client **client, keel_error *error);
void hub_client_destroy(hub_client *client);

/* Whether the last request failed for want of a working server, rather than by its refusal. */
bool hub_client_is_unreachable(const hub_client *client);

/* Gives the commit of `revision` and a new JSON object whose keys are the names of its files. The
 * names are not checked. */
keel_status hub_client_list(hub_client *client, const char *revision, hub_commit *commit,
                            json_t **files, keel_error *error);

typedef struct hub_file {
    const char *name;
    hub_commit commit;
    char etag[HUB_SHA256_DIGITS + 1]; /* the content's SHA-256, or its SHA-1 as a git blob */
    int64_t size;
} hub_file;

/* Fills in the etag and size of `file`. */
keel_status hub_client_describe(hub_client *client, hub_file *file, keel_error *error);

/* Where a body goes. */
typedef struct hub_sink {
    int64_t length; /* bytes taken so far, kept by `write` */
    /* `offset` is `length`, or 0 if the server starts over. */
    keel_status (*write)(struct hub_sink *sink, int64_t offset, const char *data, size_t count,
                         keel_error *error);
} hub_sink;

/* Gives `sink` the part of `file` that it lacks, and never more than the file's size. */
keel_status hub_client_download(hub_client *client, const hub_file *file, hub_sink *sink,
                                keel_error *error);

#endif
