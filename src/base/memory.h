/* Large blocks of zeroed memory that become resident only when they are touched. */
#ifndef KEEL_BASE_MEMORY_H
#define KEEL_BASE_MEMORY_H

#include <stdbool.h>
#include <stddef.h>

enum { KL_CACHE_LINE = 64 };

/* An arena is laid out twice by the same calls to kl_arena_take: zero-initialized, to learn its
 * size, and again after kl_arena_reserve. */
typedef struct kl_arena {
    unsigned char *data;
    size_t size, used;
} kl_arena;

/* The next `count` items, on a cache line of their own; NULL until the arena is reserved. */
void *kl_arena_take(kl_arena *arena, size_t count, size_t size);

/* Maps what has been taken so far, in huge pages where the system has them, and starts over. */
bool kl_arena_reserve(kl_arena *arena);
void kl_arena_free(kl_arena *arena);

#endif
