/* The HIP driver and the host side above it, on the double of the runtime. */
#include <stdio.h>
#include <stdlib.h>

#include "backends/backend.h"
#include "base/sizes.h"
#include "hip_double/double.h"
#include "models/model.h"
#include "support/testing.h"

static int reset_double(void **state) {
    (void)state;
    static const char *const SETTINGS[] = {"HIP_DOUBLE_DEVICES", "HIP_DOUBLE_FAIL",
                                           "HIP_DOUBLE_SEED", "HIP_DOUBLE_WRONG",
                                           "HIP_VISIBLE_DEVICES"};
    for (size_t i = 0; i < KL_COUNT(SETTINGS); i++) unsetenv(SETTINGS[i]);
    return setenv("CUDA_VISIBLE_DEVICES", "", true);
}

static keel_model *builtin(const char *name) {
    keel_model *model;
    keel_error error;
    assert_ok(keel_model_open_builtin(name, &model, &error));
    return model;
}

static keel_options small_options(const char *device) {
    return (keel_options){.size = sizeof(keel_options),
                          .device = device,
                          .threads = 1,
                          .max_model_len = 32,
                          .max_num_seqs = 2,
                          .max_num_batched_tokens = 4};
}

static void assert_says(const char *text, const char *words) {
    if (!strstr(text, words)) fail_msg("'%s' is not in: %s", words, text);
}

/* ---- Devices ---- */

static keel_status describe(const char *devices, const char *visible, keel_gpu_info *info,
                            keel_error *error) {
    setenv("HIP_DOUBLE_DEVICES", devices, true);
    setenv("HIP_VISIBLE_DEVICES", visible, true);
    info->size = sizeof *info;
    return keel_describe_gpu("rocm", info, error);
}

static void test_the_best_visible_device_is_taken(void **state) {
    (void)state;
    static const char DEVICES[] = "gfx1036/shared,gfx1151/shared,gfx1151:xnack-,gfx1151";
    keel_gpu_info info;
    keel_error error;
    assert_ok(describe(DEVICES, "0,1,2,3", &info, &error));
    assert_string_equal(info.name, "HIP double 2");
    assert_string_equal(info.architecture, "gfx1151");
    assert_string_equal(info.runtime, "HIP 7.0");
    assert_true(info.visible_count == 4 && !info.shares_memory && !info.verified);

    assert_ok(describe(DEVICES, "0,1", &info, &error));
    assert_true(info.visible_count == 2 && info.shares_memory);

    assert_int_equal(describe(DEVICES, "0", &info, &error), KEEL_DEVICE_FAILURE);
    assert_says(error.message, "no kernels for the HIP double 0 (gfx1036)");
    assert_int_equal(describe(DEVICES, "", &info, &error), KEEL_UNSUPPORTED);
    assert_says(error.message, "finds no AMD GPU");
}

/* The double's shared memory claims to have more free than it has in all. */
static void test_a_pool_in_shared_memory_leaves_room(void **state) {
    (void)state;
    keel_model *model = builtin("qwen3");
    const size_t page_bytes = 16 * keel_model_get_info(model)->kv_bytes_per_token;
    const keel_options options = {.size = sizeof options,
                                  .device = "rocm",
                                  .max_num_seqs = 4096,
                                  .max_num_batched_tokens = 1};
    double shares[2];
    for (int shared = 0; shared < 2; shared++) {
        setenv("HIP_DOUBLE_DEVICES", shared ? "gfx1151/shared" : "gfx1151", true);
        kl_backend *backend;
        keel_error error;
        assert_ok(kl_backend_create(kl_model_plan(model), 512, &options, &backend, &error));
        shares[shared] = (double)((size_t)backend->info.num_blocks * page_bytes) / DEVICE_BYTES;
        kl_backend_destroy(backend);
    }
    assert_true(shares[0] > 0.6 && shares[0] < 0.9);
    assert_true(shares[1] > 0.3 && shares[1] < 0.45);
    keel_model_close(model);
}

/* ---- Failures ---- */

