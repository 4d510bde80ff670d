/* What the CPU backend makes of its options, and the memory that it takes. */
#include <stdio.h>
#include <stdlib.h>

#include "backends/backend.h"
#include "backends/cpu/isa.h"
#include "base/system.h"
#include "models/model.h"
#include "support/testing.h"
#include "support/tiny_model.h"

enum { CONTEXT = 64 };

typedef struct opened {
    kl_path folder;
    keel_model *model;
} opened;

/* Nearly all of it is a tied embedding of 32 MB. */
static tiny_model model_shape(void) {
    tiny_model shape = tiny_model_default();
    shape.hidden = 256, shape.vocabulary = 62500, shape.tied = true;
    return shape;
}

static int open_model(void **state) {
    const tiny_model shape = model_shape();
    opened *files = *state = test_allocate(1, sizeof *files);
    files->folder = tiny_model_write(&shape);
    return keel_model_open(files->folder.text, &files->model, NULL) != KEEL_OK;
}

static int close_model(void **state) {
    opened *files = *state;
    keel_model_close(files->model);
    tiny_model_remove(&files->folder);
    free(files);
    return 0;
}

static const kl_plan *plan_of(void **state) {
    return kl_model_plan(((opened *)*state)->model);
}

static keel_status create(const kl_plan *plan, keel_options options, kl_backend **backend,
                          keel_error *error) {
    options.size = sizeof options;
    options.device = "cpu";
    return kl_backend_create(plan, CONTEXT, &options, backend, error);
}

static void assert_refused(const kl_plan *plan, keel_options options, keel_status status,
                           const char *words) {
    kl_backend *backend;
    keel_error error;
    assert_int_equal(create(plan, options, &backend, &error), status);
    assert_null(backend);
    if (!strstr(error.message, words)) fail_msg("'%s' is not in: %s", words, error.message);
}

static const kl_cpu_isa *best_isa(void) {
    const kl_cpu_isa *isa = &kl_cpu_isas[KL_CPU_ISA_COUNT - 1];
    while (!isa->is_available()) isa--;
    return isa;
}

static void the_defaults_are_the_best_kernels_on_every_core(void **state) {
    kl_backend *backend;
    keel_error error;
    assert_ok(create(plan_of(state), (keel_options){0}, &backend, &error));
    assert_string_equal(backend->info.device_name, best_isa()->name);
    assert_string_equal(backend->info.numerics, "portable");
    assert_int_equal(backend->info.threads, kl_probe_cpus(KL_THIS_SYSTEM).physical);
    backend->methods->destroy(backend);
}

static void hopper_is_replayed_by_the_kernels(void **state) {
    const keel_options options = {.numerics = "hopper", .cpu_isa = best_isa()->name};
    kl_backend *backend;
    keel_error error;
    assert_ok(create(plan_of(state), options, &backend, &error));
    assert_string_equal(backend->info.device_name, best_isa()->name);
    assert_string_equal(backend->info.numerics, "hopper");
    backend->methods->destroy(backend);
}

/* The rates vary, but the ratios of the times follow from the model's shape. */
static void the_limits_count_the_plans_products(void **state) {
    if (!best_isa()->kernels) skip();
    const tiny_model shape = model_shape();
    const double heads = shape.heads * shape.head_size, kv = shape.kv_heads * shape.head_size;
    const double tail = (heads + 3 * shape.feed_forward) * shape.hidden;
    const double layer = (heads + 2 * kv) * shape.hidden + tail;
    kl_backend *backend;
    keel_error error;
    keel_limits limits = {0};
    assert_ok(create(plan_of(state), (keel_options){.threads = 2}, &backend, &error));
    assert_ok(backend->methods->measure_limits(backend, &limits, &error));
    backend->methods->destroy(backend);
    const double rate = 2 * shape.layers * heads / limits.seconds_per_key;
    assert_true(limits.bytes_per_second > 0);
    assert_true(fabs(limits.seconds_per_token * rate - (shape.layers * layer - tail)) < 0.5);
    assert_true(fabs(limits.seconds_per_logits_row * rate -
                     (tail + shape.vocabulary * shape.hidden)) < 0.5);
}

static void an_unknown_or_missing_instruction_set_is_named(void **state) {
    assert_refused(plan_of(state), (keel_options){.cpu_isa = "mmx"}, KEEL_INVALID_ARGUMENT,
                   "'mmx'");
    for (const kl_cpu_isa *isa = kl_cpu_isas; isa < kl_cpu_isas + KL_CPU_ISA_COUNT; isa++) {
        if (isa->is_available()) continue;
        assert_refused(plan_of(state), (keel_options){.cpu_isa = isa->name}, KEEL_UNSUPPORTED,
                       isa->name);
    }
}

/* The head claims terabytes that are not there, so reading any of it would crash. */
static void weights_that_cannot_fit_are_refused_unread(void **state) {
    if (!best_isa()->kernels) skip();
    const kl_tensor vast = {.dtype = KL_F32, .rows = 1 << 22, .columns = 1 << 22};
    kl_op ops[] = {{.kind = KL_OP_EMBED, .weight = &vast},
                   {.kind = KL_OP_MATMUL, .weight = &vast, .output = 1}};
    const kl_plan plan = {.ops = ops,
                          .op_count = 2,
                          .buffer_count = 2,
                          .buffer_widths = {vast.columns, vast.rows},
                          .attention = plan_of(state)->attention};
    assert_refused(&plan, (keel_options){0}, KEEL_OUT_OF_MEMORY, "use a smaller model");
}

static void a_pool_that_cannot_fit_names_its_flag(void **state) {
    const keel_options options = {.block_size = 1024, .num_blocks = INT32_MAX};
    assert_refused(plan_of(state), options, KEEL_OUT_OF_MEMORY, "--num-blocks");
}

static long status_kilobytes(const char *key) {
    FILE *file = fopen("/proc/self/status", "r");
    assert_non_null(file);
    long value = -1;
    for (char line[256]; fgets(line, sizeof line, file);) {
        if (strncmp(line, key, strlen(key)) == 0) value = strtol(line + strlen(key), NULL, 10);
    }
    fclose(file);
    assert_true(value >= 0);
    return value;
}

static void the_weights_are_resident_once_and_the_pool_not_at_all(void **state) {
    const long weights = (long)keel_model_get_info(((opened *)*state)->model)->weight_bytes / 1024;
    const long before = status_kilobytes("VmRSS:");
    kl_backend *backend;
    keel_error error;
    assert_ok(create(plan_of(state), (keel_options){.threads = 2}, &backend, &error));
    const size_t tokens = (size_t)backend->info.num_blocks * (size_t)backend->info.block_size;
    assert_true(tokens * kl_plan_kv_bytes_per_token(plan_of(state)) / 1024 > (size_t)weights);
    assert_true(status_kilobytes("VmRSS:") - before < weights * 3 / 2);
    backend->methods->destroy(backend);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        /* First, while no other test has brought the file's pages in. */
        cmocka_unit_test(the_weights_are_resident_once_and_the_pool_not_at_all),
        cmocka_unit_test(the_defaults_are_the_best_kernels_on_every_core),
        cmocka_unit_test(hopper_is_replayed_by_the_kernels),
        cmocka_unit_test(the_limits_count_the_plans_products),
        cmocka_unit_test(an_unknown_or_missing_instruction_set_is_named),
        cmocka_unit_test(weights_that_cannot_fit_are_refused_unread),
        cmocka_unit_test(a_pool_that_cannot_fit_names_its_flag),
    };
    return cmocka_run_group_tests(tests, open_model, close_model);
}
