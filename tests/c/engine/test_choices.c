/* Which tokens a request draws, and what its events say about them. Expected values are worked out
 * here, in double precision, from the logits that each event carries. */
#include <math.h>
#include <xxhash.h>

#include "backend_spy.h"
#include "base/sizes.h"
#include "harness.h"

static const int32_t PROMPT[] = {4, 8, 15, 16, 23, 42, 4, 8};

static keel_request_options request_for(const test_model *tiny, int32_t max_tokens) {
    return greedy_request(tiny->model, PROMPT, KL_COUNT(PROMPT), max_tokens);
}

static int32_t tokens_above(const float *logits, int32_t vocabulary, int32_t token) {
    int32_t count = 0;
    for (int32_t i = 0; i < vocabulary; i++) count += logits[i] > logits[token];
    return count;
}

static double probability(const float *logits, int32_t vocabulary, int32_t token,
                          double temperature) {
    double total = 0;
    for (int32_t i = 0; i < vocabulary; i++)
        total += exp((logits[i] - logits[token]) / temperature);
    return 1 / total;
}

static void expect_raw_logprobs(const token_record *record, int32_t vocabulary) {
    const float *logits = record->logits;
    assert_true(fabs(record->logprob - log(probability(logits, vocabulary, record->token, 1))) <
                1e-5);
    assert_int_equal(record->logits_hash, keel_hash_logits(logits, (size_t)vocabulary));
    assert_int_equal(record->top_count, 3);
    for (int32_t i = 0; i < record->top_count; i++) {
        const keel_token_logprob entry = record->top[i];
        assert_int_equal(tokens_above(logits, vocabulary, entry.token), i);
        assert_true(fabs(entry.logprob - log(probability(logits, vocabulary, entry.token, 1))) <
                    1e-5);
        if (entry.token == record->token) assert_same_floats(&entry.logprob, &record->logprob, 1);
    }
}

static void test_logprobs_come_from_the_raw_logits(void **state) {
    const test_model *tiny = *state;
    keel_request_options options = request_for(tiny, 10);
    options.temperature = 0.5F;
    options.top_k = 4;
    options.repetition_penalty = 1.5F;
    options.prompt_logprobs = options.logits_hash = true;
    options.top_logprobs = 3;
    transcript log = run_solo(tiny->model, &options);
    assert_int_equal(log.prompt.count, KL_COUNT(PROMPT) - 1);
    for (int32_t i = 0; i < log.prompt.count; i++) {
        assert_int_equal(log.prompt.tokens[i].token, PROMPT[i + 1]);
        expect_raw_logprobs(&log.prompt.tokens[i], tiny->vocabulary);
    }
    for (int32_t i = 0; i < 10; i++)
        expect_raw_logprobs(&log.choices[0].tokens[i], tiny->vocabulary);
    free_transcript(&log);
}

/* vLLM's rule: the bias; the repetition penalty on tokens of the prompt or the output; then the
 * frequency and presence penalties on tokens of the output. */
static double penalized(const keel_request_options *options, const token_record *output,
                        int32_t step, int32_t token) {
    int32_t in_prompt = 0, in_output = 0;
    for (size_t i = 0; i < options->prompt_count; i++) in_prompt += options->prompt[i] == token;
    for (int32_t i = 0; i < step; i++) in_output += output[i].token == token;
    double logit = output[step].logits[token];
    for (size_t i = 0; i < options->logit_bias_count; i++) {
        if (options->logit_bias[i].token == token) logit += options->logit_bias[i].bias;
    }
    if (in_prompt || in_output) logit *= pow(options->repetition_penalty, logit > 0 ? -1 : 1);
    return logit - (double)options->frequency_penalty * in_output -
           (in_output ? options->presence_penalty : 0);
}

static void test_bias_and_penalties_are_vllms(void **state) {
    const test_model *tiny = *state;
    const keel_logit_bias bias[] = {{42, 3}, {7, 2}, {4, 1.5F}};
    const float penalties[][3] = {{1, 0, 0},    {1.8F, 0, 0}, {0.6F, 0, 0},
                                  {1, 1.2F, 0}, {1, 0, 0.4F}, {1.3F, -0.5F, 0.7F}};
    for (size_t i = 0; i < KL_COUNT(penalties); i++) {
        keel_request_options options = request_for(tiny, 60);
        options.n = 2;
        options.logit_bias = bias;
        options.logit_bias_count = KL_COUNT(bias);
        options.repetition_penalty = penalties[i][0];
        options.presence_penalty = penalties[i][1];
        options.frequency_penalty = penalties[i][2];
        transcript log = run_solo(tiny->model, &options);
        const token_record *output = log.choices[1].tokens;
        for (int32_t step = 0; step < options.max_tokens; step++) {
            const double chosen = penalized(&options, output, step, output[step].token);
            for (int32_t token = 0; token < tiny->vocabulary; token++) {
                assert_true(penalized(&options, output, step, token) < chosen + 1e-5);
            }
        }
        free_transcript(&log);
    }
}

static void test_draws_follow_the_temperature(void **state) {
    const test_model *tiny = *state;
    keel_request_options options = request_for(tiny, 1);
    options.n = KEEL_MAX_CHOICES;
    for (int32_t halves = 1; halves <= 4; halves *= 4) {
        options.temperature = (float)halves / 2;
        transcript log = run_solo(tiny->model, &options);
        const float *logits = log.choices[0].tokens[0].logits;
        int32_t best = 0, draws = 0;
        while (tokens_above(logits, tiny->vocabulary, best)) best++;
        for (int32_t i = 0; i < options.n; i++) draws += log.choices[i].tokens[0].token == best;
        const double chance = probability(logits, tiny->vocabulary, best, options.temperature);
        assert_true(fabs(draws - options.n * chance) < 4 * sqrt(options.n * chance * (1 - chance)));
        free_transcript(&log);
    }
}

