/* Threads that make the masks of constrained choices, so that a slow one holds up no step. */
#ifndef KEEL_ENGINE_MASK_WORKERS_H
#define KEEL_ENGINE_MASK_WORKERS_H

#include <pthread.h>
#include <sys/queue.h>

#include "engine/constraint.h"

enum { KL_MASK_THREADS = 4 };

/* It and its constraint belong to the workers from kl_mask_workers_post until it is taken back. */
typedef struct kl_mask_job {
    kl_constraint *constraint;
    void *owner;
    keel_error error; /* its status is the outcome */
    STAILQ_ENTRY(kl_mask_job) link;
} kl_mask_job;

STAILQ_HEAD(kl_mask_job_list, kl_mask_job);

typedef struct kl_mask_workers {
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t has_jobs, all_done;
    struct kl_mask_job_list posted, done;
    int32_t unfinished_count, thread_count;
    pthread_t threads[KL_MASK_THREADS];
    bool stopping;
} kl_mask_workers;

void kl_mask_workers_init(kl_mask_workers *workers);
void kl_mask_workers_free(kl_mask_workers *workers);

/* Starts the threads unless they run already. For any thread; it must come before the first job. */
keel_status kl_mask_workers_start(kl_mask_workers *workers, keel_error *error);

void kl_mask_workers_post(kl_mask_workers *workers, kl_mask_job *job);

/* Returns when every job is done, or else at `deadline` on the clock of kl_nanoseconds. */
void kl_mask_workers_wait(kl_mask_workers *workers, int64_t deadline);

/* A job that is done, or NULL. */
kl_mask_job *kl_mask_workers_take(kl_mask_workers *workers);

#endif
