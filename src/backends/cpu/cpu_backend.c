#include "backends/settings.h"

keel_status kl_cpu_backend_create(const kl_plan *plan, const kl_backend_settings *settings,
                                  kl_backend **backend, keel_error *error) {
    (void)plan, (void)settings, (void)backend;
    return KL_FAIL(error, KEEL_UNSUPPORTED, "the CPU backend is not written yet");
}
