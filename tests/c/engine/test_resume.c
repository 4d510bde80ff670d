/* A choice that is resumed from its first tokens goes on with the same bits. */
#include "harness.h"

enum { PROMPT_COUNT = 21, TOKEN_COUNT = 40, CHOICE = 2 };

static void expect_same_from(const token_stream *actual, const token_stream *expected,
                             int32_t first, int32_t vocabulary) {
    assert_int_equal(actual->count, expected->count);
    assert_int_equal(actual->finish_reason, expected->finish_reason);
    for (int32_t i = 0; i < expected->count; i++) {
        assert_int_equal(actual->tokens[i].token, expected->tokens[i].token);
        if (i >= first) expect_same_record(&actual->tokens[i], &expected->tokens[i], vocabulary);
    }
}

/* All cuts run at once, on a pool that holds two of them. */
static void expect_every_cut_resumes(tiny_model shape, bool scored) {
    test_model tiny = open_model(tiny_model_write(&shape));
    int32_t prompt[PROMPT_COUNT], tokens[TOKEN_COUNT];
    fill_tokens(prompt, PROMPT_COUNT, tiny.vocabulary, 1);
    keel_request_options options = greedy_request(tiny.model, prompt, PROMPT_COUNT, TOKEN_COUNT);
    options.n = CHOICE + 1;
    options.temperature = 1;
    options.repetition_penalty = 1.3F;
    options.frequency_penalty = 0.5F;
    options.top_logprobs = 2;
    transcript whole = run_solo(tiny.model, &options), rests[TOKEN_COUNT + 1];
    const token_stream *expected = &whole.choices[CHOICE];
    for (int32_t i = 0; i < TOKEN_COUNT; i++) tokens[i] = expected->tokens[i].token;

    keel_engine *engine = open_engine(
        tiny.model,
        (keel_options){.block_size = 16, .num_blocks = 8, .max_num_batched_tokens = 19});
    options.n = 1;
    options.first_choice = CHOICE;
    options.resume_token_ids = tokens;
    options.score_resumed = scored;
    for (int32_t cut = 0; cut <= TOKEN_COUNT; cut++) {
        options.resume_token_count = (size_t)cut;
        rests[cut] = submit(engine, &options);
    }
    for (int32_t cut = 0; cut <= TOKEN_COUNT; cut++) {
        finish(engine, &rests[cut]);
        expect_same_from(rests[cut].choices, expected, scored ? 0 : cut, tiny.vocabulary);
        assert_in_range(rests[cut].cached_tokens, 0, PROMPT_COUNT);
        free_transcript(&rests[cut]);
    }
    assert_int_equal(stats_of(engine).generated_tokens, TOKEN_COUNT * (TOKEN_COUNT + 1) / 2);
    keel_engine_destroy(engine);
    free_transcript(&whole);
    close_model(&tiny);
}

static void test_with_attention(void **state) {
    (void)state;
    expect_every_cut_resumes(cheap_shape(), false);
    expect_every_cut_resumes(cheap_shape(), true);
}

static void test_with_recurrent_layers(void **state) {
    (void)state;
    expect_every_cut_resumes(cheap_hybrid_shape(), false);
    expect_every_cut_resumes(cheap_hybrid_shape(), true);
}

static void test_only_one_choice_resumes(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    const int32_t token = 1;
    keel_request_options options = greedy_request(tiny->model, &token, 1, 4);
    options.n = 2;
    options.resume_token_ids = &token;
    options.resume_token_count = 1;
    keel_request *request;
    keel_error error;
    assert_int_equal(keel_engine_submit(engine, &options, &request, &error), KEEL_INVALID_ARGUMENT);
    assert_string_equal(error.field, "resume_token_ids");
    keel_engine_destroy(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_with_attention),
        cmocka_unit_test(test_with_recurrent_layers),
        cmocka_unit_test(test_only_one_choice_resumes),
    };
    return cmocka_run_group_tests(tests, set_up_cheap_model, tear_down_model);
}
