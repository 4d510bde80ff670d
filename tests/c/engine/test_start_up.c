/* Which device and profile an engine gets, given what a GPU's start-up check finds. The GPU and
 * the check are scripted, and the CPU stands in for whichever device is chosen. */
#include <stdio.h>
#include <string.h>

#include "backends/gpu/driver.h"
#include "base/error.h"
#include "engine/start_up.h"
#include "models/model.h"
#include "support/testing.h"

static struct {
    kl_gpu gpu;
    const char *failing_profile;
    int32_t failing_head; /* it fails only with heads of this size, unless that is 0 */
    int open_handles;
    char checked[64];             /* the profiles, each followed by a space */
    const char *device, *profile; /* of the last backend */
} card;

static void close_card(kl_gpu *gpu) {
    (void)gpu;
    card.open_handles--;
}

__typeof__(kl_open_chosen_gpu) __wrap_kl_open_chosen_gpu;
__typeof__(keel_run_self_test) __wrap_keel_run_self_test;
__typeof__(kl_backend_create) __real_kl_backend_create, __wrap_kl_backend_create;

kl_gpu *__wrap_kl_open_chosen_gpu(const keel_options *options) {
    (void)options;
    card.open_handles++;
    return &card.gpu;
}

keel_status __wrap_keel_run_self_test(keel_model *model, const keel_options *options,
                                      const keel_self_test *test, keel_error *error) {
    assert_string_equal(options->device, "cuda");
    const size_t used = strlen(card.checked);
    if (test && test->quick)
        snprintf(card.checked + used, sizeof card.checked - used, "%s ", options->numerics);
    if (strcmp(options->numerics, card.failing_profile) != 0) return KEEL_OK;
    if (card.failing_head && card.failing_head != kl_model_plan(model)->attention.head_size)
        return KEEL_OK;
    return KL_FAIL(error, KEEL_DEVICE_FAILURE, "lm_head differs");
}

keel_status __wrap_kl_backend_create(const kl_plan *plan, int32_t context_length,
                                     const keel_options *options, kl_backend **backend,
                                     keel_error *error) {
    card.device = options->device;
    card.profile = options->numerics;
    const keel_options on_cpu = {sizeof on_cpu, .device = "cpu", .threads = 1};
    return __real_kl_backend_create(plan, context_length, &on_cpu, backend, error);
}

static int insert_card(void **state) {
    static const kl_gpu_driver DRIVER = {.close = close_card};
    card.gpu = (kl_gpu){
        .driver = &DRIVER, .kind = "cuda", .name = "A100", .target = "sm_80", .fastest = KL_AMPERE};
    card.failing_profile = "";
    card.failing_head = 0;
    return (int)keel_model_open_builtin("llama", (keel_model **)state, NULL);
}

static int close_model(void **state) {
    keel_model_close(*state);
    return 0;
}

/* On success, `error` gets the backend's notice as its message. */
static keel_status start(void **state, const char *device, const char *profile, keel_error *error) {
    const keel_options options = {sizeof options, .device = device, .numerics = profile};
    kl_backend *backend;
    card.checked[0] = '\0';
    card.device = card.profile = "none";
    const keel_status status = kl_start_backend(*state, &options, &backend, error);
    assert_int_equal(card.open_handles, 0);
    if (status != KEEL_OK) return status;
    kl_set_error(error, KEEL_OK, "", "%s", backend->notice);
    kl_backend_destroy(backend);
    return KEEL_OK;
}

static void test_a_verified_card_is_not_checked(void **state) {
    card.gpu.verified = true;
    keel_error error;
    assert_ok(start(state, "auto", "auto", &error));
    assert_string_equal(card.checked, "");
}

static void test_a_model_checks_each_profile_that_it_uses_once(void **state) {
    keel_error error;
    assert_ok(start(state, "cuda", "portable", &error));
    assert_string_equal(card.checked, "portable ");
    assert_ok(start(state, "cuda", "auto", &error));
    assert_string_equal(card.checked, "ampere ");
    assert_string_equal(card.profile, "auto");
    assert_string_equal(error.message, "");
    assert_ok(start(state, "cuda", "ampere", &error));
    assert_string_equal(card.checked, "");
}

static void test_a_card_that_fails_only_on_tensor_cores_keeps_to_portable(void **state) {
    card.failing_profile = "ampere";
    keel_error error;
    assert_ok(start(state, "cuda", "auto", &error));
    assert_string_equal(card.checked, "portable ampere ");
    assert_string_equal(card.device, "cuda");
    assert_string_equal(card.profile, "portable");
    assert_non_null(strstr(error.message, "`portable` and not `ampere`: the A100 (sm_80) failed"));
    assert_non_null(strstr(error.message, "lm_head differs"));

    assert_int_equal(start(state, "auto", "ampere", &error), KEEL_DEVICE_FAILURE);
    assert_string_equal(card.device, "none");
    assert_string_equal(error.field, "numerics");
    assert_non_null(strstr(error.message, "lm_head differs"));
}

static void test_a_card_that_fails_in_portable_is_not_used(void **state) {
    card.failing_profile = "portable";
    keel_error error;
    assert_ok(start(state, "auto", "auto", &error));
    assert_string_equal(card.device, "cpu");
    assert_non_null(strstr(error.message, "The GPU is not used: the A100 (sm_80) failed"));

    assert_int_equal(start(state, "cuda", "auto", &error), KEEL_DEVICE_FAILURE);
    assert_string_equal(card.device, "none");
    assert_non_null(strstr(error.message, "lm_head differs"));
}

static void test_tensor_cores_are_checked_with_the_model_s_own_heads(void **state) {
    card.failing_profile = "ampere";
    card.failing_head = kl_model_plan(*state)->attention.head_size;
    keel_error error;
    assert_ok(start(state, "cuda", "auto", &error));
    assert_string_equal(card.profile, "portable");
}

#define WITH_CARD(test) cmocka_unit_test_setup_teardown(test, insert_card, close_model)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_CARD(test_a_verified_card_is_not_checked),
        WITH_CARD(test_a_model_checks_each_profile_that_it_uses_once),
        WITH_CARD(test_a_card_that_fails_only_on_tensor_cores_keeps_to_portable),
        WITH_CARD(test_a_card_that_fails_in_portable_is_not_used),
        WITH_CARD(test_tensor_cores_are_checked_with_the_model_s_own_heads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
