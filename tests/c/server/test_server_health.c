/* A real server over a backend that the test can hold up or break, which the linker's
 * --wrap=kl_backend_create puts in place. */
#include <netinet/in.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backends/backend.h"
#include "base/error.h"
#include "server/health.h"
#include "server/server.h"
#include "support/testing.h"
#include "support/tiny_model.h"

/* ---- The backend. Each step reports that it has begun, and ends when the test allows. ---- */

static sem_t step_begun, step_allowed;
static atomic_bool device_broken;
static const kl_backend_methods *real;
static kl_backend_methods gated;

static keel_status wait_at_gate(kl_backend *backend, keel_error *error) {
    sem_post(&step_begun);
    sem_wait(&step_allowed);
    KL_TRY(real->wait(backend, error));
    return device_broken ? KL_FAIL(error, KEEL_DEVICE_FAILURE, "the kernel failed") : KEEL_OK;
}

__typeof__(kl_backend_create) __real_kl_backend_create, __wrap_kl_backend_create;

keel_status __wrap_kl_backend_create(const kl_plan *plan, int32_t context_length,
                                     const keel_options *options, kl_backend **backend,
                                     keel_error *error) {
    KL_TRY(__real_kl_backend_create(plan, context_length, options, backend, error));
    real = (*backend)->methods;
    gated = *real;
    gated.wait = wait_at_gate;
    (*backend)->methods = &gated;
    return KEEL_OK;
}

static void wait_for_step(void) {
    while (sem_wait(&step_begun) != 0) continue;
}

/* ---- The server and its client ---- */

typedef struct fixture {
    kl_path folder;
    openai_service service;
    server_options options;
    listener listening;
    struct sockaddr_in address;
    pthread_t thread;
    server_outcome outcome;
} fixture;

static void say_nothing(const char *format, ...) {
    (void)format;
}

static void *run_server(void *argument) {
    fixture *f = argument;
    f->outcome = server_run(&f->options, &f->listening, &f->service);
    return NULL;
}

static void start(fixture *f, float stall_timeout) {
    *f = (fixture){
        .service = {.model_name = "tiny", .defaults = OPENAI_NO_DEFAULTS},
        .options = {.host = "127.0.0.1",
                    .max_connections = 16,
                    .timeout = 300,
                    .stall_timeout = stall_timeout,
                    .shutdown_timeout = 0.01F,
                    .report = say_nothing},
    };
    sem_init(&step_begun, 0, 0);
    sem_init(&step_allowed, 0, 0);
    tiny_model shape = tiny_model_default();
    f->folder = tiny_model_write(&shape);
    keel_error error;
    keel_options options = {.size = sizeof options, .device = "cpu", .threads = 1};
    assert_ok(keel_model_open(f->folder.text, &f->service.model, &error));
    assert_ok(keel_engine_create(f->service.model, &options, &f->service.engine, &error));
    assert_true(listener_open(&f->listening, f->options.host, 0, &error));
    socklen_t length = sizeof f->address;
    assert_int_equal(getsockname(f->listening.socket, (struct sockaddr *)&f->address, &length), 0);
    assert_int_equal(pthread_create(&f->thread, NULL, run_server, f), 0);
}

static server_outcome stop(fixture *f) {
    kill(getpid(), SIGTERM);
    pthread_join(f->thread, NULL);
    sem_post(&step_allowed);
    keel_engine_destroy(f->service.engine);
    keel_model_close(f->service.model);
    tiny_model_remove(&f->folder);
    return f->outcome;
}

static int send_request(const fixture *f, const char *line, const char *body) {
    int client = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(client, (const struct sockaddr *)&f->address, sizeof f->address), 0);
    dprintf(client, "%s HTTP/1.0\r\nContent-Length: %zu\r\n\r\n%s", line, strlen(body), body);
    return client;
}

static bool reply_has(int client, const char *status, const char *text) {
    char reply[4096] = "";
    assert_true(recv(client, reply, sizeof reply - 1, MSG_WAITALL) > 0);
    close(client);
    return strstr(reply, status) == reply + strlen("HTTP/1.1 ") && strstr(reply, text);
}

static bool health_is(const fixture *f, const char *status, const char *text) {
    return reply_has(send_request(f, "GET /health", ""), status, text);
}

static void wait_for_health(const fixture *f, const char *status, const char *text) {
    while (!health_is(f, status, text)) usleep(10000);
}

/* Returns once the engine is inside the request's only step. */
static int start_step(const fixture *f) {
    int client = send_request(f, "POST /v1/completions", "{\"prompt\":[1],\"max_tokens\":1}");
    wait_for_step();
    return client;
}

/* ---- Tests ---- */

static void test_health_answers_during_a_step_and_follows_the_device(void **state) {
    (void)state;
    fixture f;
    start(&f, 300);
    int client = start_step(&f);
    assert_true(health_is(&f, "200", "ok"));

    device_broken = true;
    sem_post(&step_allowed);
    assert_true(reply_has(client, "500", "the kernel failed"));
    assert_true(health_is(&f, "503", "device_failed"));

    device_broken = false;
    client = start_step(&f);
    sem_post(&step_allowed);
    assert_true(reply_has(client, "200", "choices"));
    assert_true(health_is(&f, "200", "ok"));
    assert_int_equal(stop(&f), SERVER_STOPPED);
}

static void test_a_stuck_step_shows_and_does_not_prevent_stopping(void **state) {
    (void)state;
    fixture f;
    start(&f, 0.05F);
    int client = start_step(&f);
    wait_for_health(&f, "503", "engine_stuck");
    sem_post(&step_allowed);
    assert_true(reply_has(client, "200", "choices"));
    assert_true(health_is(&f, "200", "ok"));

    client = start_step(&f);
    wait_for_health(&f, "503", "engine_stuck");
    assert_int_equal(stop(&f), SERVER_ENGINE_STUCK);
    assert_true(reply_has(client, "503", "shutting_down"));
}

static void test_only_time_within_one_step_counts(void **state) {
    (void)state;
    health seen = {0};
    openai_error error;
    const keel_engine_stats idle = {0}, first = {.waiting = 1}, second = {.running = 1, .steps = 1};
    assert_true(health_check(&seen, &idle, 100, 10, &error));
    assert_true(health_check(&seen, &idle, 200, 10, &error));
    assert_true(health_check(&seen, &first, 300, 10, &error));
    assert_true(health_check(&seen, &first, 309, 10, &error));
    assert_true(health_check(&seen, &second, 318, 10, &error));
    assert_true(health_check(&seen, &second, 327, 10, &error));
    assert_false(health_check(&seen, &second, 329, 10, &error));
    assert_true(health_check(&seen, &second, 329, 0, &error));
}

int main(void) {
    signal(SIGPIPE, SIG_IGN);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_health_answers_during_a_step_and_follows_the_device),
        cmocka_unit_test(test_a_stuck_step_shows_and_does_not_prevent_stopping),
        cmocka_unit_test(test_only_time_within_one_step_counts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
