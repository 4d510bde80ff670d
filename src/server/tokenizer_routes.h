/* The routes that lend the model's tokenizer to clients. */
#ifndef KEEL_SERVER_TOKENIZER_ROUTES_H
#define KEEL_SERVER_TOKENIZER_ROUTES_H

#include "server/state.h"

void serve_token_count(server *owner, http_connection *connection);
void serve_tokenize(server *owner, http_connection *connection);
void serve_detokenize(server *owner, http_connection *connection);
void serve_rendered_completion(server *owner, http_connection *connection);
void serve_rendered_chat(server *owner, http_connection *connection);
void serve_rendered_response(server *owner, http_connection *connection);
void serve_tokenizer_info(server *owner, http_connection *connection);

#endif
