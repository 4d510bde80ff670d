/* Whatever else the engine has been through, a request gives the result of its solo run. */
#include <fenv.h>
#include <stdlib.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "backend_spy.h"
#include "harness.h"

static void expect_run_gives(keel_engine *engine, const keel_request_options *options,
                             const transcript *expected) {
    transcript log = run(engine, options);
    expect_same_transcript(&log, expected);
    free_transcript(&log);
}

static void test_a_reply_is_the_same_after_during_and_after_dropping_another(void **state) {
    const test_model *tiny = *state;
    int32_t secret[40], question[9];
    fill_tokens(secret, 40, tiny->vocabulary, 1);
    fill_tokens(question, 9, tiny->vocabulary, 2);
    const keel_request_options a = greedy_request(tiny->model, secret, 40, 30);
    const keel_request_options b = greedy_request(tiny->model, question, 9, 12);
    transcript fresh = run_solo(tiny->model, &b);
    keel_engine *engine = open_engine(tiny->model, (keel_options){.num_blocks = 7});

    transcript other = run(engine, &a);
    free_transcript(&other);
    expect_run_gives(engine, &b, &fresh);
    other = submit(engine, &a);
    turn(engine);
    expect_run_gives(engine, &b, &fresh);
    assert_false(read_events(&other));
    free_transcript(&other);
    expect_run_gives(engine, &b, &fresh);

    free_transcript(&fresh);
    keel_engine_destroy(engine);
}

static void test_old_bytes_in_a_page_change_nothing(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    for (int32_t length = 15; length <= 17; length++) {
        int32_t prompt[17];
        fill_tokens(prompt, length, tiny->vocabulary, (uint64_t)length);
        const keel_request_options options = greedy_request(tiny->model, prompt, length, 3);
        poison_free_pages(engine);
        transcript log = run(engine, &options);
        expect_same_as_solo(&log, tiny->model, &options);
        free_transcript(&log);
    }
    keel_engine_destroy(engine);
}

static void expect_failure(const transcript *log, keel_status status, const char *words) {
    for (int32_t i = 0; i < log->choice_count; i++) {
        assert_int_equal(log->choices[i].finish_reason, KEEL_FINISH_ERROR);
        assert_int_equal(log->choices[i].error.status, status);
        assert_non_null(strstr(log->choices[i].error.message, words));
    }
}

static void test_nan_logits_fail_one_request_and_stay_out_of_the_cache(void **state) {
    (void)state;
    tiny_model shape = cheap_shape();
    shape.nan_token = shape.vocabulary - 1;
    test_model tiny = open_model(tiny_model_write(&shape));
    int32_t sound[5], spoiled[50];
    fill_tokens(sound, 5, shape.nan_token, 1);
    fill_tokens(spoiled, 50, shape.nan_token, 2);
    spoiled[3] = shape.nan_token;
    const keel_logit_bias ban = {shape.nan_token, -100};
    keel_request_options good = greedy_request(tiny.model, sound, 5, 10);
    good.logit_bias = &ban;
    good.logit_bias_count = 1;

    for (int32_t scores = 0; scores <= 1; scores++) {
        keel_request_options bad = greedy_request(tiny.model, spoiled, 50, 10);
        bad.n = 3;
        bad.prompt_logprobs = scores;
        /* In chunks, so that bad pages are cached before any logits show it. */
        keel_engine *engine = open_engine(tiny.model, (keel_options){.max_num_batched_tokens = 20});
        transcript bystander = submit(engine, &good), failed = run(engine, &bad);
        expect_failure(&failed, KEEL_NOT_FINITE, scores ? "position 4" : "position 50");
        assert_int_equal(failed.prompt.count, scores ? 3 : 0);
        finish(engine, &bystander);
        expect_same_as_solo(&bystander, tiny.model, &good);
        assert_int_equal(stats_of(engine).used_blocks + stats_of(engine).cached_blocks, 0);
        expect_run_gives(engine, &good, &bystander); /* on the pages that held NaN */
        free_transcript(&bystander);
        free_transcript(&failed);
        keel_engine_destroy(engine);
    }
    close_model(&tiny);
}

