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

static bool render_completion(task *self, json_t *body, openai_error *error) {
    return openai_render(self->server->service, OPENAI_COMPLETIONS, body, &self->output, error);
}

static bool render_chat(task *self, json_t *body, openai_error *error) {
    return openai_render(self->server->service, OPENAI_CHAT, body, &self->output, error);
}

static bool render_response(task *self, json_t *body, openai_error *error) {
    return openai_render(self->server->service, OPENAI_RESPONSES, body, &self->output, error);
}

static void serve(server *owner, http_connection *connection, const task_kind *kind) {
    task *self = task_create(owner, connection, kind);
    if (self) task_begin(self);
}

void serve_token_count(server *owner, http_connection *connection) {
    static const task_kind kind = {sizeof(task), count_tokens, task_finish, NULL, NULL};
    serve(owner, connection, &kind);
}

void serve_tokenize(server *owner, http_connection *connection) {
    static const task_kind kind = {sizeof(task), tokenize, task_finish, NULL, NULL};
    serve(owner, connection, &kind);
}

void serve_detokenize(server *owner, http_connection *connection) {
    static const task_kind kind = {sizeof(task), detokenize, task_finish, NULL, NULL};
    serve(owner, connection, &kind);
}

void serve_rendered_completion(server *owner, http_connection *connection) {
    static const task_kind kind = {sizeof(task), render_completion, task_finish, NULL, NULL};
    serve(owner, connection, &kind);
}

void serve_rendered_chat(server *owner, http_connection *connection) {
    static const task_kind kind = {sizeof(task), render_chat, task_finish, NULL, NULL};
    serve(owner, connection, &kind);
}

void serve_rendered_response(server *owner, http_connection *connection) {
    static const task_kind kind = {sizeof(task), render_response, task_finish, NULL, NULL};
    serve(owner, connection, &kind);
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
