/* Cache hits when every hash collides: the linker sends the cache's hash function here. */
#include "harness.h"

static int hash_calls;

uint64_t __wrap_XXH3_64bits_withSeed(const void *data, size_t size, uint64_t seed);
uint64_t __wrap_XXH3_64bits_withSeed(const void *data, size_t size, uint64_t seed) {
    (void)data, (void)size, (void)seed;
    hash_calls++;
    return 0;
}

/* The cached tokens that the request reports; its result must be that of a solo run. */
static int32_t hit_of(keel_engine *engine, keel_model *model, const int32_t *prompt,
                      const char *salt) {
    keel_request_options options = greedy_request(model, prompt, 64, 2);
    options.cache_salt = salt;
    transcript log = run(engine, &options);
    expect_same_as_solo(&log, model, &options);
    free_transcript(&log);
    return log.cached_tokens;
}

static void test_a_hit_is_confirmed_against_tokens_and_parent(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    int32_t first[64], second[64], spliced[64];
    fill_tokens(first, 64, tiny->vocabulary, 1);
    fill_tokens(second, 64, tiny->vocabulary, 2);
    for (int32_t i = 0; i < 64; i++) spliced[i] = i < 16 ? first[i] : second[i];
    assert_int_equal(hit_of(engine, tiny->model, first, NULL), 0);
    assert_int_equal(hit_of(engine, tiny->model, second, NULL), 0);
    assert_int_equal(hit_of(engine, tiny->model, spliced, NULL), 16);
    assert_int_equal(hit_of(engine, tiny->model, second, NULL), 48);
    assert_true(hash_calls > 0);
    keel_engine_destroy(engine);
}

static void test_only_equal_salts_share_pages(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    int32_t prompt[64];
    fill_tokens(prompt, 64, tiny->vocabulary, 1);
    assert_int_equal(hit_of(engine, tiny->model, prompt, "a"), 0);
    assert_int_equal(hit_of(engine, tiny->model, prompt, "a"), 48);
    assert_int_equal(hit_of(engine, tiny->model, prompt, "b"), 0);
    assert_int_equal(hit_of(engine, tiny->model, prompt, NULL), 0);
    assert_int_equal(hit_of(engine, tiny->model, prompt, ""), 0);
    keel_engine_destroy(engine);
}

/* Waiting for another's pages would show, in the time to the first token, what they sent. */
static void test_a_request_does_not_wait_for_another_salt(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    int32_t prompt[40];
    fill_tokens(prompt, 40, tiny->vocabulary, 1);
    keel_request_options options = greedy_request(tiny->model, prompt, 40, 1);
    transcript plain = submit(engine, &options);
    options.cache_salt = "a";
    transcript salted = submit(engine, &options);
    turn(engine);
    assert_int_equal(engine->loop.prepared->step.row_count, 80);
    free_transcript(&plain);
    free_transcript(&salted);
    keel_engine_destroy(engine);
}

static void test_a_reused_page_does_not_inherit_children(void **state) {
    (void)state;
    const int32_t old_parent[] = {1, 2}, new_parent[] = {3, 4}, child[] = {5, 6};
    kl_prefix_cache cache;
    keel_error error;
    assert_ok(kl_prefix_cache_init(&cache, 4, 2, &error));
    kl_prefix prefix = kl_empty_prefix(NULL);
    kl_prefix_cache_add(&cache, &prefix, old_parent, 0);
    kl_prefix_cache_add(&cache, &prefix, child, 1);
    prefix = kl_empty_prefix(NULL);
    assert_int_equal(kl_prefix_cache_find(&cache, &prefix, old_parent), 0);
    assert_int_equal(kl_prefix_cache_find(&cache, &prefix, child), 1);

    kl_prefix_cache_forget(&cache, 0);
    prefix = kl_empty_prefix(NULL);
    kl_prefix_cache_add(&cache, &prefix, new_parent, 0);
    assert_int_equal(kl_prefix_cache_find(&cache, &prefix, child), KL_NO_PAGE);
    kl_prefix_cache_free(&cache);
}

/* Counting hashes shows that a step does no work for the requests that wait. */
static void test_a_blocked_queue_is_not_looked_up_again(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){.num_blocks = 4});
    int32_t prompt[60];
    fill_tokens(prompt, 60, tiny->vocabulary, 1);
    keel_request_options options = greedy_request(tiny->model, prompt, 2, 12);
    transcript logs[20] = {submit(engine, &options)};
    options.prompt_count = 60;
    for (int32_t i = 1; i < 20; i++) logs[i] = submit(engine, &options);
    turn(engine);
    const int before = hash_calls;
    for (int32_t i = 0; i < 10; i++) turn(engine);
    assert_int_equal(stats_of(engine).waiting, 19);
    assert_int_equal(hash_calls, before);
    for (int32_t i = 0; i < 20; i++) free_transcript(&logs[i]);
    keel_engine_destroy(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_hit_is_confirmed_against_tokens_and_parent),
        cmocka_unit_test(test_only_equal_salts_share_pages),
        cmocka_unit_test(test_a_request_does_not_wait_for_another_salt),
        cmocka_unit_test(test_a_reused_page_does_not_inherit_children),
        cmocka_unit_test(test_a_blocked_queue_is_not_looked_up_again),
    };
    return cmocka_run_group_tests(tests, set_up_cheap_model, tear_down_model);
}
