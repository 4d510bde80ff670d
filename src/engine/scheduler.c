#include "engine/scheduler.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"

/* What the step being planned has left to give. */
typedef struct budget {
    int32_t rows, rationed_rows;
    int32_t spare_pages; /* one for each running sequence that may yet need another */
} budget;

/* The cached pages that a waiting sequence could start from. */
typedef struct hit {
    int32_t page_count, idle_count;
    kl_prefix prefix;
} hit;

keel_status kl_scheduler_init(kl_scheduler *scheduler, const kl_scheduler_limits *limits,
                              keel_error *error) {
    *scheduler = (kl_scheduler){.limits = *limits};
    TAILQ_INIT(&scheduler->running);
    TAILQ_INIT(&scheduler->waiting);
    scheduler->chunks = calloc((size_t)limits->max_sequences, sizeof *scheduler->chunks);
    if (!scheduler->chunks) return KL_FAIL_MEMORY(error);
    KL_TRY(kl_page_pool_init(&scheduler->pool, limits->page_count, error));
    if (limits->state_count)
        KL_TRY(kl_page_pool_init(&scheduler->states, limits->state_count, error));
    return kl_prefix_cache_init(&scheduler->cache, limits->page_count, limits->page_size, error);
}

void kl_scheduler_free(kl_scheduler *scheduler) {
    kl_prefix_cache_free(&scheduler->cache);
    kl_page_pool_free(&scheduler->pool);
    kl_page_pool_free(&scheduler->states);
    free(scheduler->chunks);
}

/* ---- Pages ---- */

static int32_t pages_for(const kl_scheduler *scheduler, int32_t positions) {
    return KL_CEIL_DIV(positions, scheduler->limits.page_size);
}

static const int32_t *page_tokens(const kl_scheduler *scheduler, const kl_sequence *sequence,
                                  int32_t index) {
    return sequence->tokens + index * scheduler->limits.page_size;
}

static void append_page(kl_scheduler *scheduler, kl_sequence *sequence) {
    const int32_t page = kl_page_pool_take(&scheduler->pool);
    kl_prefix_cache_forget(&scheduler->cache, page);
    sequence->pages[sequence->page_count++] = page;
}

/* The tail goes first, so it is evicted first: a page is of no use without those before it. */
static void release_pages(kl_scheduler *scheduler, kl_sequence *sequence, bool tainted) {
    while (sequence->page_count) {
        const int32_t page = sequence->pages[--sequence->page_count];
        if (tainted) kl_prefix_cache_forget(&scheduler->cache, page);
        kl_page_pool_release(&scheduler->pool, page, kl_prefix_cache_has(&scheduler->cache, page));
    }
    sequence->computed = sequence->published = 0;
}

/* If the cache has an equal page already, its bits are the same too, so ours is given back. */
static void publish_next_page(kl_scheduler *scheduler, kl_sequence *sequence) {
    const int32_t *tokens = page_tokens(scheduler, sequence, sequence->published);
    int32_t *page = &sequence->pages[sequence->published++];
    const int32_t twin = kl_prefix_cache_find(&scheduler->cache, &sequence->prefix, tokens);
    if (twin == KL_NO_PAGE) {
        kl_prefix_cache_add(&scheduler->cache, &sequence->prefix, tokens, *page);
    } else {
        kl_page_pool_share(&scheduler->pool, twin);
        kl_page_pool_release(&scheduler->pool, *page, false);
        *page = twin;
    }
}

/* A row whose logits are wanted must be computed, and so must the rest of its page. */
static int32_t reusable_pages(const kl_scheduler *scheduler, const kl_sequence *sequence) {
    if (!scheduler->limits.caches_prefixes) return 0;
    return sequence->next_wanted / scheduler->limits.page_size;
}