static void test_four_requests_outgrow_the_pool_and_all_finish(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){.num_blocks = 512 / 16});
    int32_t prompts[4][20];
    keel_request_options options = greedy_request(tiny->model, NULL, 20, 280);
    transcript logs[4];
    for (int32_t i = 0; i < 4; i++) {
        fill_tokens(prompts[i], 20, tiny->vocabulary, (uint64_t)i);
        options.prompt = prompts[i];
        logs[i] = submit(engine, &options);
    }
    for (int32_t i = 0; i < 4; i++) {
        finish(engine, &logs[i]);
        assert_int_equal(logs[i].choices[0].count, 280);
        options.prompt = prompts[i];
        expect_same_as_solo(&logs[i], tiny->model, &options);
        free_transcript(&logs[i]);
    }
    assert_true(stats_of(engine).preemptions >= 3);
    keel_engine_destroy(engine);
}

static void test_scores_come_once_across_a_preemption(void **state) {
    const test_model *tiny = *state;
    const keel_options small = {.block_size = 2, .num_blocks = 24, .max_num_batched_tokens = 3};
    keel_engine *engine = open_engine(tiny->model, small);
    int32_t prompt[40];
    fill_tokens(prompt, 40, tiny->vocabulary, 1);
    const keel_request_options grower = greedy_request(tiny->model, prompt + 38, 2, 20);
    keel_request_options scorer = greedy_request(tiny->model, prompt, 40, 2);
    scorer.prompt_logprobs = true;
    scorer.n = 2;
    transcript older = submit(engine, &grower), log = submit(engine, &scorer);
    while (!stats_of(engine).preemptions) assert_true(turn(engine));
    read_events(&log);
    assert_in_range(log.prompt.count, 1, 38);
    finish(engine, &log);
    expect_same_as_solo(&log, tiny->model, &scorer);
    free_transcript(&older);
    free_transcript(&log);
    keel_engine_destroy(engine);
}

/* The last of sixteen requests is the first to be preempted. */
static void expect_same_among_others(const test_model *tiny, const keel_request_options *options,
                                     const transcript *expected, int32_t page_count) {
    keel_engine *engine = open_engine(tiny->model, (keel_options){.num_blocks = page_count});
    transcript others[15];
    for (int32_t i = 0; i < 15; i++) {
        const keel_request_options other = greedy_request(tiny->model, &i, 1, 60);
        others[i] = submit(engine, &other);
    }
    transcript log = submit(engine, options);
    while (!stats_of(engine).preemptions && !read_events(&log)) turn(engine);
    assert_int_equal(read_events(&log), page_count > 64);
    assert_true(log.choices[0].count > 0);
    finish(engine, &log);
    expect_same_transcript(&log, expected);
    free_transcript(&log);
    for (int32_t i = 0; i < 15; i++) free_transcript(&others[i]);
    keel_engine_destroy(engine);
}

static void test_a_seed_gives_one_answer_cold_warm_crowded_and_preempted(void **state) {
    const test_model *tiny = *state;
    int32_t prompt[20];
    fill_tokens(prompt, 20, tiny->vocabulary, 1);
    keel_request_options options = greedy_request(tiny->model, prompt, 20, 40);
    options.seed = 3;
    for (int32_t temperature = 0; temperature <= 1; temperature++) {
        options.temperature = (float)temperature;
        keel_engine *engine = open_engine(tiny->model, (keel_options){0});
        transcript cold = run(engine, &options);
        expect_run_gives(engine, &options, &cold);
        assert_int_equal(stats_of(engine).cached_tokens, 16);
        keel_engine_destroy(engine);
        expect_same_among_others(tiny, &options, &cold, 128);
        expect_same_among_others(tiny, &options, &cold, 34);
        free_transcript(&cold);
    }
}

static void test_cancelling_frees_the_seat_for_the_next_step(void **state) {
    const test_model *tiny = *state;
    int32_t prompt[30];
    fill_tokens(prompt, 30, tiny->vocabulary, 1);
    keel_request_options endless = greedy_request(tiny->model, prompt, 30, 10000);
    endless.n = 2;
    const keel_request_options greeting = greedy_request(tiny->model, prompt, 1, 1);
    /* While queued, in prefill and in decode. */
    for (int32_t steps = 0; steps <= 6; steps += 3) {
        keel_engine *engine = open_engine(
            tiny->model, (keel_options){.max_num_seqs = 1, .max_num_batched_tokens = 8});
        transcript dropped = submit(engine, &endless), next = submit(engine, &greeting);
        for (int32_t i = 0; i < steps; i++) turn(engine);
        keel_request_cancel(dropped.request);
        keel_request_cancel(dropped.request);
        turn(engine);
        assert_true(read_events(&dropped));
        assert_int_equal(dropped.choices[0].count, steps == 6 ? 3 : 0);
        assert_int_equal(dropped.choices[0].finish_reason, KEEL_FINISH_CANCELLED);
        assert_int_equal(dropped.choices[1].finish_reason, KEEL_FINISH_CANCELLED);
        assert_false(turn(engine));
        assert_true(read_events(&next));
        assert_int_equal(stats_of(engine).used_blocks, 0);
        free_transcript(&dropped);
        free_transcript(&next);
        keel_engine_destroy(engine);
    }
}

