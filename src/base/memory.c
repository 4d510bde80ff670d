#include "base/memory.h"

#include <assert.h>
#include <sys/mman.h>

#include "base/sizes.h"

void *kl_arena_take(kl_arena *arena, size_t count, size_t size) {
    const size_t start = arena->used;
    arena->used += KL_ROUND_UP(count * size, KL_CACHE_LINE);
    if (!arena->data) return NULL;
    assert(arena->used <= arena->size);
    return arena->data + start;
}

bool kl_arena_reserve(kl_arena *arena) {
    void *data = mmap(NULL, arena->used, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) return false;
    madvise(data, arena->used, MADV_HUGEPAGE);
    *arena = (kl_arena){.data = data, .size = arena->used};
    return true;
}

void kl_arena_free(kl_arena *arena) {
    if (arena->data) munmap(arena->data, arena->size);
    *arena = (kl_arena){0};
}