/* Lists the pages in `sequence->pages` without holding them. */
static hit look_up(const kl_scheduler *scheduler, kl_sequence *sequence) {
    hit found = {.prefix = kl_empty_prefix(sequence->salt)};
    while (found.page_count < reusable_pages(scheduler, sequence)) {
        const int32_t *tokens = page_tokens(scheduler, sequence, found.page_count);
        const int32_t page = kl_prefix_cache_find(&scheduler->cache, &found.prefix, tokens);
        if (page == KL_NO_PAGE) break;
        sequence->pages[found.page_count++] = page;
        found.idle_count += kl_page_pool_holders(&scheduler->pool, page) == 0;
    }
    return found;
}

/* ---- The two queues ---- */

void kl_scheduler_add(kl_scheduler *scheduler, kl_sequence *sequence) {
    assert(pages_for(scheduler, sequence->max_length) <= scheduler->limits.page_count);
    TAILQ_INSERT_TAIL(&scheduler->waiting, sequence, link);
    scheduler->waiting_count++;
}

void kl_scheduler_remove(kl_scheduler *scheduler, kl_sequence *sequence, bool tainted) {
    if (sequence->running) {
        release_pages(scheduler, sequence, tainted);
        if (scheduler->states.size)
            kl_page_pool_release(&scheduler->states, sequence->state, false);
        TAILQ_REMOVE(&scheduler->running, sequence, link);
        scheduler->running_count--;
        sequence->running = false;
    } else {
        TAILQ_REMOVE(&scheduler->waiting, sequence, link);
        scheduler->waiting_count--;
    }
}

static void preempt(kl_scheduler *scheduler, kl_sequence *sequence) {
    kl_scheduler_remove(scheduler, sequence, false);
    TAILQ_INSERT_HEAD(&scheduler->waiting, sequence, link);
    scheduler->waiting_count++;
    scheduler->preemptions++;
}

/* Takes pages for all the tokens so far, so that a prefill never runs short of them. */
static void start(kl_scheduler *scheduler, kl_sequence *sequence, const hit *found) {
    kl_scheduler_remove(scheduler, sequence, false);
    TAILQ_INSERT_TAIL(&scheduler->running, sequence, link);
    scheduler->running_count++;
    sequence->running = true;
    if (scheduler->states.size) sequence->state = kl_page_pool_take(&scheduler->states);
    sequence->pages_needed = sequence->awaited = 0;
    for (int32_t i = 0; i < found->page_count; i++) {
        kl_page_pool_share(&scheduler->pool, sequence->pages[i]);
    }
    sequence->page_count = sequence->published = found->page_count;
    sequence->computed = found->page_count * scheduler->limits.page_size;
    sequence->prefix = found->prefix;
    while (sequence->page_count < pages_for(scheduler, sequence->length)) {
        append_page(scheduler, sequence);
    }
}

/* ---- Planning a step ---- */

static bool is_scoring(const kl_sequence *sequence) {
    return sequence->next_wanted < sequence->length - 1;
}

static bool is_rationed(const kl_sequence *sequence) {
    return sequence->rationed && is_scoring(sequence);
}

static int32_t rows_allowed(const budget *left, const kl_sequence *sequence) {
    return is_rationed(sequence) ? KL_MIN(left->rows, left->rationed_rows) : left->rows;
}

/* Others wait for the whole step, so beside them a prompt's chunks shrink as attention grows. */
static int32_t rows_in_time(const kl_scheduler *scheduler, const kl_sequence *sequence,
                            int32_t rows) {
    const int64_t depth = scheduler->limits.costly_depth;
    if (!scheduler->chunk_count || !depth) return rows;
    return (int32_t)KL_CEIL_DIV(rows * depth, depth + sequence->computed);
}

static void add_chunk(kl_scheduler *scheduler, budget *left, kl_sequence *sequence) {
    const int32_t pending = sequence->length - sequence->computed;
    const int32_t allowed = rows_in_time(scheduler, sequence, rows_allowed(left, sequence));
    const int32_t rows = KL_MIN(pending, allowed);
    assert(rows > 0);
    scheduler->chunks[scheduler->chunk_count++] = (kl_chunk){sequence, rows};
    left->rows = rows < pending ? 0 : left->rows - rows; /* nothing starts behind a cut prefill */
    if (is_rationed(sequence)) left->rationed_rows -= rows;
    /* The last token of all is drawn but never computed. */
    left->spare_pages += sequence->page_count < pages_for(scheduler, sequence->max_length - 1);
}

