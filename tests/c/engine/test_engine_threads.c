/* Many threads submit, read, cancel and release at once. cmocka's checks work only on the main
 * thread, so the others count their faults. */
#include <stdlib.h>

#include "backend_spy.h"
#include "harness.h"

enum { CLIENTS = 6, REQUESTS_EACH = 40, PROMPTS = 4, PROMPT_LENGTH = 21, MAX_TOKENS = 20 };

typedef struct traffic {
    keel_engine *engine;
    int32_t prompts[PROMPTS][PROMPT_LENGTH];
    keel_request_options options[PROMPTS];
    transcript solo[PROMPTS];
    atomic_int next_seed, faults, completed, cancelled;
} traffic;

/* It is freed right after its request is released, so a late callback is a use after free. */
typedef struct doorbell {
    pthread_mutex_t lock;
    pthread_cond_t rang;
} doorbell;

static void ring(void *argument) {
    doorbell *bell = argument;
    pthread_mutex_lock(&bell->lock);
    pthread_cond_signal(&bell->rang);
    pthread_mutex_unlock(&bell->lock);
}

/* Polls with the bell's lock held, as a caller who must not miss a ring would. */
static const keel_event *await_event(keel_request *request, doorbell *bell) {
    const keel_event *event;
    pthread_mutex_lock(&bell->lock);
    while (!(event = keel_request_poll(request))) pthread_cond_wait(&bell->rang, &bell->lock);
    pthread_mutex_unlock(&bell->lock);
    return event;
}

static void check_event(traffic *shared, const transcript *solo, const keel_event *event) {
    if (event->kind == KEEL_EVENT_FINISH) {
        shared->completed += event->finish_reason == KEEL_FINISH_LENGTH;
        shared->cancelled += event->finish_reason == KEEL_FINISH_CANCELLED;
        shared->faults += event->error != NULL;
        return;
    }
    const token_record *expected =
        &solo->choices[event->choice].tokens[event->position - PROMPT_LENGTH];
    shared->faults +=
        event->token != expected->token ||
        keel_hash_logits(event->logits, (size_t)solo->vocabulary) != expected->logits_hash;
}

static void *cancel_request(void *request) {
    keel_request_cancel(request);
    return NULL;
}

/* Reads to the end, or walks away midway, or has another thread cancel it midway. */
static void follow(traffic *shared, keel_request *request, const transcript *solo, doorbell *bell,
                   uint64_t *random) {
    const int32_t patience = test_random_between(random, 0, 3 * MAX_TOKENS);
    const bool walks_away = test_random(random) % 2;
    pthread_t canceller;
    bool has_canceller = false;
    for (int32_t events = 0, finished = 0; finished < solo->choice_count; events++) {
        if (events == patience && walks_away) break;
        if (events == patience) {
            has_canceller = pthread_create(&canceller, NULL, cancel_request, request) == 0;
        }
        const keel_event *event = bell ? await_event(request, bell) : keel_request_wait(request);
        check_event(shared, solo, event);
        finished += event->kind == KEEL_EVENT_FINISH;
    }
    if (has_canceller) pthread_join(canceller, NULL);
}

