/* HTTP requests to the Hub about one repository. They follow redirects, retry failures that may
 * pass, and put the Hub's refusals into words. */
#ifndef KEEL_HUB_CLIENT_H
#define KEEL_HUB_CLIENT_H

#include "hub/names.h"
#include "terminal/progress.h"

typedef struct hub_client hub_client;

/* Opens no connection yet. `name` must outlive the client. */
keel_status hub_client_create(const hub_name *name, hub_client **client, keel_error *error);
void hub_client_destroy(hub_client *client);

/* Whether the last request failed for want of a working server, rather than by its refusal. */
bool hub_client_is_unreachable(const hub_client *client);

const char *hub_client_host(const hub_client *client);

/* Where a body goes. */
typedef struct hub_sink {
    int64_t length;  /* bytes taken so far, kept by `write` */
    progress status; /* for `write` to draw, if it likes; cleared to announce a retry */
    /* `offset` is `length`, or 0 if the server starts over. */
    keel_status (*write)(struct hub_sink *sink, int64_t offset, const char *data, size_t count,
                         keel_error *error);
} hub_sink;

typedef struct hub_request {
    enum { HUB_LISTING, HUB_DESCRIPTION, HUB_CONTENT } kind;
    const char *revision; /* a commit, unless this is a listing */
    const char *file;     /* NULL for a listing */
    const char *subject;  /* what messages call it */
    hub_sink *sink;       /* NULL for a description. Content resumes at the sink's length. */
    int64_t max_length;   /* of the body; content must reach it */
} hub_request;

/* `error` must not be NULL. */
keel_status hub_client_send(hub_client *client, const hub_request *request, keel_error *error);

/* The Hub describes a file in the redirect to its content. This gives the first `linked` header on
 * the way to the last response, else that response's `plain` header, else "". It lasts until the
 * next request. */
const char *hub_client_linked_header(const hub_client *client, const char *linked,
                                     const char *plain);

#endif
