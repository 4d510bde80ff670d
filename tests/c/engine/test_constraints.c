/* Requests with a grammar. The linker sends the making of masks through here. */
#include <regex.h>
#include <semaphore.h>
#include <stdlib.h>

#include "base/error.h"
#include "harness.h"
#include "late_backend.h"

enum { EOS = 6 };

static const char TOKENIZER[] =
    "{\"model\": {\"type\": \"BPE\", \"merges\": [], \"vocab\": {\"a\": 0, \"b\": 1, \"c\": 2,"
    " \"ab\": 3, \"bc\": 4, \"x\": 5}},"
    " \"added_tokens\": [{\"id\": 6, \"content\": \"<end>\", \"special\": true}],"
    " \"decoder\": {\"type\": \"ByteLevel\"}}";
static const int32_t PROMPT[] = {5, 0, 5};

/* What becomes of the next mask. */
enum { MASK_AS_USUAL, MASK_HELD, MASK_FAILS };
static atomic_int next_mask;
static sem_t mask_allowed;

__typeof__(keel_matcher_get_mask) __real_keel_matcher_get_mask, __wrap_keel_matcher_get_mask;

keel_status __wrap_keel_matcher_get_mask(keel_matcher *matcher, const uint32_t **mask,
                                         keel_error *error) {
    const int fate = atomic_exchange(&next_mask, MASK_AS_USUAL);
    if (fate == MASK_FAILS) return KL_FAIL(error, KEEL_UNSUPPORTED, "too ambiguous");
    if (fate == MASK_HELD) sem_wait(&mask_allowed);
    return __real_keel_matcher_get_mask(matcher, mask, error);
}

static int set_up_talking_model(void **state) {
    const tiny_model shape = cheap_hybrid_shape();
    const kl_path folder = tiny_model_write(&shape);
    amend_json(&folder, "tokenizer.json", TOKENIZER);
    amend_json(&folder, "tokenizer_config.json", "{\"eos_token\": \"<end>\"}");
    test_model *model = test_allocate(1, sizeof *model);
    *model = open_model(folder);
    *state = model;
    return sem_init(&mask_allowed, 0, 0);
}

static keel_grammar *compile(const keel_tokenizer *tokenizer, const char *pattern) {
    keel_grammar *grammar;
    keel_error error;
    assert_ok(keel_grammar_compile(tokenizer, KEEL_GRAMMAR_REGEX, pattern, strlen(pattern),
                                   &grammar, &error));
    return grammar;
}

static keel_request_options sampled_request(const test_model *tiny, int32_t max_tokens) {
    keel_request_options options = greedy_request(tiny->model, PROMPT, 3, max_tokens);
    options.temperature = 2;
    return options;
}

/* The grammar is released at once. */
static transcript submit_with(keel_engine *engine, keel_request_options options,
                              const char *pattern) {
    keel_grammar *grammar = compile(engine->setting.tokenizer, pattern);
    options.grammar = grammar;
    const transcript log = submit(engine, &options);
    keel_grammar_release(grammar);
    return log;
}

static transcript run_alone_with(const test_model *tiny, keel_request_options options,
                                 const char *pattern) {
    keel_engine *engine = open_engine(tiny->model, (keel_options){.max_num_seqs = 1});
    transcript log = submit_with(engine, options, pattern);
    finish(engine, &log);
    release_request(&log);
    keel_engine_destroy(engine);
    return log;
}

static void test_choices_match_their_pattern_under_any_schedule(void **state) {
    const test_model *tiny = *state;
    const char *pattern = "^[ab]{20,30}c$";
    keel_request_options options = sampled_request(tiny, 32);
    options.n = 6;
    transcript alone = run_alone_with(tiny, options, pattern);
    regex_t checker;
    assert_int_equal(regcomp(&checker, pattern, REG_EXTENDED), 0);
    for (const token_stream *choice = alone.choices; choice < alone.choices + options.n; choice++) {
        assert_int_equal(regexec(&checker, choice->text, 0, NULL, 0), 0);
        assert_int_equal(choice->finish_reason, KEEL_FINISH_STOP);
        assert_int_equal(choice->tokens[choice->count - 1].token, EOS);
    }
    regfree(&checker);
    assert_string_not_equal(alone.choices[0].text, alone.choices[1].text);

    keel_engine *engine =
        open_engine(tiny->model, (keel_options){.block_size = 4, .num_blocks = 12});
    deliver_late(engine, 8);
    keel_request_options plain = sampled_request(tiny, 40);
    plain.ignore_eos = true;
    transcript other = submit(engine, &plain), crowded = submit_with(engine, options, pattern);
    finish(engine, &crowded);
    finish(engine, &other);
    assert_true(stats_of(engine).preemptions > 0);
    expect_same_transcript(&crowded, &alone);
    expect_same_as_solo(&other, tiny->model, &plain);
    /* The mask changes no logit and no logprob. */
    assert_same_floats(alone.choices[0].tokens[0].logits, other.choices[0].tokens[0].logits,
                       (size_t)tiny->vocabulary);
    free_transcript(&alone);
    free_transcript(&crowded);
    free_transcript(&other);
    keel_engine_destroy(engine);
}

