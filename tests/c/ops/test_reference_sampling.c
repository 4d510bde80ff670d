/* The reference sampler against one that sorts, in double precision. */
#include <stdlib.h>

#include "base/sizes.h"
#include "ops/reference.h"
#include "support/testing.h"

enum { VOCABULARY = 50 };

typedef struct settings {
    float temperature, top_p, min_p;
    int32_t top_k;
} settings;

typedef struct entry {
    double logit;
    int32_t token;
} entry;

static int by_falling_logit(const void *first, const void *second) {
    const entry *a = first, *b = second;
    if (a->logit != b->logit) return a->logit > b->logit ? -1 : 1;
    return a->token - b->token;
}

static void sort_tokens(entry *sorted, const float *logits) {
    for (int32_t i = 0; i < VOCABULARY; i++) sorted[i] = (entry){logits[i], i};
    qsort(sorted, VOCABULARY, sizeof *sorted, by_falling_logit);
}

/* In vLLM's order: temperature, min-p, top-k, top-p. */
static void sorted_distribution(double *probabilities, const float *logits, settings how) {
    entry sorted[VOCABULARY];
    sort_tokens(sorted, logits);
    double weights[VOCABULARY], total = 0, kept = 0;
    for (int32_t i = 0; i < VOCABULARY; i++) {
        weights[i] = exp((sorted[i].logit - sorted[0].logit) / how.temperature);
        if (weights[i] < how.min_p || (how.top_k && i >= how.top_k)) weights[i] = 0;
        total += weights[i];
    }
    for (int32_t i = 0; i < VOCABULARY; i++) {
        if (i && kept >= how.top_p * total) weights[i] = 0;
        kept += weights[i];
    }
    for (int32_t i = 0; i < VOCABULARY; i++) probabilities[sorted[i].token] = weights[i] / kept;
}

static kl_sampling sampling_of(settings how) {
    return (kl_sampling){.token = KL_DRAW_TOKEN,
                         .repetition_penalty = 1,
                         .scale = kl_temperature_scale(how.temperature),
                         .top_k = how.top_k,
                         .top_p = kl_top_p_fraction(how.top_p),
                         .min_mass = kl_min_p_mass(how.min_p)};
}

static kl_sample sample_of(const float *logits, const kl_sampling *how,
                           const kl_logit_edit *edits) {
    float scratch[VOCABULARY];
    kl_sample sample;
    kl_reference_sample(&sample, logits, scratch, VOCABULARY, how, edits, NULL);
    return sample;
}

/* The random numbers that give a token are one interval, in token order. Both ends of each must be
 * where the probabilities put them, which leaves no room for a token that a filter removed. */
static void check_distribution(const float *logits, kl_sampling how, const kl_logit_edit *edits,
                               const double *probabilities) {
    const double margin = 2e-6;
    double below = 0;
    for (int32_t token = 0; token < VOCABULARY; token++) {
        const double start = below;
        below += probabilities[token];
        if (probabilities[token] < 4 * margin) continue;
        how.random = (uint64_t)((start + margin) * 0x1p64);
        assert_int_equal(sample_of(logits, &how, edits).token, token);
        how.random = (uint64_t)((below - margin) * 0x1p64);
        assert_int_equal(sample_of(logits, &how, edits).token, token);
    }
    how.random = 0;
    assert_true(probabilities[sample_of(logits, &how, edits).token] > 0);
    how.random = UINT64_MAX;
    assert_true(probabilities[sample_of(logits, &how, edits).token] > 0);
}

/* With `tied`, they take only a few values, both zeros among them. */
static void random_logits(float *logits, bool tied, uint64_t *seed) {
    for (int32_t i = 0; i < VOCABULARY; i++) {
        logits[i] = 2 * test_random_uniform(seed);
        if (tied) logits[i] = truncf(logits[i]);
    }
}

static void filters_and_ties(void **state) {
    (void)state;
    static const settings CASES[] = {
        {1, 1, 0, 0},        {0.3F, 1, 0, 0},   {5, 1, 0, 0},
        {1, 1, 0, 1},        {1, 1, 0, 7},      {2, 1, 0, 49},
        {1, 0.9F, 0, 0},     {2, 0.97F, 0, 0},  {1, 1e-9F, 0, 0},
        {1, 1, 0.1F, 0},     {0.5F, 1, 1, 0},   {1.5F, 0.61F, 0, 20},
        {1, 0.83F, 0.2F, 0}, {3, 1, 0.55F, 30}, {0.7F, 0.77F, 0.02F, 12}};
    uint64_t seed = 1;
    for (size_t i = 0; i < 4 * KL_COUNT(CASES); i++) {
        float logits[VOCABULARY];
        double probabilities[VOCABULARY];
        random_logits(logits, i % 2, &seed);
        sorted_distribution(probabilities, logits, CASES[i / 4]);
        check_distribution(logits, sampling_of(CASES[i / 4]), NULL, probabilities);
    }
}

static void greedy_takes_the_first_of_equals(void **state) {
    (void)state;
    float logits[VOCABULARY];
    for (int32_t i = 0; i < VOCABULARY; i++) logits[i] = -1;
    logits[7] = -0.0F, logits[9] = 0.0F;
    kl_sampling how = sampling_of((settings){0, 1, 0, 0});
    how.random = UINT64_MAX;
    assert_int_equal(sample_of(logits, &how, NULL).token, 7);
    assert_true(kl_temperature_scale(1e-42F) == 0);
}

