/* Models with recurrent layers: their share of the pool, and their snapshots in the prefix cache.
 */
#include <stdlib.h>

#include "backends/settings.h"
#include "base/sizes.h"
#include "harness.h"

enum { PAGE = 16 };

static int set_up_hybrid(void **state) {
    const tiny_model shape = cheap_hybrid_shape();
    test_model *model = test_allocate(1, sizeof *model);
    *model = open_model(tiny_model_write(&shape));
    *state = model;
    return 0;
}

/* ---- The pool ---- */

/* Pages of 1 MB and states of 50, for a context of 100 pages and 32 sequences. */
static keel_status settle(kl_backend *backend, keel_options options, size_t available_megabytes,
                          keel_error *error) {
    options.block_size = PAGE;
    const kl_backend_settings settings = {.options = options, .context_length = 100 * PAGE};
    const kl_pool_budget budget = {.page_bytes = 1000000,
                                   .state_bytes = 50000000,
                                   .available_bytes = available_megabytes * 1000000,
                                   .preferred_bytes = available_megabytes * 1000000 / 2};
    *backend = (kl_backend){.info.device = "cpu"};
    kl_settle_limits(backend, &settings, KL_PORTABLE, (kl_device_defaults){32, 128});
    return kl_settle_pool(backend, &settings, budget, error);
}

static void test_slots_and_pages_share_one_budget(void **state) {
    (void)state;
    const struct {
        keel_options options;
        size_t available;
        int32_t slots, seats, pages;
    } cases[] = {
        {{0}, 4000, 20, 15, 1000},
        {{0}, 40000, 128, 32, 13600},
        {{.disable_prefix_caching = true}, 40000, 32, 32, 18400},
        {{.max_num_seqs = 40}, 4000, 46, 40, 100},
        {{.num_state_slots = 8}, 4000, 8, 6, 1600},
        {{.num_blocks = 3800}, 4000, 4, 3, 3800},
        {{0}, 80, 1, 1, 30},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_backend backend;
        keel_error error;
        assert_ok(settle(&backend, cases[i].options, cases[i].available, &error));
        assert_int_equal(backend.info.num_state_slots, cases[i].slots);
        assert_int_equal(backend.info.max_num_seqs, cases[i].seats);
        assert_int_equal(backend.info.num_blocks, cases[i].pages);
        assert_int_equal(backend.info.notice != NULL, cases[i].seats < 32);
    }
}

static void test_a_shortage_of_slots_names_its_flag(void **state) {
    (void)state;
    const struct {
        keel_options options;
        size_t available;
        const char *words;
    } cases[] = {
        {{.max_num_seqs = 80}, 4000, "lower --max-num-seqs to 79"},
        {{.num_state_slots = 80}, 4000, "lower --num-state-slots to 79"},
        {{.num_state_slots = 4, .max_num_seqs = 5}, 4000, "raise --num-state-slots to 5"},
        {{.num_state_slots = 79, .max_model_len = 100 * PAGE}, 4000, "lower --max-model-len"},
        {{0}, 50, "no memory is left"},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_backend backend;
        keel_error error;
        assert_int_not_equal(settle(&backend, cases[i].options, cases[i].available, &error),
                             KEEL_OK);
        if (!strstr(error.message, cases[i].words)) fail_msg("%s", error.message);
    }
}

/* ---- Snapshots ---- */

/* The cached tokens that the request reports; its result must be that of a solo run. */
static int32_t hit_of(keel_engine *engine, keel_model *model, const keel_request_options *options) {
    poison_free_pages(engine);
    transcript log = run(engine, options);
    expect_same_as_solo(&log, model, options);
    free_transcript(&log);
    return log.cached_tokens;
}

static void test_a_first_chunk_of_one_token_starts_from_zeros(void **state) {
    const test_model *tiny = *state;
    const keel_options small = {
        .max_num_seqs = 2, .num_state_slots = 2, .max_num_batched_tokens = 8};
    keel_engine *engine = open_engine(tiny->model, small);
    int32_t prompt[12];
    fill_tokens(prompt, 12, tiny->vocabulary, 1);
    const keel_request_options seven = greedy_request(tiny->model, prompt, 7, 4);
    const keel_request_options five = greedy_request(tiny->model, prompt + 7, 5, 4);
    const keel_request_options one = greedy_request(tiny->model, prompt, 1, 4);
    for (int32_t round = 0; round < 2; round++) { /* the second finds both slots used */
        transcript first = submit(engine, &seven), cut = submit(engine, &five);
        turn(engine);
        assert_int_equal(engine->loop.prepared->segments[1].row_count, 1);
        finish(engine, &first);
        finish(engine, &cut);
        expect_same_as_solo(&cut, tiny->model, &five);
        free_transcript(&first);
        free_transcript(&cut);
    }
    transcript lone = run(engine, &one);
    expect_same_as_solo(&lone, tiny->model, &one);
    free_transcript(&lone);
    keel_engine_destroy(engine);
}

