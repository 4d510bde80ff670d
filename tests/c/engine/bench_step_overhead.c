/* The host's time for one decode step, with a backend that answers at once and computes nothing. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/sizes.h"
#include "harness.h"

enum { PROMPT_LENGTH = 512, WARM_UP_STEPS = 100, TIMED_STEPS = 400, VOCABULARY = 50000 };

static keel_status answer(kl_backend *backend, const kl_step *step, keel_error *error) {
    (void)backend, (void)error;
    for (int32_t i = 0; i < step->readout_count; i++) {
        const kl_readout *readout = &step->readouts[i];
        *readout->sample = (kl_sample){.finite = 1,
                                       .token = (int32_t)(readout->sampling.random % VOCABULARY),
                                       .total_mass = (uint64_t)3 << 40};
    }
    return KEEL_OK;
}

static double thread_microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static keel_request *submit_one(keel_engine *engine, int32_t index, bool penalties) {
    int32_t prompt[PROMPT_LENGTH];
    fill_tokens(prompt, PROMPT_LENGTH, VOCABULARY, (uint64_t)index);
    keel_request_options options =
        greedy_request(engine->setting.model, prompt, PROMPT_LENGTH, 512);
    options.seed = (uint64_t)index;
    options.logits = false;
    options.logprobs = penalties;
    options.repetition_penalty = penalties ? 1.1F : 1;
    keel_request *request;
    keel_error error;
    assert_ok(keel_engine_submit(engine, &options, &request, &error));
    return request;
}

static double measure(keel_model *model, int32_t running, int32_t waiting, bool penalties) {
    keel_engine *engine = open_engine(model, (keel_options){.max_num_seqs = running,
                                                            .max_num_batched_tokens = 8192,
                                                            .num_blocks = 64 * running});
    kl_backend_methods methods = *engine->backend->methods;
    methods.submit = answer;
    engine->backend->methods = &methods;
    const int32_t count = running + waiting;
    keel_request **requests = test_allocate((size_t)count, sizeof(keel_request *));
    for (int32_t i = 0; i < count; i++) requests[i] = submit_one(engine, i, penalties);
    double total = 0;
    for (int32_t step = -WARM_UP_STEPS; step < TIMED_STEPS; step++) {
        const double start = thread_microseconds();
        kl_engine_turn(engine);
        if (step >= 0) total += thread_microseconds() - start;
        for (int32_t i = 0; i < running; i++) {
            while (keel_request_poll(requests[i])) continue;
        }
    }
    assert_int_equal(engine->loop.prepared->step.row_count, running);
    for (int32_t i = 0; i < count; i++) keel_request_release(requests[i]);
    free(requests);
    keel_engine_destroy(engine);
    return total / TIMED_STEPS;
}

int main(void) {
    tiny_model shape = cheap_shape();
    shape.vocabulary = VOCABULARY;
    test_model tiny = open_model(tiny_model_write(&shape));
    const int32_t loads[][2] = {{1, 0}, {32, 0}, {256, 0}, {256, 10000}};
    puts("running  waiting  us a step  with a penalty and logprobs");
    for (size_t i = 0; i < KL_COUNT(loads); i++) {
        const double plain = measure(tiny.model, loads[i][0], loads[i][1], false);
        const double full = measure(tiny.model, loads[i][0], loads[i][1], true);
        printf("%7d  %7d  %9.1f  %9.1f\n", loads[i][0], loads[i][1], plain, full);
    }
    close_model(&tiny);
}
