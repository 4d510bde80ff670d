/* A double of the HIP runtime that runs the kernels' own source on the CPU. docs/amd.md lists the
 * environment variables that set it up. It ends the process, with a message, on any use that a real
 * runtime would not survive.
 *
 * One lock guards everything here. */
#ifndef KEEL_DOUBLE_H
#define KEEL_DOUBLE_H

#include <stdbool.h>
#include <stdint.h>

#include "backends/gpu/hip_api.h"
#include "lanes.h"

#define EXPORT(result, name, ...) __attribute__((visibility("default"))) result name(__VA_ARGS__);
KL_HIP_FUNCTIONS(EXPORT)

enum {
    HIP_INVALID_VALUE = 1,
    HIP_OUT_OF_MEMORY = 2,
    HIP_NO_DEVICE = 100,
    HIP_INVALID_DEVICE = 101,
    HIP_INVALID_IMAGE = 200,
    HIP_NOT_FOUND = 500,
    HIP_LAUNCH_FAILURE = 719
};

/* ---- runtime.c ---- */

/* Both start a call, which holds the lock until it returns. If the call has been set to fail, the
 * first says so in `fails` and the second returns the error. */
#define BEGIN_FAILING_LATE                                                                         \
    __attribute__((cleanup(end_call))) const bool fails = begin_call(__func__)
#define BEGIN_CALL(error)                                                                          \
    BEGIN_FAILING_LATE;                                                                            \
    if (fails) return error

bool begin_call(const char *name);
void end_call(const bool *fails);

#define REQUIRE(condition, ...) ((condition) ? (void)0 : misuse(__VA_ARGS__))
_Noreturn void misuse(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Zeroed. These count the handles and allocations that are alive. */
void *new_object(size_t bytes) __attribute__((returns_nonnull));
void delete_object(void *object);
__attribute__((visibility("default"))) int hip_double_live_objects(void);

const char *current_target(void);
bool shares_memory(void);

/* What this kernel has been set to do wrong, as on a faulty GPU. */
typedef enum kernel_fault { FAULT_NONE, FAULT_ROUNDS_UPWARD, FAULT_IDLE } kernel_fault;
kernel_fault fault_of(const char *kernel);

/* ---- memory.c ---- */

#define DEVICE_BYTES ((size_t)2 << 30)

typedef struct allocation {
    unsigned char *data;
    size_t bytes;
    bool pinned;
    int number; /* among the pinned */
    /* For the record: what the memory last held, and how often the host has changed it. */
    unsigned char *shadow;
    int writes;
    struct allocation *next;
} allocation;

/* The allocation that holds `address`, or NULL. */
allocation *allocation_at(const void *address);

/* ---- stream.c ---- */

typedef enum work_kind { WORK_COPY, WORK_FILL, WORK_KERNEL } work_kind;

typedef struct work {
    work_kind kind;
    void *to;
    const void *from;
    size_t bytes;
    int byte;
    kernel_launch launch;

    allocation *pinned;     /* the pinned memory that it uses, if any */
    int writes_when_queued; /* of that memory */
    uint64_t due;           /* it starts after this many calls, or when the host waits for it */
    struct work *next;
} work;

void queue_init(uint64_t seed);
void queue_lock(void);
void queue_unlock(void);

/* Queues a copy of `item`, or adds it to the graph that the stream is capturing. */
void queue_work(void *handle, const work *item);
void queue_drain(void);

/* ---- record.c: which host writes each read of pinned memory came after ---- */

void record_open(const char *path);
void record_queued(work *item);
void record_starting(const work *item);
void record_finished(const work *item);

#endif
