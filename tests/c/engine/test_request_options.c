/* What a request may ask for, and what it is told when it asks for something else. */
#include <math.h>

#include "base/sizes.h"
#include "harness.h"

static const int32_t PROMPT[] = {1, 2, 3};

static keel_error refusal_of(keel_engine *engine, const keel_request_options *options) {
    keel_request *request;
    keel_error error;
    assert_int_not_equal(keel_engine_submit(engine, options, &request, NULL), KEEL_OK);
    const keel_status status = keel_engine_submit(engine, options, &request, &error);
    assert_int_equal(status, error.status);
    assert_null(request);
    assert_false(turn(engine));
    return error;
}

static void expect_refusal(keel_engine *engine, const keel_request_options *options,
                           const char *field, const char *words) {
    const keel_error error = refusal_of(engine, options);
    assert_int_equal(error.status, KEEL_INVALID_ARGUMENT);
    assert_string_equal(error.field, field);
    if (!strstr(error.message, words)) fail_msg("'%s' lacks '%s'", error.message, words);
}

/* Spoils one option of `sound`. */
#define EXPECT_REFUSED(option, value, words)                                                       \
    do {                                                                                           \
        keel_request_options spoiled = sound;                                                      \
        spoiled.option = value;                                                                    \
        expect_refusal(engine, &spoiled, #option, words);                                          \
    } while (0)

static void test_numbers_out_of_range_are_refused_by_name(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    keel_request_options sound = greedy_request(tiny->model, PROMPT, 3, 1);
    EXPECT_REFUSED(max_tokens, -1, "not -1");
    EXPECT_REFUSED(n, 0, "from 1 to 256");
    EXPECT_REFUSED(n, KEEL_MAX_CHOICES + 1, "not 257");
    EXPECT_REFUSED(top_k, -1, "not -1");
    EXPECT_REFUSED(top_logprobs, 21, "from 0 to 20");
    EXPECT_REFUSED(top_p, 1.5F, "from 0 to 1");
    EXPECT_REFUSED(min_p, 1.5F, "from 0 to 1");
    EXPECT_REFUSED(repetition_penalty, 0, "above 0");
    EXPECT_REFUSED(presence_penalty, 2.5F, "from -2 to 2");
    EXPECT_REFUSED(frequency_penalty, 2.5F, "from -2 to 2");
    const float never_valid[] = {NAN, INFINITY, -3};
    for (size_t i = 0; i < KL_COUNT(never_valid); i++) {
        EXPECT_REFUSED(temperature, never_valid[i], "must be");
        EXPECT_REFUSED(top_p, never_valid[i], "must be");
        EXPECT_REFUSED(min_p, never_valid[i], "must be");
        EXPECT_REFUSED(repetition_penalty, never_valid[i], "must be");
        EXPECT_REFUSED(presence_penalty, never_valid[i], "must be");
        EXPECT_REFUSED(frequency_penalty, never_valid[i], "must be");
    }
    sound.logprobs = false;
    EXPECT_REFUSED(top_logprobs, 1, "needs logprobs");
    keel_engine_destroy(engine);
}

static void test_bad_lists_are_refused_by_name(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    const keel_request_options plain = greedy_request(tiny->model, PROMPT, 3, 1);
    keel_request_options sound = plain;
    EXPECT_REFUSED(prompt, NULL, "NULL");
    EXPECT_REFUSED(prompt, ((int32_t[]){1, -1, 3}), "token -1");
    EXPECT_REFUSED(prompt, ((int32_t[]){1, 2, 61}), "0 to 60");
    sound.prompt_count = 0;
    EXPECT_REFUSED(prompt, PROMPT, "empty");

    sound = plain;
    sound.logit_bias_count = 2;
    EXPECT_REFUSED(logit_bias, ((keel_logit_bias[]){{1, 0}, {61, 0}}), "token 61");
    EXPECT_REFUSED(logit_bias, ((keel_logit_bias[]){{1, 0}, {2, NAN}}), "-100 to 100");
    EXPECT_REFUSED(logit_bias, ((keel_logit_bias[]){{1, 0}, {2, 101}}), "not 101");
    sound.repetition_penalty = 2;
    EXPECT_REFUSED(logit_bias, ((keel_logit_bias[]){{1, 0}, {1, 5}}), "token 1 twice");
    sound.logit_bias_count = SIZE_MAX;
    EXPECT_REFUSED(logit_bias, NULL, "at most 4096");

    sound = plain;
    sound.stop_token_count = 1;
    EXPECT_REFUSED(stop_token_ids, ((int32_t[]){61}), "token 61");
    sound.stop_token_count = KEEL_MAX_STOP_TOKENS + 1;
    EXPECT_REFUSED(stop_token_ids, PROMPT, "at most 256");

    char overlong[KEEL_MAX_STRING_BYTES + 2] = {0};
    memset(overlong, 'x', KEEL_MAX_STRING_BYTES + 1);
    sound = plain;
    EXPECT_REFUSED(cache_salt, overlong, "at most 1024");
    sound.stop_count = 1;
    EXPECT_REFUSED(stop, ((const char *[]){""}), "empty");
    EXPECT_REFUSED(stop, ((const char *[]){NULL}), "empty");
    EXPECT_REFUSED(stop, ((const char *[]){"\xc3"}), "UTF-8");
    EXPECT_REFUSED(stop, ((const char *[]){overlong}), "at most 1024");
    EXPECT_REFUSED(stop, ((const char *[]){"END"}), "no tokenizer");
    sound.stop_count = KEEL_MAX_STOP_STRINGS + 1;
    EXPECT_REFUSED(stop, NULL, "at most 64");
    keel_engine_destroy(engine);
}

static void test_a_prompt_that_fits_runs_and_a_longer_one_is_refused(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){.num_blocks = 2});
    int32_t prompt[33];
    fill_tokens(prompt, 33, tiny->vocabulary, 1);
    for (int32_t length = 30; length <= 32; length++) {
        keel_request_options options = greedy_request(tiny->model, prompt, length, INT32_MAX);
        options.prompt_logprobs = true;
        options.n = 2;
        transcript log = run(engine, &options);
        assert_int_equal(log.prompt.count, length - 1);
        for (int32_t i = 0; i < 2; i++) {
            assert_int_equal(log.choices[i].count, 32 - length);
            assert_int_equal(log.choices[i].finish_reason, KEEL_FINISH_LENGTH);
            assert_string_equal(log.choices[i].text, "");
        }
        free_transcript(&log);
    }
    const keel_request_options options = greedy_request(tiny->model, prompt, 33, 1);
    expect_refusal(engine, &options, "prompt", "33 tokens but the context holds 32");
    expect_refusal(engine, &options, "prompt", "--max-model-len");
    keel_engine_destroy(engine);
}

