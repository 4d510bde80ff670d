/* What engines and contexts do before they trust a device. */
#ifndef KEEL_ENGINE_START_UP_H
#define KEEL_ENGINE_START_UP_H

#include "backends/backend.h"

/* As kl_backend_create, but a GPU of a kind that Keel has never been verified on must first pass
 * the quick self-test. One that fails is refused or, for the device "auto", passed over with a
 * notice. */
keel_status kl_start_backend(keel_model *model, const keel_options *options, kl_backend **backend,
                             keel_error *error);

#endif
