/* Accepts connections while there is room for them. */
#include <event2/listener.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <unistd.h>

#include "server/clock.h"
#include "server/http/connection.h"

static const double PAUSE_SECONDS = 0.1;

void http_server_recount(http_server *server) {
    if (!server->listener) {
        if (!server->connection_count) event_base_loopbreak(server->base);
    } else if (server->connection_count <
               (size_t)server->settings.max_connections + HTTP_SURPLUS_CONNECTIONS) {
        evconnlistener_enable(server->listener);
    } else {
        evconnlistener_disable(server->listener);
    }
}

static void on_accept(struct evconnlistener *listener, evutil_socket_t socket,
                      struct sockaddr *address, int address_length, void *server) {
    (void)listener, (void)address, (void)address_length;
    const int on = 1;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    connection_open(server, socket);
}

/* The system is out of descriptors or memory, and trying again at once would spin. */
static void on_accept_error(struct evconnlistener *listener, void *argument) {
    http_server *server = argument;
    evconnlistener_disable(listener);
    start_timer(server->listen_again, PAUSE_SECONDS);
}

static void on_listen_again(evutil_socket_t socket, short events, void *server) {
    (void)socket, (void)events;
    http_server_recount(server);
}

http_server *http_server_create(struct event_base *base, int socket,
                                const http_settings *settings) {
    http_server *server = calloc(1, sizeof *server);
    const unsigned flags = LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC;
    if (server) {
        server->base = base;
        server->settings = *settings;
        TAILQ_INIT(&server->laggards);
        server->listen_again = evtimer_new(base, on_listen_again, server);
    }
    if (server && server->listen_again) {
        server->listener = evconnlistener_new(base, on_accept, server, flags, 0, socket);
    }
    if (!server || !server->listener) {
        close(socket);
        http_server_destroy(server);
        return NULL;
    }
    evconnlistener_set_error_cb(server->listener, on_accept_error);
    return server;
}

static void stop_listening(http_server *server, void (*end)(http_connection *connection)) {
    if (server->listener) evconnlistener_free(server->listener);
    server->listener = NULL;
    for (http_connection *connection = LIST_FIRST(&server->connections), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, link);
        end(connection);
    }
}

void http_server_drain(http_server *server) {
    stop_listening(server, connection_drain);
    http_server_recount(server);
}

void http_server_close(http_server *server) {
    stop_listening(server, connection_close);
}

void http_server_destroy(http_server *server) {
    if (!server) return;
    free_event(server->listen_again);
    free(server);
}

http_load http_server_load(const http_server *server) {
    return (http_load){server->connection_count, server->held_bytes, server->unread_bytes};
}

void http_release_body(http_server *server, size_t length) {
    server->held_bytes -= held_size(length);
}