static void test_submitting_copies_what_the_options_point_to(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    struct {
        int32_t prompt[3], stop_token;
        keel_logit_bias bias;
    } inputs = {{1, 2, 3}, 9, {9, 100}};
    keel_request_options options = greedy_request(tiny->model, inputs.prompt, 3, 5);
    options.logit_bias = &inputs.bias;
    options.stop_token_ids = &inputs.stop_token;
    options.logit_bias_count = options.stop_token_count = 1;
    transcript expected = run_solo(tiny->model, &options), log = submit(engine, &options);
    memset(&inputs, 0, sizeof inputs);
    finish(engine, &log);
    assert_int_equal(log.choices[0].stop_token, 9);
    expect_same_transcript(&log, &expected);
    free_transcript(&log);
    free_transcript(&expected);
    keel_engine_destroy(engine);
}

/* Past the size that an older program gives, these structs hold junk. */
static void test_older_structs_get_the_defaults(void **state) {
    const test_model *tiny = *state;
    const keel_options old = {
        .size = offsetof(keel_options, threads), .device = "cpu", .threads = -1, .block_size = -1};
    keel_engine *engine;
    keel_error error;
    assert_ok(keel_engine_create(tiny->model, &old, &engine, &error));
    assert_int_equal(keel_engine_get_info(engine)->block_size, 16);

    keel_request_options options;
    memset(&options, 0xff, sizeof options);
    keel_request_defaults(tiny->model, &options, offsetof(keel_request_options, top_k));
    assert_int_equal(options.top_k, -1);
    options.prompt = PROMPT;
    options.prompt_count = 3;
    options.max_tokens = 2;
    keel_request *request;
    assert_ok(keel_engine_submit(engine, &options, &request, &error));
    int32_t events = 0;
    for (const keel_event *event; (event = keel_request_wait(request)); events++) {
        assert_null(event->logits);
    }
    assert_int_equal(events, 3);
    keel_request_release(request);

    keel_engine_stats stats = {.size = offsetof(keel_engine_stats, cached_tokens),
                               .generated_tokens = 77};
    keel_engine_get_stats(engine, &stats);
    assert_int_equal(stats.size, offsetof(keel_engine_stats, cached_tokens));
    assert_int_equal(stats.prompt_tokens, 3);
    assert_int_equal(stats.generated_tokens, 77);
    keel_engine_destroy(engine);
}

