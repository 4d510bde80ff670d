/* keel serve: reads the flags, takes the port, loads the model and runs the server. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/input.h"
#include "cli/report.h"
#include "cli/session.h"
#include "server/server.h"

enum { LARGEST_PORT = 65535 };

typedef struct serve_settings {
    server_options server;
    int32_t port;
} serve_settings;

static const char *flag_port(const char *text, void *value) {
    bool valid = !flag_count(text, value) && *(int32_t *)value <= LARGEST_PORT;
    return valid ? NULL : "a port from 0 to 65535";
}

static const char *flag_seconds(const char *text, void *value) {
    return !flag_number(text, value) && *(float *)value > 0 ? NULL : "a number above 0";
}

static json_t *split_at_commas(const char *text) {
    json_t *names = json_array();
    for (bool more = true; more; text++) {
        text += strspn(text, " ");
        size_t length = strcspn(text, ","), trimmed = length;
        while (trimmed && text[trimmed - 1] == ' ') trimmed--;
        if (json_array_append_new(names, json_stringn(text, trimmed)) != 0) {
            json_decref(names);
            return NULL;
        }
        text += length;
        more = *text == ',';
    }
    return names;
}

/* Reads "a,b", or ["a", "b"] as vLLM has it, into an array that a repeated flag adds to. */
static bool read_list(const char *text, json_t **list, bool (*is_valid)(const char *entry)) {
    json_t *entries = text[0] == '[' ? json_loads(text, 0, NULL) : split_at_commas(text);
    bool valid = json_array_size(entries) > 0;
    for (size_t i = 0; valid && i < json_array_size(entries); i++) {
        const char *entry = json_string_value(json_array_get(entries, i));
        valid = entry && *entry && (!is_valid || is_valid(entry));
    }
    if (!*list) *list = json_array();
    valid = valid && json_array_extend(*list, entries) == 0;
    json_decref(entries);
    return valid;
}

static bool is_host(const char *entry) {
    return strcmp(entry, "*") == 0 || !strpbrk(entry, ":/* ");
}

static bool is_origin(const char *entry) {
    const char *separator = strstr(entry, "://");
    return strcmp(entry, "*") == 0 || (separator && !strpbrk(separator + strlen("://"), "/* "));
}

static const char *flag_names(const char *text, void *value) {
    return read_list(text, value, NULL) ? NULL : "names with commas between them";
}

static const char *flag_hosts(const char *text, void *value) {
    return read_list(text, value, is_host) ? NULL : "* or names with no port, such as llm.example";
}

static const char *flag_origins(const char *text, void *value) {
    return read_list(text, value, is_origin)
               ? NULL
               : "* or origins with no final slash, such as http://localhost:3000";
}

#define SERVER(member) offsetof(serve_settings, server.member)

static const flag server_flags[] = {
    {"host", "ADDRESS", flag_text, SERVER(host), "0.0.0.0 is every interface (default: 127.0.0.1)"},
    {"port", "N", flag_port, offsetof(serve_settings, port), "0 is any free one (default: 8000)"},
    {"api-key", "KEY", flag_text, SERVER(api_key),
     "what clients must send (default: $KEEL_API_KEY)"},
    {"public-metrics", NULL, flag_on, SERVER(public_metrics), "/metrics and /get_load need no key"},
    {"served-model-name", "LIST", flag_names, SERVER(model_names),
     "the names that requests may use (default: any)"},
    {"allowed-origins", "LIST", flag_origins, SERVER(allowed_origins),
     "web pages elsewhere that may call the server"},
    {"allowed-hosts", "LIST", flag_hosts, SERVER(allowed_hosts),
     "host names that clients may use, besides local ones"},
    {"max-connections", "N", flag_positive, SERVER(max_connections),
     "more get 503 (default: 4096)"},
    {"max-queued-seqs", "N", flag_count, SERVER(max_queued_seqs), "more get 429 (default: 8192)"},
    {"max-unread-mib", "N", flag_positive, SERVER(max_unread_mib),
     "of replies that wait for their clients (default: 1024)"},
    {"timeout", "SECONDS", flag_seconds, SERVER(timeout),
     "for an idle or slow client (default: 75)"},
    {"sse-ping-interval", "SECONDS", flag_number, SERVER(sse_ping_interval),
     "of silence in a stream before a comment (default: 10)"},
    {"stall-timeout", "SECONDS", flag_number, SERVER(stall_timeout),
     "of one step before /health fails (default: 120)"},
    {"shutdown-timeout", "SECONDS", flag_number, SERVER(shutdown_timeout),
     "for requests to finish after a signal (default: no limit)"},
    {0},
};

