/* Finds a request's route, and turns away those that may not use it. */
#ifndef KEEL_SERVER_ROUTES_H
#define KEEL_SERVER_ROUTES_H

#include "server/state.h"

/* The handlers of http_settings, whose context is the server. */
void route_head(void *context, http_connection *connection);
void route_request(void *context, http_connection *connection);

/* health_check on the server's engine, now. */
bool check_engine(server *owner, openai_error *error);
void route_write_error(const char *path, buffer *out, const openai_error *error);

#endif
