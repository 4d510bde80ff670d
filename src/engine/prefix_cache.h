/* Finds the full KV page that continues a prefix with given tokens. A hash only picks the bucket:
 * a hit is confirmed against the tokens, the page before and the salt. */
#ifndef KEEL_ENGINE_PREFIX_CACHE_H
#define KEEL_ENGINE_PREFIX_CACHE_H

#include <stdatomic.h>
#include <sys/queue.h>

#include "keel.h"

enum { KL_NO_PAGE = -1 };

/* A cache_salt, which cached pages keep alive after its request has gone. NULL is no salt. */
typedef struct kl_salt {
    atomic_int owners;
    char text[];
} kl_salt;

/* NULL if out of memory. */
kl_salt *kl_salt_create(const char *text);
void kl_salt_release(kl_salt *salt);
bool kl_salts_equal(const kl_salt *a, const kl_salt *b);

/* Names a run of whole pages from the start of a sequence. */
typedef struct kl_prefix {
    uint64_t hash;
    /* Its last page's serial number, or 0 if it is empty. Unlike a page's index, a serial number is
     * never used again, so the children of an evicted page cannot pass for those of its heir. */
    uint64_t serial;
    kl_salt *salt;
} kl_prefix;

typedef struct kl_cache_entry {
    kl_prefix prefix; /* the one that ends with this page; its serial is 0 if it is not cached */
    uint64_t parent_serial;
    LIST_ENTRY(kl_cache_entry) link;
} kl_cache_entry;

LIST_HEAD(kl_cache_bucket, kl_cache_entry);

typedef struct kl_prefix_cache {
    kl_cache_entry *entries;         /* [page_count] */
    int32_t *tokens;                 /* [page_count][page_size] */
    struct kl_cache_bucket *buckets; /* [page_count] */
    int32_t page_count, page_size;
    uint64_t last_serial;
} kl_prefix_cache;

/* Call kl_prefix_cache_free even if this fails. */
keel_status kl_prefix_cache_init(kl_prefix_cache *cache, int32_t page_count, int32_t page_size,
                                 keel_error *error);
void kl_prefix_cache_free(kl_prefix_cache *cache);

kl_prefix kl_empty_prefix(kl_salt *salt);

/* The page that holds a page of `tokens` after `*prefix`, which then moves past it; else
 * KL_NO_PAGE. */
int32_t kl_prefix_cache_find(const kl_prefix_cache *cache, kl_prefix *prefix,
                             const int32_t *tokens);

/* Records that `page` holds `tokens` after `*prefix`, which then moves past it. */
void kl_prefix_cache_add(kl_prefix_cache *cache, kl_prefix *prefix, const int32_t *tokens,
                         int32_t page);

/* Does nothing to a page that is not cached. */
void kl_prefix_cache_forget(kl_prefix_cache *cache, int32_t page);

static inline bool kl_prefix_cache_has(const kl_prefix_cache *cache, int32_t page) {
    return cache->entries[page].prefix.serial != 0;
}

static inline int32_t *kl_prefix_cache_tokens(const kl_prefix_cache *cache, int32_t page) {
    return cache->tokens + (size_t)page * (size_t)cache->page_size;
}

#endif
