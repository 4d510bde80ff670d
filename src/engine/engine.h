/* An engine is a step loop, a thread that turns it, and a mailbox through which others reach it. */
#ifndef KEEL_ENGINE_ENGINE_H
#define KEEL_ENGINE_ENGINE_H

#include "engine/step_loop.h"

struct keel_engine {
    kl_request_setting setting;
    kl_backend *backend;
    kl_step_loop loop;
    kl_mask_workers mask_workers;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock; /* guards the rest, and is never held during a step */
    pthread_cond_t has_mail;
    struct kl_request_list submitted, cancelled; /* each entry owns its request */
    int32_t submitted_choices;
    bool stopping;
    keel_engine_stats stats; /* as of the start of the running step */
};

/* keel_engine_create without the thread: the caller turns the engine, which makes its schedule
 * repeatable. Both need the default floating-point environment. */
keel_status kl_engine_open(keel_model *model, const keel_options *options, keel_engine **engine,
                           keel_error *error);

/* Reads the mail, announces the last step's events and runs the next. False if it is idle. */
bool kl_engine_turn(keel_engine *engine);

#endif
