/* A call's way from a request to its reply. Events are always taken in at once, but a stream's
 * chunks are written only when the client has taken the last ones. For a slow reader, tokens
 * therefore pile up in the call, where they are small, and later leave as one chunk. */
#include "server/generation.h"

#include <stdlib.h>

#include "server/clock.h"
#include "server/task.h"

enum {
    MOST_BYTES_ON_LOOP = 16 << 10, /* writing more than this is a worker's job */
    BYTES_AT_ONCE = 256 << 10,
    MOST_UNSENT_BYTES = 1 << 30
};

typedef struct generation {
    task task;
    openai_route route;
    size_t sequences; /* its share of the server's */
    openai_call *call;
    bool call_ended, reply_written;

    struct event *news; /* made active by the engine's thread */
    struct event *ping;
    double arrived, now, last_sent;
    double *last_token; /* for each choice; 0 before its first */
} generation;

/* ---- The call ---- */

/* A call is let in while there is room for one sequence, so that no valid call is too large for an
 * idle server. Before its body is read it counts as one. */
static bool take_places(generation *self, size_t count, openai_error *error) {
    server *owner = self->task.server;
    int32_t running = keel_engine_get_info(owner->service->engine)->max_num_seqs;
    int32_t queued = owner->options->max_queued_seqs;
    size_t taken = owner->sequences, others;
    do {
        others = taken - self->sequences;
        if (others >= (size_t)running + (size_t)queued) {
            return openai_fail(error, OPENAI_QUEUE_FULL, NULL,
                               "the server is full, at %d running and %d queued sequences", running,
                               queued);
        }
    } while (!atomic_compare_exchange_weak(&owner->sequences, &taken, others + count));
    self->sequences = count;
    return true;
}

static void observe(void *argument, size_t choice, const keel_event *event) {
    generation *self = argument;
    metrics *figures = &self->task.server->metrics;
    if (event->kind == KEEL_EVENT_TOKEN) {
        bool is_first = self->last_token[choice] == 0;
        double since = is_first ? self->arrived : self->last_token[choice];
        metrics_observe(figures, is_first ? TO_FIRST_TOKEN : BETWEEN_TOKENS, self->now - since);
        self->last_token[choice] = self->now;
    } else if (event->kind == KEEL_EVENT_FINISH) {
        metrics_count_finish(figures, event->finish_reason);
        metrics_observe(figures, END_TO_END, self->now - self->arrived);
        self->sequences--;
        self->task.server->sequences--;
    }
}

static void notify(void *news) {
    event_active(news, 0, 0);
}

static bool compile_and_submit(task *base, openai_error *error) {
    generation *self = (generation *)base;
    if (!openai_call_compile(self->call, error)) return false;
    const char *warning = openai_call_warning(self->call);
    if (warning) base->server->options->report("%s: %s", openai_call_id(self->call), warning);
    size_t choices = openai_call_choice_count(self->call);
    self->last_token = calloc(choices, sizeof *self->last_token);
    if (!self->last_token) return fail_for_memory(error);
    openai_call_observe(self->call, observe, self);
    return (choices == 1 || take_places(self, choices, error)) &&
           openai_call_submit(self->call, notify, self->news, error);
}

static bool begin(task *base, json_t *body, openai_error *error) {
    generation *self = (generation *)base;
    self->call = openai_call_read(base->server->service, self->route, body, error);
    if (!self->call) return false;
    if (!openai_call_may_compile_slowly(self->call)) return compile_and_submit(base, error);
    base->compile = compile_and_submit;
    return true;
}

static void clean_up(task *base) {
    generation *self = (generation *)base;
    openai_call_destroy(self->call); /* first, so that `news` is not made active again */
    free_event(self->news);
    free_event(self->ping);
    free(self->last_token);
    base->server->sequences -= self->sequences;
}

/* ---- Writing the reply, on the loop or on a worker ---- */

static void write_response(void *argument) {
    generation *self = argument;
    if (!self->task.abandoned) openai_call_response(self->call, &self->task.output);
    self->reply_written = true;
    openai_call_destroy(self->call);
    self->call = NULL;
}

/* Adds no further chunk once there are `enough` bytes. */
static void write_chunks(generation *self, size_t enough) {
    buffer *out = &self->task.output;
    while (out->length < enough) {
        if (openai_call_next_events(self->call, out)) continue;
        self->reply_written = self->call_ended;
        return;
    }
}

static void write_failure(const task *base, const openai_error *error, buffer *out) {
    openai_call_error_events(((const generation *)base)->call, error, out);
}

