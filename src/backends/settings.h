/* Between kl_backend_create and each device's own constructor. */
#ifndef KEEL_BACKENDS_SETTINGS_H
#define KEEL_BACKENDS_SETTINGS_H

#include "backends/backend.h"
#include "base/error.h"

/* Options whose ranges have been checked. Zero still means "the device's default". */
typedef struct kl_backend_settings {
    keel_options options; /* no string is NULL; block_size is set */
    bool numerics_chosen; /* false for "auto" */
    kl_numerics numerics;
    int32_t context_length;
    bool small; /* see kl_backend_create_small */
} kl_backend_settings;

/* What a device does when the user has not chosen. */
typedef struct kl_device_defaults {
    int32_t max_num_seqs, max_num_batched_tokens;
} kl_device_defaults;

/* Fills in the numerics and every limit of `backend->info` but the pool's. Until kl_settle_pool,
 * max_model_len and max_num_seqs are upper bounds. */
void kl_settle_limits(kl_backend *backend, const kl_backend_settings *settings,
                      kl_numerics numerics, kl_device_defaults defaults);

/* The memory that KV pages and state slots share. */
typedef struct kl_pool_budget {
    size_t page_bytes, state_bytes; /* of one; 0 for a model with no layer of that kind */
    size_t available_bytes;
    size_t preferred_bytes; /* what they take by default, unless one sequence needs more */
    size_t most_pages;      /* in a default pool; 0 for no such limit */
} kl_pool_budget;

/* Fills in num_blocks, num_state_slots and the final max_model_len and max_num_seqs. A limit that
 * the user did not choose shrinks to fit, with a notice; any other shortage is an error that names
 * the flag. */
keel_status kl_settle_pool(kl_backend *backend, const kl_backend_settings *settings,
                           kl_pool_budget budget, keel_error *error);

/* Adds a sentence to `backend->info.notice`. */
void kl_add_notice(kl_backend *backend, const char *format, ...) KL_PRINTF(2);

keel_status kl_cpu_backend_create(const kl_plan *plan, const kl_backend_settings *settings,
                                  kl_backend **backend, keel_error *error);

#endif
