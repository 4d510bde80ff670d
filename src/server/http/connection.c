/* One connection, from request to request. Its socket is always read, since that is how a hang-up
 * shows, and it is written at once instead of after a turn of the loop. */
#include "server/http/connection.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/socket.h>
#include <unistd.h>

#include "server/clock.h"

enum {
    READ_BYTES = 64 << 10,
    MOST_EARLY_BYTES = 64 << 10,
    BYTES_PER_DEADLINE = 64 << 10,
    BRIEF_SECONDS = 5 /* for a connection that is surplus or closing */
};

static bool must_wait(void) {
    return errno == EAGAIN || errno == EINTR;
}

static void set_deadline(http_connection *connection) {
    double seconds = connection->server->settings.timeout;
    bool brief = connection->surplus || connection->phase == CONNECTION_CLOSING;
    connection->bytes_moved = 0;
    start_timer(connection->deadline, brief && seconds > BRIEF_SECONDS ? BRIEF_SECONDS : seconds);
}

/* A byte now and then earns no more time. */
static void note_progress(http_connection *connection, size_t bytes) {
    connection->bytes_moved += bytes;
    if (connection->bytes_moved < BYTES_PER_DEADLINE) return;
    set_deadline(connection);
    connection_note_reading(connection);
}

static bool is_idle(const http_connection *connection) {
    return connection->phase == CONNECTION_READING && !connection->request.head_bytes;
}

static void count_held_bytes(http_connection *connection) {
    size_t held = held_size(connection->request.body.length);
    connection->server->held_bytes += held - connection->held_bytes;
    connection->held_bytes = held;
}

static void forget_request(http_connection *connection) {
    http_request_clear(&connection->request);
    count_held_bytes(connection);
}

/* ---- Reading ---- */

static void accept_head(http_connection *connection) {
    const http_settings *settings = &connection->server->settings;
    const http_request *request = &connection->request;
    settings->on_head(settings->context, connection);
    if (connection->phase != CONNECTION_READING || request->next == HTTP_END) return;
    set_deadline(connection);
    const char *expect = request->headers[HTTP_EXPECT];
    if (expect && strcasecmp(expect, "100-continue") == 0 && !request->is_http_1_0) {
        static const char go_on[] = "HTTP/1.1 100 Continue\r\n\r\n";
        if (evbuffer_add(connection->output, go_on, sizeof go_on - 1)) connection->broken = true;
        connection_flush(connection);
    }
}

static void accept_request(http_connection *connection) {
    const http_settings *settings = &connection->server->settings;
    connection->phase = CONNECTION_ANSWERING;
    if (http_is_flushed(connection)) event_del(connection->deadline);
    settings->on_request(settings->context, connection);
}

static http_progress read_request(http_connection *connection, const char **at, const char *end,
                                  openai_error *error) {
    http_progress progress = http_request_read(&connection->request, at, end, error);
    count_held_bytes(connection);
    if (!connection->held_bytes || connection->server->held_bytes <= HTTP_MAX_HELD_BYTES) {
        return progress;
    }
    openai_fail(error, OPENAI_OVERLOADED, NULL, "the server holds %d MiB of requests already",
                HTTP_MAX_HELD_BYTES >> 20);
    return HTTP_REFUSED;
}

/* A client that pipelines too much has to send it again on a new connection. */
static void keep_early_input(http_connection *connection, const char *bytes, size_t length) {
    buffer *early = &connection->early_input;
    if (!length || connection->has_unread_input) return;
    buffer_append(early, bytes, length);
    if (early->failed || early->length > MOST_EARLY_BYTES) {
        connection->has_unread_input = connection->is_last_request = true;
    }
}

static void take_input(http_connection *connection, const char *at, const char *end) {
    while (connection->phase == CONNECTION_READING) {
        openai_error error;
        switch (read_request(connection, &at, end, &error)) {
        case HTTP_NEEDS_MORE: return;
        case HTTP_HEAD_READ: accept_head(connection); break;
        case HTTP_ALL_READ: accept_request(connection); break;
        case HTTP_REFUSED: http_reply_error(connection, &error); break;
        }
    }
    keep_early_input(connection, at, (size_t)(end - at));
}

static void on_readable(evutil_socket_t socket, short events, void *argument) {
    (void)events;
    http_connection *connection = argument;
    char bytes[READ_BYTES];
    ssize_t count = recv(socket, bytes, sizeof bytes, 0);
    if (count < 0 && must_wait()) return;
    if (count <= 0) {
        connection_close(connection);
        return;
    }
    if (connection->phase == CONNECTION_READING) note_progress(connection, (size_t)count);
    take_input(connection, bytes, bytes + count);
}

static void on_deadline(evutil_socket_t socket, short events, void *argument) {
    (void)socket, (void)events;
    http_connection *connection = argument;
    if (connection->phase != CONNECTION_READING || is_idle(connection)) {
        connection_close(connection);
        return;
    }
    openai_error error;
    openai_fail(&error, OPENAI_TIMEOUT, NULL, "the request took too long to arrive");
    http_reply_error(connection, &error);
}

