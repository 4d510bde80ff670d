#include "engine/state_pool.h"

#include <stdlib.h>

#include "base/error.h"

keel_status kl_state_pool_init(kl_state_pool *pool, int32_t slot_count, int32_t page_count,
                               keel_error *error) {
    *pool = (kl_state_pool){0};
    if (!slot_count) return KEEL_OK;
    pool->snapshots = calloc((size_t)slot_count, sizeof *pool->snapshots);
    pool->page_slots = calloc((size_t)page_count, sizeof *pool->page_slots);
    if (!pool->snapshots || !pool->page_slots) return KL_FAIL_MEMORY(error);
    return kl_page_pool_init(&pool->slots, slot_count, error);
}

void kl_state_pool_free(kl_state_pool *pool) {
    kl_page_pool_free(&pool->slots);
    free(pool->snapshots);
    free(pool->page_slots);
}

static void untie(kl_state_pool *pool, int32_t slot) {
    pool->snapshot_count -= pool->snapshots[slot].exists;
    pool->snapshots[slot] = (kl_snapshot){0};
}

int32_t kl_state_pool_take(kl_state_pool *pool) {
    const int32_t slot = kl_page_pool_take(&pool->slots);
    untie(pool, slot);
    return slot;
}

void kl_state_pool_release(kl_state_pool *pool, int32_t slot) {
    kl_page_pool_release(&pool->slots, slot, pool->snapshots[slot].exists);
}

bool kl_state_pool_is_private(const kl_state_pool *pool, int32_t slot) {
    return !pool->snapshots[slot].exists && kl_page_pool_holders(&pool->slots, slot) == 1;
}

int32_t kl_state_pool_find(const kl_state_pool *pool, int32_t page) {
    if (!pool->snapshot_count) return KL_NO_STATE;
    const int32_t slot = pool->page_slots[page];
    const kl_snapshot *snapshot = &pool->snapshots[slot];
    return snapshot->exists && snapshot->page == page ? slot : KL_NO_STATE;
}

void kl_state_pool_add(kl_state_pool *pool, int32_t page, int32_t slot, bool passing) {
    if (kl_state_pool_find(pool, page) != KL_NO_STATE) {
        if (!passing) kl_state_pool_renew(pool, page);
        return;
    }
    pool->snapshots[slot] = (kl_snapshot){.exists = true, .passing = passing, .page = page};
    pool->page_slots[page] = slot;
    pool->snapshot_count++;
}

/* Takes an idle slot to the end of its list, or to the empty ones if it is no snapshot any more. */
static void requeue(kl_state_pool *pool, int32_t slot) {
    kl_page_pool_share(&pool->slots, slot);
    kl_state_pool_release(pool, slot);
}

void kl_state_pool_renew(kl_state_pool *pool, int32_t page) {
    const int32_t slot = kl_state_pool_find(pool, page);
    if (slot == KL_NO_STATE) return;
    pool->snapshots[slot].passing = false;
    requeue(pool, slot);
}

void kl_state_pool_forget(kl_state_pool *pool, int32_t page) {
    const int32_t slot = kl_state_pool_find(pool, page);
    if (slot == KL_NO_STATE) return;
    untie(pool, slot);
    requeue(pool, slot);
}

void kl_state_pool_forget_passing(kl_state_pool *pool, int32_t page) {
    const int32_t slot = kl_state_pool_find(pool, page);
    if (slot != KL_NO_STATE && pool->snapshots[slot].passing) kl_state_pool_forget(pool, page);
}
