/* The names under which the model is served. */
#ifndef KEEL_SERVER_MODELS_H
#define KEEL_SERVER_MODELS_H

#include "server/state.h"

#define MODEL_PATH "/v1/models/"

/* Whether a body's `model`, if it has one, names what is served. Any thread may ask. */
bool check_model_field(const server *owner, const json_t *body, openai_error *error);

void serve_model_list(server *owner, http_connection *connection);

/* The model and the engine's settings. */
void serve_info(server *owner, http_connection *connection);

/* The path is MODEL_PATH and a name. */
void serve_model(server *owner, http_connection *connection);

#endif
