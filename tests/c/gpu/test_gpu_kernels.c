/* Every GPU kernel against the CPU, bit for bit, through whole steps of small models. */
#include <stdlib.h>

#include "backends/gpu/kernels/variants.h"
#include "backends/gpu/tensor_core_check.h"
#include "base/sizes.h"
#include "gpu_fixture.h"
#include "ops/reference.h"
#include "support/tiny_gguf.h"

static kl_numerics numerics;

/* The first `sequences` sequences each get `rows` rows, and the first gets `extra` more. */
typedef struct step_shape {
    int32_t sequences, rows, extra;
} step_shape;

/* Row counts on both sides of each tile, and lengths on both sides of each page and split. */
static const step_shape STEPS[] = {
    {1, 1, 0},   {1, 1, 0},  {1, 2, 0},  {3, 1, 0},   {2, 5, 1},   {7, 1, 0},   {8, 1, 0},
    {9, 1, 0},   {1, 15, 0}, {16, 1, 0}, {17, 1, 0},  {24, 1, 0},  {32, 1, 0},  {33, 1, 0},
    {1, 48, 0},  {4, 1, 42}, {1, 1, 0},  {2, 1, 0},   {64, 1, 0},  {5, 19, 0},  {97, 1, 0},
    {1, 128, 0}, {2, 1, 0},  {3, 63, 3}, {130, 1, 0}, {2, 128, 0}, {256, 1, 0}, {5, 1, 300},
    {1, 1, 0},   {4, 1, 0},  {40, 1, 0}, {6, 90, 7},  {1, 1, 0}};

enum { POOL_PAGES = 1000, GPUS = 4 };

static const tiny_model FLOAT_MODELS[] = {
    {FIXTURE_SHAPE("qwen3", KL_BF16, 2, 256, 500, 4, 2, 128, 1300), .tied = true, .seed = 1},
    {FIXTURE_SHAPE("llama", KL_BF16, 2, 100, 370, 9, 1, 40, 333), .seed = 2},
    {FIXTURE_SHAPE("qwen2", KL_F16, 1, 256, 640, 3, 3, 64, 700), .tied = true, .seed = 3},
    {FIXTURE_SHAPE("qwen3", KL_F16, 1, 330, 129, 2, 1, 256, 650), .seed = 4},
    {FIXTURE_SHAPE("qwen3", KL_F32, 2, 70, 400, 6, 2, 146, 97), .tied = true, .seed = 5},
    {FIXTURE_SHAPE("mistral", TINY_MIXED_TYPES, 2, 90, 150, 4, 2, 24, 150), .seed = 6},
    {FIXTURE_SHAPE("qwen2", KL_BF16, 2, 384, 640, 6, 2, 128, 1100), .seed = 16},
};

static const tiny_model HYBRID_MODELS[] = {
    {FIXTURE_SHAPE("qwen3_5", KL_BF16, 3, 128, 100, 2, 1, 256, 200),
     FIXTURE_RECURRENT(2, 64, 1, 2, 128, 128, 4), .seed = 7},
    {FIXTURE_SHAPE("qwen3_5", TINY_MIXED_TYPES, 2, 74, 139, 6, 2, 22, 211),
     FIXTURE_RECURRENT(2, 0, 2, 6, 19, 21, 8), .tied = true, .seed = 8},
    {FIXTURE_SHAPE("qwen3_5", KL_F16, 1, 50, 60, 2, 2, 16, 90),
     FIXTURE_RECURRENT(2, 4, 1, 1, 150, 40, 1), .seed = 9},
};

static const tiny_model EXPERT_MODELS[] = {
    {FIXTURE_SHAPE("qwen3_moe", KL_BF16, 2, 256, 64, 2, 1, 64, 200), FIXTURE_EXPERTS(16, 4, 160, 0),
     .seed = 10},
    {FIXTURE_SHAPE("qwen3_moe", TINY_MIXED_TYPES, 2, 40, 64, 2, 1, 20, 90),
     FIXTURE_EXPERTS(300, 9, 24, 0), .unnormalized_routes = true, .seed = 11},
    {FIXTURE_SHAPE("qwen3_5_moe", KL_F16, 2, 74, 64, 2, 1, 32, 90),
     FIXTURE_RECURRENT(2, 8, 1, 3, 16, 24, 4), FIXTURE_EXPERTS(3, 2, 37, 41), .seed = 12},
    {FIXTURE_SHAPE("qwen3_moe", KL_BF16, 1, 1024, 64, 2, 1, 64, 50), FIXTURE_EXPERTS(40, 2, 64, 0),
     .seed = 18},
    {FIXTURE_SHAPE("qwen3_5_moe", KL_BF16, 1, 24, 64, 2, 1, 16, 50),
     FIXTURE_RECURRENT(2, 4, 1, 1, 8, 8, 6), FIXTURE_EXPERTS(1024, 32, 8, 8), .seed = 19},
};

