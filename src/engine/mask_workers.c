#include "engine/mask_workers.h"

#include "base/clock.h"
#include "base/thread.h"

void kl_mask_workers_init(kl_mask_workers *workers) {
    *workers = (kl_mask_workers){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .has_jobs = PTHREAD_COND_INITIALIZER,
        .posted = STAILQ_HEAD_INITIALIZER(workers->posted),
        .done = STAILQ_HEAD_INITIALIZER(workers->done),
    };
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&workers->all_done, &attributes);
    pthread_condattr_destroy(&attributes);
}

void kl_mask_workers_free(kl_mask_workers *workers) {
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    pthread_cond_broadcast(&workers->has_jobs);
    pthread_mutex_unlock(&workers->lock);
    for (int32_t i = 0; i < workers->thread_count; i++) pthread_join(workers->threads[i], NULL);
    pthread_cond_destroy(&workers->has_jobs);
    pthread_cond_destroy(&workers->all_done);
    pthread_mutex_destroy(&workers->lock);
}

static void *work(void *argument) {
    kl_mask_workers *workers = argument;
    pthread_mutex_lock(&workers->lock);
    while (!workers->stopping) {
        kl_mask_job *job = STAILQ_FIRST(&workers->posted);
        if (!job) {
            pthread_cond_wait(&workers->has_jobs, &workers->lock);
            continue;
        }
        STAILQ_REMOVE_HEAD(&workers->posted, link);
        pthread_mutex_unlock(&workers->lock);
        kl_constraint *constraint = job->constraint;
        job->error.status =
            keel_matcher_get_mask(constraint->matcher, &constraint->mask, &job->error);
        pthread_mutex_lock(&workers->lock);
        STAILQ_INSERT_TAIL(&workers->done, job, link);
        if (--workers->unfinished_count == 0) pthread_cond_signal(&workers->all_done);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

keel_status kl_mask_workers_start(kl_mask_workers *workers, keel_error *error) {
    keel_status status = KEEL_OK;
    pthread_mutex_lock(&workers->lock);
    while (status == KEEL_OK && workers->thread_count < KL_MASK_THREADS) {
        status = kl_thread_start(&workers->threads[workers->thread_count], work, workers, error);
        workers->thread_count += status == KEEL_OK;
    }
    pthread_mutex_unlock(&workers->lock);
    return status;
}

void kl_mask_workers_post(kl_mask_workers *workers, kl_mask_job *job) {
    pthread_mutex_lock(&workers->lock);
    STAILQ_INSERT_TAIL(&workers->posted, job, link);
    workers->unfinished_count++;
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_signal(&workers->has_jobs);
}

void kl_mask_workers_wait(kl_mask_workers *workers, int64_t deadline) {
    const struct timespec until = {.tv_sec = deadline / KL_SECOND, .tv_nsec = deadline % KL_SECOND};
    pthread_mutex_lock(&workers->lock);
    bool is_late = false;
    while (workers->unfinished_count && !is_late) {
        is_late = pthread_cond_timedwait(&workers->all_done, &workers->lock, &until) != 0;
    }
    pthread_mutex_unlock(&workers->lock);
}

kl_mask_job *kl_mask_workers_take(kl_mask_workers *workers) {
    pthread_mutex_lock(&workers->lock);
    kl_mask_job *job = STAILQ_FIRST(&workers->done);
    if (job) STAILQ_REMOVE_HEAD(&workers->done, link);
    pthread_mutex_unlock(&workers->lock);
    return job;
}
