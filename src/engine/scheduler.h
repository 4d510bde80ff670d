/* Decides which rows of which sequences make up each step, and which pages and state slots they
 * use. It handles integers only and allocates nothing after kl_scheduler_init. docs/scheduling.md
 * has the policy.
 *
 * Running sequences are kept in the order in which they started, and each has a row set aside in
 * every step. One starts only in a step that has rows for all the others' tokens.
 *
 * Steps run in the order in which they are planned, so a page or slot that is given up may go to
 * the next step even while an earlier one still uses it. */
#ifndef KEEL_ENGINE_SCHEDULER_H
#define KEEL_ENGINE_SCHEDULER_H

#include "engine/prefix_cache.h"
#include "engine/state_pool.h"

typedef struct kl_sequence {
    /* Set by the owner, who also appends each new token and advances `next_wanted`. */
    int32_t *tokens; /* [max_length] */
    int32_t *pages;  /* room for max_length positions */
    int32_t length, max_length;
    int32_t next_wanted; /* the first position whose logits are still wanted; below `length` */
    bool rationed;       /* its rows count against max_rationed_rows while it scores its prompt */
    bool paused;         /* it keeps what it holds but gets no rows */
    kl_salt *salt;
    const int32_t *marks; /* [mark_count], in any order: positions to take a snapshot before */
    int32_t mark_count;

    /* The scheduler's own; they start at zero. */
    bool running;
    int32_t computed; /* positions whose keys and values are in `pages` */
    int32_t planned;  /* and those that will be once its chunks are committed */
    int32_t page_count;
    int32_t published;    /* leading pages that have been through the prefix cache */
    kl_prefix prefix;     /* what those pages hold */
    int32_t pages_needed; /* while waiting: the free pages that its last try to start called for */
    int32_t awaited;      /* while waiting: the leading pages that it has stood aside for */
    int32_t state;        /* while running: the slot with its state at `planned` */
    int32_t fork;        /* a mark where it left the cached pages, long after their last snapshot */
    int32_t passing_end; /* where it took its last passing snapshot, or 0 */
    TAILQ_ENTRY(kl_sequence) link;
} kl_sequence;

TAILQ_HEAD(kl_sequence_list, kl_sequence);

typedef enum kl_snapshot_reason {
    KL_NO_SNAPSHOT,
    KL_SNAPSHOT_AT_MARK,
    KL_SNAPSHOT_IN_PASSING /* the chunk happens to end with a page */
} kl_snapshot_reason;

/* The rows that one sequence has in a step. */
typedef struct kl_chunk {
    kl_sequence *sequence; /* NULL once the chunk is committed or its sequence removed */
    int32_t first_position, row_count;
    int32_t state_source, state_destination;
    kl_snapshot_reason snapshot; /* with one, the chunk holds its destination */
} kl_chunk;

typedef struct kl_scheduler_limits {
    int32_t max_sequences, max_rows, max_rationed_rows; /* in one step */
    int32_t page_size, page_count;                      /* the pool must hold any one sequence */
    bool caches_prefixes;
    /* How far into a sequence a row takes twice as long as a first one; 0 if that never matters. */
    int32_t costly_depth;
    int32_t state_count; /* at least max_sequences, or 0 if sequences have no recurrent state */
} kl_scheduler_limits;

typedef struct kl_scheduler {
    kl_scheduler_limits limits;
    kl_page_pool pool;
    kl_state_pool states;
    kl_prefix_cache cache;
    struct kl_sequence_list running, waiting;
    int32_t running_count, waiting_count;
    uint64_t preemptions;
    /* [max_sequences] each: the step that was planned last, and the one before it */
    kl_chunk *chunks, *earlier_chunks;
    int32_t chunk_count, earlier_chunk_count;
} kl_scheduler;

/* Call kl_scheduler_free even if this fails. */
keel_status kl_scheduler_init(kl_scheduler *scheduler, const kl_scheduler_limits *limits,
                              keel_error *error);
void kl_scheduler_free(kl_scheduler *scheduler);

void kl_scheduler_add(kl_scheduler *scheduler, kl_sequence *sequence);

/* Takes out a running or waiting sequence. Nothing is kept of its chunks that are not committed. If
 * `tainted`, its pages and their snapshots also leave the prefix cache. */
void kl_scheduler_remove(kl_scheduler *scheduler, kl_sequence *sequence, bool tainted);

/* Fills in `chunks`, and moves the last ones to `earlier_chunks`. Before this, commit each chunk or
 * remove its sequence, and extend or remove each sequence that has been computed to its end. The
 * last step may be left open only if kl_scheduler_can_plan_ahead. */
void kl_scheduler_plan(kl_scheduler *scheduler);

/* Whether the next step can be planned while the last is open: its chunks are lone rows that each
 * draw a token, and nothing has to be taken from a sequence to go on from them. Those sequences
 * then get a row at position `length`, for the token that is yet to be appended. */
bool kl_scheduler_can_plan_ahead(const kl_scheduler *scheduler);

/* Records that a chunk has run. Only from now on may others share its pages and its snapshot. */
void kl_scheduler_commit(kl_scheduler *scheduler, kl_chunk *chunk);

/* Checks every invariant between steps, in time linear in the pool. Gives NULL, or a description of
 * one that does not hold. */
const char *kl_scheduler_audit(const kl_scheduler *scheduler);

#endif
