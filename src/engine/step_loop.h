/* Runs requests on a backend, a step at a time. One thread at a time may use it. */
#ifndef KEEL_ENGINE_STEP_LOOP_H
#define KEEL_ENGINE_STEP_LOOP_H

#include "backends/backend.h"
#include "engine/request.h"

/* A step and what it points to, from its preparation until its results have been delivered. */
typedef struct kl_flight {
    kl_step step;
    kl_chunk *chunks;     /* the scheduler's, one for each segment */
    bool needs_host;      /* the next step depends on the host seeing a token that this one draws */
    int32_t *tokens;      /* [max_num_batched_tokens] */
    kl_segment *segments; /* [max_num_seqs] */
    kl_readout *readouts; /* [max_num_batched_tokens] */
    kl_sample *samples;   /* [max_num_batched_tokens] */
    float *logits;        /* [max_num_seqs + rationed rows][vocabulary], touched only on use */
    int32_t logits_rows_used;
    float *hidden; /* [max_num_seqs][hidden_size], likewise */
} kl_flight;

typedef struct kl_step_loop {
    kl_backend *backend; /* borrowed */
    int32_t vocabulary, hidden_size;
    kl_scheduler scheduler;
    struct kl_request_list news; /* requests with events that have not been announced */
    keel_engine_stats counts;    /* those that the scheduler does not keep */

    kl_flight flights[2];
    kl_flight *prepared;  /* in this turn; it may have no rows */
    kl_flight *in_flight; /* submitted in an earlier turn, or NULL */

    kl_mask_workers *mask_workers; /* borrowed */
    int32_t masks_awaited;         /* each owns its request */
    int64_t masks_due;             /* until when the next step waits for them */
} kl_step_loop;

/* Call kl_step_loop_free even if this fails. */
keel_status kl_step_loop_init(kl_step_loop *loop, kl_backend *backend, const kl_plan *plan,
                              kl_mask_workers *mask_workers, bool caches_prefixes,
                              keel_error *error);
void kl_step_loop_free(kl_step_loop *loop);

/* Takes over one ownership of the request, until its end has been announced. */
void kl_step_loop_add(kl_step_loop *loop, keel_request *request);
void kl_step_loop_cancel(kl_step_loop *loop, keel_request *request);

/* Plans the next step, which has no rows if there is nothing to do before the one in flight ends.
 */
void kl_step_loop_prepare(kl_step_loop *loop);

/* Announces the events so far, submits the prepared step and waits for the oldest, unless that is
 * the prepared one and the next can be planned ahead of it. Its events wait for the next call, when
 * a GPU has work to get on with while their readers are woken. False if there was nothing to do. */
bool kl_step_loop_run(kl_step_loop *loop);

keel_engine_stats kl_step_loop_stats(const kl_step_loop *loop);

#endif
