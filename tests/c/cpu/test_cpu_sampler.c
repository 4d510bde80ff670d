/* The vector sampler against the reference. */
#include <float.h>
#include <stdlib.h>

#include "cpu/each_isa.h"

#define PICK(seed, choices) ((choices)[test_random(seed) % KL_COUNT(choices)])

enum { MOST_EDITS = 5 };

typedef enum landscape {
    FLAT,
    PEAKED,
    TIED,
    RISING,
    ALL_NEGATIVE,
    VAST,
    LANDSCAPE_COUNT
} landscape;

static float *random_logits(uint64_t *seed, int32_t vocabulary, landscape kind) {
    float *logits = random_floats(seed, vocabulary, ORDINARY);
    for (int32_t i = 0; i < vocabulary; i++) {
        if (kind == PEAKED) logits[i] = powf(logits[i], 5);
        if (kind == TIED) logits[i] = truncf(logits[i]) * (float)(i % 3 != 0);
        if (kind == RISING) logits[i] = (float)i / 64;
        if (kind == ALL_NEGATIVE) logits[i] = logits[i] * 4 - 50;
        if (kind == VAST) logits[i] *= FLT_MAX / 2;
    }
    return logits;
}

static kl_sampling random_sampling(uint64_t *seed, int32_t vocabulary, kl_logit_edit *edits) {
    static const float TEMPERATURES[] = {0, 1e-6F, 0.3F, 0.7F, 1, 1, 2, 1e30F};
    static const float TOP_PS[] = {1, 1, 1, 1e-20F, 0.1F, 0.5F, 0.95F, 0.9999999F};
    static const float MIN_PS[] = {0, 0, 0, 1e-9F, 0.05F, 0.5F, 1};
    const int32_t top_ks[] = {0, 0, 0, 1, 2, 40, vocabulary / 2, vocabulary - 1};
    const uint64_t randoms[] = {0, UINT64_MAX, test_random(seed), test_random(seed)};
    const int32_t top_k = PICK(seed, top_ks),
                  edit_count = test_random_between(seed, -3, MOST_EDITS);
    kl_sampling how = {.token = KL_DRAW_TOKEN,
                       .wants_logprobs = test_random_between(seed, 0, 1),
                       .edit_count = KL_MAX(0, KL_MIN(edit_count, vocabulary)),
                       .repetition_penalty = 1.3F,
                       .frequency_penalty = 0.5F,
                       .presence_penalty = -0.25F,
                       .scale = kl_temperature_scale(PICK(seed, TEMPERATURES)),
                       .top_k = top_k < vocabulary ? top_k : 0,
                       .top_p = kl_top_p_fraction(PICK(seed, TOP_PS)),
                       .min_mass = kl_min_p_mass(PICK(seed, MIN_PS)),
                       .random = PICK(seed, randoms)};
    if (how.wants_logprobs) {
        how.top_count = test_random_between(seed, 0, KL_MIN(vocabulary, KL_MAX_TOP_TOKENS));
    }
    if (test_random(seed) % 8 == 0) how.token = test_random_between(seed, 0, vocabulary - 1);
    for (int32_t i = 0; i < how.edit_count; i++) {
        edits[i] =
            (kl_logit_edit){i * (vocabulary / how.edit_count), 8 * test_random_uniform(seed),
                            test_random_between(seed, 0, 1), test_random_between(seed, 0, 2)};
    }
    return how;
}

static kl_sample check_sample(const kl_cpu_kernels *kernels, const float *logits,
                              int32_t vocabulary, const kl_sampling *how,
                              const kl_logit_edit *edits, const uint32_t *mask) {
    void *scratch = test_allocate((size_t)vocabulary, KL_SAMPLER_BYTES_PER_TOKEN);
    kl_sample actual, expected;
    kl_reference_sample(&expected, logits, scratch, vocabulary, how, edits, mask);
    memset(scratch, 0xff, (size_t)vocabulary * KL_SAMPLER_BYTES_PER_TOKEN);
    kernels->sample(&actual, logits, scratch, vocabulary, how, edits, mask);
    free(scratch);
    assert_int_equal(actual.token, expected.token);
    assert_memory_equal(&actual, &expected, sizeof actual);
    return actual;
}

static void check_random_samples(const kl_cpu_kernels *kernels, uint64_t *seed, int32_t vocabulary,
                                 int32_t rounds) {
    for (landscape kind = 0; kind < LANDSCAPE_COUNT; kind++) {
        float *logits = random_logits(seed, vocabulary, kind);
        for (int32_t round = 0; round < rounds; round++) {
            kl_logit_edit edits[MOST_EDITS];
            const kl_sampling how = random_sampling(seed, vocabulary, edits);
            uint32_t *mask = test_random_mask(seed, vocabulary);
            assert_true(check_sample(kernels, logits, vocabulary, &how, edits, mask).finite);
            free(mask);
        }
        free(logits);
    }
}

static void every_small_vocabulary(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 1;
    for (int32_t vocabulary = 1; vocabulary <= 50; vocabulary++) {
        check_random_samples(kernels, &seed, vocabulary, 8);
    }
}

static void vocabularies_around_a_block(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    static const int32_t SIZES[] = {1023, 1024, 1025, 3100};
    uint64_t seed = 2;
    for (size_t i = 0; i < KL_COUNT(SIZES); i++) check_random_samples(kernels, &seed, SIZES[i], 12);
}

static void a_real_vocabulary(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    enum { VOCABULARY = 151936 };
    uint64_t seed = 3;
    float *logits = random_logits(&seed, VOCABULARY, PEAKED);
    const kl_sampling how = {.token = KL_DRAW_TOKEN,
                             .wants_logprobs = 1,
                             .top_count = 3,
                             .scale = kl_temperature_scale(1),
                             .top_p = kl_top_p_fraction(0.95F),
                             .random = test_random(&seed)};
    check_sample(kernels, logits, VOCABULARY, &how, NULL, NULL);
    free(logits);
}

/* No float is one more than the second token's mass, so the comparison must not round it. */
static void min_p_cuts_at_the_exact_mass(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    float logits[32] = {1, 0};
    for (size_t i = 2; i < KL_COUNT(logits); i++) logits[i] = -100;
    kl_sampling how = {.token = KL_DRAW_TOKEN,
                       .scale = 1,
                       .top_p = UINT64_MAX,
                       .min_mass = kl_token_mass(0, 1, 1),
                       .random = UINT64_MAX};
    assert_int_equal(check_sample(kernels, logits, KL_COUNT(logits), &how, NULL, NULL).token, 1);
    how.min_mass++;
    assert_int_equal(check_sample(kernels, logits, KL_COUNT(logits), &how, NULL, NULL).token, 0);
}

static void any_logit_that_is_not_finite_shows(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    static const float BAD[] = {NAN, INFINITY, -INFINITY};
    const kl_sampling greedy = {.token = KL_DRAW_TOKEN};
    for (size_t kind = 0; kind < KL_COUNT(BAD); kind++) {
        for (size_t token = 0; token < 37; token++) {
            float logits[37] = {0};
            logits[token] = BAD[kind];
            assert_false(
                check_sample(kernels, logits, KL_COUNT(logits), &greedy, NULL, NULL).finite);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_small_vocabulary),
        cmocka_unit_test(vocabularies_around_a_block),
        cmocka_unit_test(a_real_vocabulary),
        cmocka_unit_test(min_p_cuts_at_the_exact_mass),
        cmocka_unit_test(any_logit_that_is_not_finite_shows),
    };
    return run_on_each_isa(tests, KL_COUNT(tests));
}
