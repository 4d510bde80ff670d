/* Streams, graphs and events. A thread of the double's own does the work of all streams in the
 * order that it was queued, each item after a seeded delay. Delays count the host's calls and not
 * time, so they hold on a busy machine and cost nothing once the host waits. */
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>

#include "double.h"

enum { LONGEST_DELAY = 400 /* calls: several steps of a tiny model */ };

typedef struct work_list {
    work *first, *last;
} work_list;

typedef struct stream {
    work_list *capture;
} stream;

typedef struct event {
    uint64_t items_before;
} event;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t work_is_due, wait_is_over;
    bool started;
    work_list pending;
    uint64_t calls, random;
    uint64_t queued, awaited, finished; /* counts of items */
} device = {.lock = PTHREAD_MUTEX_INITIALIZER,
            .work_is_due = PTHREAD_COND_INITIALIZER,
            .wait_is_over = PTHREAD_COND_INITIALIZER};

static uint64_t next_random(void) {
    device.random = device.random * 6364136223846793005U + 1442695040888963407U;
    return device.random >> 33;
}

static work *append_copy(work_list *list, const work *item) {
    work *copy = memcpy(new_object(sizeof *item), item, sizeof *item);
    copy->next = NULL;
    *(list->first ? &list->last->next : &list->first) = copy;
    return list->last = copy;
}

static void drop_first(work_list *list) {
    work *first = list->first;
    list->first = first->next;
    delete_object(first);
}

/* ---- The device's thread ---- */

static bool work_is_due(void) {
    return device.pending.first &&
           (device.finished < device.awaited || device.calls >= device.pending.first->due);
}

static void run_kernel(const work *item) {
    const kernel_fault fault = fault_of(item->launch.name);
    if (fault == FAULT_IDLE) return;
    fesetround(fault == FAULT_ROUNDS_UPWARD ? FE_UPWARD : FE_TONEAREST);
    lanes_run(&item->launch, item->due);
}

static void execute(const work *item) {
    record_starting(item);
    switch (item->kind) {
    case WORK_COPY: memcpy(item->to, item->from, item->bytes); break;
    case WORK_FILL: memset(item->to, item->byte, item->bytes); break;
    case WORK_KERNEL: run_kernel(item); break;
    }
    record_finished(item);
}

static void *run_device(void *unused) {
    fesetenv(FE_DFL_ENV);
    pthread_mutex_lock(&device.lock);
    for (;;) {
        while (!work_is_due()) pthread_cond_wait(&device.work_is_due, &device.lock);
        execute(device.pending.first);
        drop_first(&device.pending);
        if (++device.finished <= device.awaited) pthread_cond_broadcast(&device.wait_is_over);
        /* Lets a host whose wait is over go on while later items are still pending. */
        pthread_mutex_unlock(&device.lock);
        pthread_mutex_lock(&device.lock);
    }
    return unused;
}

void queue_init(uint64_t seed) {
    device.random = seed;
    if (device.started) return;
    device.started = true;
    sigset_t all, callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    pthread_t thread;
    REQUIRE(!pthread_create(&thread, NULL, run_device, NULL), "the device's thread did not start");
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
}

void queue_lock(void) {
    pthread_mutex_lock(&device.lock);
}

void queue_unlock(void) {
    device.calls++;
    if (work_is_due()) pthread_cond_signal(&device.work_is_due);
    pthread_mutex_unlock(&device.lock);
}

static void wait_for_items(uint64_t count) {
    if (device.awaited < count) device.awaited = count;
    pthread_cond_signal(&device.work_is_due);
    while (device.finished < count) pthread_cond_wait(&device.wait_is_over, &device.lock);
}

void queue_drain(void) {
    wait_for_items(device.queued);
}

void queue_work(void *handle, const work *item) {
    const stream *self = handle;
    REQUIRE(self, "work was put on the default stream");
    if (self->capture) {
        append_copy(self->capture, item);
        return;
    }
    work *queued = append_copy(&device.pending, item);
    queued->due = device.calls + next_random() % LONGEST_DELAY;
    device.queued++;
    record_queued(queued);
}

/* ---- Streams ---- */

int hipStreamCreateWithFlags(void **handle, unsigned flags) {
    BEGIN_CALL(HIP_OUT_OF_MEMORY);
    if (flags > KL_HIP_STREAM_NON_BLOCKING) return HIP_INVALID_VALUE;
    *handle = new_object(sizeof(stream));
    return 0;
}

int hipStreamDestroy(void *handle) {
    BEGIN_CALL(HIP_INVALID_VALUE);
    REQUIRE(!((stream *)handle)->capture, "a stream is destroyed while it captures");
    delete_object(handle);
    return 0;
}

int hipStreamSynchronize(void *handle) {
    BEGIN_FAILING_LATE;
    REQUIRE(!((stream *)handle)->capture, "a stream is waited for while it captures");
    queue_drain();
    return fails ? HIP_LAUNCH_FAILURE : 0;
}

/* ---- Graphs ---- */

int hipStreamBeginCapture(void *handle, int mode) {
    BEGIN_CALL(HIP_INVALID_VALUE);
    stream *self = handle;
    if (self->capture || mode != KL_HIP_CAPTURE_THREAD_LOCAL) return HIP_INVALID_VALUE;
    self->capture = new_object(sizeof *self->capture);
    return 0;
}

int hipStreamEndCapture(void *handle, void **graph) {
    BEGIN_FAILING_LATE;
    stream *self = handle;
    *graph = self->capture;
    self->capture = NULL;
    return *graph && !fails ? 0 : HIP_INVALID_VALUE;
}

int hipGraphInstantiateWithFlags(void **executable, void *graph, unsigned long long flags) {
    BEGIN_CALL(HIP_OUT_OF_MEMORY);
    if (!graph || flags) return HIP_INVALID_VALUE;
    *executable = new_object(sizeof(work_list));
    for (const work *item = ((work_list *)graph)->first; item; item = item->next)
        append_copy(*executable, item);
    return 0;
}

int hipGraphLaunch(void *executable, void *handle) {
    BEGIN_CALL(HIP_LAUNCH_FAILURE);
    for (const work *item = ((work_list *)executable)->first; item; item = item->next)
        queue_work(handle, item);
    return 0;
}

int hipGraphDestroy(void *graph) {
    BEGIN_CALL(HIP_INVALID_VALUE);
    while (((work_list *)graph)->first) drop_first(graph);
    delete_object(graph);
    return 0;
}

int hipGraphExecDestroy(void *executable) {
    return hipGraphDestroy(executable);
}

/* ---- Events ---- */

int hipEventCreateWithFlags(void **handle, unsigned flags) {
    BEGIN_CALL(HIP_OUT_OF_MEMORY);
    if (flags & ~(unsigned)KL_HIP_EVENT_DISABLE_TIMING) return HIP_INVALID_VALUE;
    *handle = new_object(sizeof(event));
    return 0;
}

int hipEventRecord(void *handle, void *on_stream) {
    BEGIN_CALL(HIP_LAUNCH_FAILURE);
    REQUIRE(!((stream *)on_stream)->capture, "an event is recorded in a capture");
    ((event *)handle)->items_before = device.queued;
    return 0;
}

int hipEventSynchronize(void *handle) {
    BEGIN_CALL(HIP_LAUNCH_FAILURE);
    wait_for_items(((event *)handle)->items_before);
    return 0;
}

int hipEventDestroy(void *handle) {
    BEGIN_CALL(HIP_INVALID_VALUE);
    delete_object(handle);
    return 0;
}
