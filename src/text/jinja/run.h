/* The memory, the limits and the failure path of one compilation or rendering.
 *
 * Everything that the engine allocates belongs to a run and is freed with it. No function between
 * a guard and a failure owns anything, so a failure simply jumps back to the guard. */
#ifndef KEEL_TEXT_JINJA_RUN_H
#define KEEL_TEXT_JINJA_RUN_H

#include <setjmp.h>

#include "base/error.h"

typedef struct kl_run_limits {
    size_t steps;  /* a step is a syntax node, an item of a list or a few bytes of a string */
    size_t memory; /* bytes allocated in all */
    size_t text;   /* bytes in one string, the output included */
    int depth;     /* nested expressions, statements, macro calls and values */
} kl_run_limits;

/* Set `limits` and zero the rest. */
typedef struct kl_run {
    kl_run_limits limits;
    size_t steps, memory;
    int depth;
    int line; /* the template line that a failure names; 0 for none */
    struct kl_run_block *blocks;
    jmp_buf *escape;
    keel_error error;
} kl_run;

/* Calls `work` in the C locale. A failure inside it ends up here, described in `run->error`.
 * Guards nest. Every function that takes a run must be called under one. */
keel_status kl_run_guard(kl_run *run, void (*work)(kl_run *, void *), void *argument);

void kl_run_release(kl_run *run);

_Noreturn void kl_run_fail_as(kl_run *run, keel_status status, const char *format, ...)
    KL_PRINTF(3);
#define KL_RUN_FAIL(run, ...) kl_run_fail_as(run, KEEL_INVALID_ARGUMENT, __VA_ARGS__)

/* Passes the failure in `run->error` on to the enclosing guard. */
_Noreturn void kl_run_fail_again(kl_run *run);

/* The memory is not cleared. */
void *kl_run_allocate(kl_run *run, size_t count, size_t size) __attribute__((returns_nonnull));

/* Copies `size` bytes into the run's memory. */
void *kl_run_keep(kl_run *run, const void *object, size_t size) __attribute__((returns_nonnull));

static inline void kl_run_spend(kl_run *run, size_t steps) {
    if (steps > run->limits.steps - run->steps) {
        KL_RUN_FAIL(run, "past the limit of %zu steps", run->limits.steps);
    }
    run->steps += steps;
}

/* Pays for copying or comparing `length` bytes in bulk. */
static inline void kl_run_spend_bytes(kl_run *run, size_t length) {
    enum { BYTES_PER_STEP = 16 };
    kl_run_spend(run, 1 + length / BYTES_PER_STEP);
}

/* These bracket each level of a recursion. Entering costs a step. */
static inline void kl_run_enter(kl_run *run) {
    kl_run_spend(run, 1);
    if (++run->depth > run->limits.depth) {
        KL_RUN_FAIL(run, "past the limit of %d levels of nesting", run->limits.depth);
    }
}

static inline void kl_run_leave(kl_run *run) {
    run->depth--;
}

#endif
