/* Many HTTP requests at once to one OpenAI-style server, on one thread. It follows no redirect and
 * uses no proxy, so the API key goes only to the host that the user named. */
#ifndef KEEL_CLI_BENCH_CLIENT_H
#define KEEL_CLI_BENCH_CLIENT_H

#include "openai/buffer.h"

enum { FAILURE_SIZE = 320 };

typedef struct bench_client bench_client;
typedef struct exchange exchange;

/* A request and its response. Zero-initialize it, and keep it in place until it has ended. */
struct exchange {
    buffer body;     /* to POST; if it is empty, the request is a GET */
    buffer received; /* the response's body, less what on_data has removed */

    /* Optional. Runs when more of a successful response has come. */
    void (*on_data)(exchange *self);

    long status;                /* of the response, once it has ended; or 0 */
    char failure[FAILURE_SIZE]; /* empty unless it failed */
    void *handle;               /* the client's */
};

/* `url` is the server's root, with or without /v1. Reports any failure and returns an exit status.
 * Close the client in either case. */
int bench_client_open(const char *url, const char *api_key, int32_t timeout_seconds,
                      bench_client **client);
void bench_client_close(bench_client *client);

/* The URL that routes are relative to. It ends in /v1. */
const char *bench_client_url(const bench_client *client);

/* Starts a request to a route such as "/models". Returns false if there is no memory for it. */
bool bench_client_start(bench_client *client, const char *route, exchange *request);

/* Returns an exchange that has ended. Failing that, waits for the network for at most `seconds`,
 * handles what it brings, and returns NULL. */
exchange *bench_client_poll(bench_client *client, double seconds);

/* Writes the name of the first model that the server lists. If it returns false, `listing` has the
 * failure. That needs no freeing. */
bool bench_client_find_model(bench_client *client, buffer *name, exchange *listing);

/* Keeps the first failure. From on_data, it also ends the exchange. */
void exchange_fail(exchange *request, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Frees the buffers of an exchange that is not running. */
void exchange_free(exchange *request);

#endif
