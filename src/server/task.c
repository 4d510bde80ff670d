#include "server/task.h"

#include <stdlib.h>

#include "server/clock.h"
#include "server/models.h"

static void let_go_of_connection(task *self) {
    self->connection = NULL;
    self->abandoned = true;
    if (self->away) return;
    if (self->kind->clean_up) self->kind->clean_up(self);
    LIST_REMOVE(self, link);
    free_event(self->job.done);
    buffer_free(&self->output);
    free(self);
}

static void on_hang_up(void *argument) {
    task *self = argument;
    self->server->metrics.hang_ups++;
    let_go_of_connection(self);
}

static void on_flushed(void *argument) {
    task *self = argument;
    if (!self->away) self->kind->resume(self);
}

static void hand_over(task *self, workers *pool, void (*work)(void *self), size_t bytes) {
    self->away = true;
    self->job.work = work;
    self->job.argument = self;
    workers_submit(pool, &self->job, bytes);
}

static void run_compilation(void *argument) {
    task *self = argument;
    self->failed = self->abandoned || !self->compile(self, &self->error);
    self->compile = NULL;
}

static void on_handed_back(evutil_socket_t socket, short events, void *argument) {
    (void)socket, (void)events;
    task *self = argument;
    if (self->compile && self->connection) {
        /* The body still counts as held, since the call keeps the grammar's part of it. */
        hand_over(self, self->server->compilers, run_compilation, self->body_length);
        return;
    }
    self->away = false;
    http_release_body(self->server->http, self->body_length);
    self->body_length = 0;
    if (!self->connection) {
        let_go_of_connection(self);
    } else if (self->failed) {
        task_fail(self, &self->error);
    } else {
        self->kind->resume(self);
    }
}

task *task_create(server *owner, http_connection *connection, const task_kind *kind) {
    task *self = calloc(1, kind->size);
    if (self) self->job.done = event_new(owner->base, -1, 0, on_handed_back, self);
    if (!self || !self->job.done) {
        free(self);
        openai_error error;
        fail_for_memory(&error);
        http_reply_error(connection, &error);
        return NULL;
    }
    self->kind = kind;
    self->server = owner;
    self->connection = connection;
    LIST_INSERT_HEAD(&owner->tasks, self, link);
    http_watch(connection, (http_watcher){self, on_hang_up, on_flushed});
    return self;
}

void task_send_away(task *self, void (*work)(void *self), size_t bytes) {
    hand_over(self, self->server->writers, work, bytes);
}

static void read_body(void *argument) {
    task *self = argument;
    const char *text = self->body.data ? self->body.data : "";
    json_t *body =
        self->abandoned ? NULL : openai_parse_json(text, self->body.length, &self->error);
    buffer_free(&self->body);
    self->failed = !body || !check_model_field(self->server, body, &self->error) ||
                   !self->kind->begin(self, body, &self->error);
    json_decref(body);
}

void task_begin(task *self) {
    self->body = http_take_body(self->connection);
    self->body_length = self->body.length;
    hand_over(self, self->server->readers, read_body, self->body_length);
}

void task_begin_stream(task *self) {
    self->streams = true;
    http_stream_begin(self->connection, "text/event-stream; charset=utf-8");
}

void task_finish(task *self) {
    if (self->streams) {
        http_stream_write(self->connection, &self->output, true);
    } else {
        http_reply(self->connection, "application/json", &self->output);
    }
    let_go_of_connection(self);
}

void task_fail(task *self, const openai_error *error) {
    if (self->streams) {
        buffer events = {0};
        self->kind->write_failure(self, error, &events);
        http_stream_write(self->connection, &events, true);
        buffer_free(&events);
    } else {
        http_reply_error(self->connection, error);
    }
    let_go_of_connection(self);
}