static void test_newer_structs_work_unless_they_set_a_new_option(void **state) {
    const test_model *tiny = *state;
    struct {
        keel_options known;
        int64_t added;
    } engine_options = {complete_options((keel_options){0}), 1};
    engine_options.known.size = sizeof engine_options;
    keel_engine *engine;
    keel_error error;
    assert_int_equal(keel_engine_create(tiny->model, &engine_options.known, &engine, &error),
                     KEEL_UNSUPPORTED);
    assert_null(engine);
    engine_options.added = 0;
    assert_ok(kl_engine_open(tiny->model, &engine_options.known, &engine, &error));

    struct {
        keel_request_options known;
        int64_t added;
    } options = {.added = -1};
    keel_request_defaults(tiny->model, &options.known, sizeof options);
    options.known.prompt = PROMPT;
    options.known.prompt_count = 3;
    options.known.max_tokens = 2;
    transcript log = run(engine, &options.known);
    assert_int_equal(log.choices[0].count, 2);
    free_transcript(&log);
    options.added = 1;
    assert_int_equal(refusal_of(engine, &options.known).status, KEEL_UNSUPPORTED);
    options.known.size = 0;
    expect_refusal(engine, &options.known, "size", "sizeof");
    options.known.size = sizeof(keel_request_options *);
    expect_refusal(engine, &options.known, "size", "sizeof");

    struct {
        keel_engine_stats known;
        int64_t added;
    } stats = {{.size = sizeof stats}, -1};
    keel_engine_get_stats(engine, &stats.known);
    assert_int_equal(stats.known.generated_tokens, 2);
    assert_int_equal(stats.added, 0);
    keel_engine_destroy(engine);
}

static void test_marks_and_embedding_options_are_checked(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    keel_request_options sound = greedy_request(tiny->model, PROMPT, 3, 1);
    sound.mark_count = 1;
    EXPECT_REFUSED(marks, NULL, "is NULL");
    EXPECT_REFUSED(marks, &(int32_t){4}, "length of 3, not 4");
    EXPECT_REFUSED(marks, &(int32_t){-1}, "not -1");
    sound.mark_count = KEEL_MAX_MARKS + 1;
    EXPECT_REFUSED(marks, PROMPT, "at most 16");
    sound.mark_count = 0;
    EXPECT_REFUSED(embedding_size, 1, "needs embedding");
    sound.embedding = true;
    EXPECT_REFUSED(embedding_size, 19, "from 1 to 18");
    EXPECT_REFUSED(embedding_size, -1, "not -1");
    sound.n = 2;
    EXPECT_REFUSED(embedding, true, "n above 1");
    keel_engine_destroy(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_numbers_out_of_range_are_refused_by_name),
        cmocka_unit_test(test_bad_lists_are_refused_by_name),
        cmocka_unit_test(test_a_prompt_that_fits_runs_and_a_longer_one_is_refused),
        cmocka_unit_test(test_submitting_copies_what_the_options_point_to),
        cmocka_unit_test(test_older_structs_get_the_defaults),
        cmocka_unit_test(test_newer_structs_work_unless_they_set_a_new_option),
        cmocka_unit_test(test_marks_and_embedding_options_are_checked),
    };
    return cmocka_run_group_tests(tests, set_up_cheap_model, tear_down_model);
}
