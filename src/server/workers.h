/* Threads for the work that would hold up the event loop. */
#ifndef KEEL_SERVER_WORKERS_H
#define KEEL_SERVER_WORKERS_H

#include <event2/event.h>
#include <stddef.h>
#include <sys/queue.h>

typedef struct job {
    void (*work)(void *argument); /* runs on a worker */
    void *argument;
    struct event *done; /* is then made active, so that its callback runs on the loop */
    STAILQ_ENTRY(job) link;
} job;

typedef struct workers workers;

enum { FEWEST_WORKERS = 2, MOST_WORKERS = 16 };

/* Small jobs and large ones each start with FEWEST_WORKERS threads, and get another, up to
 * `thread_limit`, whenever one would have to wait. NULL if there is no memory or no thread. */
workers *workers_start(int thread_limit);

/* Large jobs have threads of their own, so a small one never waits for them. `bytes` is about how
 * much the job reads or writes. Only the loop may call this. */
void workers_submit(workers *pool, job *submitted, size_t bytes);

/* Runs the jobs that are left first. Accepts NULL. */
void workers_stop(workers *pool);

#endif
