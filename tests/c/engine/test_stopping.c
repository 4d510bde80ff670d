/* How a choice ends, and what becomes of its text. */
#include <stdlib.h>

#include "base/sizes.h"
#include "harness.h"

enum { GO_E, ND, BANG_X, CUT_CHARACTER, START, CONFIG_EOS, GENERATION_EOS, TOKENIZER_EOS };
enum { BEYOND_THE_TOKENIZER = 60, LONGEST_SCRIPT = 4 };

/* In a byte-level vocabulary, U+0120 stands for a space and U+00F0 for the byte F0. */
static const char TOKENIZER[] =
    "{\"model\": {\"type\": \"BPE\", \"merges\": [], \"vocab\": {\"go\\u0120E\": 0, \"ND\": 1,"
    " \"!x\": 2, \"\\u00f0\": 3, \"s\": 4, \"five\": 5, \"six\": 6}},"
    " \"added_tokens\": [{\"id\": 7, \"content\": \"<end>\", \"special\": true}],"
    " \"decoder\": {\"type\": \"ByteLevel\"}}";

static int set_up_talking_model(void **state) {
    const tiny_model shape = cheap_shape();
    const kl_path folder = tiny_model_write(&shape);
    amend_json(&folder, "config.json", "{\"eos_token_id\": 5}");
    amend_json(&folder, "generation_config.json", "{\"eos_token_id\": [5, 6], \"top_p\": 0.8}");
    amend_json(&folder, "tokenizer.json", TOKENIZER);
    amend_json(&folder, "tokenizer_config.json", "{\"eos_token\": \"<end>\"}");
    test_model *model = test_allocate(1, sizeof *model);
    *model = open_model(folder);
    *state = model;
    return 0;
}

/* Makes the model say distinct `tokens` in order: each has less bias than the one before, and the
 * repetition penalty retires it once said. Gives the choice without its token records. */
static token_stream say(const test_model *tiny, keel_request_options extras, const int32_t *tokens,
                        int32_t count) {
    const int32_t prompt = START;
    keel_logit_bias bias[LONGEST_SCRIPT];
    for (int32_t i = 0; i < count; i++)
        bias[i] = (keel_logit_bias){tokens[i], (float)(100 - 20 * i)};
    keel_request_options options = greedy_request(tiny->model, &prompt, 1, count);
    options.logit_bias = bias;
    options.logit_bias_count = (size_t)count;
    options.repetition_penalty = 1000;
    options.stop = extras.stop;
    options.stop_count = extras.stop != NULL;
    options.stop_token_ids = extras.stop_token_ids;
    options.stop_token_count = extras.stop_token_ids != NULL;
    options.ignore_eos = extras.ignore_eos;
    options.keep_special_tokens = extras.keep_special_tokens;
    transcript log = run_solo(tiny->model, &options);
    token_stream choice = log.choices[0];
    for (int32_t i = 0; i < count && i < choice.count; i++) {
        assert_int_equal(choice.tokens[i].token, tokens[i]);
    }
    choice.tokens = NULL;
    free_transcript(&log);
    return choice;
}

#define SAY(extras, ...)                                                                           \
    say(*state, extras, (int32_t[]){__VA_ARGS__}, KL_COUNT(((int32_t[]){__VA_ARGS__})))

static void expect_end(token_stream choice, int32_t count, keel_finish_reason reason,
                       const char *text) {
    assert_int_equal(choice.count, count);
    assert_int_equal(choice.finish_reason, reason);
    assert_string_equal(choice.text, text);
}

static const keel_request_options PLAIN;

static void test_every_files_eos_stops_and_gives_no_text(void **state) {
    const keel_request_options showing = {.keep_special_tokens = true};
    for (int32_t eos = CONFIG_EOS; eos <= TOKENIZER_EOS; eos++) {
        const token_stream choice = SAY(showing, ND, eos, BANG_X);
        expect_end(choice, 2, KEEL_FINISH_STOP, "ND");
        assert_int_equal(choice.stop_token, -1);
    }
    expect_end(SAY(PLAIN, ND, CONFIG_EOS), 2, KEEL_FINISH_STOP, "ND"); /* even as the last token */
}

static void test_ignore_eos_goes_on(void **state) {
    keel_request_options extras = {.ignore_eos = true};
    expect_end(SAY(extras, CONFIG_EOS, TOKENIZER_EOS, ND), 3, KEEL_FINISH_LENGTH, "fiveND");
    extras.keep_special_tokens = true;
    expect_end(SAY(extras, CONFIG_EOS, TOKENIZER_EOS, ND), 3, KEEL_FINISH_LENGTH, "five<end>ND");
}

static void test_a_stop_token_is_reported_and_gives_no_text(void **state) {
    const keel_request_options extras = {.stop_token_ids = (int32_t[]){ND}, .ignore_eos = true};
    const token_stream choice = SAY(extras, GO_E, ND, BANG_X);
    expect_end(choice, 2, KEEL_FINISH_STOP, "go E");
    assert_int_equal(choice.stop_token, ND);
}

static void test_the_start_of_a_stop_string_is_held_back(void **state) {
    const keel_request_options extras = {.stop = (const char *[]){"END!"}};
    token_stream choice = SAY(extras, GO_E, ND, BANG_X, CUT_CHARACTER);
    expect_end(choice, 3, KEEL_FINISH_STOP, "go ");
    assert_string_equal(choice.stop_string, "END!");
    choice = SAY(extras, GO_E, ND, TOKENIZER_EOS);
    expect_end(choice, 3, KEEL_FINISH_STOP, "go END");
    assert_string_equal(choice.stop_string, "");
    expect_end(SAY(extras, GO_E, ND), 2, KEEL_FINISH_LENGTH, "go END");
}

static void test_a_cut_character_becomes_a_replacement_mark(void **state) {
    expect_end(SAY(PLAIN, ND, CUT_CHARACTER), 2, KEEL_FINISH_LENGTH, "ND\ufffd");
    const keel_request_options extras = {.stop = (const char *[]){"D\ufffd"}};
    expect_end(SAY(extras, ND, CUT_CHARACTER), 2, KEEL_FINISH_STOP, "N");
}

static void test_a_token_that_the_tokenizer_lacks_has_no_text(void **state) {
    expect_end(SAY(PLAIN, BEYOND_THE_TOKENIZER, ND), 2, KEEL_FINISH_LENGTH, "ND");
}

static void test_defaults_are_the_models_own(void **state) {
    const test_model *tiny = *state;
    keel_request_options options;
    keel_request_defaults(tiny->model, &options, sizeof options);
    assert_true(options.top_p == 0.8F && options.temperature == 1);
    assert_int_equal(options.n, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_files_eos_stops_and_gives_no_text),
        cmocka_unit_test(test_ignore_eos_goes_on),
        cmocka_unit_test(test_a_stop_token_is_reported_and_gives_no_text),
        cmocka_unit_test(test_the_start_of_a_stop_string_is_held_back),
        cmocka_unit_test(test_a_cut_character_becomes_a_replacement_mark),
        cmocka_unit_test(test_a_token_that_the_tokenizer_lacks_has_no_text),
        cmocka_unit_test(test_defaults_are_the_models_own),
    };
    return cmocka_run_group_tests(tests, set_up_talking_model, tear_down_model);
}
