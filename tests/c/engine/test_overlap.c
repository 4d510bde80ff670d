/* Submitting a step before the tokens of the last one have been read. */
#include "backend_spy.h"
#include "harness.h"
#include "late_backend.h"

static const int32_t PROMPT[] = {1, 2, 3, 4, 5};

static keel_engine *open_late_engine(const test_model *tiny, keel_options options) {
    keel_engine *engine = open_engine(tiny->model, options);
    deliver_late(engine, 2);
    return engine;
}

static keel_request_options sampled_request(const test_model *tiny, int32_t max_tokens) {
    keel_request_options options = greedy_request(tiny->model, PROMPT, 5, max_tokens);
    options.temperature = 2;
    return options;
}

typedef struct outcome {
    keel_engine_stats stats;
    int32_t rows;
} outcome;

/* Runs the request and whatever steps it leaves, and compares it with a solo run. */
static outcome run_to_idle(const test_model *tiny, keel_engine *engine,
                           const keel_request_options *options) {
    transcript log = run(engine, options);
    while (turn(engine)) continue;
    const outcome result = {stats_of(engine), spy.rows};
    keel_engine_destroy(engine);
    expect_same_as_solo(&log, tiny->model, options);
    free_transcript(&log);
    return result;
}

static void test_decode_steps_overlap_and_none_runs_past_max_tokens(void **state) {
    const keel_request_options options = sampled_request(*state, 40);
    const outcome late = run_to_idle(*state, open_late_engine(*state, (keel_options){0}), &options);
    assert_int_equal(late.rows, 5 + 39);
    assert_int_equal(late.stats.steps, 40);
    assert_int_equal(late.stats.overlapped_steps, 38);
}

static void test_a_row_past_a_stop_is_thrown_away_and_a_cpu_has_none(void **state) {
    const test_model *tiny = *state;
    keel_request_options options = sampled_request(tiny, 20);
    transcript free_run = run_solo(tiny->model, &options);
    options.stop_token_ids = &free_run.choices[0].tokens[2].token; /* which would fill a page */
    options.stop_token_count = 1;
    const keel_options pages_of_four = {.block_size = 4};
    const outcome late = run_to_idle(tiny, open_late_engine(tiny, pages_of_four), &options);
    assert_int_equal(late.rows, 8);
    assert_int_equal(late.stats.generated_tokens, 3);
    assert_int_equal(late.stats.cached_blocks, 1);
    const outcome plain = run_to_idle(tiny, open_engine(tiny->model, pages_of_four), &options);
    assert_int_equal(plain.rows, 7);
    assert_int_equal(plain.stats.overlapped_steps, 0);
    free_transcript(&free_run);
}

static void test_penalties_and_too_many_readouts_wait_for_the_host(void **state) {
    keel_request_options penalized = sampled_request(*state, 20), wide = penalized;
    penalized.frequency_penalty = 1;
    wide.n = 3;
    const keel_request_options *requests[] = {&penalized, &wide};
    for (int32_t i = 0; i < 2; i++) {
        keel_engine *engine = open_late_engine(*state, (keel_options){0});
        assert_int_equal(run_to_idle(*state, engine, requests[i]).stats.overlapped_steps, 0);
    }
}

static void test_a_failure_ends_the_requests_of_both_steps(void **state) {
    const test_model *tiny = *state;
    const keel_request_options options = sampled_request(tiny, 20);
    for (int32_t in_wait = 0; in_wait <= 1; in_wait++) {
        keel_engine *engine = open_late_engine(tiny, (keel_options){.block_size = 2});
        transcript older = submit(engine, &options);
        while (!engine->loop.in_flight) turn(engine);
        transcript newer = submit(engine, &options);
        spy.failing_submit = in_wait ? 0 : spy.submits + 1;
        spy.failing_wait = in_wait ? spy.waits + 1 : 0;
        finish(engine, &older);
        finish(engine, &newer);
        assert_int_equal(older.choices[0].error.status, KEEL_DEVICE_FAILURE);
        assert_int_equal(newer.choices[0].error.status, KEEL_DEVICE_FAILURE);
        assert_int_equal(stats_of(engine).used_blocks + stats_of(engine).cached_blocks, 0);
        free_transcript(&older);
        free_transcript(&newer);
        assert_int_equal(run_to_idle(tiny, engine, &options).stats.failed_steps, 0);
    }
}

static void test_a_request_may_go_while_its_step_is_in_flight(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine =
        open_late_engine(tiny, (keel_options){.max_num_seqs = 1, .num_blocks = 2});
    const keel_request_options options = sampled_request(tiny, 20);
    transcript dropped = submit(engine, &options);
    while (!engine->loop.in_flight) turn(engine);
    free_transcript(&dropped);
    assert_int_equal(run_to_idle(tiny, engine, &options).stats.generated_tokens, 1 + 20);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_decode_steps_overlap_and_none_runs_past_max_tokens),
        cmocka_unit_test(test_a_row_past_a_stop_is_thrown_away_and_a_cpu_has_none),
        cmocka_unit_test(test_penalties_and_too_many_readouts_wait_for_the_host),
        cmocka_unit_test(test_a_failure_ends_the_requests_of_both_steps),
        cmocka_unit_test(test_a_request_may_go_while_its_step_is_in_flight),
    };
    return cmocka_run_group_tests(tests, set_up_cheap_model, tear_down_model);
}
