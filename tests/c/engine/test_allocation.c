/* When the library allocates, and what happens if it cannot. The linker sends its calls here. */
#include <stdlib.h>
#include <sys/mman.h>

#include "base/sizes.h"
#include "harness.h"

static atomic_int allocations;
static atomic_int failing_allocation; /* the count at which one fails; 0 for none */

#define INTERCEPT(type, name, parameters, arguments, failure)                                      \
    __typeof__(name) __real_##name, __wrap_##name;                                                 \
    type __wrap_##name parameters {                                                                \
        return ++allocations == failing_allocation ? (failure) : __real_##name arguments;          \
    }

INTERCEPT(void *, malloc, (size_t size), (size), NULL)
INTERCEPT(void *, calloc, (size_t count, size_t size), (count, size), NULL)
INTERCEPT(void *, realloc, (void *old, size_t size), (old, size), NULL)
INTERCEPT(void *, reallocarray, (void *old, size_t count, size_t size), (old, count, size), NULL)
INTERCEPT(void *, aligned_alloc, (size_t alignment, size_t size), (alignment, size), NULL)
INTERCEPT(char *, strdup, (const char *text), (text), NULL)
INTERCEPT(void *, mmap, (void *at, size_t size, int access, int flags, int file, off_t offset),
          (at, size, access, flags, file, offset), MAP_FAILED)

static const keel_logit_bias BIAS = {3, 1};
static const int32_t STOP_TOKEN = 60;

/* Everything but whole logits. */
static keel_request_options demanding_request(const test_model *tiny, const int32_t *prompt) {
    keel_request_options options = greedy_request(tiny->model, prompt, 40, 60);
    options.n = 2;
    options.temperature = 1;
    options.top_p = 0.9F;
    options.repetition_penalty = 1.2F;
    options.frequency_penalty = 0.2F;
    options.logit_bias = &BIAS;
    options.logit_bias_count = 1;
    options.cache_salt = "salt";
    options.logits = false;
    options.prompt_logprobs = options.logits_hash = true;
    options.top_logprobs = 5;
    return options;
}

static void test_steps_allocate_nothing_while_readers_keep_up(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(
        tiny->model, (keel_options){.threads = 2, .num_blocks = 14, .max_num_batched_tokens = 24});
    transcript logs[5];
    for (size_t i = 0; i < KL_COUNT(logs); i++) {
        int32_t prompt[40];
        fill_tokens(prompt, 40, tiny->vocabulary, i / 2);
        keel_request_options options = demanding_request(tiny, prompt);
        options.prompt_logprobs = i % 2 == 0;
        logs[i] = submit(engine, &options);
    }
    for (int32_t steps = 0, stepped = true; stepped; steps++) {
        if (steps == 30) keel_request_cancel(logs[1].request);
        const int before = allocations;
        stepped = kl_engine_turn(engine);
        assert_int_equal(allocations, before);
        for (size_t i = 0; steps % 8 == 0 && i < KL_COUNT(logs); i++) read_events(&logs[i]);
    }
    const keel_engine_stats stats = stats_of(engine);
    assert_true(stats.preemptions > 0 && stats.cached_tokens > 0 && stats.generated_tokens > 480);
    for (size_t i = 0; i < KL_COUNT(logs); i++) free_transcript(&logs[i]);
    keel_engine_destroy(engine);
}

static void test_a_context_allocates_only_for_a_larger_batch(void **state) {
    const test_model *tiny = *state;
    const keel_options options = complete_options((keel_options){0});
    keel_context *context;
    keel_error error;
    assert_ok(keel_context_create(tiny->model, &options, &context, &error));
    int before = 0;
    for (int32_t position = 0; position < 40; position++) {
        const keel_row rows[] = {{1, position, 0, true}, {2, position, 1, true}};
        assert_ok(keel_context_forward(context, rows, KL_COUNT(rows), &error));
        if (position == 0) before = allocations;
    }
    assert_int_equal(allocations, before);
    keel_context_destroy(context);
}

/* Whether the failure was reached, in which case it must have been reported. */
static bool failed_cleanly(keel_status status) {
    const bool reached = allocations >= failing_allocation;
    failing_allocation = 0;
    assert_int_equal(status, reached ? KEEL_OUT_OF_MEMORY : KEEL_OK);
    return reached;
}

/* ASan reports whatever these failures leak. */
static void test_each_allocation_may_fail(void **state) {
    const test_model *tiny = *state;
    const keel_options options = complete_options((keel_options){0});
    keel_context *context;
    int passing = 0;
    do {
        failing_allocation = allocations + ++passing;
    } while (failed_cleanly(keel_context_create(tiny->model, &options, &context, NULL)));
    const keel_row row = {1, 0, 0, true};
    passing = 0;
    do {
        failing_allocation = allocations + ++passing;
    } while (failed_cleanly(keel_context_forward(context, &row, 1, NULL)));
    keel_context_destroy(context);

    keel_engine *engine;
    passing = 0;
    do {
        failing_allocation = allocations + ++passing;
    } while (failed_cleanly(keel_engine_create(tiny->model, &options, &engine, NULL)));
    const int32_t prompt[40] = {0};
    keel_request_options asked = demanding_request(tiny, prompt);
    asked.stop_token_ids = &STOP_TOKEN;
    asked.stop_token_count = 1;
    asked.max_tokens = 2;
    keel_request *request;
    passing = 0;
    do {
        failing_allocation = allocations + ++passing;
    } while (failed_cleanly(keel_engine_submit(engine, &asked, &request, NULL)));
    assert_true(passing > 10);
    keel_request_release(request);
    keel_engine_destroy(engine);
}

static void test_unread_events_that_outgrow_memory_fail_their_request(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    const int32_t prompt = 1;
    const keel_request_options options = greedy_request(tiny->model, &prompt, 1, 200);
    transcript log = submit(engine, &options);
    failing_allocation = allocations + 1;
    while (kl_engine_turn(engine)) continue;
    failing_allocation = 0;
    assert_true(read_events(&log));
    assert_in_range(log.choices[0].count, 1, 199);
    assert_int_equal(log.choices[0].error.status, KEEL_OUT_OF_MEMORY);
    free_transcript(&log);
    keel_engine_destroy(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_steps_allocate_nothing_while_readers_keep_up),
        cmocka_unit_test(test_a_context_allocates_only_for_a_larger_batch),
        cmocka_unit_test(test_each_allocation_may_fail),
        cmocka_unit_test(test_unread_events_that_outgrow_memory_fail_their_request),
    };
    return cmocka_run_group_tests(tests, set_up_cheap_model, tear_down_model);
}
