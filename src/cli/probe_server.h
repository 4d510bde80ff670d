/* Asks an OpenAI-style server for the same completions alone, concurrently and from its cache. */
#ifndef KEEL_CLI_PROBE_SERVER_H
#define KEEL_CLI_PROBE_SERVER_H

#include "cli/bench_client.h"
#include "cli/probe_command.h"

typedef struct server_probe {
    const char *model;
    int32_t concurrency; /* of the probe's own prompts */
    int32_t max_tokens;
} server_probe;

/* Adds the settings and samples to the command's record. */
keel_status probe_server(bench_client *client, const server_probe *settings, probe_command *command,
                         keel_error *error);

#endif
