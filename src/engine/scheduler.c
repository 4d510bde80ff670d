#include "engine/scheduler.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"

enum {
    LEAST_FORK_SAVING = 64, /* tokens, for a snapshot at a fork to be worth its step */
    SLOTS_PER_SEQUENCE = 3  /* its own, its prompt's snapshot and a passing one */
};

/* What the step being planned has left to give. */
typedef struct budget {
    int32_t rows, rationed_rows;
    int32_t spare_pages; /* one for each running sequence that may yet need another */
} budget;

/* The cached pages that a waiting sequence could start from. */
typedef struct hit {
    int32_t page_count, idle_count;
    kl_prefix prefix;
    int32_t state;         /* the snapshot after them, or KL_NO_STATE */
    int32_t matched_count; /* also counts the pages that are of no use for want of a snapshot */
} hit;

keel_status kl_scheduler_init(kl_scheduler *scheduler, const kl_scheduler_limits *limits,
                              keel_error *error) {
    *scheduler = (kl_scheduler){.limits = *limits};
    TAILQ_INIT(&scheduler->running);
    TAILQ_INIT(&scheduler->waiting);
    scheduler->chunks = calloc((size_t)limits->max_sequences, sizeof *scheduler->chunks);
    scheduler->earlier_chunks = calloc((size_t)limits->max_sequences, sizeof *scheduler->chunks);
    if (!scheduler->chunks || !scheduler->earlier_chunks) return KL_FAIL_MEMORY(error);
    KL_TRY(kl_page_pool_init(&scheduler->pool, limits->page_count, error));
    KL_TRY(kl_state_pool_init(&scheduler->states, limits->state_count, limits->page_count, error));
    return kl_prefix_cache_init(&scheduler->cache, limits->page_count, limits->page_size, error);
}

void kl_scheduler_free(kl_scheduler *scheduler) {
    kl_prefix_cache_free(&scheduler->cache);
    kl_page_pool_free(&scheduler->pool);
    kl_state_pool_free(&scheduler->states);
    free(scheduler->chunks);
    free(scheduler->earlier_chunks);
}

static bool has_states(const kl_scheduler *scheduler) {
    return scheduler->limits.state_count > 0;
}

static bool is_scoring(const kl_sequence *sequence) {
    return sequence->next_wanted < sequence->length - 1;
}

/* ---- Pages ---- */

static int32_t pages_for(const kl_scheduler *scheduler, int32_t positions) {
    return KL_CEIL_DIV(positions, scheduler->limits.page_size);
}

static const int32_t *page_tokens(const kl_scheduler *scheduler, const kl_sequence *sequence,
                                  int32_t index) {
    return sequence->tokens + index * scheduler->limits.page_size;
}

static void forget_page(kl_scheduler *scheduler, int32_t page) {
    kl_state_pool_forget(&scheduler->states, page);
    kl_prefix_cache_forget(&scheduler->cache, page);
}

static void append_page(kl_scheduler *scheduler, kl_sequence *sequence) {
    const int32_t page = kl_page_pool_take(&scheduler->pool);
    forget_page(scheduler, page);
    sequence->pages[sequence->page_count++] = page;
}

