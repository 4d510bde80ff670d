/* Keeps the replies that wait for their clients within a limit. */
#include "server/http/connection.h"

static void set_unread(http_connection *connection, size_t bytes) {
    http_server *server = connection->server;
    if (bytes && !connection->unread_bytes) {
        TAILQ_INSERT_TAIL(&server->laggards, connection, laggard_link);
    } else if (!bytes && connection->unread_bytes) {
        TAILQ_REMOVE(&server->laggards, connection, laggard_link);
    }
    server->unread_bytes += bytes - connection->unread_bytes;
    connection->unread_bytes = bytes;
}

/* A broken connection is closed in the loop's next turn, when no handler is using it. */
static void shed_laggards(http_server *server) {
    while (server->unread_bytes > server->settings.max_unread_bytes) {
        http_connection *slowest = TAILQ_FIRST(&server->laggards);
        if (!TAILQ_NEXT(slowest, laggard_link)) return;
        slowest->broken = true;
        set_unread(slowest, 0);
        event_active(slowest->writable, EV_WRITE, 0);
    }
}

void connection_count_unread(http_connection *connection) {
    if (connection->broken || http_is_flushed(connection))
        connection->output_bytes = connection->backlog_bytes = 0;
    set_unread(connection, held_size(connection->output_bytes + connection->backlog_bytes));
    shed_laggards(connection->server);
}

void connection_note_reading(http_connection *connection) {
    const size_t bytes = connection->unread_bytes;
    set_unread(connection, 0);
    set_unread(connection, bytes);
}

void http_note_backlog(http_connection *connection, size_t bytes) {
    connection->backlog_bytes = bytes;
    connection_count_unread(connection);
}