static void bias_and_penalties_move_the_draw_but_not_the_logprobs(void **state) {
    (void)state;
    const kl_logit_edit edits[] = {
        {3, 2.5F, 0, 0}, {4, 0, 1, 0}, {5, 0, 1, 0}, {6, 3, 1, 2}, {7, -100, 0, 0}};
    float logits[VOCABULARY] = {[3] = -1, [4] = 3, [5] = -0.5F, [6] = -1, [7] = 9};
    const float edited[VOCABULARY] = {[3] = 1.5F, [4] = 1.5F, [5] = -1, [6] = -0.25F, [7] = -91};
    const settings plain = {1, 1, 0, 0};
    kl_sampling how = sampling_of(plain);
    how.edit_count = KL_COUNT(edits);
    how.repetition_penalty = 2, how.frequency_penalty = 0.5F, how.presence_penalty = 0.25F;
    double probabilities[VOCABULARY];
    sorted_distribution(probabilities, edited, plain);
    check_distribution(logits, how, edits, probabilities);

    how.scale = 0, how.wants_logprobs = 1, how.top_count = 1;
    const kl_sample sample = sample_of(logits, &how, edits);
    assert_true(sample.token == 3 && sample.logit == -1 && sample.top_logit == 9);
    assert_int_equal(kl_rank_token(sample.top[0]), 7);
}

static void logprobs_are_the_log_softmax(void **state) {
    (void)state;
    uint64_t seed = 2;
    for (int32_t token = 0; token < VOCABULARY; token++) {
        float logits[VOCABULARY];
        entry sorted[VOCABULARY];
        random_logits(logits, token % 2, &seed);
        sort_tokens(sorted, logits);
        double total = 0;
        for (int32_t i = 0; i < VOCABULARY; i++) total += exp((double)logits[i]);
        const kl_sampling how = {
            .token = token, .wants_logprobs = 1, .top_count = KL_MAX_TOP_TOKENS};
        const kl_sample sample = sample_of(logits, &how, NULL);
        assert_true(sample.finite && sample.token == token && sample.logit == logits[token]);
        /* Half a unit in the last place of a logprob above -16, and the masses' own rounding. */
        assert_true(fabs(kl_logprob(sample.logit, &sample) - (logits[token] - log(total))) <= 1e-6);
        for (int32_t i = 0; i < KL_MAX_TOP_TOKENS; i++) {
            assert_int_equal(kl_rank_token(sample.top[i]), sorted[i].token);
            assert_true(kl_rank_logit(sample.top[i]) == sorted[i].logit);
        }
    }
}

static void logits_that_are_not_finite_are_reported(void **state) {
    (void)state;
    static const float BAD[] = {NAN, INFINITY, -INFINITY};
    const kl_sampling how = sampling_of((settings){1, 1, 0, 0});
    for (size_t i = 0; i < KL_COUNT(BAD); i++) {
        const float logits[VOCABULARY] = {[VOCABULARY - 1] = BAD[i]};
        assert_false(sample_of(logits, &how, NULL).finite);
    }
}

/* Pairs of neighbouring draws along each key fill an 8 by 8 grid evenly. Chi-squared with 63
 * degrees of freedom passes 132 once in a million times. */
static void draws_are_uniform_and_independent(void **state) {
    (void)state;
    enum { CELLS = 64, PER_CELL = 500 };
    for (int32_t key = 0; key < 3; key++) {
        int32_t counts[CELLS] = {0};
        for (int32_t i = 0; i < CELLS * PER_CELL; i++) {
            uint64_t cell = 0;
            for (int32_t n = 2 * i; n < 2 * i + 2; n++) {
                cell = cell << 3 | kl_random_draw(key == 0 ? (uint64_t)n : 0, key == 1 ? n : 0,
                                                  key == 2 ? n : 0) >>
                                       61;
            }
            counts[cell]++;
        }
        double chi_squared = 0;
        for (int32_t i = 0; i < CELLS; i++) chi_squared += pow(counts[i] - PER_CELL, 2) / PER_CELL;
        assert_true(chi_squared < 132);
    }
}

/* The draw is that of a row in which the masked tokens are hopeless. The rest is the raw row's. */
static void a_mask_moves_the_draw_but_not_the_logprobs(void **state) {
    (void)state;
    uint64_t seed = 9;
    for (int32_t round = 0; round < 200; round++) {
        uint32_t *mask = test_random_mask(&seed, VOCABULARY);
        if (!mask) continue;
        float logits[VOCABULARY], hopeless[VOCABULARY], scratch[VOCABULARY];
        for (int32_t i = 0; i < VOCABULARY; i++) {
            logits[i] = 3 * test_random_uniform(&seed);
            hopeless[i] = kl_mask_has(mask, i) ? logits[i] : -1e9F;
        }
        kl_sampling how = sampling_of((settings){(float)(round % 3), 0.9F, 0.01F, round % 7});
        how.wants_logprobs = 1;
        how.top_count = 5;
        how.random = test_random(&seed);
        kl_sample masked, expected = sample_of(logits, &how, NULL);
        kl_reference_sample(&masked, logits, scratch, VOCABULARY, &how, NULL, mask);
        expected.token = sample_of(hopeless, &how, NULL).token;
        expected.logit = logits[expected.token];
        assert_true(kl_mask_has(mask, masked.token));
        assert_memory_equal(&masked, &expected, sizeof masked);
        free(mask);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(filters_and_ties),
        cmocka_unit_test(greedy_takes_the_first_of_equals),
        cmocka_unit_test(bias_and_penalties_move_the_draw_but_not_the_logprobs),
        cmocka_unit_test(a_mask_moves_the_draw_but_not_the_logprobs),
        cmocka_unit_test(logprobs_are_the_log_softmax),
        cmocka_unit_test(logits_that_are_not_finite_are_reported),
        cmocka_unit_test(draws_are_uniform_and_independent),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
