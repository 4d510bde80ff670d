#include "server/tokenizer_routes.h"

#include "server/task.h"

static bool tokenize(task *self, json_t *body, openai_error *error) {
    return openai_tokenize(self->server->service, body, &self->output, error);
}

static bool detokenize(task *self, json_t *body, openai_error *error) {
    return openai_detokenize(self->server->service, body, &self->output, error);
}

static bool count_tokens(task *self, json_t *body, openai_error *error) {
    return openai_count_tokens(self->server->service, body, &self->output, error);
}

void serve_token_count(server *owner, http_connection *connection) {
    static const task_kind kind = {sizeof(task), count_tokens, task_finish, NULL, NULL};
    task *self = task_create(owner, connection, &kind);
    if (self) task_begin(self);
}

void serve_tokenize(server *owner, http_connection *connection) {
    static const task_kind kind = {sizeof(task), tokenize, task_finish, NULL, NULL};
    task *self = task_create(owner, connection, &kind);
    if (self) task_begin(self);
}

void serve_detokenize(server *owner, http_connection *connection) {
    static const task_kind kind = {sizeof(task), detokenize, task_finish, NULL, NULL};
    task *self = task_create(owner, connection, &kind);
    if (self) task_begin(self);
}

void serve_tokenizer_info(server *owner, http_connection *connection) {
    buffer body = {0};
    openai_error error;
    if (openai_tokenizer_info(owner->service, &body, &error)) {
        http_reply(connection, "application/json", &body);
    } else {
        http_reply_error(connection, &error);
    }
}
