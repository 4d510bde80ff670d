/* A request whose reply has to wait for workers, and which may outlive its connection. A route
 * embeds it as the first member of its own state. */
#ifndef KEEL_SERVER_TASK_H
#define KEEL_SERVER_TASK_H

#include "server/state.h"

typedef struct task task;

typedef struct task_kind {
    size_t size; /* of the route's state */
    /* On a worker: acts on the body, whose `model` has been checked. */
    bool (*begin)(task *self, json_t *body, openai_error *error);
    /* On the loop, whenever a worker hands the task back or its connection has been flushed. */
    void (*resume)(task *self);
    /* On the loop: frees what the route's state holds. May be NULL. */
    void (*clean_up)(task *self);
    /* On the loop: writes the last events of a stream that fails. NULL if the route never streams.
     */
    void (*write_failure)(const task *self, const openai_error *error, buffer *out);
} task_kind;

struct task {
    const task_kind *kind;
    server *server;
    http_connection *connection; /* NULL once the reply is complete or the client has gone */
    atomic_bool abandoned;       /* the same, for workers to read */
    bool streams;                /* server-sent events have begun */
    buffer output;

    bool away; /* a worker has the task, and the loop touches nothing that the worker does */
    job job;
    buffer body;
    size_t body_length;
    /* `begin` may set this to the rest of its work, which then runs on a compiler's thread. */
    bool (*compile)(task *self, openai_error *error);
    bool failed;
    openai_error error;
    LIST_ENTRY(task) link;
};

/* A task with zeroed state, or NULL after replying that there is no memory. */
task *task_create(server *owner, http_connection *connection, const task_kind *kind);

/* Hands the request's body to a worker. */
void task_begin(task *self);

/* Hands the task, which is the argument of `work`, to a worker to write about `bytes`. */
void task_send_away(task *self, void (*work)(void *self), size_t bytes);

/* Answers with a stream of server-sent events. */
void task_begin_stream(task *self);

/* Each of these completes the reply, and frees the task as soon as no worker has it. task_finish
 * sends `output`: a JSON body, or the last events of a stream. */
void task_finish(task *self);
void task_fail(task *self, const openai_error *error);

#endif
