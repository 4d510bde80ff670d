/* A pool of threads that run the numbered tasks of one job at a time. */
#ifndef KEEL_BASE_POOL_H
#define KEEL_BASE_POOL_H

#include "keel.h"

typedef struct kl_pool kl_pool;

/* `thread` is below the pool's size, and no two tasks that run at once share it. */
typedef void kl_task(void *job, int32_t task, int32_t thread);

/* `size` counts the thread that will call kl_pool_run. The pool's own threads block all signals
 * and compute in the default floating-point environment. */
keel_status kl_pool_create(int32_t size, kl_pool **created, keel_error *error);
void kl_pool_destroy(kl_pool *pool);

/* Runs tasks 0 to count - 1 and returns when all are done. A thread tends to get consecutive
 * tasks, in rising order. One thread at a time may call this, and a task may not. */
void kl_pool_run(kl_pool *pool, kl_task *run, void *job, int32_t count);

/* Says that the tasks of a coming job will read these bytes, or with NULL nothing. A thread that
 * waits then fetches the start of its share of them into its cache, so that memory stays busy. */
void kl_pool_expect(kl_pool *pool, const void *data, size_t bytes);

#endif
