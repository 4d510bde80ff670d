#include "server/workers.h"

#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

enum { SMALL_JOBS, LARGE_JOBS, LANE_COUNT };
enum { LARGEST_SMALL_JOB = 256 << 10 };

typedef struct lane {
    pthread_t threads[MOST_WORKERS];
    int thread_count, thread_limit;
    atomic_int unfinished_jobs;
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    STAILQ_HEAD(, job) jobs;
    bool stopping;
} lane;

struct workers {
    lane lanes[LANE_COUNT];
};

/* NULL once the lane is stopping and empty. */
static job *wait_for_job(lane *own) {
    pthread_mutex_lock(&own->lock);
    while (STAILQ_EMPTY(&own->jobs) && !own->stopping) pthread_cond_wait(&own->changed, &own->lock);
    job *next = STAILQ_FIRST(&own->jobs);
    if (next) STAILQ_REMOVE_HEAD(&own->jobs, link);
    pthread_mutex_unlock(&own->lock);
    return next;
}

static void *run_jobs(void *argument) {
    lane *own = argument;
    for (job *next; (next = wait_for_job(own));) {
        next->work(next->argument);
        own->unfinished_jobs--;
        event_active(next->done, 0, 0);
    }
    return NULL;
}

static bool grow_to(lane *own, int thread_count) {
    for (; own->thread_count < thread_count; own->thread_count++) {
        if (pthread_create(&own->threads[own->thread_count], NULL, run_jobs, own)) return false;
    }
    return true;
}

static bool start_lane(lane *own, int thread_limit) {
    *own = (lane){
        .thread_limit = thread_limit,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .jobs = STAILQ_HEAD_INITIALIZER(own->jobs),
    };
    return grow_to(own, FEWEST_WORKERS);
}

static void stop_lane(lane *own) {
    pthread_mutex_lock(&own->lock);
    own->stopping = true;
    pthread_cond_broadcast(&own->changed);
    pthread_mutex_unlock(&own->lock);
    for (int i = 0; i < own->thread_count; i++) pthread_join(own->threads[i], NULL);
    pthread_cond_destroy(&own->changed);
    pthread_mutex_destroy(&own->lock);
}

workers *workers_start(int thread_limit) {
    assert(thread_limit <= MOST_WORKERS);
    workers *pool = malloc(sizeof *pool);
    if (!pool) return NULL;
    bool started = true;
    for (int i = 0; i < LANE_COUNT; i++) started &= start_lane(&pool->lanes[i], thread_limit);
    if (started) return pool;
    workers_stop(pool);
    return NULL;
}

void workers_submit(workers *pool, job *submitted, size_t bytes) {
    lane *chosen = &pool->lanes[bytes > LARGEST_SMALL_JOB ? LARGE_JOBS : SMALL_JOBS];
    const int unfinished = ++chosen->unfinished_jobs;
    /* If the system refuses a thread, the job waits for one of the others. */
    if (unfinished <= chosen->thread_limit) grow_to(chosen, unfinished);
    pthread_mutex_lock(&chosen->lock);
    STAILQ_INSERT_TAIL(&chosen->jobs, submitted, link);
    pthread_mutex_unlock(&chosen->lock);
    pthread_cond_signal(&chosen->changed);
}

void workers_stop(workers *pool) {
    if (!pool) return;
    for (int i = 0; i < LANE_COUNT; i++) stop_lane(&pool->lanes[i]);
    free(pool);
}