static void write_some_chunks(void *self) {
    write_chunks(self, BYTES_AT_ONCE);
}

/* ---- Moving on ---- */

/* Sends what has been written. Returns false if that was the end of the task. */
static bool send_output(generation *self) {
    task *base = &self->task;
    if (self->reply_written) {
        task_finish(base);
        return false;
    }
    if (base->output.length || base->output.failed) {
        http_stream_write(base->connection, &base->output, false);
        self->last_sent = self->now;
    }
    return true;
}

static void begin_stream(generation *self) {
    task_begin_stream(&self->task);
    self->last_sent = self->now;
    double interval = self->task.server->options->sse_ping_interval;
    if (interval > 0) start_timer(self->ping, interval);
}

/* Takes in the engine's events. Returns false if the call has failed, which ends the task. */
static bool pump(generation *self, size_t *unsent_bytes) {
    task *base = &self->task;
    self->call_ended = openai_call_pump(self->call);
    const openai_error *failure = openai_call_error(self->call);
    *unsent_bytes = openai_call_unwritten_bytes(self->call);
    if (failure) {
        base->server->options->report("%s: %s", openai_call_id(self->call), failure->message);
        task_fail(base, failure);
    } else if (*unsent_bytes > MOST_UNSENT_BYTES) {
        openai_fail(&base->error, OPENAI_TOO_LARGE, NULL,
                    "more than %d MiB of the reply are waiting to be sent; ask for less at a time",
                    MOST_UNSENT_BYTES >> 20);
        task_fail(base, &base->error);
    } else {
        return true;
    }
    return false;
}

static void resume(task *base) {
    generation *self = (generation *)base;
    self->now = monotonic_seconds();
    size_t bytes;
    if (!send_output(self)) return;
    if (!base->streams && openai_call_wants_stream(self->call)) begin_stream(self);
    if (!pump(self, &bytes)) return;
    if (base->streams && !http_is_flushed(base->connection)) {
        http_note_backlog(base->connection, openai_call_held_bytes(self->call));
        return;
    }
    if (!base->streams && !self->call_ended) return;

    if (bytes > MOST_BYTES_ON_LOOP) {
        task_send_away(base, base->streams ? write_some_chunks : write_response, bytes);
        return;
    }
    if (base->streams) {
        write_chunks(self, SIZE_MAX);
    } else {
        write_response(self);
    }
    send_output(self);
}

/* A task that is away looks for news when it comes back. */
static void on_news(evutil_socket_t socket, short events, void *argument) {
    (void)socket, (void)events;
    task *base = argument;
    if (!base->away) resume(base);
}

/* A comment keeps clients and proxies from giving up on a stream that has nothing to say yet. */
static void on_ping(evutil_socket_t socket, short events, void *argument) {
    (void)socket, (void)events;
    generation *self = argument;
    http_connection *connection = self->task.connection;
    if (!connection) return;
    double interval = self->task.server->options->sse_ping_interval, now = monotonic_seconds();
    if (now - self->last_sent >= interval) {
        buffer comment = {0};
        buffer_text(&comment, ": waiting\n\n");
        if (http_is_flushed(connection)) http_stream_write(connection, &comment, false);
        buffer_free(&comment);
        self->last_sent = now;
    }
    start_timer(self->ping, self->last_sent + interval - now);
}

static void serve(server *owner, http_connection *connection, openai_route route) {
    static const task_kind kind = {sizeof(generation), begin, resume, clean_up, write_failure};
    generation *self = (generation *)task_create(owner, connection, &kind);
    if (!self) return;
    self->route = route;
    self->arrived = monotonic_seconds();
    self->news = event_new(owner->base, -1, 0, on_news, self);
    self->ping = evtimer_new(owner->base, on_ping, self);
    openai_error error;
    if (self->news && self->ping ? take_places(self, 1, &error) : fail_for_memory(&error)) {
        task_begin(&self->task);
    } else {
        task_fail(&self->task, &error);
    }
}

void serve_completion(server *owner, http_connection *connection) {
    serve(owner, connection, OPENAI_COMPLETIONS);
}

void serve_chat_completion(server *owner, http_connection *connection) {
    serve(owner, connection, OPENAI_CHAT);
}

void serve_embeddings(server *owner, http_connection *connection) {
    serve(owner, connection, OPENAI_EMBEDDINGS);
}

void serve_response(server *owner, http_connection *connection) {
    serve(owner, connection, OPENAI_RESPONSES);
}

void serve_message(server *owner, http_connection *connection) {
    serve(owner, connection, OPENAI_MESSAGES);
}