/* Loads the model, launches a step of two rows and replays one of a single row. */
static keel_status load_and_run(const keel_model *model, keel_error *error) {
    const keel_options options = small_options("rocm");
    kl_backend *backend;
    keel_status status =
        kl_backend_create(kl_model_plan(model), options.max_model_len, &options, &backend, error);
    if (status != KEEL_OK) return status;
    static const int32_t TOKENS[] = {1, 2}, PAGES[] = {0};
    kl_sample sample;
    const kl_readout readout = {.sample = &sample};
    const kl_segment segments[] = {{0, 2, 0, PAGES, 0, 0}, {0, 1, 2, PAGES, 0, 0}};
    for (int32_t i = 0; i < 2 && status == KEEL_OK; i++) {
        const kl_step step = {.row_count = 2 - i,
                              .segment_count = 1,
                              .readout_count = i,
                              .tokens = TOKENS,
                              .segments = &segments[i],
                              .readouts = &readout};
        status = backend->methods->submit(backend, &step, error);
    }
    if (status == KEEL_OK) status = backend->methods->wait(backend, error);
    kl_backend_destroy(backend);
    return status;
}

/* Makes the first use of the call fail, then a later one, until the run no longer gets that far. */
static void fail_in_turn(const keel_model *model, const char *call, keel_status expected,
                         bool every_use) {
    for (int use = 1;; use += every_use ? 1 : use) {
        char setting[64];
        snprintf(setting, sizeof setting, "%s:%d", call, use);
        setenv("HIP_DOUBLE_FAIL", setting, true);
        keel_error error;
        const keel_status status = load_and_run(model, &error);
        assert_int_equal(hip_double_live_objects(), 0);
        if (status == KEEL_OK && use > 1) return;
        assert_int_equal(status, expected);
        assert_says(error.message, call);
        if (expected == KEEL_OUT_OF_MEMORY) assert_says(error.message, "--gpu-memory-utilization");
    }
}

static void test_each_failed_call_is_an_error_without_a_leak(void **state) {
    (void)state;
    static const char *const CALLS[] = {"hipGetDevicePropertiesR0600",
                                        "hipStreamCreateWithFlags",
                                        "hipModuleLoadData",
                                        "hipModuleGetFunction",
                                        "hipMemGetInfo",
                                        "hipMemcpyAsync",
                                        "hipMemsetAsync",
                                        "hipModuleLaunchKernel",
                                        "hipStreamSynchronize",
                                        "hipStreamBeginCapture",
                                        "hipStreamEndCapture",
                                        "hipGraphInstantiateWithFlags",
                                        "hipGraphLaunch",
                                        "hipEventCreateWithFlags",
                                        "hipEventRecord",
                                        "hipEventSynchronize"};
    keel_model *model = builtin("qwen2");
    fail_in_turn(model, "hipMalloc", KEEL_OUT_OF_MEMORY, true);
    fail_in_turn(model, "hipHostMalloc", KEEL_OUT_OF_MEMORY, true);
    for (size_t i = 0; i < KL_COUNT(CALLS); i++)
        fail_in_turn(model, CALLS[i], KEEL_DEVICE_FAILURE, false);
    keel_model_close(model);
}

/* ---- The self-test and the start-up check ---- */

/* This model's heads take two blocks, so the fewest spans fill a GPU. */
static void test_the_self_test_merges_a_row_that_was_cut(void **state) {
    (void)state;
    keel_model *model = builtin("mistral");
    const keel_options options = small_options("rocm");
    keel_error error;
    setenv("HIP_DOUBLE_WRONG", "merge_attention", true);
    assert_int_equal(keel_run_self_test(model, &options, NULL, &error), KEEL_DEVICE_FAILURE);
    assert_says(error.message, "merge_attention) differs from the reference at position 137");
    keel_model_close(model);
}

static void test_a_gpu_that_rounds_otherwise_is_refused(void **state) {
    (void)state;
    keel_model *model = builtin("mistral");
    keel_options options = small_options("rocm");
    keel_context *context;
    keel_error error;
    setenv("HIP_DOUBLE_WRONG", "portable_attention", true);
    assert_int_equal(keel_context_create(model, &options, &context, &error), KEEL_DEVICE_FAILURE);
    assert_says(error.message, "(gfx1151) failed its start-up check");
    assert_says(error.message, "the op layers.1.attn.attend");

    setenv("HIP_DOUBLE_WRONG", "quantize_inputs", true);
    options.device = "auto";
    keel_engine *engine;
    assert_ok(keel_engine_create(model, &options, &engine, &error));
    assert_string_equal(keel_engine_get_info(engine)->device, "cpu");
    assert_says(keel_engine_get_info(engine)->notice, "the op layers.0.");
    keel_engine_destroy(engine);
    keel_model_close(model);
}

