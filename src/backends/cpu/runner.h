/* Between the CPU backend, which owns the threads and the memory, and the two ways in which it can
 * compute a step: by the reference's functions or by tuned kernels. */
#ifndef KEEL_BACKENDS_CPU_RUNNER_H
#define KEEL_BACKENDS_CPU_RUNNER_H

#include "backends/observer.h"
#include "base/memory.h"
#include "base/pool.h"

/* Where one row of a step stands in its sequence. */
typedef struct kl_cpu_row {
    int32_t position;
    const int32_t *pages;
} kl_cpu_row;

/* A page is [layers][kv_heads][keys, values][page_size * head_size]. The runner chooses the order
 * within the last. */
typedef struct kl_cpu_cache {
    uint16_t *data;
    int32_t page_size;
    size_t part_length, page_length; /* of one head's keys or values, and of a page */
} kl_cpu_cache;

typedef struct kl_cpu {
    const kl_plan *plan;
    kl_numerics numerics;
    const struct kl_cpu_kernels *kernels; /* NULL for the reference */
    const char *isa;                      /* their instruction set */
    kl_observer *observer;                /* or NULL */
    kl_pool *pool;
    int32_t threads, max_rows, max_length;
    kl_cpu_cache cache;
    /* [num_state_slots][state_length], in the order that the runner chooses within a slot. Each
     * slot starts on a cache line. */
    float *states;
    size_t state_length;
    kl_cpu_row *rows; /* of the step in hand */
} kl_cpu;

static inline float *kl_cpu_state(const kl_cpu *cpu, int32_t slot) {
    return cpu->states + (size_t)slot * cpu->state_length;
}

/* One KV head's keys in page 0. Its values follow them. */
static inline uint16_t *kl_cpu_head_keys(const kl_cpu *cpu, int32_t layer, int32_t kv_head) {
    const size_t index = (size_t)layer * (size_t)cpu->plan->attention.kv_heads + (size_t)kv_head;
    return cpu->cache.data + index * 2 * cpu->cache.part_length;
}

typedef struct kl_cpu_runner {
    /* Takes all the memory that the runner needs, and once the arena is reserved gives its state.
     */
    void *(*lay_out)(const kl_cpu *cpu, kl_arena *arena);
    void (*load_weights)(void *state); /* may be NULL */
    void (*run)(void *state, const kl_step *step);
} kl_cpu_runner;

extern const kl_cpu_runner kl_reference_runner, kl_tuned_runner;

/* What a kl_tuned_runner takes for each row that a step may have. */
size_t kl_tuned_bytes_per_row(const kl_plan *plan);

/* keel_engine_measure_limits, from the state of a kl_tuned_runner. */
keel_status kl_tuned_measure_limits(const void *state, keel_limits *limits, keel_error *error);

#endif
