#include "server/workers.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

enum { SMALL_JOBS, LARGE_JOBS, LANE_COUNT };
enum { THREADS_PER_LANE = 2, LARGEST_SMALL_JOB = 256 << 10 };

typedef struct lane {
    pthread_t threads[THREADS_PER_LANE];
    int thread_count;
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

static void *run_jobs(void *own) {
    for (job *next; (next = wait_for_job(own));) {
        next->work(next->argument);
        event_active(next->done, 0, 0);
    }
    return NULL;
}

static bool start_lane(lane *own) {
    *own = (lane){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .jobs = STAILQ_HEAD_INITIALIZER(own->jobs),
    };
    while (own->thread_count < THREADS_PER_LANE &&
           pthread_create(&own->threads[own->thread_count], NULL, run_jobs, own) == 0) {
        own->thread_count++;
    }
    return own->thread_count == THREADS_PER_LANE;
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

workers *workers_start(void) {
    workers *pool = malloc(sizeof *pool);
    if (!pool) return NULL;
    bool started = true;
    for (int i = 0; i < LANE_COUNT; i++) started &= start_lane(&pool->lanes[i]);
    if (started) return pool;
    workers_stop(pool);
    return NULL;
}

void workers_submit(workers *pool, job *submitted, size_t bytes) {
    lane *chosen = &pool->lanes[bytes > LARGEST_SMALL_JOB ? LARGE_JOBS : SMALL_JOBS];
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
