#include "server/routes.h"

#include <string.h>

#include "server/access.h"
#include "server/clock.h"
#include "server/generation.h"
#include "server/models.h"
#include "server/page.h"
#include "server/tokenizer_routes.h"

bool check_engine(server *owner, openai_error *error) {
    keel_engine_stats stats = {.size = sizeof stats};
    keel_engine_get_stats(owner->service->engine, &stats);
    return health_check(&owner->health, &stats, monotonic_seconds(), owner->options->stall_timeout,
                        error);
}

static void serve_health(server *owner, http_connection *connection) {
    openai_error error;
    if (!check_engine(owner, &error)) {
        http_reply_error(connection, &error);
        return;
    }
    buffer body = {0};
    buffer_text(&body, "{\"status\":\"ok\"}");
    http_reply(connection, "application/json", &body);
}

static void serve_metrics(server *owner, http_connection *connection) {
    buffer body = {0};
    metrics_write(&body, &owner->metrics, owner->service, http_server_load(owner->http));
    http_reply(connection, "text/plain; version=0.0.4; charset=utf-8", &body);
}

static void serve_load(server *owner, http_connection *connection) {
    buffer body = {0};
    buffer_format(&body, "{\"load\":%zu}", (size_t)owner->sequences);
    http_reply(connection, "application/json", &body);
}

/* ---- The table ---- */

enum {
    GET = 0, /* and HEAD */
    POST = 1,
    NEEDS_NO_KEY = 2,
    IS_PREFIX = 4,
    IS_ANTHROPIC = 8,
    IS_PROBE = 16, /* answers on any host name and past the limit of connections */
    IS_GAUGE = 32  /* needs no key with `public_metrics` */
};

typedef struct route {
    const char *path;
    unsigned traits;
    void (*serve)(server *owner, http_connection *connection);
} route;

static const route routes[] = {
    {"/v1/chat/completions", POST, serve_chat_completion},
    {"/v1/completions", POST, serve_completion},
    {"/v1/embeddings", POST, serve_embeddings},
    {"/v1/responses", POST, serve_response},
    {"/v1/messages", POST | IS_ANTHROPIC, serve_message},
    {"/v1/messages/count_tokens", POST | IS_ANTHROPIC, serve_token_count},
    {"/v1/models", GET, serve_model_list},
    {MODEL_PATH, GET | IS_PREFIX, serve_model},
    {"/tokenize", POST, serve_tokenize},
    {"/detokenize", POST, serve_detokenize},
    {"/tokenizer_info", GET, serve_tokenizer_info},
    {"/metrics", GET | IS_GAUGE, serve_metrics},
    {"/health", GET | NEEDS_NO_KEY | IS_PROBE, serve_health},
    {"/", GET | NEEDS_NO_KEY, serve_page},
    {"/page.js", GET | NEEDS_NO_KEY, serve_page_script},
    {"/page.css", GET | NEEDS_NO_KEY, serve_page_style},
    /* vllm-router calls these, or passes them on. */
    {"/v1/chat/completions/render", POST, serve_rendered_chat},
    {"/v1/completions/render", POST, serve_rendered_completion},
    {"/v1/responses/render", POST, serve_rendered_response},
    {"/get_load", GET | IS_GAUGE, serve_load},
    {"/get_model_info", GET, serve_info},
    {"/get_server_info", GET, serve_info},
    {"/health_generate", GET | NEEDS_NO_KEY | IS_PROBE, serve_health},
    /* llama-server has these too, so its clients may have a base URL with or without /v1. */
    {"/chat/completions", POST, serve_chat_completion},
    {"/responses", POST, serve_response},
    {"/embeddings", POST, serve_embeddings},
    {"/models", GET, serve_model_list},
    {"/v1/health", GET | NEEDS_NO_KEY | IS_PROBE, serve_health},
    {0},
};

