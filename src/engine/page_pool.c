#include "engine/page_pool.h"

#include <assert.h>
#include <stdlib.h>

#include "base/error.h"

keel_status kl_page_pool_init(kl_page_pool *pool, int32_t size, keel_error *error) {
    *pool = (kl_page_pool){.pages = calloc((size_t)size, sizeof *pool->pages), .size = size};
    TAILQ_INIT(&pool->empty);
    TAILQ_INIT(&pool->idle);
    return pool->pages ? KEEL_OK : KL_FAIL_MEMORY(error);
}

void kl_page_pool_free(kl_page_pool *pool) {
    free(pool->pages);
}

int32_t kl_page_pool_take(kl_page_pool *pool) {
    kl_page *page = TAILQ_FIRST(&pool->empty);
    if (page) {
        TAILQ_REMOVE(&pool->empty, page, link);
    } else if (pool->touched < pool->size) {
        page = &pool->pages[pool->touched++];
    } else {
        page = TAILQ_FIRST(&pool->idle);
        assert(page);
        TAILQ_REMOVE(&pool->idle, page, link);
        pool->idle_count--;
    }
    page->holders = 1;
    pool->held_count++;
    return (int32_t)(page - pool->pages);
}

void kl_page_pool_share(kl_page_pool *pool, int32_t page) {
    kl_page *shared = &pool->pages[page];
    if (shared->holders++) return;
    TAILQ_REMOVE(&pool->idle, shared, link);
    pool->idle_count--;
    pool->held_count++;
}

void kl_page_pool_release(kl_page_pool *pool, int32_t page, bool worth_keeping) {
    kl_page *released = &pool->pages[page];
    assert(released->holders > 0);
    if (--released->holders) return;
    pool->held_count--;
    if (worth_keeping) {
        TAILQ_INSERT_TAIL(&pool->idle, released, link);
        pool->idle_count++;
    } else {
        TAILQ_INSERT_HEAD(&pool->empty, released, link);
    }
}
