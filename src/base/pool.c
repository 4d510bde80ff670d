/* Each thread has a share of a job's tasks, and takes from the other shares once its own is empty.
 * A job ends when its tasks are done, not when every thread has turned up, so a thread that the
 * system is not running delays nothing unless it holds a task. */
#include "base/pool.h"

#include <fenv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/sizes.h"
#include "base/system.h"
#include "base/thread.h"

enum {
    STACK_BYTES = 1 << 20,
    SPIN_NANOSECONDS = 200 * 1000, /* covers the gaps within a step, and between steps */
    SPINS_PER_CLOCK_READING = 32,
    LINES_PER_SPIN = 8,
    MOST_FETCHED_BYTES = 256 << 10 /* which any second-level cache holds */
};

/* A counter that threads can wait on. */
typedef struct event {
    _Alignas(KL_CACHE_LINE) atomic_uint count;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} event;

typedef struct member {
    _Alignas(KL_CACHE_LINE) atomic_int unclaimed; /* the share is the last of these before `end` */
    int32_t end;
    kl_pool *pool;
    pthread_t thread;
    /* How much the thread has fetched of which expected data. */
    _Alignas(KL_CACHE_LINE) const char *expected;
    size_t fetched;
} member;

struct kl_pool {
    event started, finished;
    _Alignas(KL_CACHE_LINE) atomic_int unfinished;
    /* Only a thread that holds a task may read these two, or a member's `end`. */
    _Alignas(KL_CACHE_LINE) kl_task *run;
    void *job;
    /* Only a hint, so the two need not agree. */
    _Alignas(KL_CACHE_LINE) _Atomic(const char *) expected;
    atomic_size_t expected_share;
    _Alignas(KL_CACHE_LINE) int32_t size;
    int32_t running;
    bool spins;
    atomic_bool stopping;
    member members[]; /* the first is the caller */
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Gives false if the thread has all that it should fetch of the expected data. */
static bool fetch_expected(member *self) {
    kl_pool *pool = self->pool;
    const char *data = atomic_load_explicit(&pool->expected, memory_order_relaxed);
    const size_t share = atomic_load_explicit(&pool->expected_share, memory_order_relaxed);
    if (data != self->expected) self->fetched = 0;
    self->expected = data;
    if (!data || self->fetched >= KL_MIN(share, MOST_FETCHED_BYTES)) return false;
    const char *start = data + (size_t)(self - pool->members) * share;
    for (int i = 0; i < LINES_PER_SPIN; i++, self->fetched += KL_CACHE_LINE) {
        __builtin_prefetch(start + self->fetched, 0, 2);
    }
    return true;
}

static bool changes_soon(member *self, event *awaited, unsigned seen) {
    const int64_t deadline = kl_nanoseconds() + SPIN_NANOSECONDS;
    do {
        for (int i = 0; i < SPINS_PER_CLOCK_READING; i++) {
            if (atomic_load(&awaited->count) != seen) return true;
            if (!fetch_expected(self)) relax();
        }
    } while (kl_nanoseconds() < deadline);
    return false;
}

static void await_change(member *self, event *awaited, unsigned seen) {
    if (atomic_load(&awaited->count) != seen) return;
    if (self->pool->spins && changes_soon(self, awaited, seen)) return;
    pthread_mutex_lock(&awaited->mutex);
    atomic_fetch_add(&awaited->sleepers, 1);
    while (atomic_load(&awaited->count) == seen) {
        pthread_cond_wait(&awaited->changed, &awaited->mutex);
    }
    atomic_fetch_sub(&awaited->sleepers, 1);
    pthread_mutex_unlock(&awaited->mutex);
}

static void announce(event *happened) {
    atomic_fetch_add(&happened->count, 1);
    if (!atomic_load(&happened->sleepers)) return;
    /* A sleeper that saw the old count holds the mutex until it really waits. */
    pthread_mutex_lock(&happened->mutex);
    pthread_mutex_unlock(&happened->mutex);
    pthread_cond_broadcast(&happened->changed);
}

static void run_tasks(kl_pool *pool, int32_t thread) {
    for (int32_t i = 0; i < pool->size; i++) {
        member *owner = &pool->members[(thread + i) % pool->size];
        int32_t done = 0;
        while (atomic_load_explicit(&owner->unclaimed, memory_order_relaxed) > 0) {
            const int32_t unclaimed = atomic_fetch_sub(&owner->unclaimed, 1);
            if (unclaimed <= 0) break;
            pool->run(pool->job, owner->end - unclaimed, thread);
            done++;
        }
        if (done && atomic_fetch_sub(&pool->unfinished, done) == done) {
            announce(&pool->finished);
            return;
        }
    }
}

static void *work(void *argument) {
    member *self = argument;
    kl_pool *pool = self->pool;
    fesetenv(FE_DFL_ENV);
    for (;;) {
        const unsigned seen = atomic_load(&pool->started.count);
        if (atomic_load(&pool->stopping)) return NULL;
        run_tasks(pool, (int32_t)(self - pool->members));
        await_change(self, &pool->started, seen);
    }
}

void kl_pool_run(kl_pool *pool, kl_task *run, void *job, int32_t count) {
    if (count <= 1 || pool->size == 1) {
        for (int32_t task = 0; task < count; task++) run(job, task, 0);
        return;
    }
    const unsigned finished = atomic_load(&pool->finished.count);
    pool->run = run;
    pool->job = job;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (int32_t i = 0, start = 0; i < pool->size; i++) {
        const int32_t end = (int32_t)(((int64_t)count * (i + 1) + pool->size - 1) / pool->size);
        pool->members[i].end = end;
        atomic_store_explicit(&pool->members[i].unclaimed, end - start, memory_order_release);
        start = end;
    }
    announce(&pool->started);
    run_tasks(pool, 0);
    await_change(pool->members, &pool->finished, finished);
}

void kl_pool_expect(kl_pool *pool, const void *data, size_t bytes) {
    atomic_store_explicit(&pool->expected_share, bytes / (size_t)pool->size, memory_order_relaxed);
    atomic_store_explicit(&pool->expected, data, memory_order_relaxed);
}

/* Gives an errno value. */
static int start_threads(kl_pool *pool) {
    pthread_attr_t attributes;
    int cause = pthread_attr_init(&attributes);
    if (cause) return cause;
    cause = pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (!cause && pool->running < pool->size) {
        member *next = &pool->members[pool->running];
        next->pool = pool;
        cause = kl_thread_create(&next->thread, &attributes, work, next);
        if (!cause) pool->running++;
    }
    pthread_attr_destroy(&attributes);
    return cause;
}

keel_status kl_pool_create(int32_t size, kl_pool **created, keel_error *error) {
    *created = NULL;
    const size_t bytes = sizeof(kl_pool) + (size_t)size * sizeof(member);
    kl_pool *pool = aligned_alloc(KL_CACHE_LINE, bytes);
    if (!pool) return KL_FAIL_MEMORY(error);
    memset(pool, 0, bytes);
    pool->started = pool->finished =
        (event){.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    pool->size = size;
    pool->running = 1;
    pool->members[0].pool = pool;
    /* With more threads than CPUs, a thread that spins keeps one that works off its CPU. */
    pool->spins = size <= kl_probe_cpus(KL_THIS_SYSTEM).logical;
    const int cause = start_threads(pool);
    if (cause) {
        kl_pool_destroy(pool);
        return KL_FAIL_FIELD(error, KEEL_OUT_OF_MEMORY, "threads",
                             "cannot start %d threads (%s); lower --threads", size,
                             strerror(cause));
    }
    *created = pool;
    return KEEL_OK;
}

void kl_pool_destroy(kl_pool *pool) {
    if (!pool) return;
    atomic_store(&pool->stopping, true);
    announce(&pool->started);
    for (int32_t i = 1; i < pool->running; i++) pthread_join(pool->members[i].thread, NULL);
    free(pool);
}