/* The tail goes first, so it is evicted first: a page is of no use without those before it. */
static void release_pages(kl_scheduler *scheduler, kl_sequence *sequence, bool tainted) {
    while (sequence->page_count) {
        const int32_t page = sequence->pages[--sequence->page_count];
        if (tainted) forget_page(scheduler, page);
        kl_page_pool_release(&scheduler->pool, page, kl_prefix_cache_has(&scheduler->cache, page));
    }
    sequence->computed = sequence->planned = sequence->published = 0;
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

/* Lists the pages in `sequence->pages` without holding them. With recurrent state, a hit ends at
 * the last of them that has a snapshot. */
static hit look_up(const kl_scheduler *scheduler, kl_sequence *sequence) {
    hit walked = {.prefix = kl_empty_prefix(sequence->salt), .state = KL_NO_STATE}, found = walked;
    while (walked.page_count < reusable_pages(scheduler, sequence)) {
        const int32_t *tokens = page_tokens(scheduler, sequence, walked.page_count);
        const int32_t page = kl_prefix_cache_find(&scheduler->cache, &walked.prefix, tokens);
        if (page == KL_NO_PAGE) break;
        sequence->pages[walked.page_count++] = page;
        walked.idle_count += kl_page_pool_holders(&scheduler->pool, page) == 0;
        walked.state = kl_state_pool_find(&scheduler->states, page);
        if (!has_states(scheduler) || walked.state != KL_NO_STATE) found = walked;
    }
    found.matched_count = walked.page_count;
    return found;
}

/* ---- Recurrent states ---- */

static bool takes_snapshots(const kl_scheduler *scheduler) {
    return has_states(scheduler) && scheduler->limits.caches_prefixes;
}

static int32_t page_start(const kl_scheduler *scheduler, int32_t position) {
    return position - position % scheduler->limits.page_size;
}

static int32_t page_before(const kl_scheduler *scheduler, const kl_sequence *sequence,
                           int32_t position) {
    return sequence->pages[position / scheduler->limits.page_size - 1];
}

/* Where the sequence next stops for a snapshot, or INT32_MAX. Scoring does not stop: it can use no
 * snapshot, and the other choices of its request must not get past it. */
static int32_t next_stop(const kl_scheduler *scheduler, const kl_sequence *sequence) {
    if (!takes_snapshots(scheduler) || is_scoring(sequence)) return INT32_MAX;
    int32_t stop = sequence->fork > sequence->planned ? sequence->fork : INT32_MAX;
    for (int32_t i = 0; i < sequence->mark_count; i++) {
        const int32_t position = page_start(scheduler, sequence->marks[i]);
        if (position > sequence->planned) stop = KL_MIN(stop, position);
    }
    return stop;
}

/* A passing snapshot costs no step, but where slots are short it would push out marked ones. */
static bool snapshots_in_passing(const kl_scheduler *scheduler, int32_t position) {
    return takes_snapshots(scheduler) && position == page_start(scheduler, position) &&
           SLOTS_PER_SEQUENCE * scheduler->running_count <= scheduler->limits.state_count;
}

/* Also renews the snapshots at marks within the hit, so that a system prompt's outlasts a chat. */
static void start_state(kl_scheduler *scheduler, kl_sequence *sequence, const hit *found) {
    kl_state_pool *states = &scheduler->states;
    const int32_t matched = found->matched_count * scheduler->limits.page_size;
    sequence->fork = matched - sequence->computed >= LEAST_FORK_SAVING ? matched : 0;
    sequence->passing_end = 0;
    if (found->state == KL_NO_STATE) {
        sequence->state = kl_state_pool_take(states);
        return;
    }
    for (int32_t i = 0; i < sequence->mark_count; i++) {
        const int32_t position = page_start(scheduler, sequence->marks[i]);
        if (position > 0 && position < sequence->computed) {
            kl_state_pool_renew(states, page_before(scheduler, sequence, position));
        }
    }
    kl_state_pool_renew(states, page_before(scheduler, sequence, sequence->computed));
    sequence->state = found->state;
    kl_page_pool_share(&states->slots, found->state);
}

/* A chunk that starts from a snapshot writes another slot, and holds both until the step is
 * planned. With no slot left it has the snapshot to itself, and uses it up. */
static void assign_states(kl_scheduler *scheduler, kl_chunk *chunk) {
    kl_state_pool *states = &scheduler->states;
    kl_sequence *sequence = chunk->sequence;
    chunk->state_source = sequence->state;
    if (!kl_state_pool_is_private(states, sequence->state)) {
        if (kl_page_pool_available(&states->slots)) {
            sequence->state = kl_state_pool_take(states);
        } else {
            kl_state_pool_forget(states, states->snapshots[sequence->state].page);
        }
    }
    assert(kl_state_pool_is_private(states, sequence->state));
    chunk->state_destination = sequence->state;
    if (chunk->snapshot) kl_page_pool_share(&states->slots, sequence->state);
}

static void release_sources(kl_scheduler *scheduler) {
    for (int32_t i = 0; i < scheduler->chunk_count; i++) {
        const kl_chunk *chunk = &scheduler->chunks[i];
        if (chunk->state_source != chunk->state_destination) {
            kl_state_pool_release(&scheduler->states, chunk->state_source);
        }
    }
}

/* It replaces the sequence's last passing one. */
static void publish_snapshot(kl_scheduler *scheduler, const kl_chunk *chunk) {
    kl_state_pool *states = &scheduler->states;
    kl_sequence *sequence = chunk->sequence;
    const bool passing = chunk->snapshot == KL_SNAPSHOT_IN_PASSING;
    if (sequence->passing_end) {
        kl_state_pool_forget_passing(states,
                                     page_before(scheduler, sequence, sequence->passing_end));
    }
    sequence->passing_end = passing ? sequence->computed : 0;
    kl_state_pool_add(states, page_before(scheduler, sequence, sequence->computed),
                      chunk->state_destination, passing);
}

static void close_chunk(kl_scheduler *scheduler, kl_chunk *chunk) {
    if (chunk->snapshot) kl_state_pool_release(&scheduler->states, chunk->state_destination);
    chunk->sequence = NULL;
}

/* ---- The two queues ---- */

void kl_scheduler_add(kl_scheduler *scheduler, kl_sequence *sequence) {
    assert(pages_for(scheduler, sequence->max_length) <= scheduler->limits.page_count);
    TAILQ_INSERT_TAIL(&scheduler->waiting, sequence, link);
    scheduler->waiting_count++;
}

static void abandon_chunks(kl_scheduler *scheduler, const kl_sequence *sequence, kl_chunk *chunks,
                           int32_t count) {
    if (sequence->planned == sequence->computed) return;
    for (int32_t i = 0; i < count; i++) {
        if (chunks[i].sequence == sequence) close_chunk(scheduler, &chunks[i]);
    }
}

void kl_scheduler_remove(kl_scheduler *scheduler, kl_sequence *sequence, bool tainted) {
    if (sequence->running) {
        abandon_chunks(scheduler, sequence, scheduler->earlier_chunks,
                       scheduler->earlier_chunk_count);
        abandon_chunks(scheduler, sequence, scheduler->chunks, scheduler->chunk_count);
        release_pages(scheduler, sequence, tainted);
        if (has_states(scheduler)) kl_state_pool_release(&scheduler->states, sequence->state);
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
    sequence->pages_needed = sequence->awaited = 0;
    for (int32_t i = 0; i < found->page_count; i++) {
        kl_page_pool_share(&scheduler->pool, sequence->pages[i]);
    }
    sequence->page_count = sequence->published = found->page_count;
    sequence->computed = sequence->planned = found->page_count * scheduler->limits.page_size;
    sequence->prefix = found->prefix;
    while (sequence->page_count < pages_for(scheduler, sequence->length)) {
        append_page(scheduler, sequence);
    }
    if (has_states(scheduler)) start_state(scheduler, sequence, found);
}

/* ---- Planning a step ---- */

/* Counts the token that an open chunk draws. */
static int32_t expected_length(const kl_sequence *sequence) {
    return KL_MAX(sequence->length, sequence->planned + 1);
}

/* The last token of all is drawn but never computed. */
static bool has_rows(const kl_sequence *sequence) {
    const bool awaits_token = sequence->planned == sequence->length;
    return !sequence->paused && (!awaits_token || sequence->length + 1 < sequence->max_length);
}

static bool needs_page(const kl_scheduler *scheduler, const kl_sequence *sequence) {
    return sequence->page_count < pages_for(scheduler, expected_length(sequence));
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
    if (scheduler->running_count == 1 || !depth) return rows;
    return (int32_t)KL_CEIL_DIV(rows * depth, depth + sequence->planned);
}

static void add_chunk(kl_scheduler *scheduler, budget *left, kl_sequence *sequence) {
    const int32_t pending = expected_length(sequence) - sequence->planned;
    const int32_t allowed = rows_in_time(scheduler, sequence, rows_allowed(left, sequence));
    const int32_t stop = next_stop(scheduler, sequence);
    const int32_t end = KL_MIN(sequence->planned + KL_MIN(pending, allowed), stop);
    const int32_t rows = end - sequence->planned;
    assert(rows > 0);
    kl_chunk *chunk = &scheduler->chunks[scheduler->chunk_count++];
    *chunk =
        (kl_chunk){.sequence = sequence, .first_position = sequence->planned, .row_count = rows};
    if (snapshots_in_passing(scheduler, end)) chunk->snapshot = KL_SNAPSHOT_IN_PASSING;
    if (end == stop) chunk->snapshot = KL_SNAPSHOT_AT_MARK;
    if (has_states(scheduler)) assign_states(scheduler, chunk);
    sequence->planned = end;
    /* Nothing starts behind a prefill that wants more rows than there are. */
    left->rows = allowed < pending ? 0 : left->rows - rows;
    if (is_rationed(sequence)) left->rationed_rows -= rows;
    left->spare_pages += sequence->page_count < pages_for(scheduler, sequence->max_length - 1);
}

/* Gives a sequence the page for its new token, at the cost of the newest sequences if need be.
 * False if that came to the sequence itself, which cannot happen to the oldest. */
static bool make_room(kl_scheduler *scheduler, kl_sequence *sequence) {
    if (!needs_page(scheduler, sequence)) return true;
    while (!kl_page_pool_available(&scheduler->pool)) {
        kl_sequence *newest = TAILQ_LAST(&scheduler->running, kl_sequence_list);
        preempt(scheduler, newest);
        if (newest == sequence) return false;
    }
    append_page(scheduler, sequence);
    return true;
}

/* How many leading pages a chunk could give to a sequence whose hit ends at `next_page`; 0 if no
 * more than that. */
static int32_t pages_offered(const kl_scheduler *scheduler, const kl_chunk *chunk,
                             int32_t next_page) {
    const int32_t page_size = scheduler->limits.page_size;
    const int32_t full_pages = (chunk->first_position + chunk->row_count) / page_size;
    if (full_pages <= next_page) return 0;
    if (has_states(scheduler)) return chunk->snapshot == KL_SNAPSHOT_AT_MARK ? full_pages : 0;
    return chunk->first_position / page_size <= next_page ? next_page + 1 : 0;
}

static bool start_alike(const kl_sequence *a, const kl_sequence *b, int32_t count) {
    return count <= a->length && a->tokens[count - 1] == b->tokens[count - 1] &&
           memcmp(a->tokens, b->tokens, (size_t)count * sizeof *a->tokens) == 0 &&
           kl_salts_equal(a->salt, b->salt);
}

/* A sequence sits out a step that is about to lengthen its hit. It does so only once for each page,
 * so it cannot starve; and never while it scores, so that it stays ahead of the other choices of
 * its request. */
static bool stand_aside(const kl_scheduler *scheduler, kl_sequence *sequence, int32_t next_page) {
    if (is_scoring(sequence)) return false;
    for (int32_t i = 0; i < scheduler->chunk_count; i++) {
        const kl_chunk *chunk = &scheduler->chunks[i];
        const int32_t pages = pages_offered(scheduler, chunk, next_page);
        if (pages > sequence->awaited && pages <= reusable_pages(scheduler, sequence) &&
            start_alike(chunk->sequence, sequence, pages * scheduler->limits.page_size)) {
            sequence->awaited = pages;
            return true;
        }
    }
    return false;
}

/* Starts waiting sequences in order, up to the first that does not fit. One that stands aside keeps
 * its seat, which bounds this walk however long the queue is. */
static void start_waiting(kl_scheduler *scheduler, budget *left) {
    kl_sequence *next = TAILQ_FIRST(&scheduler->waiting);
    for (int32_t seats = scheduler->limits.max_sequences - scheduler->running_count;
         seats > 0 && next && !next->paused && rows_allowed(left, next) > 0; seats--) {
        kl_sequence *sequence = next;
        next = TAILQ_NEXT(sequence, link);
        const int32_t room = kl_page_pool_available(&scheduler->pool) - left->spare_pages;
        if (sequence->pages_needed > room) return; /* spares a look-up in every step */
        if (has_states(scheduler) && !kl_page_pool_available(&scheduler->states.slots)) return;
        const hit found = look_up(scheduler, sequence);
        if (stand_aside(scheduler, sequence, found.page_count)) continue;
        sequence->pages_needed =
            pages_for(scheduler, sequence->length) - found.page_count + found.idle_count;
        if (sequence->pages_needed > room) return;
        start(scheduler, sequence, &found);
        add_chunk(scheduler, left, sequence);
    }
}

static void fill_step(kl_scheduler *scheduler) {
    budget left = {.rows = scheduler->limits.max_rows - scheduler->running_count,
                   .rationed_rows = scheduler->limits.max_rationed_rows};
    kl_sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        if (!has_rows(sequence)) continue;
        if (!make_room(scheduler, sequence)) return;
        left.rows++; /* the one that was set aside for it */
        add_chunk(scheduler, &left, sequence);
    }
    start_waiting(scheduler, &left);
}

void kl_scheduler_plan(kl_scheduler *scheduler) {
    kl_chunk *closed = scheduler->earlier_chunks;
    scheduler->earlier_chunks = scheduler->chunks;
    scheduler->earlier_chunk_count = scheduler->chunk_count;
    scheduler->chunks = closed;
    scheduler->chunk_count = 0;
    fill_step(scheduler);
    release_sources(scheduler);
}

bool kl_scheduler_can_plan_ahead(const kl_scheduler *scheduler) {
    int32_t pages = 0, slots = 0;
    const kl_sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        const bool draws =
            sequence->planned == sequence->length && sequence->length < sequence->max_length;
        const int32_t open_rows = sequence->planned - sequence->computed;
        if (open_rows != draws) return false;
        if (!has_rows(sequence)) continue;
        pages += needs_page(scheduler, sequence);
        slots +=
            has_states(scheduler) && !kl_state_pool_is_private(&scheduler->states, sequence->state);
    }
    return pages <= kl_page_pool_available(&scheduler->pool) &&
           slots <= kl_page_pool_available(&scheduler->states.slots);
}

void kl_scheduler_commit(kl_scheduler *scheduler, kl_chunk *chunk) {
    kl_sequence *sequence = chunk->sequence;
    sequence->computed += chunk->row_count;
    while (scheduler->limits.caches_prefixes &&
           (sequence->published + 1) * scheduler->limits.page_size <= sequence->computed) {
        publish_next_page(scheduler, sequence);
    }
    if (chunk->snapshot) publish_snapshot(scheduler, chunk);
    close_chunk(scheduler, chunk);
}
