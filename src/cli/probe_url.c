/* keel probe --url: its flags. */
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/probe_server.h"
#include "cli/report.h"
#include "verify/failure.h"

enum { DEFAULT_CONCURRENCY = 4, DEFAULT_TOKENS = 8, DEFAULT_TIMEOUT = 600 };

typedef struct url_settings {
    const char *url, *api_key;
    int32_t timeout;
    server_probe probe;
} url_settings;

static const char *flag_concurrency(const char *text, void *value) {
    const bool valid = !flag_positive(text, value) && *(int32_t *)value <= PROBE_MOST_PROMPTS / 2;
    return valid ? NULL : "a whole number from 1 to 8";
}

#define AT(member) offsetof(url_settings, member)

static const flag server_flags[] = {
    {"url", "URL", flag_text, AT(url), "the server, such as http://127.0.0.1:8000"},
    {"api-key", "KEY", flag_text, AT(api_key), "its key (default: KEEL_API_KEY)"},
    {"concurrency", "N", flag_concurrency, AT(probe.concurrency), "requests at once (default: 4)"},
    {"max-tokens", "N", flag_positive, AT(probe.max_tokens), "tokens in each reply (default: 8)"},
    {"timeout", "SECONDS", flag_positive, AT(timeout), "the limit for one request (default: 600)"},
    {0},
};

static keel_status run_probe(bench_client *client, server_probe probe, probe_command *command,
                             keel_error *error) {
    probe_record *record = &command->record;
    const char *url = bench_client_url(client);
    probe_record_set(record, record->document, "engine", json_string("server"));
    probe_record_set(record, record->document, "url", document_string(url));
    buffer listed = {0};
    exchange listing;
    keel_status status = KEEL_OK;
    if (!probe.model && !bench_client_find_model(client, &listed, &listing)) {
        status = VERIFY_FAIL_AS(error, KEEL_DEVICE_FAILURE, "%s/models: %s", url, listing.failure);
    } else {
        if (!probe.model) probe.model = listed.data;
        receipt_add_device(command->evidence.receipt, "server", probe.model);
        status = probe_server(client, &probe, command, error);
    }
    buffer_free(&listed);
    return status;
}

int command_probe_url(int argc, char **argv) {
    probe_command command = probe_command_defaults();
    url_settings settings = {.url = "",
                             .api_key = getenv("KEEL_API_KEY"),
                             .timeout = DEFAULT_TIMEOUT,
                             .probe.max_tokens = DEFAULT_TOKENS};
    const command_syntax syntax = {
        .name = "probe --url URL",
        .operands = {"[MODEL]"},
        .description =
            "Compares an OpenAI-style server's logprobs for the same prompts alone, concurrent\n"
            "and cached, in both orders. Tells identical ones from rounding drift and from\n"
            "corruption, which exits 1. MODEL defaults to the server's first.\n",
        .groups = {{"Server", server_flags, &settings},
                   {"Options", probe_flags, &command},
                   {"Evidence", evidence_flags, &command.evidence},
                   {"The server, in a receipt", comparator_flags, &command.evidence}},
    };
    parse_arguments(&syntax, argc, argv, &settings.probe.model);
    if (settings.probe.concurrency && command.prompts.count) {
        report("every --prompt is sent at once, so it does not go with --concurrency");
        return EXIT_BAD_INPUT;
    }
    if (!settings.probe.concurrency) settings.probe.concurrency = DEFAULT_CONCURRENCY;

    bench_client *client;
    int status = bench_client_open(settings.url, settings.api_key ? settings.api_key : "",
                                   settings.timeout, &client);
    if (status == EXIT_OK) status = probe_command_begin(&command, "probe --url", argc, argv);
    if (status == EXIT_OK) {
        keel_error error;
        const bool failed = run_probe(client, settings.probe, &command, &error) != KEEL_OK;
        status = probe_command_end(&command, failed ? &error : NULL);
    }
    bench_client_close(client);
    return status;
}