static const tiny_model MIXED_MODELS[] = {
    {FIXTURE_SHAPE("qwen2", TINY_EVERY_TYPE, 3, 256, 256, 4, 2, 64, 700), .seed = 13},
    {FIXTURE_SHAPE("qwen3_5_moe", KL_Q4_K, 2, 256, 256, 2, 1, 128, 300),
     FIXTURE_RECURRENT(2, 32, 1, 2, 64, 128, 4), FIXTURE_EXPERTS(6, 2, 256, 256), .seed = 14},
    {FIXTURE_SHAPE("qwen3_moe", TINY_EVERY_TYPE, 2, 256, 256, 2, 1, 128, 100),
     FIXTURE_EXPERTS(5, 2, 96, 0), .seed = 15},
};

static void counts_for(int32_t *counts, step_shape step) {
    for (int32_t i = 0; i < step.sequences; i++) counts[i] = step.rows + (i ? 0 : step.extra);
}

/* Says where the rows first differ; a NaN differs from everything. */
static bool same_logits(const float *actual, const float *expected, size_t count,
                        size_t vocabulary) {
    size_t different = 0, first = 0;
    for (size_t i = count; i--;) {
        if (kl_bits(actual[i]) != kl_bits(expected[i]) || isnan(actual[i])) different++, first = i;
    }
    if (!different) return true;
    print_error("%zu of %zu differ, first row %zu logit %zu: %a, expected %a\n", different, count,
                first / vocabulary, first % vocabulary, actual[first], expected[first]);
    return false;
}

/* Small GPUs get the large tiles and the many passes that real shapes get on a real one. */
static int count_wrong_runs(const tiny_model *shape, const step_shape *steps, size_t step_count) {
    static const int32_t MULTIPROCESSORS[GPUS] = {0, 1, 3, 12};
    fixture_model model = fixture_model_open(shape);
    runner cpu = runner_create(&model, (runner_options){.numerics = numerics, .pages = POOL_PAGES});
    float **expected = test_allocate(step_count, sizeof *expected);
    int32_t counts[FIXTURE_SEQUENCES];
    size_t count;
    for (size_t s = 0; s < step_count; s++) {
        counts_for(counts, steps[s]);
        expected[s] = runner_logits(&cpu, counts, steps[s].sequences, 1, &count);
    }
    int wrong = 0;
    for (int g = 0; g < GPUS; g++) {
        runner gpu = runner_create(
            &model, (runner_options){true, g > 0, numerics, MULTIPROCESSORS[g], POOL_PAGES});
        bool same = true;
        for (size_t s = 0; same && s < step_count; s++) {
            counts_for(counts, steps[s]);
            float *actual = runner_logits(&gpu, counts, steps[s].sequences, 1, &count);
            same = same_logits(actual, expected[s], count, (size_t)model.vocabulary);
            if (!same) print_error("  in step %zu of model %d on GPU %d\n", s, (int)shape->seed, g);
            free(actual);
        }
        wrong += !same;
        runner_destroy(&gpu);
    }
    for (size_t s = 0; s < step_count; s++) free(expected[s]);
    free(expected);
    runner_destroy(&cpu);
    fixture_model_close(&model);
    return wrong;
}

static void check_models(const tiny_model *models, size_t count) {
    int wrong = 0;
    for (size_t i = 0; i < count; i++)
        wrong += count_wrong_runs(&models[i], STEPS, KL_COUNT(STEPS));
    assert_int_equal(wrong, 0);
}

static void test_floats_equal_the_cpu(void **state) {
    (void)state;
    check_models(FLOAT_MODELS, KL_COUNT(FLOAT_MODELS));
}

static void test_hybrids_equal_the_cpu(void **state) {
    (void)state;
    check_models(HYBRID_MODELS, KL_COUNT(HYBRID_MODELS));
}

static void test_experts_equal_the_cpu(void **state) {
    (void)state;
    check_models(EXPERT_MODELS, KL_COUNT(EXPERT_MODELS));
}

static kl_dtype of_another_family(kl_dtype dtype) {
    if (kl_dtype_block(dtype) == 32) return KL_Q458_TYPES >> dtype & 1 ? KL_IQ4_NL : KL_Q8_0;
    return KL_K456_TYPES >> dtype & 1 ? KL_IQ4_XS : KL_Q5_K;
}

/* Tied, so that the embedding is read from the head's layout. The smaller blocks get rows that end
 * within a unit, and in half a stage. The second layer's stack needs the kernels that take any mix.
 */
static void test_each_quantized_type_equals_the_cpu(void **state) {
    (void)state;
    for (kl_dtype dtype = (kl_dtype)KL_FLOAT_TYPE_COUNT; dtype < KL_DTYPE_COUNT; dtype++) {
        const int32_t block = kl_dtype_block(dtype), hidden = block == 32 ? 96 : 256;
        const tiny_model model = {FIXTURE_SHAPE("llama", dtype, 2, hidden, block == 32 ? 608 : 512,
                                                hidden / 32, 1, 32, 150),
                                  .tied = true, .seed = 100 + dtype,
                                  .last_value_dtype = of_another_family(dtype)};
        check_models(&model, 1);
    }
}