/* The worst rank among 100 draws. */
static int32_t deepest_draw(const test_model *tiny, int32_t top_k, float top_p, float min_p) {
    keel_request_options options = request_for(tiny, 100);
    options.temperature = 1;
    options.top_k = top_k;
    options.top_p = top_p;
    options.min_p = min_p;
    transcript log = run_solo(tiny->model, &options);
    int32_t deepest = 0;
    for (int32_t i = 0; i < options.max_tokens; i++) {
        const token_record *record = &log.choices[0].tokens[i];
        const int32_t rank = tokens_above(record->logits, tiny->vocabulary, record->token);
        deepest = KL_MAX(deepest, rank);
    }
    free_transcript(&log);
    return deepest;
}

static void test_each_filter_reaches_the_sampler(void **state) {
    assert_true(deepest_draw(*state, 0, 1, 0) > 10);
    assert_int_equal(deepest_draw(*state, INT32_MAX, 1, 0), deepest_draw(*state, 0, 1, 0));
    assert_int_equal(deepest_draw(*state, 3, 1, 0), 2);
    assert_int_equal(deepest_draw(*state, 0, 0, 0), 0);
    assert_int_equal(deepest_draw(*state, 0, 1, 1), 0);
}

static bool same_tokens(const token_stream *a, const token_stream *b) {
    for (int32_t i = 0; i < a->count; i++) {
        if (a->tokens[i].token != b->tokens[i].token) return false;
    }
    return true;
}

static void test_choices_differ_and_a_seed_repeats_them(void **state) {
    const test_model *tiny = *state;
    transcript logs[4]; /* seeds 0 and 1, and two that are left to the library */
    for (uint64_t i = 0; i < 4; i++) {
        keel_request_options options;
        keel_request_defaults(tiny->model, &options, sizeof options);
        assert_true(options.seed < (uint64_t)1 << 53);
        options.prompt = PROMPT;
        options.prompt_count = KL_COUNT(PROMPT);
        options.max_tokens = 24;
        options.n = 4;
        if (i < 2) options.seed = i;
        logs[i] = run_solo(tiny->model, &options);
        expect_same_as_solo(&logs[i], tiny->model, &options);
        options.n = 1;
        transcript single = run_solo(tiny->model, &options);
        assert_true(same_tokens(&single.choices[0], &logs[i].choices[0]));
        free_transcript(&single);
    }
    for (int32_t a = 0; a < 16; a++) {
        for (int32_t b = 0; b < a; b++) {
            assert_false(same_tokens(&logs[a / 4].choices[a % 4], &logs[b / 4].choices[b % 4]));
        }
    }
    for (int32_t i = 0; i < 4; i++) free_transcript(&logs[i]);
}

static void test_choices_share_their_prompt(void **state) {
    const test_model *tiny = *state;
    keel_engine *engine = open_engine(tiny->model, (keel_options){0});
    int32_t prompt[66];
    fill_tokens(prompt, 66, tiny->vocabulary, 1);
    keel_request_options options = greedy_request(tiny->model, prompt, 66, 1);
    options.n = 8;
    transcript first = submit(engine, &options), second = run(engine, &options);
    finish(engine, &first);
    assert_int_equal(spy.rows, 64 + 16 * 2);
    assert_int_equal(first.cached_tokens, 0);
    assert_int_equal(second.cached_tokens, 64);
    const keel_engine_stats stats = stats_of(engine);
    assert_int_equal(stats.steps, 2);
    assert_int_equal(stats.prompt_tokens, 2 * 66);
    assert_int_equal(stats.cached_tokens, 64);
    assert_int_equal(stats.generated_tokens, 16);
    assert_int_equal(stats.cached_blocks, 4);
    free_transcript(&first);
    free_transcript(&second);
    keel_engine_destroy(engine);
}

static void test_the_logits_hash_is_xxh3_with_one_nan(void **state) {
    (void)state;
    enum { COUNT = 5000 };
    float row[COUNT];
    uint64_t random = 1;
    for (int32_t i = 0; i < COUNT; i++) row[i] = test_random_uniform(&random);
    row[0] = -0.0F;
    row[1] = -INFINITY;
    row[COUNT - 1] = kl_from_bits(0x7fc00000U);
    const uint64_t expected = XXH3_64bits(row, sizeof row);
    assert_int_equal(keel_hash_logits(row, COUNT), expected);
    row[COUNT - 1] = kl_from_bits(0xffc12345U);
    assert_int_equal(keel_hash_logits(row, COUNT), expected);
    assert_int_equal(keel_hash_logits(NULL, 0), XXH3_64bits(row, 0));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_logprobs_come_from_the_raw_logits),
        cmocka_unit_test(test_bias_and_penalties_are_vllms),
        cmocka_unit_test(test_draws_follow_the_temperature),
        cmocka_unit_test(test_each_filter_reaches_the_sampler),
        cmocka_unit_test(test_choices_differ_and_a_seed_repeats_them),
        cmocka_unit_test(test_choices_share_their_prompt),
        cmocka_unit_test(test_the_logits_hash_is_xxh3_with_one_nan),
    };
    return cmocka_run_group_tests(tests, set_up_cheap_model, tear_down_model);
}