/* Gives the table's last entry for an unknown path. A final slash makes no difference. */
static const route *find_route(const char *path) {
    const route *entry = routes;
    for (; entry->path; entry++) {
        size_t length = strlen(entry->path);
        if (strncmp(path, entry->path, length) != 0) continue;
        const char *rest = path + length;
        if (entry->traits & IS_PREFIX || !*rest || strcmp(rest, "/") == 0) break;
    }
    return entry;
}

void route_write_error(const char *path, buffer *out, const openai_error *error) {
    bool is_anthropic = path && find_route(path)->traits & IS_ANTHROPIC;
    (is_anthropic ? openai_write_messages_error : openai_write_error)(out, error);
}

/* ---- Before the body ---- */

static bool is_method(const http_request *request, const char *method) {
    return strcmp(request->method, method) == 0;
}

static const char *allowed_methods(const route *entry) {
    return entry->traits & POST ? "POST, OPTIONS" : "GET, HEAD, OPTIONS";
}

static bool check_caller(const server *owner, http_connection *connection, const route *entry,
                         openai_error *error) {
    const server_options *options = owner->options;
    const http_request *request = http_request_of(connection);
    bool is_probe = entry->traits & IS_PROBE;
    http_add_header(connection, "Vary", "Origin");
    if (!is_probe && !check_host(options, owner->listening->is_loopback, request, error)) {
        return false;
    }
    if (!check_origin(options, request, error)) return false;
    if (request->headers[HTTP_ORIGIN]) {
        http_add_header(connection, "Access-Control-Allow-Origin", request->headers[HTTP_ORIGIN]);
        http_add_header(connection, "Access-Control-Expose-Headers", "Retry-After");
    }
    if (!is_probe && http_is_surplus(connection)) {
        return openai_fail(error, OPENAI_OVERLOADED, NULL, "the server is full, at %d connections",
                           options->max_connections);
    }
    if (entry->traits & IS_GAUGE && options->public_metrics) return true;
    /* A browser sends no key when it asks whether it may send one. */
    return entry->traits & NEEDS_NO_KEY || is_method(request, "OPTIONS") ||
           check_api_key(options, request, error);
}

static bool check_route(http_connection *connection, const route *entry, openai_error *error) {
    const http_request *request = http_request_of(connection);
    if (!entry->path) {
        return openai_fail(error, OPENAI_ROUTE_NOT_FOUND, NULL, "there is no route %.256s",
                           request->path);
    }
    bool fits = entry->traits & POST ? is_method(request, "POST")
                                     : is_method(request, "GET") || is_method(request, "HEAD");
    if (fits) return true;
    http_add_header(connection, "Allow", allowed_methods(entry));
    return is_method(request, "OPTIONS") ||
           openai_fail(error, OPENAI_WRONG_METHOD, NULL, "%.256s takes %s, not %.32s",
                       request->path, entry->traits & POST ? "POST" : "GET", request->method);
}

static void serve_preflight(http_connection *connection, const route *entry) {
    const char *headers = http_request_of(connection)->headers[HTTP_REQUESTED_HEADERS];
    if (headers) http_add_header(connection, "Access-Control-Allow-Headers", headers);
    http_add_header(connection, "Access-Control-Allow-Methods", allowed_methods(entry));
    http_add_header(connection, "Access-Control-Max-Age", "600");
    http_reply(connection, NULL, &(buffer){0});
}

/* Only a POST that has passed every check has its body read. */
void route_head(void *context, http_connection *connection) {
    const http_request *request = http_request_of(connection);
    const route *entry = find_route(request->path);
    openai_error error;
    if (!check_caller(context, connection, entry, &error) ||
        !check_route(connection, entry, &error)) {
        http_reply_error(connection, &error);
    } else if (is_method(request, "OPTIONS")) {
        serve_preflight(connection, entry);
    } else if (!(entry->traits & POST)) {
        entry->serve(context, connection);
    }
}

void route_request(void *context, http_connection *connection) {
    find_route(http_request_of(connection)->path)->serve(context, connection);
}
