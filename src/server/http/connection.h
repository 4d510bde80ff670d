/* What the files of the HTTP server share. */
#ifndef KEEL_SERVER_HTTP_CONNECTION_H
#define KEEL_SERVER_HTTP_CONNECTION_H

#include <event2/buffer.h>
#include <sys/queue.h>

#include "server/http/http.h"

typedef enum connection_phase {
    CONNECTION_READING,   /* a request, or nothing yet */
    CONNECTION_ANSWERING, /* a handler owes the reply, or the rest of it */
    CONNECTION_ANSWERED,  /* all of the reply is in `output` */
    CONNECTION_CLOSING    /* all of it is sent, and the client should close */
} connection_phase;

struct http_connection {
    http_server *server;
    LIST_ENTRY(http_connection) link;
    int socket;
    struct event *readable, *writable;
    struct event *deadline; /* pending whenever it is the client that we wait for */
    size_t bytes_moved;     /* since the deadline was set */
    connection_phase phase;
    bool surplus, is_last_request, broken;
    bool has_unread_input; /* the client has sent, or may be sending, what we will not read */

    http_request request;
    size_t held_bytes;  /* its body's share of the server's */
    buffer early_input; /* what has come before its turn */

    http_watcher watcher;
    buffer reply_headers;
    struct evbuffer *output;
    /* Since it was last flushed: the most in `output`, which lets go of a body only at its end. */
    size_t output_bytes, backlog_bytes;
    size_t unread_bytes; /* its share of the server's */
    TAILQ_ENTRY(http_connection) laggard_link;
};

struct http_server {
    struct event_base *base;
    http_settings settings;
    struct evconnlistener *listener; /* NULL once it drains */
    struct event *listen_again;
    LIST_HEAD(, http_connection) connections;
    size_t connection_count, surplus_count, held_bytes, unread_bytes;
    TAILQ_HEAD(, http_connection) laggards; /* with unread bytes; who has read last comes last */
};

/* Takes over the socket, even if there is no memory to serve it. */
void connection_open(http_server *server, int socket);
void connection_close(http_connection *connection);

/* Closes the connection if it is between requests, and otherwise after the present one. */
void connection_drain(http_connection *connection);

/* Sends what the system will take of `output` now, and the rest when it can. */
void connection_flush(http_connection *connection);

/* Call it when the connection has been written to, flushed or broken. */
void connection_count_unread(http_connection *connection);

/* Call it when the client has read a fair amount. */
void connection_note_reading(http_connection *connection);

/* Call it when a connection has come or gone. */
void http_server_recount(http_server *server);

static inline size_t held_size(size_t body_length) {
    return body_length > HTTP_SMALL_BODY_BYTES ? body_length : 0;
}

#endif
