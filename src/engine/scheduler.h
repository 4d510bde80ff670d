/* Decides which rows of which sequences make up each step, and which pages they use. It handles
 * integers only and allocates nothing after kl_scheduler_init. docs/scheduling.md has the policy.
 *
 * Running sequences are kept in the order in which they started. One starts only in a step that
 * takes all the others to their last token, so only the newest can be in the middle of a prefill.
 * Walking them in order therefore serves decodes first and gives each a row in every step. */
#ifndef KEEL_ENGINE_SCHEDULER_H
#define KEEL_ENGINE_SCHEDULER_H

#include "engine/page_pool.h"
#include "engine/prefix_cache.h"

typedef struct kl_sequence {
    /* Set by the owner, who also appends each new token and advances `next_wanted`. */
    int32_t *tokens; /* [max_length] */
    int32_t *pages;  /* room for max_length positions */
    int32_t length, max_length;
    int32_t next_wanted; /* the first position whose logits are still wanted; below `length` */
    bool rationed;       /* its rows count against max_rationed_rows while it scores its prompt */
    kl_salt *salt;

    /* The scheduler's own; they start at zero. */
    bool running;
    int32_t computed; /* positions whose keys and values are in `pages` */
    int32_t page_count;
    int32_t state;        /* while running: the slot with its recurrent state */
    int32_t published;    /* leading pages that have been through the prefix cache */
    kl_prefix prefix;     /* what those pages hold */
    int32_t pages_needed; /* while waiting: the free pages that its last try to start called for */
    int32_t awaited;      /* while waiting: the leading pages that it has stood aside for */
    TAILQ_ENTRY(kl_sequence) link;
} kl_sequence;

TAILQ_HEAD(kl_sequence_list, kl_sequence);

/* The rows that one sequence has in a step. They start at its `computed`. */
typedef struct kl_chunk {
    kl_sequence *sequence;
    int32_t row_count;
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
    kl_page_pool pool, states;
    kl_prefix_cache cache;
    struct kl_sequence_list running, waiting;
    int32_t running_count, waiting_count;
    uint64_t preemptions;
    kl_chunk *chunks; /* [max_sequences]: the step that was planned last */
    int32_t chunk_count;
} kl_scheduler;

/* Call kl_scheduler_free even if this fails. */
keel_status kl_scheduler_init(kl_scheduler *scheduler, const kl_scheduler_limits *limits,
                              keel_error *error);
void kl_scheduler_free(kl_scheduler *scheduler);

void kl_scheduler_add(kl_scheduler *scheduler, kl_sequence *sequence);

/* Takes out a running or waiting sequence. If `tainted`, its pages also leave the prefix cache. */
void kl_scheduler_remove(kl_scheduler *scheduler, kl_sequence *sequence, bool tainted);

/* Fills in `chunks`, which come out empty only if there is no sequence at all. Before the next
 * call, commit each chunk or remove its sequence, and extend or remove each sequence that has been
 * computed to its end. */
void kl_scheduler_plan(kl_scheduler *scheduler);

/* Records that a chunk has run. Only from now on may others share the pages that it filled. */
void kl_scheduler_commit(kl_scheduler *scheduler, const kl_chunk *chunk);

/* Checks every invariant between steps, in time linear in the pool. Gives NULL, or a description of
 * one that does not hold. */
const char *kl_scheduler_audit(const kl_scheduler *scheduler);

#endif
