/* The OpenAI-compatible server, which docs/server.md describes. Its threads:
 *
 *   - the event loop does all I/O, takes in the engine's events and writes small replies;
 *   - workers parse and tokenize bodies, and write large replies;
 *   - the engine's own thread only wakes the loop. */
#ifndef KEEL_SERVER_SERVER_H
#define KEEL_SERVER_SERVER_H

#include "openai/openai.h"
#include "server/listener.h"

typedef struct server_options {
    const char *model; /* as the command line names it */
    const char *host;
    const char *api_key; /* NULL for none */
    /* Arrays of strings, or NULL. Without `model_names` a request may name any model. */
    json_t *model_names, *allowed_origins, *allowed_hosts;
    int32_t max_connections, max_queued_seqs, max_unread_mib;
    bool public_metrics;
    float timeout, sse_ping_interval, stall_timeout, shutdown_timeout; /* seconds; 0 is off */
    void (*report)(const char *format, ...) __attribute__((format(printf, 1, 2)));
} server_options;

typedef enum server_outcome {
    SERVER_STOPPED,
    SERVER_NOT_STARTED,
    SERVER_ENGINE_STUCK /* it has stopped, but destroying the engine would never return */
} server_outcome;

/* Serves until SIGTERM or SIGINT, and drains. Takes over the socket. SIGPIPE must be ignored. */
server_outcome server_run(const server_options *options, const listener *listening,
                          const openai_service *service);

#endif
