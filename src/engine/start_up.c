#include "engine/start_up.h"

#include <string.h>

#include "backends/gpu/driver.h"
#include "backends/settings.h"
#include "base/options.h"
#include "models/model.h"

/* It has an op of every kind, and weights of most types. */
static const char QUICK_MODEL[] = "qwen3_5_moe";

static bool is_auto(const char *choice) {
    return !choice || strcmp(choice, "auto") == 0;
}

static keel_status test_weight_types(const keel_options *options, keel_error *error) {
    const keel_self_test test = {sizeof test, .quick = true};
    keel_model *builtin;
    KL_TRY(keel_model_open_builtin(QUICK_MODEL, &builtin, error));
    const keel_status status = keel_run_self_test(builtin, options, &test, error);
    keel_model_close(builtin);
    return status;
}

/* Some kernels are for one size of head, and some only for long sequences. A miniature is narrow
 * enough to run every step. */
static keel_status test_sizes(const keel_model *model, const keel_options *options,
                              keel_error *error) {
    keel_model *miniature;
    KL_TRY(kl_model_open_miniature(model, &miniature, error));
    const keel_status status = keel_run_self_test(miniature, options, NULL, error);
    keel_model_close(miniature);
    return status;
}

static keel_status check_gpu(const kl_gpu *gpu, const keel_model *model, kl_numerics numerics,
                             keel_error *error) {
    const keel_options options = {sizeof options, .device = gpu->kind,
                                  .numerics = kl_numerics_name(numerics), .threads = 1};
    keel_status status = test_weight_types(&options, error);
    if (status == KEEL_OK) status = test_sizes(model, &options, error);
    if (status != KEEL_OK)
        kl_prefix_error(error,
                        "the %s (%s) failed its start-up check, which `keel doctor` can report on",
                        gpu->name, gpu->target);
    return status;
}

/* A caller may make many contexts of one model, so the model remembers a pass. */
static keel_status vet_gpu(const kl_gpu *gpu, keel_model *model, kl_numerics numerics,
                           keel_error *error) {
    if (gpu->verified || *kl_model_checked_gpu(model, numerics) == gpu->kind) return KEEL_OK;
    KL_TRY(check_gpu(gpu, model, numerics, error));
    *kl_model_checked_gpu(model, numerics) = gpu->kind;
    return KEEL_OK;
}

static keel_status create(keel_model *model, const keel_options *options, kl_backend **backend,
                          keel_error *error) {
    return kl_backend_create(kl_model_plan(model), keel_model_get_info(model)->context_length,
                             options, backend, error);
}

/* For a GPU that has passed in `portable`, to which it keeps if its tensor cores do not pass. */
static keel_status create_on_gpu(const kl_gpu *gpu, keel_model *model, keel_options options,
                                 kl_backend **backend, keel_error *error) {
    const char *fastest = kl_numerics_name(gpu->fastest);
    const bool is_asked_for = !is_auto(options.numerics);
    if (is_asked_for && strcmp(options.numerics, fastest) != 0)
        return create(model, &options, backend, error);
    keel_error cause;
    if (vet_gpu(gpu, model, gpu->fastest, &cause) == KEEL_OK)
        return create(model, &options, backend, error);
    if (is_asked_for) return KL_FAIL_FIELD(error, cause.status, "numerics", "%s", cause.message);
    options.numerics = "portable";
    KL_TRY(create(model, &options, backend, error));
    kl_add_notice(*backend, "The profile is `portable` and not `%s`: %s.", fastest, cause.message);
    return KEEL_OK;
}

/* The GPU stays open meanwhile, which spares its runtime from starting twice. */
keel_status kl_start_backend(keel_model *model, const keel_options *options, kl_backend **backend,
                             keel_error *error) {
    keel_options own = {0};
    if (options) KL_TRY(kl_copy_options(&own, sizeof own, options, error));
    own.size = sizeof own;
    kl_gpu *gpu = kl_open_chosen_gpu(&own);
    keel_error cause;
    keel_status status = gpu ? vet_gpu(gpu, model, KL_PORTABLE, &cause) : KEEL_OK;
    if (status == KEEL_OK) {
        status = gpu ? create_on_gpu(gpu, model, own, backend, error)
                     : create(model, &own, backend, error);
    } else if (is_auto(own.device)) {
        own.device = "cpu";
        status = create(model, &own, backend, error);
        if (status == KEEL_OK) kl_add_notice(*backend, "The GPU is not used: %s.", cause.message);
    } else if (error) {
        *error = cause;
    }
    if (gpu) {
        gpu->driver->close(gpu);
    } else if (status == KEEL_OK && strcmp((*backend)->info.device, "cpu") != 0) {
        kl_backend_destroy(*backend);
        *backend = NULL;
        status = KL_FAIL_FIELD(error, KEEL_DEVICE_FAILURE, "device",
                               "the GPU could not be opened for its start-up check");
    }
    return status;
}
