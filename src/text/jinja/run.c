#include "text/jinja/run.h"

#include <locale.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct kl_run_block {
    struct kl_run_block *next;
    max_align_t data[];
} block;

static bool completes(kl_run *run, void (*work)(kl_run *, void *), void *argument) {
    jmp_buf escape;
    run->escape = &escape;
    if (setjmp(escape)) return false;
    work(run, argument);
    return true;
}

keel_status kl_run_guard(kl_run *run, void (*work)(kl_run *, void *), void *argument) {
    locale_t c_locale = newlocale(LC_ALL_MASK, "C", NULL);
    if (!c_locale) return KL_FAIL_MEMORY(&run->error);
    locale_t outer_locale = uselocale(c_locale);
    jmp_buf *outer_escape = run->escape;
    const int depth = run->depth, line = run->line;

    const bool completed = completes(run, work, argument);

    run->escape = outer_escape;
    run->depth = depth;
    run->line = line;
    uselocale(outer_locale);
    freelocale(c_locale);
    return completed ? KEEL_OK : run->error.status;
}

void kl_run_release(kl_run *run) {
    while (run->blocks) {
        block *next = run->blocks->next;
        free(run->blocks);
        run->blocks = next;
    }
}

void kl_run_fail_as(kl_run *run, keel_status status, const char *format, ...) {
    char message[sizeof run->error.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    kl_set_error(&run->error, status, "", "%s", message);
    if (run->line) kl_prefix_error(&run->error, "line %d", run->line);
    kl_run_fail_again(run);
}

void kl_run_fail_again(kl_run *run) {
    longjmp(*run->escape, 1);
}

void *kl_run_allocate(kl_run *run, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) ||
        __builtin_add_overflow(bytes, sizeof(block), &bytes) ||
        bytes > run->limits.memory - run->memory) {
        KL_RUN_FAIL(run, "past the limit of %zu MiB of memory", run->limits.memory >> 20);
    }
    block *fresh = malloc(bytes);
    if (!fresh) kl_run_fail_as(run, KEEL_OUT_OF_MEMORY, "out of memory");
    run->memory += bytes;
    fresh->next = run->blocks;
    run->blocks = fresh;
    return fresh->data;
}

void *kl_run_keep(kl_run *run, const void *object, size_t size) {
    return memcpy(kl_run_allocate(run, 1, size), object, size);
}