/* Gives a sequence the page for its new token, at the cost of the newest sequences if need be.
 * False if that came to the sequence itself, which cannot happen to the oldest. */
static bool make_room(kl_scheduler *scheduler, kl_sequence *sequence) {
    if (sequence->page_count >= pages_for(scheduler, sequence->length)) return true;
    while (!kl_page_pool_available(&scheduler->pool)) {
        kl_sequence *newest = TAILQ_LAST(&scheduler->running, kl_sequence_list);
        preempt(scheduler, newest);
        if (newest == sequence) return false;
    }
    append_page(scheduler, sequence);
    return true;
}

/* Whether a chunk that is already planned completes page `index` of `sequence`. */
static bool step_fills_page(const kl_scheduler *scheduler, const kl_sequence *sequence,
                            int32_t index) {
    const int32_t end = (index + 1) * scheduler->limits.page_size;
    for (int32_t i = 0; i < scheduler->chunk_count; i++) {
        const kl_chunk *chunk = &scheduler->chunks[i];
        const kl_sequence *other = chunk->sequence;
        if (other->computed < end && end <= other->computed + chunk->row_count &&
            other->tokens[end - 1] == sequence->tokens[end - 1] &&
            memcmp(other->tokens, sequence->tokens, (size_t)end * sizeof *other->tokens) == 0 &&
            kl_salts_equal(other->salt, sequence->salt)) {
            return true;
        }
    }
    return false;
}

/* A sequence sits out a step that is about to compute its next page for it. It does so only once
 * for each page, so it cannot starve; and never while it scores, so that it stays ahead of the
 * other choices of its request. */
static bool should_stand_aside(const kl_scheduler *scheduler, const kl_sequence *sequence,
                               int32_t next_page) {
    return next_page < reusable_pages(scheduler, sequence) && next_page >= sequence->awaited &&
           !is_scoring(sequence) && step_fills_page(scheduler, sequence, next_page);
}

/* Starts waiting sequences in order, up to the first that does not fit. One that stands aside keeps
 * its seat, which bounds this walk however long the queue is. */
static void start_waiting(kl_scheduler *scheduler, budget *left) {
    kl_sequence *next = TAILQ_FIRST(&scheduler->waiting);
    for (int32_t seats = scheduler->limits.max_sequences - scheduler->running_count;
         seats > 0 && next && rows_allowed(left, next) > 0; seats--) {
        kl_sequence *sequence = next;
        next = TAILQ_NEXT(sequence, link);
        const int32_t room = kl_page_pool_available(&scheduler->pool) - left->spare_pages;
        if (sequence->pages_needed > room) return; /* spares a look-up in every step */
        const hit found = look_up(scheduler, sequence);
        if (should_stand_aside(scheduler, sequence, found.page_count)) {
            sequence->awaited = found.page_count + 1;
            continue;
        }
        sequence->pages_needed =
            pages_for(scheduler, sequence->length) - found.page_count + found.idle_count;
        if (sequence->pages_needed > room) return;
        start(scheduler, sequence, &found);
        add_chunk(scheduler, left, sequence);
    }
}

void kl_scheduler_plan(kl_scheduler *scheduler) {
    budget left = {scheduler->limits.max_rows, scheduler->limits.max_rationed_rows, 0};
    scheduler->chunk_count = 0;
    kl_sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        if (!make_room(scheduler, sequence)) return;
        add_chunk(scheduler, &left, sequence);
    }
    start_waiting(scheduler, &left);
}

void kl_scheduler_commit(kl_scheduler *scheduler, const kl_chunk *chunk) {
    kl_sequence *sequence = chunk->sequence;
    sequence->computed += chunk->row_count;
    if (!scheduler->limits.caches_prefixes) return;
    while ((sequence->published + 1) * scheduler->limits.page_size <= sequence->computed) {
        publish_next_page(scheduler, sequence);
    }
}
