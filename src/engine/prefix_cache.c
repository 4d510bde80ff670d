#include "engine/prefix_cache.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/error.h"

kl_salt *kl_salt_create(const char *text) {
    const size_t size = strlen(text) + 1;
    kl_salt *salt = malloc(sizeof *salt + size);
    if (!salt) return NULL;
    atomic_init(&salt->owners, 1);
    memcpy(salt->text, text, size);
    return salt;
}

void kl_salt_release(kl_salt *salt) {
    if (salt && atomic_fetch_sub(&salt->owners, 1) == 1) free(salt);
}

bool kl_salts_equal(const kl_salt *a, const kl_salt *b) {
    return a == b || (a && b && strcmp(a->text, b->text) == 0);
}

keel_status kl_prefix_cache_init(kl_prefix_cache *cache, int32_t page_count, int32_t page_size,
                                 keel_error *error) {
    const size_t pages = (size_t)page_count;
    *cache = (kl_prefix_cache){
        .entries = calloc(pages, sizeof *cache->entries),
        .tokens = calloc(pages, (size_t)page_size * sizeof *cache->tokens),
        .buckets = calloc(pages, sizeof *cache->buckets),
        .page_size = page_size,
    };
    if (!cache->entries || !cache->tokens || !cache->buckets) return KL_FAIL_MEMORY(error);
    cache->page_count = page_count;
    return KEEL_OK;
}

void kl_prefix_cache_free(kl_prefix_cache *cache) {
    for (int32_t page = 0; page < cache->page_count; page++) kl_prefix_cache_forget(cache, page);
    free(cache->entries);
    free(cache->tokens);
    free(cache->buckets);
}

kl_prefix kl_empty_prefix(kl_salt *salt) {
    const uint64_t hash = salt ? XXH3_64bits_withSeed(salt->text, strlen(salt->text), 0) : 0;
    return (kl_prefix){.hash = hash, .salt = salt};
}

static size_t page_bytes(const kl_prefix_cache *cache) {
    return (size_t)cache->page_size * sizeof *cache->tokens;
}

static uint64_t chained_hash(const kl_prefix_cache *cache, const kl_prefix *prefix,
                             const int32_t *tokens) {
    return XXH3_64bits_withSeed(tokens, page_bytes(cache), prefix->hash);
}

static struct kl_cache_bucket *bucket_of(const kl_prefix_cache *cache, uint64_t hash) {
    return &cache->buckets[hash % (uint64_t)cache->page_count];
}

int32_t kl_prefix_cache_find(const kl_prefix_cache *cache, kl_prefix *prefix,
                             const int32_t *tokens) {
    const uint64_t hash = chained_hash(cache, prefix, tokens);
    const kl_cache_entry *entry;
    LIST_FOREACH(entry, bucket_of(cache, hash), link) {
        const int32_t page = (int32_t)(entry - cache->entries);
        if (entry->prefix.hash == hash && entry->parent_serial == prefix->serial &&
            memcmp(kl_prefix_cache_tokens(cache, page), tokens, page_bytes(cache)) == 0 &&
            kl_salts_equal(entry->prefix.salt, prefix->salt)) {
            prefix->hash = hash;
            prefix->serial = entry->prefix.serial;
            return page;
        }
    }
    return KL_NO_PAGE;
}

void kl_prefix_cache_add(kl_prefix_cache *cache, kl_prefix *prefix, const int32_t *tokens,
                         int32_t page) {
    assert(!kl_prefix_cache_has(cache, page));
    kl_cache_entry *entry = &cache->entries[page];
    entry->parent_serial = prefix->serial;
    prefix->hash = chained_hash(cache, prefix, tokens);
    prefix->serial = ++cache->last_serial;
    entry->prefix = *prefix;
    if (prefix->salt) atomic_fetch_add(&prefix->salt->owners, 1);
    memcpy(kl_prefix_cache_tokens(cache, page), tokens, page_bytes(cache));
    struct kl_cache_bucket *bucket = bucket_of(cache, prefix->hash);
    LIST_INSERT_HEAD(bucket, entry, link);
}

void kl_prefix_cache_forget(kl_prefix_cache *cache, int32_t page) {
    if (!kl_prefix_cache_has(cache, page)) return;
    kl_cache_entry *entry = &cache->entries[page];
    LIST_REMOVE(entry, link);
    kl_salt_release(entry->prefix.salt);
    entry->prefix = (kl_prefix){0};
}
