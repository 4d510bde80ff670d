/* What runs a plan. A backend owns its copy of the weights, its buffers, the KV pages and the
 * state slots; which of those holds what is the caller's business. One thread at a time may use it.
 */
#ifndef KEEL_BACKENDS_BACKEND_H
#define KEEL_BACKENDS_BACKEND_H

#include "backends/expansion.h"
#include "backends/observer.h"

typedef struct kl_backend kl_backend;

typedef struct kl_backend_methods {
    /* Starts a step, after those submitted before. It has read all that `step` points to when it
     * returns, but may fill in the readouts as late as `wait`. It allocates nothing. */
    keel_status (*submit)(kl_backend *backend, const kl_step *step, keel_error *error);
    /* Waits for every submitted step. */
    keel_status (*wait)(kl_backend *backend, keel_error *error);
    /* Waits for every submitted step but the last. Only needed with carried_readouts. */
    keel_status (*wait_for_earlier)(kl_backend *backend, keel_error *error);
    /* Sets every byte of a page. No result depends on slots that its sequence has not written. */
    keel_status (*fill_page)(kl_backend *backend, int32_t page, uint8_t byte, keel_error *error);
    /* Sets every byte of a state slot. No result depends on a slot that no step has written. */
    keel_status (*fill_state)(kl_backend *backend, int32_t slot, uint8_t byte, keel_error *error);
    void (*destroy)(kl_backend *backend);
    /* Reports each op of later steps to `observer`, or to nobody if that is NULL. No step is
     * running. NULL in a backend that cannot say what it runs. */
    keel_status (*observe)(kl_backend *backend, kl_observer *observer, keel_error *error);
    /* Adds to `limits`, which start as zeros. Any thread may call this at any time. May be NULL. */
    keel_status (*measure_limits)(const kl_backend *backend, keel_limits *limits,
                                  keel_error *error);
} kl_backend_methods;

/* The first member of each backend's own struct. */
struct kl_backend {
    const kl_backend_methods *methods;
    /* A step has at most max_num_batched_tokens rows and max_num_seqs segments. A sequence has at
     * most max_model_len positions, which the pool of num_blocks pages always holds. */
    keel_runtime_info info;
    /* After a step with at most this many readouts, the next may be submitted without a wait and
     * take its tokens from them: see kl_carried_token. 0 if the host would gain nothing by that. */
    int32_t carried_readouts;
    char notice[512];        /* what info.notice points to */
    kl_expansion *expansion; /* holds the plan that it runs, with expand_weights; else NULL */
};

/* Checks the options, picks the device and loads the weights. `context_length` is the model's
 * own limit. The plan must outlive the backend. */
keel_status kl_backend_create(const kl_plan *plan, int32_t context_length,
                              const keel_options *options, kl_backend **backend, keel_error *error);
void kl_backend_destroy(kl_backend *backend);

/* The same, but a GPU picks its kernels as if it had one multiprocessor. A tiny model then gets
 * those that a real one gets. Whatever the profile and the model, a row with two splits of keys is
 * cut into spans if it is one of two lone rows, and left whole if it is one of three. */
keel_status kl_backend_create_small(const kl_plan *plan, int32_t context_length,
                                    const keel_options *options, kl_backend **backend,
                                    keel_error *error);

#endif
