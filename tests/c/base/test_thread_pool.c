#include <fenv.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/pool.h"
#include "base/thread.h"
#include "support/testing.h"

enum { MOST_TASKS = 100, MOST_THREADS = 9 };

static kl_pool *create_pool(int32_t size) {
    kl_pool *pool;
    keel_error error;
    assert_ok(kl_pool_create(size, &pool, &error));
    return pool;
}

/* Nothing here is atomic, so ThreadSanitizer sees any ordering that the pool fails to give. */
typedef struct tally {
    int32_t round, seen[MOST_TASKS], by_thread[MOST_THREADS];
} tally;

static void count_task(void *job, int32_t task, int32_t thread) {
    tally *counts = job;
    counts->seen[task] += counts->round;
    counts->by_thread[thread]++;
}

static void every_task_runs_once(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int32_t size = 1; size <= MOST_THREADS; size += 1 + size / 3) {
        kl_pool *pool = create_pool(size);
        for (int32_t round = 1; round <= 2000; round++) {
            const int32_t count = test_random_between(&seed, 0, round % 2 ? 4 : MOST_TASKS);
            tally counts = {.round = round};
            /* Long enough for the threads to fall asleep. */
            if (round % 250 == 0) usleep(2000);
            /* A hint is never read, so it may be stale or reach past its object. */
            kl_pool_expect(pool, round % 3 ? &counts : NULL, (size_t)count << 16);
            kl_pool_run(pool, count_task, &counts, count);
            int32_t total = 0;
            for (int32_t i = 0; i < size; i++) total += counts.by_thread[i];
            assert_int_equal(total, count);
            for (int32_t i = 0; i < MOST_TASKS; i++)
                assert_int_equal(counts.seen[i], i < count ? round : 0);
        }
        kl_pool_destroy(pool);
    }
}

static void hold_first_task(void *job, int32_t task, int32_t thread) {
    (void)thread;
    atomic_int *others_done = job;
    if (task) atomic_fetch_add(others_done, 1);
    while (!task && atomic_load(others_done) < MOST_TASKS - 1) sched_yield();
}

/* The first task ends only when all the others have, those of its own thread's share included. */
static void a_held_up_threads_share_goes_to_the_others(void **state) {
    (void)state;
    kl_pool *pool = create_pool(2);
    atomic_int others_done = 0;
    kl_pool_run(pool, hold_first_task, &others_done, MOST_TASKS);
    assert_int_equal(others_done, MOST_TASKS - 1);
    kl_pool_destroy(pool);
}

typedef struct meeting {
    atomic_int arrived;
    int rounding[MOST_THREADS], blocks_interrupts[MOST_THREADS];
} meeting;

/* No task ends until all have begun, so each has a thread of its own. */
static void meet(void *job, int32_t task, int32_t thread) {
    (void)task;
    meeting *all = job;
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    all->rounding[thread] = fegetround();
    all->blocks_interrupts[thread] = sigismember(&blocked, SIGINT);
    atomic_fetch_add(&all->arrived, 1);
    while (atomic_load(&all->arrived) < MOST_THREADS) sched_yield();
}

static void threads_inherit_neither_rounding_nor_signals(void **state) {
    (void)state;
    fesetround(FE_DOWNWARD);
    kl_pool *pool = create_pool(MOST_THREADS);
    fesetround(FE_TONEAREST);
    meeting all = {0};
    kl_pool_run(pool, meet, &all, MOST_THREADS);
    for (int32_t thread = 0; thread < MOST_THREADS; thread++) {
        assert_int_equal(all.rounding[thread], FE_TONEAREST);
        assert_int_equal(all.blocks_interrupts[thread], thread != 0);
    }
    kl_pool_destroy(pool);
}

static void *read_signal_mask(void *mask) {
    pthread_sigmask(SIG_SETMASK, NULL, mask);
    return NULL;
}

static void a_lone_thread_blocks_signals_and_its_starter_does_not(void **state) {
    (void)state;
    pthread_t thread;
    sigset_t theirs, ours;
    keel_error error;
    assert_ok(kl_thread_start(&thread, read_signal_mask, &theirs, &error));
    pthread_join(thread, NULL);
    read_signal_mask(&ours);
    assert_true(sigismember(&theirs, SIGTERM));
    assert_false(sigismember(&ours, SIGTERM));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(a_held_up_threads_share_goes_to_the_others),
        cmocka_unit_test(threads_inherit_neither_rounding_nor_signals),
        cmocka_unit_test(a_lone_thread_blocks_signals_and_its_starter_does_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