static void test_a_gpu_is_checked_with_the_kernels_of_its_model(void **state) {
    (void)state;
    static const struct {
        const char *model, *kernel;
    } FAULTS[] = {{"qwen2", "prepare_heads_128"},
                  {"qwen3", "prepare_heads_256"},
                  {"qwen3_5", "delta_rule_256"},
                  {"mistral", "merge_attention"},
                  {"qwen3_moe", "route"}};
    const keel_options options = small_options("rocm");
    for (size_t i = 0; i < KL_COUNT(FAULTS); i++) {
        keel_model *model = builtin(FAULTS[i].model);
        keel_context *context;
        keel_error error;
        setenv("HIP_DOUBLE_WRONG", FAULTS[i].kernel, true);
        assert_int_equal(keel_context_create(model, &options, &context, &error),
                         KEEL_DEVICE_FAILURE);
        assert_says(error.message, "failed its start-up check");
        keel_model_close(model);
    }
}

/* ---- Queued steps ---- */

/* A prompt of several steps, then steps of one row from each of two sequences, which replay graphs.
 * All are one batch, so nothing waits between them. */
static uint64_t hash_of_queued_steps(keel_model *model, const char *device) {
    enum { PROMPT = 8, ROWS = PROMPT + 6 };
    keel_row rows[ROWS];
    for (int32_t i = 0; i < ROWS; i++) {
        const int32_t sequence = i >= PROMPT && i % 2, later = (i - PROMPT) / 2;
        rows[i] = (keel_row){7 * i,
                             i < PROMPT ? i
                             : sequence ? later
                                        : PROMPT + later,
                             sequence, i >= PROMPT - 1};
    }
    keel_options options = small_options(device);
    options.max_num_batched_tokens = 2;
    keel_context *context;
    keel_error error;
    assert_ok(keel_context_create(model, &options, &context, &error));
    assert_ok(keel_context_forward(context, rows, ROWS, &error));
    uint64_t hash = 0;
    for (size_t row = PROMPT - 1; row < ROWS; row++) {
        const float *logits;
        assert_ok(keel_context_get_logits(context, row, &logits, &error));
        assert_true(isfinite(*logits));
        hash = 31 * hash +
               keel_hash_logits(logits, (size_t)keel_model_get_info(model)->vocabulary_size);
    }
    keel_context_destroy(context);
    return hash;
}

static void test_queued_steps_give_the_bits_of_the_cpu(void **state) {
    (void)state;
    keel_model *model = builtin("qwen2");
    const uint64_t expected = hash_of_queued_steps(model, "cpu");
    static const char *const SEEDS[] = {"1", "2", "3", "4"};
    for (size_t i = 0; i < KL_COUNT(SEEDS); i++) {
        setenv("HIP_DOUBLE_DEVICES", i % 2 ? "gfx1151" : "gfx1151/shared", true);
        setenv("HIP_DOUBLE_SEED", SEEDS[i], true);
        assert_int_equal(hash_of_queued_steps(model, "rocm"), expected);
    }
    keel_model_close(model);
}

int main(int count, char **arguments) {
    if (count > 1) cmocka_set_test_filter(arguments[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_the_best_visible_device_is_taken, reset_double),
        cmocka_unit_test_setup(test_a_pool_in_shared_memory_leaves_room, reset_double),
        cmocka_unit_test_setup(test_each_failed_call_is_an_error_without_a_leak, reset_double),
        cmocka_unit_test_setup(test_the_self_test_merges_a_row_that_was_cut, reset_double),
        cmocka_unit_test_setup(test_a_gpu_that_rounds_otherwise_is_refused, reset_double),
        cmocka_unit_test_setup(test_a_gpu_is_checked_with_the_kernels_of_its_model, reset_double),
        cmocka_unit_test_setup(test_queued_steps_give_the_bits_of_the_cpu, reset_double),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