static void expect_end(const test_model *tiny, keel_request_options options, const char *pattern,
                       int32_t count, keel_finish_reason reason) {
    transcript log = run_alone_with(tiny, options, pattern);
    assert_int_equal(log.choices[0].count, count);
    assert_int_equal(log.choices[0].finish_reason, reason);
    free_transcript(&log);
}

static void test_a_finished_text_stops_however_the_choice_ends(void **state) {
    keel_request_options options = sampled_request(*state, 3);
    expect_end(*state, options, "xxx", 3, KEEL_FINISH_STOP);
    expect_end(*state, options, "xxxx", 3, KEEL_FINISH_LENGTH);
    expect_end(*state, options, "", 1, KEEL_FINISH_STOP);
    options.ignore_eos = true;
    expect_end(*state, options, "xx", 2, KEEL_FINISH_STOP);
    expect_end(*state, options, "", 0, KEEL_FINISH_STOP);
    options.stop_token_ids = &(int32_t){EOS};
    options.stop_token_count = 1;
    expect_end(*state, options, "x", 2, KEEL_FINISH_STOP);
}

static void test_a_slow_mask_holds_up_nobody_else(void **state) {
    const test_model *tiny = *state;
    const keel_request_options options = sampled_request(tiny, 12);
    for (int32_t cancels = 0; cancels <= 1; cancels++) {
        keel_engine *engine = open_engine(tiny->model, (keel_options){0});
        transcript slow = submit_with(engine, options, "x{5}");
        next_mask = MASK_HELD;
        while (next_mask == MASK_HELD) assert_true(turn(engine));
        transcript plain = run(engine, &options), quick = submit_with(engine, options, "c{5}");
        finish(engine, &quick);
        assert_string_equal(quick.choices[0].text, "ccccc");
        if (cancels) keel_request_cancel(slow.request);
        turn(engine);
        assert_int_equal(read_events(&slow), cancels);
        if (cancels) release_request(&slow);
        sem_post(&mask_allowed);
        if (!cancels) finish(engine, &slow);
        assert_string_equal(slow.choices[0].text, cancels ? "x" : "xxxxx");
        free_transcript(&slow);
        free_transcript(&plain);
        free_transcript(&quick);
        keel_engine_destroy(engine);
    }
}

static void test_a_mask_that_fails_ends_its_request(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    keel_request_options options = sampled_request(tiny, INT32_MAX);
    options.n = 2;
    transcript log = submit_with(engine, options, "x{900}");
    next_mask = MASK_FAILS;
    finish(engine, &log);
    for (int32_t i = 0; i < 2; i++)
        assert_string_equal(log.choices[i].error.message, "too ambiguous");
    free_transcript(&log);
    keel_engine_destroy(engine);
}

static void test_a_grammar_for_another_tokenizer_is_refused(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    keel_tokenizer *other;
    keel_error error;
    assert_ok(keel_tokenizer_open(tiny->folder.text, &other, &error));
    keel_grammar *grammar = compile(other, "x");
    keel_request_options options = sampled_request(tiny, 2);
    options.grammar = grammar;
    keel_request *request;
    assert_int_equal(keel_engine_submit(engine, &options, &request, &error), KEEL_INVALID_ARGUMENT);
    assert_string_equal(error.field, "grammar");
    keel_grammar_release(grammar);
    keel_tokenizer_close(other);
    keel_engine_destroy(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_choices_match_their_pattern_under_any_schedule),
        cmocka_unit_test(test_a_finished_text_stops_however_the_choice_ends),
        cmocka_unit_test(test_a_slow_mask_holds_up_nobody_else),
        cmocka_unit_test(test_a_mask_that_fails_ends_its_request),
        cmocka_unit_test(test_a_grammar_for_another_tokenizer_is_refused),
    };
    return cmocka_run_group_tests(tests, set_up_talking_model, tear_down_model);
}
