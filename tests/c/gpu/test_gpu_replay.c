/* A race between overlapping kernels may spoil only a few steps in a thousand, and only at real
 * sizes. So this repeats whole steps of real models' layers, and holds row 0 to the CPU. */
#include <stdlib.h>

#include "base/sizes.h"
#include "gpu_fixture.h"

enum { REPLAYS = 1000, POOL_PAGES = 4000, FIRST_LENGTH = 3, LONG_LENGTH = 575 };

static kl_numerics numerics;

/* Sequence 0 is short, since the CPU must replay it. The others differ in length. */
static void fill_sequences(runner *gpu) {
    for (int32_t sequence = 0; sequence < FIXTURE_SEQUENCES; sequence++) {
        int32_t counts[FIXTURE_SEQUENCES] = {0};
        counts[sequence] = !sequence       ? FIRST_LENGTH
                           : sequence < 32 ? LONG_LENGTH - 9 * sequence
                                           : sequence % 150 + 1;
        runner_step(gpu, counts, FIXTURE_SEQUENCES, NULL, 0);
    }
}

/* The last sequence gets `last_rows` rows. */
static void replay(runner *gpu, int32_t sequences, int32_t last_rows, const float *first_row) {
    int32_t counts[FIXTURE_SEQUENCES];
    for (int32_t i = 0; i < sequences; i++) counts[i] = i + 1 == sequences ? last_rows : 1;
    const int32_t every = KL_CEIL_DIV(sequences - 1 + last_rows, 32);
    float *first = NULL;
    for (int round = 0; round < REPLAYS; round++) {
        size_t count;
        float *logits = runner_logits(gpu, counts, sequences, every, &count);
        if (!first) first = logits;
        assert_same_floats(logits, first, count);
        assert_same_floats(logits, first_row, (size_t)gpu->model->vocabulary);
        if (logits != first) free(logits);
    }
    free(first);
}

static void check_replays(const tiny_model *shape) {
    fixture_model model = fixture_model_open(shape);
    runner cpu = runner_create(&model, (runner_options){.numerics = numerics, .pages = 1});
    size_t count;
    runner_step(&cpu, (int32_t[]){FIRST_LENGTH}, 1, NULL, 0);
    float *expected = runner_logits(&cpu, (int32_t[]){1}, 1, 1, &count);
    runner_destroy(&cpu);
    for (int eager = 0; eager < 2; eager++) {
        runner gpu = runner_create(&model, (runner_options){true, eager, numerics, 0, POOL_PAGES});
        fill_sequences(&gpu);
        gpu.rewinds = true;
        static const int32_t SEQUENCES[] = {1, 4, 16, 32, 64, 256};
        for (size_t i = 0; i < KL_COUNT(SEQUENCES); i++) {
            if (numerics != KL_PORTABLE || SEQUENCES[i] <= 32)
                replay(&gpu, SEQUENCES[i], 1, expected);
        }
        if (eager) replay(&gpu, 8, numerics != KL_PORTABLE ? 500 : 50, expected);
        runner_destroy(&gpu);
    }
    free(expected);
    fixture_model_close(&model);
}

/* Qwen3-4B. */
static void test_dense_replays(void **state) {
    (void)state;
    check_replays(&(tiny_model){FIXTURE_SHAPE("qwen3", KL_BF16, 3, 2560, 9728, 32, 8, 128, 2048),
                                .tied = true, .seed = 7});
}

static void test_quantized_replays(void **state) {
    (void)state;
    check_replays(&(tiny_model){FIXTURE_SHAPE("qwen3", KL_Q4_K, 3, 2560, 9728, 32, 8, 128, 2048),
                                .tied = true, .seed = 9});
}

/* Qwen3.5-35B-A3B, with fewer experts. */
static void test_hybrid_expert_replays(void **state) {
    (void)state;
    check_replays(
        &(tiny_model){FIXTURE_SHAPE("qwen3_5_moe", KL_BF16, 2, 2048, 512, 16, 2, 256, 2048),
                      FIXTURE_RECURRENT(2, 64, 16, 32, 128, 128, 4),
                      FIXTURE_EXPERTS(32, 8, 512, 512), .seed = 8});
}

int main(int count, char **arguments) {
    numerics = profile_from_arguments(count, arguments);
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_dense_replays),
                                       cmocka_unit_test(test_quantized_replays),
                                       cmocka_unit_test(test_hybrid_expert_replays)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
