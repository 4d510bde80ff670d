/* The routes that run the model. */
#ifndef KEEL_SERVER_GENERATION_H
#define KEEL_SERVER_GENERATION_H

#include "server/state.h"

void serve_completion(server *owner, http_connection *connection);
void serve_chat_completion(server *owner, http_connection *connection);
void serve_embeddings(server *owner, http_connection *connection);
void serve_response(server *owner, http_connection *connection);
void serve_message(server *owner, http_connection *connection);

#endif
