/* Runs requests on a backend, a step at a time. One thread at a time may use it. */
#ifndef KEEL_ENGINE_STEP_LOOP_H
#define KEEL_ENGINE_STEP_LOOP_H

#include "backends/backend.h"
#include "engine/request.h"

typedef struct kl_step_loop {
    kl_backend *backend; /* borrowed */
    int32_t vocabulary;
    kl_scheduler scheduler;
    struct kl_request_list news; /* requests with events that have not been announced */
    uint64_t steps, failed_steps, prompt_tokens, cached_tokens, generated_tokens;

    kl_step step;         /* the one that was prepared last; it points to the arrays below */
    int32_t *tokens;      /* [max_num_batched_tokens] */
    kl_segment *segments; /* [max_num_seqs], one for each of the scheduler's chunks */
    kl_readout *readouts; /* [max_num_batched_tokens] */
    kl_sample *samples;   /* [max_num_batched_tokens] */
    float *logits;        /* [max_num_seqs + rationed rows][vocabulary], touched only on use */
    int32_t logits_rows_used;
} kl_step_loop;

/* Call kl_step_loop_free even if this fails. */
keel_status kl_step_loop_init(kl_step_loop *loop, kl_backend *backend, const kl_plan *plan,
                              bool caches_prefixes, keel_error *error);
void kl_step_loop_free(kl_step_loop *loop);

/* Takes over one ownership of the request, until its end has been announced. */
void kl_step_loop_add(kl_step_loop *loop, keel_request *request);
void kl_step_loop_cancel(kl_step_loop *loop, keel_request *request);

/* Plans the next step, which has no rows if there is nothing left to do. */
void kl_step_loop_prepare(kl_step_loop *loop);

/* Announces the events so far, and runs the prepared step. Its own events wait for the next call,
 * when a GPU has work to get on with while their readers are woken. */
void kl_step_loop_run(kl_step_loop *loop);

keel_engine_stats kl_step_loop_stats(const kl_step_loop *loop);

#endif
