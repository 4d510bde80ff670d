#ifndef KEEL_GPU_BACKEND_H
#define KEEL_GPU_BACKEND_H

#include "backends/gpu/driver.h"
#include "backends/settings.h"

/* Takes over `gpu`, also when it fails. */
keel_status kl_gpu_backend_create(kl_gpu *gpu, const kl_plan *plan,
                                  const kl_backend_settings *settings, kl_backend **backend,
                                  keel_error *error);

#endif