static void test_a_hit_gives_the_bits_of_a_miss(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    const int32_t lengths[] = {63, 64, 65, 128, 129, 193};
    for (size_t i = 0; i < KL_COUNT(lengths); i++) {
        const int32_t length = lengths[i], before_last = (length - 1) / PAGE * PAGE;
        int32_t prompt[193];
        fill_tokens(prompt, length, tiny->vocabulary - 1, i);
        const keel_request_options options = greedy_request(tiny->model, prompt, length, 3);
        assert_int_equal(hit_of(engine, tiny->model, &options), 0);
        assert_int_equal(hit_of(engine, tiny->model, &options), before_last);
        prompt[length - 1]++;
        assert_int_equal(hit_of(engine, tiny->model, &options), before_last);
        prompt[length / 2]++;
        assert_int_equal(hit_of(engine, tiny->model, &options), 0);
    }
    assert_int_equal(stats_of(engine).used_state_slots, 0);
    assert_true(stats_of(engine).cached_state_slots > 0);
    keel_engine_destroy(engine);
}

static void test_a_prompt_resumes_at_the_last_mark_that_it_shares(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    int32_t prompt[100];
    fill_tokens(prompt, 100, tiny->vocabulary - 1, 1);
    keel_request_options options = greedy_request(tiny->model, prompt, 100, 1);
    const int32_t marks[] = {70, 0, 100, 32, 33};
    options.marks = marks;
    options.mark_count = KL_COUNT(marks);
    hit_of(engine, tiny->model, &options);
    assert_int_equal(stats_of(engine).steps, 4); /* to 32, 64, 96 and the end */
    prompt[90]++;
    assert_int_equal(hit_of(engine, tiny->model, &options), 64);
    prompt[63]++;
    assert_int_equal(hit_of(engine, tiny->model, &options), 32);
    options.cache_salt = "another";
    assert_int_equal(hit_of(engine, tiny->model, &options), 0);
    keel_engine_destroy(engine);
}

static void test_choices_compute_their_prompt_once(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    int32_t prompt[70];
    fill_tokens(prompt, 70, tiny->vocabulary, 1);
    keel_request_options options = greedy_request(tiny->model, prompt, 70, 20);
    options.n = 5;
    options.temperature = 1;
    transcript log = submit(engine, &options);
    turn(engine);
    assert_int_equal(engine->loop.prepared->step.row_count, 64);
    turn(engine);
    assert_int_equal(engine->loop.prepared->step.row_count, 5 * 6);
    finish(engine, &log);
    expect_same_as_solo(&log, tiny->model, &options);
    free_transcript(&log);
    keel_engine_destroy(engine);
}

static void test_a_state_with_nan_leaves_the_cache(void **state) {
    (void)state;
    tiny_model shape = cheap_hybrid_shape();
    shape.nan_token = shape.vocabulary - 1;
    test_model tiny = open_model(tiny_model_write(&shape));
    keel_engine *engine = open_engine(tiny.model, (keel_options){0});
    int32_t prompt[40];
    fill_tokens(prompt, 40, shape.nan_token, 1);
    prompt[3] = shape.nan_token;
    const keel_request_options bad = greedy_request(tiny.model, prompt, 40, 2);
    transcript failed = run(engine, &bad);
    assert_int_equal(failed.choices[0].error.status, KEEL_NOT_FINITE);
    assert_int_equal(stats_of(engine).cached_state_slots, 0);
    const keel_request_options good = greedy_request(tiny.model, prompt + 4, 36, 1);
    transcript after = run(engine, &good); /* on the slots that held NaN */
    expect_same_as_solo(&after, tiny.model, &good);
    free_transcript(&failed);
    free_transcript(&after);
    keel_engine_destroy(engine);
    close_model(&tiny);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_slots_and_pages_share_one_budget),
        cmocka_unit_test(test_a_shortage_of_slots_names_its_flag),
        cmocka_unit_test(test_a_first_chunk_of_one_token_starts_from_zeros),
        cmocka_unit_test(test_a_hit_gives_the_bits_of_a_miss),
        cmocka_unit_test(test_a_prompt_resumes_at_the_last_mark_that_it_shares),
        cmocka_unit_test(test_choices_compute_their_prompt_once),
        cmocka_unit_test(test_a_state_with_nan_leaves_the_cache),
    };
    return cmocka_run_group_tests(tests, set_up_hybrid, tear_down_model);
}
