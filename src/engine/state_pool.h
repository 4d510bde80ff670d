/* The slots that hold recurrent states. A snapshot is a slot that is tied to a cached page, and has
 * the state after that page's last token. One that nobody holds stays until its slot is needed. */
#ifndef KEEL_ENGINE_STATE_POOL_H
#define KEEL_ENGINE_STATE_POOL_H

#include "engine/page_pool.h"

enum { KL_NO_STATE = -1 };

typedef struct kl_snapshot {
    bool exists;
    bool passing; /* nobody has asked for it or used it, so a later one may replace it */
    int32_t page;
} kl_snapshot;

typedef struct kl_state_pool {
    kl_page_pool slots;     /* the idle ones are snapshots */
    kl_snapshot *snapshots; /* [slots.size] */
    int32_t *page_slots;    /* [page_count]: each page's slot, if that slot's snapshot agrees */
    int32_t snapshot_count;
} kl_state_pool;

/* A pool of no slots has no snapshots. Call kl_state_pool_free even if this fails. */
keel_status kl_state_pool_init(kl_state_pool *pool, int32_t slot_count, int32_t page_count,
                               keel_error *error);
void kl_state_pool_free(kl_state_pool *pool);

/* Holds a slot, at the cost of the snapshot that has been idle longest if need be. */
int32_t kl_state_pool_take(kl_state_pool *pool);
void kl_state_pool_release(kl_state_pool *pool, int32_t slot);

/* Whether the slot's holder may overwrite it. */
bool kl_state_pool_is_private(const kl_state_pool *pool, int32_t slot);

/* The snapshot after `page`, or KL_NO_STATE. */
int32_t kl_state_pool_find(const kl_state_pool *pool, int32_t page);

/* Makes a held slot the snapshot after `page`, unless there is one already. */
void kl_state_pool_add(kl_state_pool *pool, int32_t page, int32_t slot, bool passing);

/* These do nothing to a page that has no snapshot. Renewing one counts as a use of it. */
void kl_state_pool_renew(kl_state_pool *pool, int32_t page);
void kl_state_pool_forget(kl_state_pool *pool, int32_t page);
void kl_state_pool_forget_passing(kl_state_pool *pool, int32_t page);

#endif
