/* The listening socket, which is opened before the model so that a taken port shows at once. */
#ifndef KEEL_SERVER_LISTENER_H
#define KEEL_SERVER_LISTENER_H

#include "keel.h"

typedef struct listener {
    int socket;
    bool is_loopback;
    char url[96]; /* with the port that the system chose for port 0 */
} listener;

bool listener_open(listener *opened, const char *host, int32_t port, keel_error *error);

/* Raises the limit on open files as far as `wanted` connections need, and returns how many of them
 * the system allows. */
int32_t make_room_for_connections(int32_t wanted);

#endif
