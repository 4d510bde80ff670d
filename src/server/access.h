/* Who may call the server. Each check fills in `error` when it returns false. */
#ifndef KEEL_SERVER_ACCESS_H
#define KEEL_SERVER_ACCESS_H

#include "server/http/request.h"
#include "server/server.h"

/* A web page can point a name of its own at 127.0.0.1, and then call a server there as its own
 * origin. So where only loopback protects the server, Host must be a name that no stranger owns. */
bool check_host(const server_options *options, bool on_loopback, const http_request *request,
                openai_error *error);

/* Passes a request with no Origin, from the server's own page, or from a configured origin. */
bool check_origin(const server_options *options, const http_request *request, openai_error *error);

bool check_api_key(const server_options *options, const http_request *request, openai_error *error);

#endif