static void test_mixed_quantized_types_equal_the_cpu(void **state) {
    (void)state;
    check_models(MIXED_MODELS, KL_COUNT(MIXED_MODELS));
}

/* Rows whose splits are folded in a short batch, in several, and by a block that does nothing else.
 * Each step finds the saved splits as the one before left them. */
static void test_long_rows_equal_the_cpu(void **state) {
    (void)state;
    static const step_shape LONG_STEPS[] = {{1, 1023, 0}, {1, 1, 0},  {1, 1, 0}, {2, 600, 420},
                                            {1, 1, 0},    {2, 1, 0},  {1, 3, 0}, {1, 1, 0},
                                            {1, 300, 0},  {1, 1, 0},  {3, 1, 0}, {1, 2000, 0},
                                            {1, 1, 0},    {20, 1, 0}, {1, 1, 0}};
    for (int32_t head_size = 64; head_size <= 256; head_size *= 2) {
        tiny_model shape = {FIXTURE_SHAPE("qwen3", KL_BF16, 2, 64, 64, 3, 1, head_size, 50),
                            .seed = 17};
        shape.context = 4400;
        assert_int_equal(count_wrong_runs(&shape, LONG_STEPS, KL_COUNT(LONG_STEPS)), 0);
    }
}

/* This counts only after all the tests above. */
static void test_every_kernel_was_launched(void **state) {
    (void)state;
    assert_int_equal(report_unlaunched_kernels(), 0);
}

/* Its splits go through memory, where a NaN must not look like a split that has yet to arrive. */
static void check_later_lone_row(runner *run) {
    size_t count;
    free(runner_logits(run, (int32_t[]){2 * KL_SPLIT_KEYS}, 1, 1, &count));
    float *logits = runner_logits(run, (int32_t[]){1}, 1, 1, &count);
    for (size_t i = 0; i < count; i++) assert_true(isnan(logits[i]));
    free(logits);
}

/* One multiprocessor gets the tiles of a long prompt. */
static void check_planted_nan(tiny_model shape, int32_t multiprocessors) {
    enum { PLANTED = 21, LENGTH = 123 };
    shape.context = 400;
    shape.tied = false;
    shape.nan_token = shape.vocabulary - 1;
    fixture_model model = fixture_model_open(&shape);
    float *logits[2];
    size_t count;
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        runner run = runner_create(&model, (runner_options){.on_gpu = on_gpu,
                                                            .numerics = numerics,
                                                            .multiprocessors = multiprocessors,
                                                            .pages = 25});
        run.planted_position = PLANTED;
        run.planted_token = shape.nan_token;
        logits[on_gpu] = runner_logits(&run, (int32_t[]){LENGTH}, 1, 1, &count);
        check_later_lone_row(&run);
        runner_destroy(&run);
    }
    const size_t sound = (size_t)PLANTED * (size_t)shape.vocabulary;
    assert_same_floats(logits[1], logits[0], sound);
    for (size_t i = sound; i < count; i++) assert_true(isnan(logits[0][i]) && isnan(logits[1][i]));
    free(logits[0]);
    free(logits[1]);
    fixture_model_close(&model);
}

static void test_nan_spoils_only_later_rows(void **state) {
    (void)state;
    tiny_model shape = tiny_model_default();
    shape.head_size = 22;
    check_planted_nan(shape, 0);
    shape.head_size = 128;
    check_planted_nan(shape, 1);
    check_planted_nan(EXPERT_MODELS[0], 0);
}

static void test_tensor_cores_follow_their_model(void **state) {
    (void)state;
    kl_gpu *gpu;
    keel_error error;
    assert_ok(kl_cuda_open(&gpu, &error));
    gpu->driver->enter(gpu);
    if (gpu->has_hopper_kernels)
        assert_ok(kl_check_tensor_cores(gpu, KL_HOPPER_KERNELS, 32768, &error));
    assert_ok(kl_check_tensor_cores(gpu, KL_MMA_KERNELS, 32768, &error));
    gpu->driver->leave(gpu);
    gpu->driver->close(gpu);
}

int main(int count, char **arguments) {
    numerics = profile_from_arguments(count, arguments);
    const struct CMUnitTest steps[] = {cmocka_unit_test(test_floats_equal_the_cpu),
                                       cmocka_unit_test(test_hybrids_equal_the_cpu),
                                       cmocka_unit_test(test_experts_equal_the_cpu),
                                       cmocka_unit_test(test_each_quantized_type_equals_the_cpu),
                                       cmocka_unit_test(test_mixed_quantized_types_equal_the_cpu),
                                       cmocka_unit_test(test_long_rows_equal_the_cpu),
                                       cmocka_unit_test(test_every_kernel_was_launched),
                                       cmocka_unit_test(test_nan_spoils_only_later_rows)};
    const struct CMUnitTest cores[] = {cmocka_unit_test(test_tensor_cores_follow_their_model)};
    const int failures = numerics != KL_PORTABLE ? cmocka_run_group_tests(cores, NULL, NULL) : 0;
    return failures + cmocka_run_group_tests(steps, NULL, NULL);
}
