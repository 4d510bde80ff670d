/* The invariants of the scheduler, its pools and its prefix cache. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "engine/scheduler.h"

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition)) return #condition;                                                       \
    } while (0)

/* Adds the sequence's pages to `holders`. */
static const char *audit_sequence(const kl_scheduler *scheduler, const kl_sequence *sequence,
                                  int32_t *holders) {
    const int32_t page_size = scheduler->limits.page_size;
    const int32_t full_pages = sequence->computed / page_size;
    const bool is_newest = !TAILQ_NEXT(sequence, link);
    REQUIRE(sequence->running);
    REQUIRE(sequence->computed <= sequence->next_wanted);
    REQUIRE(sequence->next_wanted < sequence->length && sequence->length <= sequence->max_length);
    REQUIRE(is_newest || scheduler->limits.state_count ||
            sequence->planned >= sequence->length - 1);
    REQUIRE(sequence->computed <= sequence->planned && sequence->planned <= sequence->length);
    REQUIRE(sequence->page_count >= KL_CEIL_DIV(sequence->length - 1, page_size));
    REQUIRE(sequence->page_count <= KL_CEIL_DIV(sequence->length, page_size));
    REQUIRE(sequence->published == (scheduler->limits.caches_prefixes ? full_pages : 0));
    for (int32_t i = 0; i < sequence->page_count; i++) {
        const int32_t page = sequence->pages[i];
        REQUIRE(page >= 0 && page < scheduler->pool.touched);
        holders[page]++;
        const bool is_cached = kl_prefix_cache_has(&scheduler->cache, page);
        const bool is_private = !is_cached && kl_page_pool_holders(&scheduler->pool, page) == 1;
        REQUIRE(i < sequence->published || is_private);
        if (!is_cached) continue;
        REQUIRE(kl_salts_equal(scheduler->cache.entries[page].prefix.salt, sequence->salt));
        REQUIRE(!memcmp(kl_prefix_cache_tokens(&scheduler->cache, page),
                        sequence->tokens + i * page_size, (size_t)page_size * sizeof(int32_t)));
    }
    return NULL;
}

static const char *audit_queues(const kl_scheduler *scheduler, int32_t *holders) {
    int32_t running = 0, waiting = 0;
    const kl_sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        const char *fault = audit_sequence(scheduler, sequence, holders);
        if (fault) return fault;
        running++;
    }
    TAILQ_FOREACH(sequence, &scheduler->waiting, link) {
        REQUIRE(!sequence->running && !sequence->page_count && !sequence->planned);
        waiting++;
    }
    REQUIRE(running == scheduler->running_count && waiting == scheduler->waiting_count);
    REQUIRE(running <= scheduler->limits.max_sequences && running <= scheduler->limits.max_rows);
    return NULL;
}

static bool page_is_cached(const kl_scheduler *scheduler, int32_t page) {
    return kl_prefix_cache_has(&scheduler->cache, page);
}

static bool slot_is_snapshot(const kl_scheduler *scheduler, int32_t slot) {
    return scheduler->states.snapshots[slot].exists;
}

static const char *audit_pool(const kl_scheduler *scheduler, const kl_page_pool *pool,
                              const int32_t *holders,
                              bool (*is_kept)(const kl_scheduler *, int32_t)) {
    int32_t held = 0, idle = 0, empty = 0;
    for (int32_t page = 0; page < pool->size; page++) {
        REQUIRE(kl_page_pool_holders(pool, page) == holders[page]);
        held += holders[page] > 0;
    }
    const kl_page *free_page;
    TAILQ_FOREACH(free_page, &pool->idle, link) {
        REQUIRE(is_kept(scheduler, (int32_t)(free_page - pool->pages)));
        REQUIRE(!free_page->holders);
        idle++;
    }
    TAILQ_FOREACH(free_page, &pool->empty, link) {
        REQUIRE(!is_kept(scheduler, (int32_t)(free_page - pool->pages)));
        REQUIRE(!free_page->holders);
        empty++;
    }
    REQUIRE(held == pool->held_count && idle == pool->idle_count);
    REQUIRE(held + idle + empty == pool->touched);
    return NULL;
}

static const char *audit_cache(const kl_prefix_cache *cache) {
    int32_t cached = 0, listed = 0;
    for (int32_t i = 0; i < cache->page_count; i++) {
        cached += kl_prefix_cache_has(cache, i);
        const kl_cache_entry *entry;
        LIST_FOREACH(entry, &cache->buckets[i], link) {
            REQUIRE(entry->parent_serial < entry->prefix.serial);
            listed++;
        }
    }
    REQUIRE(listed == cached);
    return NULL;
}

/* Counts each slot's holders: the running sequences, and the open chunks that take a snapshot. */
static const char *audit_states(const kl_scheduler *scheduler, int32_t *holders) {
    const kl_state_pool *states = &scheduler->states;
    const kl_sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        REQUIRE(sequence->state >= 0 && sequence->state < states->slots.touched);
        REQUIRE(holders[sequence->state]++ == 0);
    }
    for (int32_t i = 0; i < scheduler->chunk_count; i++) {
        const kl_chunk *chunk = &scheduler->chunks[i];
        if (chunk->sequence && chunk->snapshot) holders[chunk->state_destination]++;
    }
    int32_t count = 0;
    for (int32_t slot = 0; slot < states->slots.size; slot++) {
        if (!slot_is_snapshot(scheduler, slot)) continue;
        REQUIRE(page_is_cached(scheduler, states->snapshots[slot].page));
        REQUIRE(kl_state_pool_find(states, states->snapshots[slot].page) == slot);
        count++;
    }
    REQUIRE(count == states->snapshot_count);
    return audit_pool(scheduler, &states->slots, holders, slot_is_snapshot);
}

const char *kl_scheduler_audit(const kl_scheduler *scheduler) {
    const size_t pages = (size_t)scheduler->pool.size,
                 slots = (size_t)scheduler->limits.state_count;
    int32_t *holders = calloc(pages + slots, sizeof *holders);
    if (!holders) return "out of memory";
    const char *fault = audit_queues(scheduler, holders);
    if (!fault) fault = audit_pool(scheduler, &scheduler->pool, holders, page_is_cached);
    if (!fault && slots) fault = audit_states(scheduler, holders + pages);
    if (!fault) fault = audit_cache(&scheduler->cache);
    free(holders);
    return fault;
}