/* An empty key is most likely a variable that was never set, and must not open the server. */
static bool check_key(const char *key) {
    bool usable = *key != '\0';
    for (; *key; key++) usable &= *key > ' ' && *key <= '~';
    if (!usable) report("the API key must be printable ASCII with no spaces, and not empty");
    return usable;
}

static int serve_session(const server_options *options, const listener *listening,
                         const session *opened, const openai_defaults *defaults) {
    const char *name = options->model;
    if (options->model_names) name = json_string_value(json_array_get(options->model_names, 0));
    keel_error error;
    const keel_chat_template *chat_template;
    if (keel_model_get_chat_template(opened->model, &chat_template, &error) != KEEL_OK) {
        report("warning: chat completions will be refused: %s", error.message);
    }
    if (!listening->is_loopback && !options->api_key) {
        report("warning: anyone who can reach this machine may use the model; see --api-key");
    }
    report("serving %s with a context of %d tokens; %s", name, opened->runtime->max_model_len,
           describe_runtime(opened->runtime).text);
    const openai_service service = {opened->model, opened->engine, name, *defaults,
                                    keel_model_digest(opened->model)};
    server_outcome outcome = server_run(options, listening, &service);
    if (outcome == SERVER_ENGINE_STUCK) _exit(EXIT_FAILED);
    return outcome == SERVER_STOPPED ? EXIT_OK : EXIT_FAILED;
}

static int serve(serve_settings *settings, const keel_options *engine_options,
                 const openai_defaults *defaults) {
    server_options *options = &settings->server;
    if (options->api_key && !check_key(options->api_key)) return EXIT_BAD_INPUT;
    int32_t allowed = make_room_for_connections(options->max_connections);
    if (allowed < options->max_connections) {
        report("warning: the limit on open files (ulimit -Hn) allows only %d connections", allowed);
        options->max_connections = allowed;
    }
    listener listening;
    keel_error error;
    if (!listener_open(&listening, options->host, settings->port, &error)) {
        return report_error(&error);
    }
    session opened;
    int status = session_open(&opened, options->model, engine_options);
    if (status == EXIT_OK) status = check_chat_template(opened.model);
    if (status == EXIT_OK) {
        status = serve_session(options, &listening, &opened, defaults);
    } else {
        close(listening.socket);
    }
    session_close(&opened);
    return status;
}

int command_serve(int argc, char **argv) {
    keel_options engine_options = {.size = sizeof engine_options};
    openai_defaults defaults = OPENAI_NO_DEFAULTS;
    serve_settings settings = {
        .port = 8000,
        .server =
            {
                .host = "127.0.0.1",
                .api_key = getenv("KEEL_API_KEY"),
                .max_connections = 4096,
                .max_queued_seqs = 8192,
                .max_unread_mib = 1024,
                .timeout = 75,
                .sse_ping_interval = 10,
                .stall_timeout = 120,
                .report = report,
            },
    };
    const command_syntax syntax = {
        .name = "serve",
        .operands = {"MODEL"},
        .description =
            "Serves OpenAI's and Anthropic's APIs under /v1 and a chat page at /. A LIST has\n"
            "commas between its entries. SIGTERM or Ctrl-C lets the requests in progress finish.\n",
        .groups = {{"Server", server_flags, &settings},
                   {"Sampling, where a request does not say", sampling_flags, &defaults},
                   {"Engine", engine_flags, &engine_options}},
    };
    parse_arguments(&syntax, argc, argv, &settings.server.model);
    buffer key = {0};
    if (settings.server.api_key) {
        append_trimmed(&key, settings.server.api_key);
        settings.server.api_key = key.failed ? "" : key.data;
    }
    int status = serve(&settings, &engine_options, &defaults);
    buffer_free(&key);
    json_decref(settings.server.model_names);
    json_decref(settings.server.allowed_origins);
    json_decref(settings.server.allowed_hosts);
    return status;
}
