/* Preloaded into a program, makes its allocations fail on demand, those of its libraries too. The
 * test that does so shares the counters, which are the file that FAILING_MEMORY names. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct counters {
    atomic_long made, live;                  /* allocations, and blocks of the heap */
    atomic_long first_failing, last_failing; /* values of `made` */
} counters;

static counters before_main, *shared = &before_main;

#define NEXT(name)                                                                                 \
    static __typeof__(name) *next;                                                                 \
    if (!next) *(void **)&next = dlsym(RTLD_NEXT, #name)

__attribute__((constructor)) static void share_counters(void) {
    const char *path = getenv("FAILING_MEMORY");
    const int file = path ? open(path, O_RDWR) : -1;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (shared == MAP_FAILED) abort();
    close(file);
}

static bool fails(void) {
    const long number = ++shared->made;
    if (number < shared->first_failing || number > shared->last_failing) return false;
    errno = ENOMEM;
    return true;
}

static void *counted(void *block) {
    shared->live += block != NULL;
    return block;
}

void *malloc(size_t size) {
    NEXT(malloc);
    return fails() ? NULL : counted(next(size));
}

void *calloc(size_t count, size_t size) {
    NEXT(calloc);
    return fails() ? NULL : counted(next(count, size));
}

void *aligned_alloc(size_t alignment, size_t size) {
    NEXT(aligned_alloc);
    return fails() ? NULL : counted(next(alignment, size));
}

void *realloc(void *block, size_t size) {
    NEXT(realloc);
    if (fails()) return NULL;
    return block ? next(block, size) : counted(next(block, size));
}

void free(void *block) {
    static volatile bool looking_up;
    if (looking_up) return; /* dlsym frees its last message */
    static __typeof__(free) *next;
    if (!next) {
        looking_up = true;
        *(void **)&next = dlsym(RTLD_NEXT, "free");
        looking_up = false;
    }
    shared->live -= block != NULL;
    next(block);
}

void *mmap(void *at, size_t size, int access, int flags, int file, off_t offset) {
    NEXT(mmap);
    return fails() ? MAP_FAILED : next(at, size, access, flags, file, offset);
}

/* A thread needs a stack. */
int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                   void *argument) {
    NEXT(pthread_create);
    return fails() ? EAGAIN : next(thread, attributes, run, argument);
}
