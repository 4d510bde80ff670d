/* The GPU's sampler against the reference, on the GPU's own logits. */
#include <stdlib.h>

#include "base/sizes.h"
#include "gpu_fixture.h"
#include "ops/reference.h"

enum { ROWS = 96 };

static kl_numerics numerics;

#define ONE_OF(seed, ...)                                                                          \
    ((const float[]){__VA_ARGS__})[test_random(seed) % KL_COUNT(((const float[]){__VA_ARGS__}))]

/* A huge bias makes many logits equal, so that ties decide. */
static kl_logit_edit *random_edits(uint64_t *seed, int32_t count, int32_t vocabulary) {
    kl_logit_edit *edits = test_allocate((size_t)count, sizeof *edits);
    const float bias = ONE_OF(seed, 0, 0, 3, -100, 1e30F);
    const int32_t stride = count ? vocabulary / count : 1;
    for (int32_t i = 0; i < count; i++) {
        const int32_t generated = bias > 1e20F ? 0 : test_random_between(seed, 0, 3);
        edits[i] = (kl_logit_edit){i * stride + test_random_between(seed, 0, stride - 1), bias,
                                   generated > 0, generated};
    }
    return edits;
}

static kl_sampling random_sampling(uint64_t *seed, int32_t vocabulary) {
    kl_sampling how = {.token = test_random(seed) % 8
                                    ? KL_DRAW_TOKEN
                                    : test_random_between(seed, 0, vocabulary - 1)};
    how.wants_logprobs = (int32_t)(test_random(seed) % 2);
    if (how.wants_logprobs)
        how.top_count = test_random_between(seed, 0, KL_MIN(vocabulary, KL_MAX_TOP_TOKENS));
    const int32_t edits = (int32_t)ONE_OF(seed, 0, 0, 1, 50, 3000, 100000);
    const int32_t top_k = (int32_t)ONE_OF(seed, 0, 0, 1, 2, 40, 5000);
    how.edit_count = how.token == KL_DRAW_TOKEN ? KL_MIN(edits, vocabulary) : 0;
    how.repetition_penalty = ONE_OF(seed, 1, 1.3F);
    how.frequency_penalty = ONE_OF(seed, 0, 0.4F, -1);
    how.presence_penalty = ONE_OF(seed, 0, 1.5F);
    how.scale = kl_temperature_scale(ONE_OF(seed, 0, 0.01F, 0.7F, 1, 1, 50));
    how.top_k = KL_MIN(top_k, vocabulary - 1);
    how.top_p = kl_top_p_fraction(ONE_OF(seed, 1, 1, 0.95F, 0.5F, 1e-20F));
    how.min_mass = kl_min_p_mass(ONE_OF(seed, 0, 0, 0.05F, 1));
    how.random = test_random(seed) % 16 ? test_random(seed) : (uint64_t)0 - test_random(seed) % 2;
    return how;
}

/* The fewer the rows, the more blocks may share one. */
static void check_rows(const fixture_model *model, int32_t rows, uint64_t seed) {
    const int32_t vocabulary = model->vocabulary;
    runner gpu =
        runner_create(model, (runner_options){.on_gpu = true, .numerics = numerics, .pages = ROWS});
    float *logits = test_allocate((size_t)(ROWS + 1) * (size_t)vocabulary, sizeof *logits);
    int32_t counts[ROWS];
    kl_readout readouts[ROWS];
    kl_sample samples[ROWS];
    for (int32_t row = 0; row < ROWS; row++) {
        const kl_sampling how = random_sampling(&seed, vocabulary);
        counts[row] = 1;
        readouts[row] = (kl_readout){row % rows,
                                     how,
                                     random_edits(&seed, how.edit_count, vocabulary),
                                     &samples[row],
                                     logits + (size_t)row * (size_t)vocabulary,
                                     NULL,
                                     test_random_mask(&seed, vocabulary)};
    }
    for (int32_t row = 0; row < ROWS; row += rows)
        runner_step(&gpu, counts, rows, readouts + row, rows);
    for (int32_t row = 0; row < ROWS; row++) {
        kl_sample expected;
        kl_reference_sample(&expected, readouts[row].logits,
                            logits + (size_t)ROWS * (size_t)vocabulary, vocabulary,
                            &readouts[row].sampling, readouts[row].edits, readouts[row].mask);
        assert_true(expected.finite);
        assert_int_equal(samples[row].token, expected.token);
        assert_memory_equal(&samples[row], &expected, sizeof expected);
        free((void *)readouts[row].edits);
        free((void *)readouts[row].mask);
    }
    free(logits);
    runner_destroy(&gpu);
}

static void check_vocabulary(int32_t vocabulary) {
    static const int32_t STEP_ROWS[] = {ROWS, 48, 32, 16, 12};
    tiny_model shape = tiny_model_default();
    shape.vocabulary = vocabulary;
    fixture_model model = fixture_model_open(&shape);
    for (size_t i = 0; i < KL_COUNT(STEP_ROWS); i++)
        check_rows(&model, STEP_ROWS[i], (uint64_t)vocabulary + i);
    fixture_model_close(&model);
}

static void test_small_vocabularies(void **state) {
    (void)state;
    check_vocabulary(3);
    check_vocabulary(33);
    check_vocabulary(4097);
}

static void test_real_vocabulary(void **state) {
    (void)state;
    check_vocabulary(151937);
}

int main(int count, char **arguments) {
    numerics = profile_from_arguments(count, arguments);
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_small_vocabularies),
                                       cmocka_unit_test(test_real_vocabulary)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