/* ---- Writing ---- */

static size_t send_output(http_connection *connection) {
    if (connection->broken || http_is_flushed(connection)) return 0;
    int count = evbuffer_write(connection->output, connection->socket);
    if (count < 0 && !must_wait()) connection->broken = true;
    return count > 0 ? (size_t)count : 0;
}

void connection_flush(http_connection *connection) {
    bool was_waiting = event_pending(connection->writable, EV_WRITE, NULL);
    const size_t length = evbuffer_get_length(connection->output);
    if (length > connection->output_bytes) connection->output_bytes = length;
    if (!was_waiting) send_output(connection);
    connection_count_unread(connection);
    if (connection->broken || http_is_flushed(connection)) {
        bool goes_on = !connection->broken && connection->phase != CONNECTION_ANSWERED;
        if (!goes_on) event_active(connection->writable, EV_WRITE, 0);
    } else if (!was_waiting) {
        set_deadline(connection);
        event_add(connection->writable, NULL);
    }
}

/* Closing a socket with unread input would reset it, and the client could lose the reply. */
static void begin_closing(http_connection *connection) {
    if (!connection->has_unread_input && !connection->early_input.length) {
        connection_close(connection);
        return;
    }
    connection->phase = CONNECTION_CLOSING;
    shutdown(connection->socket, SHUT_WR);
    set_deadline(connection);
}

static void await_request(http_connection *connection) {
    connection->phase = CONNECTION_READING;
    set_deadline(connection);
    buffer early = connection->early_input;
    connection->early_input = (buffer){0};
    if (early.length) take_input(connection, early.data, early.data + early.length);
    buffer_free(&early);
}

static void on_writable(evutil_socket_t socket, short events, void *argument) {
    (void)socket, (void)events;
    http_connection *connection = argument;
    note_progress(connection, send_output(connection));
    connection_count_unread(connection);
    if (connection->broken) {
        connection_close(connection);
    } else if (!http_is_flushed(connection)) {
        event_add(connection->writable, NULL);
    } else if (connection->phase == CONNECTION_ANSWERED) {
        forget_request(connection);
        (connection->is_last_request ? begin_closing : await_request)(connection);
    } else if (connection->phase == CONNECTION_ANSWERING) {
        event_del(connection->deadline);
        http_watcher watcher = connection->watcher;
        if (watcher.on_flushed) watcher.on_flushed(watcher.argument);
    }
}

/* ---- Coming and going ---- */

void connection_open(http_server *server, int socket) {
    http_connection *connection = calloc(1, sizeof *connection);
    if (!connection) {
        close(socket);
        return;
    }
    size_t regular_count = server->connection_count - server->surplus_count;
    bool surplus = regular_count >= (size_t)server->settings.max_connections;
    *connection = (http_connection){
        .server = server,
        .socket = socket,
        .readable = event_new(server->base, socket, EV_READ | EV_PERSIST, on_readable, connection),
        .writable = event_new(server->base, socket, EV_WRITE, on_writable, connection),
        .deadline = evtimer_new(server->base, on_deadline, connection),
        .surplus = surplus,
        .is_last_request = surplus,
        .output = evbuffer_new(),
    };
    LIST_INSERT_HEAD(&server->connections, connection, link);
    server->connection_count++;
    server->surplus_count += surplus;
    if (!connection->readable || !connection->writable || !connection->deadline ||
        !connection->output || event_add(connection->readable, NULL) != 0) {
        connection_close(connection);
        return;
    }
    set_deadline(connection);
    http_server_recount(server);
}

void connection_close(http_connection *connection) {
    http_server *server = connection->server;
    http_watcher watcher = connection->watcher;
    if (watcher.on_hang_up) watcher.on_hang_up(watcher.argument);
    connection->broken = true;
    connection_count_unread(connection);
    free_event(connection->readable);
    free_event(connection->writable);
    free_event(connection->deadline);
    if (connection->output) evbuffer_free(connection->output);
    close(connection->socket);
    forget_request(connection);
    buffer_free(&connection->early_input);
    buffer_free(&connection->reply_headers);
    LIST_REMOVE(connection, link);
    server->connection_count--;
    server->surplus_count -= connection->surplus;
    free(connection);
    http_server_recount(server);
}

void connection_drain(http_connection *connection) {
    char byte;
    connection->is_last_request = true;
    if (is_idle(connection) && recv(connection->socket, &byte, 1, MSG_PEEK) <= 0) {
        connection_close(connection);
    }
}

/* ---- For handlers ---- */

const http_request *http_request_of(const http_connection *connection) {
    return &connection->request;
}

bool http_is_surplus(const http_connection *connection) {
    return connection->surplus;
}

buffer http_take_body(http_connection *connection) {
    buffer body = connection->request.body;
    connection->request.body = (buffer){0};
    connection->held_bytes = 0;
    return body;
}

void http_watch(http_connection *connection, http_watcher watcher) {
    connection->watcher = watcher;
}

bool http_is_flushed(const http_connection *connection) {
    return evbuffer_get_length(connection->output) == 0;
}