static void test_a_backend_failure_ends_the_running_requests(void **state) {
    const test_model *tiny = *state;
    int32_t prompt[20];
    fill_tokens(prompt, 20, tiny->vocabulary, 1);
    const keel_request_options single = greedy_request(tiny->model, prompt, 20, 10);
    keel_request_options pair = single;
    pair.n = 2;
    for (int32_t in_wait = 0; in_wait <= 1; in_wait++) {
        keel_engine *engine = open_engine(tiny->model, (keel_options){.max_num_seqs = 2});
        *(in_wait ? &spy.failing_wait : &spy.failing_submit) = 3;
        transcript logs[] = {submit(engine, &single), submit(engine, &pair),
                             submit(engine, &single)};
        for (int32_t i = 0; i < 3; i++) finish(engine, &logs[i]);
        for (int32_t i = 0; i < 2; i++) {
            expect_failure(&logs[i], KEEL_DEVICE_FAILURE, in_wait ? "kernel" : "launch");
        }
        assert_int_equal(logs[2].cached_tokens, 0);
        expect_same_as_solo(&logs[2], tiny->model, &single);
        for (int32_t i = 0; i < 3; i++) free_transcript(&logs[i]);
        keel_engine_destroy(engine);
    }
}

static void enter_odd_float_mode(void) {
    assert_int_equal(fesetround(FE_UPWARD), 0);
#ifdef __SSE__
    enum { FLUSH_TO_ZERO = 0x8000, DENORMALS_ARE_ZERO = 0x40 };
    _mm_setcsr(_mm_getcsr() | FLUSH_TO_ZERO | DENORMALS_ARE_ZERO);
#endif
}

static void test_the_hosts_float_mode_changes_nothing(void **state) {
    const test_model *tiny = *state;
    int32_t prompt[20];
    fill_tokens(prompt, 20, tiny->vocabulary, 1);
    keel_request_options options = greedy_request(tiny->model, prompt, 20, 20);
    options.temperature = 0.9F;
    options.top_logprobs = 5;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    transcript expected = submit(engine, &options);
    const float scale = expected.request->drawing.scale;
    finish(engine, &expected);
    release_request(&expected);
    keel_engine_destroy(engine);

    enter_odd_float_mode();
    const keel_options two_threads = complete_options((keel_options){.threads = 2});
    keel_model *model;
    keel_error error;
    assert_ok(keel_model_open(tiny->folder.text, &model, &error));
    assert_ok(keel_engine_create(model, &two_threads, &engine, &error));
    transcript log = submit(engine, &options);
    finish(engine, &log);
    const int mode_after = fegetround();
    fesetenv(FE_DFL_ENV);

    assert_int_equal(mode_after, FE_UPWARD);
    assert_same_floats(&log.request->drawing.scale, &scale, 1);
    expect_same_transcript(&log, &expected);
    free_transcript(&log);
    free_transcript(&expected);
    keel_engine_destroy(engine);
    keel_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_reply_is_the_same_after_during_and_after_dropping_another),
        cmocka_unit_test(test_old_bytes_in_a_page_change_nothing),
        cmocka_unit_test(test_nan_logits_fail_one_request_and_stay_out_of_the_cache),
        cmocka_unit_test(test_four_requests_outgrow_the_pool_and_all_finish),
        cmocka_unit_test(test_scores_come_once_across_a_preemption),
        cmocka_unit_test(test_a_seed_gives_one_answer_cold_warm_crowded_and_preempted),
        cmocka_unit_test(test_cancelling_frees_the_seat_for_the_next_step),
        cmocka_unit_test(test_a_backend_failure_ends_the_running_requests),
        cmocka_unit_test(test_the_hosts_float_mode_changes_nothing),
    };
    return cmocka_run_group_tests(tests, set_up_cheap_model, tear_down_model);
}