static void *act_as_client(void *argument) {
    traffic *shared = argument;
    uint64_t random = (uint64_t)shared->next_seed++;
    for (int32_t i = 0; i < REQUESTS_EACH; i++) {
        const int32_t which = test_random_between(&random, 0, PROMPTS - 1);
        doorbell *bell = test_allocate(1, sizeof *bell);
        *bell = (doorbell){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
        keel_request_options options = shared->options[which];
        options.notify = i % 2 ? ring : NULL;
        options.notify_argument = bell;
        keel_request *request;
        if (keel_engine_submit(shared->engine, &options, &request, NULL) == KEEL_OK) {
            follow(shared, request, &shared->solo[which], options.notify ? bell : NULL, &random);
        } else {
            shared->faults++;
        }
        keel_request_release(request);
        free(bell);
        shared->faults += stats_of(shared->engine).running > 4;
    }
    return NULL;
}

static void test_clients_on_many_threads_get_their_solo_results(void **state) {
    const test_model *tiny = *state;
    traffic shared = {0};
    for (int32_t i = 0; i < PROMPTS; i++) {
        fill_tokens(shared.prompts[i], PROMPT_LENGTH, tiny->vocabulary, (uint64_t)i);
        keel_request_options *options = &shared.options[i];
        *options = greedy_request(tiny->model, shared.prompts[i], PROMPT_LENGTH, MAX_TOKENS);
        options->temperature = 1;
        options->n = 1 + i % 2;
        options->logits_hash = true;
        options->cache_salt = i < 2 ? "salt" : NULL;
        shared.solo[i] = run_solo(tiny->model, options);
    }
    const keel_options options = complete_options(
        (keel_options){.threads = 2, .max_num_seqs = 4, .block_size = 4, .num_blocks = 28});
    keel_error error;
    assert_ok(keel_engine_create(tiny->model, &options, &shared.engine, &error));
    pthread_t clients[CLIENTS];
    for (int32_t i = 0; i < CLIENTS; i++) {
        assert_int_equal(pthread_create(&clients[i], NULL, act_as_client, &shared), 0);
    }
    for (int32_t i = 0; i < CLIENTS; i++) pthread_join(clients[i], NULL);
    assert_int_equal(shared.faults, 0);
    assert_true(shared.completed > 0 && shared.cancelled > 0);

    /* The engine reads its mail in order, so by this one's end the rest have gone. */
    transcript last = run(shared.engine, &shared.options[0]);
    const keel_engine_stats stats = stats_of(shared.engine);
    assert_int_equal(stats.running + stats.waiting + stats.used_blocks, 0);
    free_transcript(&last);
    for (int32_t i = 0; i < PROMPTS; i++) free_transcript(&shared.solo[i]);
    keel_engine_destroy(shared.engine);
}

static void count_call(void *calls) {
    ++*(int *)calls;
}

static void test_notify_is_called_once_until_the_events_are_read(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    const int32_t prompt = 1;
    int calls = 0;
    keel_request_options options = greedy_request(tiny->model, &prompt, 1, 100);
    options.n = 4;
    options.notify = count_call;
    options.notify_argument = &calls;
    transcript log = submit(engine, &options);
    for (int reads = 0; reads < 3; reads++) {
        for (int32_t i = 0; i < 5; i++) turn(engine);
        assert_int_equal(calls, reads + 1);
        read_events(&log);
    }
    free_transcript(&log);
    keel_engine_destroy(engine);
    assert_int_equal(calls, 3);
}

static void note_steps_in_flight(void *steps) {
    *(int32_t *)steps = spy.submits - spy.waits;
}

static void test_readers_are_woken_before_a_cpu_step_but_during_a_gpu_step(void **state) {
    const test_model *tiny = *state;
    const int32_t prompt = 1;
    for (int32_t is_gpu = 0; is_gpu <= 1; is_gpu++) {
        keel_engine *engine = open_engine(tiny->model, (keel_options){0});
        if (is_gpu) engine->backend->info.device = "cuda";
        int32_t in_flight = -1;
        keel_request_options options = greedy_request(tiny->model, &prompt, 1, 5);
        options.notify = note_steps_in_flight;
        options.notify_argument = &in_flight;
        transcript log = submit(engine, &options);
        turn(engine);
        turn(engine);
        assert_int_equal(in_flight, is_gpu);
        finish(engine, &log);
        expect_same_as_solo(&log, tiny->model, &options);
        free_transcript(&log);
        keel_engine_destroy(engine);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_clients_on_many_threads_get_their_solo_results),
        cmocka_unit_test(test_notify_is_called_once_until_the_events_are_read),
        cmocka_unit_test(test_readers_are_woken_before_a_cpu_step_but_during_a_gpu_step),
    };
    return cmocka_run_group_tests(tests, set_up_cheap_model, tear_down_model);
}
