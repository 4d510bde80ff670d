#include "server/listener.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "server/http/http.h"

enum { OTHER_FILES = 128 }; /* the GPU's driver opens dozens */

static bool is_loopback(const struct sockaddr *address) {
    if (address->sa_family == AF_INET6) {
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
    }
    uint32_t number = ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr);
    return number >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

static bool describe(listener *opened) {
    struct sockaddr_storage storage = {0};
    struct sockaddr *address = (struct sockaddr *)&storage;
    socklen_t length = sizeof storage;
    char host[64], port[8];
    if (getsockname(opened->socket, address, &length) != 0 ||
        getnameinfo(address, length, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
        return false;
    }
    bool bracketed = address->sa_family == AF_INET6;
    snprintf(opened->url, sizeof opened->url, bracketed ? "http://[%s]:%s" : "http://%s:%s", host,
             port);
    return true;
}

/* Returns an errno, or 0. */
static int listen_at(listener *opened, const struct addrinfo *address) {
    const int on = 1;
    opened->socket = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (opened->socket < 0) return errno;
    opened->is_loopback = is_loopback(address->ai_addr);
    if (setsockopt(opened->socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        bind(opened->socket, address->ai_addr, address->ai_addrlen) == 0 &&
        listen(opened->socket, SOMAXCONN) == 0 && describe(opened)) {
        return 0;
    }
    int cause = errno;
    close(opened->socket);
    return cause;
}

/* Of a name's addresses, every client can reach one in IPv4. */
static const struct addrinfo *choose_address(const struct addrinfo *addresses) {
    for (const struct addrinfo *address = addresses; address; address = address->ai_next) {
        if (address->ai_family == AF_INET) return address;
    }
    return addresses;
}

static bool refuse(keel_error *error, const char *host, int32_t port, const char *reason) {
    *error = (keel_error){.status = KEEL_INVALID_ARGUMENT};
    snprintf(error->message, sizeof error->message, "cannot listen on port %d of %s: %s", port,
             host, reason);
    return false;
}

bool listener_open(listener *opened, const char *host, int32_t port, keel_error *error) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *addresses;
    int cause = getaddrinfo(host, service, &hints, &addresses);
    if (cause) return refuse(error, host, port, gai_strerror(cause));
    cause = listen_at(opened, choose_address(addresses));
    freeaddrinfo(addresses);
    if (cause == EADDRINUSE) {
        return refuse(error, host, port, "it is in use; choose another with --port");
    }
    return !cause || refuse(error, host, port, strerror(cause));
}

int32_t make_room_for_connections(int32_t wanted) {
    const rlim_t spare = HTTP_SURPLUS_CONNECTIONS + OTHER_FILES, needed = (rlim_t)wanted + spare;
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= needed) return wanted;
    struct rlimit raised = {needed < limit.rlim_max ? needed : limit.rlim_max, limit.rlim_max};
    if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
    return limit.rlim_cur > spare ? (int32_t)(limit.rlim_cur - spare) : 1;
}
