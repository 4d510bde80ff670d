/* Starts the server, runs its loop and shuts it down. */
#include <event2/thread.h>
#include <malloc.h>
#include <signal.h>
#include <unistd.h>

#include "server/clock.h"
#include "server/routes.h"
#include "server/task.h"

static const double WATCH_SECONDS = 1;
static const double LAST_WORDS_SECONDS = 1; /* for clients to hear that they are cut off */

typedef enum lifecycle_stage { SERVING, DRAINING, CUTTING_OFF } lifecycle_stage;

typedef struct lifecycle {
    server state;
    lifecycle_stage stage;
    bool unwell; /* as last reported */
    struct event *interrupt, *terminate, *stage_over, *watch;
} lifecycle;

static void on_watch(evutil_socket_t socket, short events, void *argument) {
    (void)socket, (void)events;
    lifecycle *life = argument;
    openai_error error;
    bool unwell = !check_engine(&life->state, &error);
    if (unwell != life->unwell) {
        life->state.options->report("%s", unwell ? error.message : "the engine is well again");
    }
    life->unwell = unwell;
}

/* ---- Shutting down ---- */

static void drain(lifecycle *life) {
    server *state = &life->state;
    http_server_drain(state->http);
    life->stage = DRAINING;
    size_t open = http_server_load(state->http).connections;
    if (open) {
        state->options->report("finishing %zu request%s; a second signal ends them now", open,
                               open == 1 ? "" : "s");
    }
    double timeout = state->options->shutdown_timeout;
    if (timeout > 0) start_timer(life->stage_over, timeout);
}

static void cut_off(lifecycle *life) {
    openai_error error;
    openai_fail(&error, OPENAI_SHUTTING_DOWN, NULL, "the server is shutting down");
    for (task *each = LIST_FIRST(&life->state.tasks), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        if (each->connection) task_fail(each, &error);
    }
    life->stage = CUTTING_OFF;
    start_timer(life->stage_over, LAST_WORDS_SECONDS);
}

static void on_next_stage(evutil_socket_t signal, short events, void *argument) {
    (void)signal, (void)events;
    lifecycle *life = argument;
    switch (life->stage) {
    case SERVING: drain(life); break;
    case DRAINING: cut_off(life); break;
    case CUTTING_OFF: event_base_loopbreak(life->state.base); break;
    }
}

/* ---- Starting and stopping ---- */

static bool start_events(lifecycle *life) {
    struct event_base *base = life->state.base;
    life->interrupt = evsignal_new(base, SIGINT, on_next_stage, life);
    life->terminate = evsignal_new(base, SIGTERM, on_next_stage, life);
    life->stage_over = evtimer_new(base, on_next_stage, life);
    life->watch = event_new(base, -1, EV_PERSIST, on_watch, life);
    if (!life->interrupt || !life->terminate || !life->stage_over || !life->watch) return false;
    start_timer(life->watch, WATCH_SECONDS);
    return event_add(life->interrupt, NULL) == 0 && event_add(life->terminate, NULL) == 0;
}

static bool start(lifecycle *life) {
    server *state = &life->state;
    if (evthread_use_pthreads() != 0 || !(state->base = event_base_new())) {
        close(state->listening->socket);
        return false;
    }
    const http_settings settings = {
        .max_connections = state->options->max_connections,
        .max_unread_bytes = (size_t)state->options->max_unread_mib << 20,
        .timeout = state->options->timeout,
        .context = state,
        .on_head = route_head,
        .on_request = route_request,
        route_write_error,
    };
    state->http = http_server_create(state->base, state->listening->socket, &settings);
    /* Each arena keeps what its threads once needed, and by default every worker gets its own. */
    mallopt(M_ARENA_MAX, 4);
    state->readers = workers_start(FEWEST_WORKERS);
    state->writers = workers_start(FEWEST_WORKERS);
    state->compilers = workers_start(MOST_WORKERS); /* so that cheap grammars pass costly ones */
    return state->http && state->readers && state->writers && state->compilers &&
           start_events(life);
}

static void stop(lifecycle *life) {
    server *state = &life->state;
    free_event(life->interrupt);
    free_event(life->terminate);
    free_event(life->stage_over);
    free_event(life->watch);
    if (state->http) http_server_close(state->http);
    workers_stop(state->readers);
    workers_stop(state->writers);
    workers_stop(state->compilers);
    /* The tasks that workers had are freed as they come back. */
    while (!LIST_EMPTY(&state->tasks)) event_base_loop(state->base, EVLOOP_NONBLOCK);
    http_server_destroy(state->http);
    if (state->base) event_base_free(state->base);
}

server_outcome server_run(const server_options *options, const listener *listening,
                          const openai_service *service) {
    lifecycle life = {
        .state = {.options = options, .listening = listening, .service = service},
    };
    life.state.started = time(NULL);
    bool started = start(&life);
    if (started) {
        options->report("listening on %s", listening->url);
        event_base_dispatch(life.state.base);
    } else {
        options->report("cannot start the server: out of memory, threads or files");
    }
    openai_error error;
    bool stuck = !check_engine(&life.state, &error) && error.code == OPENAI_ENGINE_STUCK;
    stop(&life);
    if (!started) return SERVER_NOT_STARTED;
    return stuck ? SERVER_ENGINE_STUCK : SERVER_STOPPED;
}
