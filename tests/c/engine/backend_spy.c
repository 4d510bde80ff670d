#include "backend_spy.h"

#include "backends/backend.h"
#include "base/error.h"

backend_spy spy;

static const kl_backend_methods *real;
static kl_backend_methods spying;

static keel_status spy_on_submit(kl_backend *backend, const kl_step *step, keel_error *error) {
    if (++spy.submits == spy.failing_submit) {
        return KL_FAIL(error, KEEL_DEVICE_FAILURE, "the launch failed");
    }
    spy.rows += step->row_count;
    return real->submit(backend, step, error);
}

static keel_status spy_on_wait(kl_backend *backend, keel_error *error) {
    if (++spy.waits == spy.failing_wait) {
        return KL_FAIL(error, KEEL_DEVICE_FAILURE, "the kernel failed");
    }
    return real->wait(backend, error);
}

__typeof__(kl_backend_create) __real_kl_backend_create, __wrap_kl_backend_create;

keel_status __wrap_kl_backend_create(const kl_plan *plan, int32_t context_length,
                                     const keel_options *options, kl_backend **backend,
                                     keel_error *error) {
    KL_TRY(__real_kl_backend_create(plan, context_length, options, backend, error));
    spy = (backend_spy){0};
    real = (*backend)->methods;
    spying = *real;
    spying.submit = spy_on_submit;
    spying.wait = spy_on_wait;
    (*backend)->methods = &spying;
    return KEEL_OK;
}
