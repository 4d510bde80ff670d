/* Counts the holders of each KV page, and decides which free page goes next. */
#ifndef KEEL_ENGINE_PAGE_POOL_H
#define KEEL_ENGINE_PAGE_POOL_H

#include <sys/queue.h>

#include "keel.h"

typedef struct kl_page {
    int32_t holders;
    TAILQ_ENTRY(kl_page) link; /* in `empty` or `idle` while it has no holder */
} kl_page;

TAILQ_HEAD(kl_page_list, kl_page);

typedef struct kl_page_pool {
    kl_page *pages; /* [size] */
    int32_t size;
    int32_t touched; /* pages from this one on have never been taken, and so cost no memory */
    int32_t held_count, idle_count;
    struct kl_page_list empty; /* free, with nothing worth keeping */
    struct kl_page_list idle;  /* free but still worth a cache hit; the longest unused first */
} kl_page_pool;

keel_status kl_page_pool_init(kl_page_pool *pool, int32_t size, keel_error *error);
void kl_page_pool_free(kl_page_pool *pool);

static inline int32_t kl_page_pool_available(const kl_page_pool *pool) {
    return pool->size - pool->held_count;
}

static inline int32_t kl_page_pool_holders(const kl_page_pool *pool, int32_t page) {
    return pool->pages[page].holders;
}

/* Holds an empty page, else an untouched one, else the oldest idle one. One must be available. */
int32_t kl_page_pool_take(kl_page_pool *pool);

/* Adds a holder to a page that is held or idle. */
void kl_page_pool_share(kl_page_pool *pool, int32_t page);

/* Drops a holder. After the last one the page is idle if `worth_keeping`, and else empty. */
void kl_page_pool_release(kl_page_pool *pool, int32_t page, bool worth_keeping);

#endif
