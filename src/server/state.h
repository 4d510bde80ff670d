/* What the server's routes share. Workers may read whatever is const. */
#ifndef KEEL_SERVER_STATE_H
#define KEEL_SERVER_STATE_H

#include <stdatomic.h>

#include "server/health.h"
#include "server/http/http.h"
#include "server/metrics.h"
#include "server/server.h"
#include "server/workers.h"

typedef struct server {
    const server_options *options;
    const listener *listening;
    const openai_service *service;
    int64_t started; /* a Unix time */

    struct event_base *base;
    http_server *http;
    workers *readers, *writers; /* apart, so that new requests never hold up running ones */
    workers *compilers;         /* of grammars, whose cost no size of a body foretells */
    LIST_HEAD(, task) tasks;
    atomic_size_t sequences; /* of the calls that have been let in */
    health health;
    metrics metrics;
} server;

#endif
