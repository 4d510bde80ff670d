/* An HTTP/1.1 server on libevent's loop. Everything here belongs to the loop's thread, and no
 * function on a connection calls a handler or frees the connection before it returns.
 *
 * libevent's own server, evhttp, is not used because in version 2.1 it answers a malformed or
 * oversized request in HTML, and reads every body in full before anyone may refuse it. */
#ifndef KEEL_SERVER_HTTP_HTTP_H
#define KEEL_SERVER_HTTP_HTTP_H

#include <event2/event.h>

#include "server/http/request.h"

enum {
    /* Connections past the limit that are still accepted, so that they can be told why not. */
    HTTP_SURPLUS_CONNECTIONS = 64,
    /* A body up to this size is always taken. Larger ones share HTTP_MAX_HELD_BYTES, from their
     * first byte until they are released. */
    HTTP_SMALL_BODY_BYTES = 64 << 10,
    HTTP_MAX_HELD_BYTES = 256 << 20
};

typedef struct http_server http_server;
typedef struct http_connection http_connection;

typedef struct http_settings {
    int32_t max_connections;
    size_t max_unread_bytes; /* see http_note_backlog */
    double timeout; /* seconds that a client may take over a head, or over 64 KiB of a body */

    void *context;
    /* Sees a request before its body is read. A reply from here is the request's only one. */
    void (*on_head)(void *context, http_connection *connection);
    /* Replies to a whole request, or watches the connection and replies later. */
    void (*on_request)(void *context, http_connection *connection);
    /* Writes the body of an error. `path` is NULL if the request has none yet. */
    void (*write_error)(const char *path, buffer *out, const openai_error *error);
} http_settings;

/* Accepts connections on a listening socket, which it takes over. NULL if there is no memory. */
http_server *http_server_create(struct event_base *base, int socket, const http_settings *settings);

/* Stops listening, closes each connection once it is idle, and then breaks the loop. */
void http_server_drain(http_server *server);

/* Stops listening and hangs up on everyone. */
void http_server_close(http_server *server);

/* Close it first. Accepts NULL. */
void http_server_destroy(http_server *server);

typedef struct http_load {
    size_t connections, held_bytes, unread_bytes;
} http_load;

http_load http_server_load(const http_server *server);

/* ---- Requests ---- */

const http_request *http_request_of(const http_connection *connection);

/* Whether the connection came when there were `max_connections` already. It gets one request. */
bool http_is_surplus(const http_connection *connection);

/* Hands over the request's body. Call http_release_body with its length when it is freed. */
buffer http_take_body(http_connection *connection);
void http_release_body(http_server *server, size_t length);

typedef struct http_watcher {
    void *argument;
    void (*on_hang_up)(void *argument); /* the connection is gone, and must not be used again */
    void (*on_flushed)(void *argument); /* http_is_flushed has become true; may be NULL */
} http_watcher;

/* Lasts until the reply is complete. */
void http_watch(http_connection *connection, http_watcher watcher);

/* ---- Replies ---- */

/* Adds a header to the coming reply. The value must hold no line break. */
void http_add_header(http_connection *connection, const char *name, const char *value);

/* Each of these completes the reply, after which the caller must not use the connection.
 * http_reply takes over the body, and answers with an error if that has `failed`. */
void http_reply(http_connection *connection, const char *content_type, buffer *body);
void http_reply_error(http_connection *connection, const openai_error *error);

/* A reply of unknown length. http_stream_write empties `data` but may leave it its memory. */
void http_stream_begin(http_connection *connection, const char *content_type);
void http_stream_write(http_connection *connection, buffer *data, bool is_last);

/* Whether the system has taken everything written so far. */
bool http_is_flushed(const http_connection *connection);

/* Says how much memory a handler holds because its connection is not flushed. That and the output
 * are unread. Past `max_unread_bytes` in all, the clients that have not read for the longest are
 * hung up on, but never the last. As with bodies, small amounts do not count. */
void http_note_backlog(http_connection *connection, size_t bytes);

#endif
