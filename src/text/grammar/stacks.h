/* Where a text may stand in a grammar: a set of stacks, each with a leaf on top and the nodes that
 * wait for it below.
 *
 * A set is a sorted list of distinct frames, each with the set that lies below it. Stacks with the
 * same top therefore share it, and alternatives that stay open at every level of nesting cost their
 * sum and not their product. Equal sets get the same number, which makes them the states of an
 * automaton that is built as it is used. All of this lives in memory of a fixed size. */
#ifndef KEEL_TEXT_GRAMMAR_STACKS_H
#define KEEL_TEXT_GRAMMAR_STACKS_H

#include "text/grammar/node.h"

enum {
    KL_MAX_SETS = 1 << 14,
    KL_MAX_FRAMES = 1 << 16,
    KL_MAX_NEW_FRAMES = 1 << 14,
    KL_REMEMBERED_SETS = 128,
    KL_STEPS_PER_TOKEN = 1 << 20
};

typedef uint16_t kl_set;
enum { KL_NO_STACKS = 0, KL_TEXT_OVER = 1 /* the empty stack alone */ };

/* It has no padding, so its bytes may be hashed and compared. */
typedef struct kl_frame {
    const kl_node *node; /* NULL for the empty stack */
    kl_place place;
    uint32_t below; /* a kl_set */
} kl_frame;

typedef struct kl_stacks {
    /* Set when memory, `steps_left` or `depth_left` runs out. Results are then KL_NO_STACKS. */
    bool exhausted;
    int32_t steps_left, depth_left;
    uint32_t set_count, new_count;
    uint32_t kept_count;              /* the sets that were left when room was last made */
    uint32_t starts[KL_MAX_SETS + 1]; /* set s has the frames from starts[s] to starts[s + 1] */
    kl_set slots[2 * KL_MAX_SETS];    /* a hash table */
    /* For a set and a byte, the set in the upper half and the one that follows in the lower. */
    uint32_t remembered[KL_REMEMBERED_SETS][256];
    kl_frame frames[KL_MAX_FRAMES], new_frames[KL_MAX_NEW_FRAMES];
} kl_stacks;

/* NULL if there is no memory. Destroying accepts NULL. */
kl_stacks *kl_stacks_create(void);
void kl_stacks_destroy(kl_stacks *stacks);

/* Whether they are exhausted, or half of the room that was last made is gone. */
bool kl_stacks_are_crowded(const kl_stacks *stacks);

/* Forgets every set but these and what lies below them, and renumbers them. */
void kl_stacks_keep_only(kl_stacks *stacks, kl_set *kept, size_t count);

static inline const kl_frame *kl_set_begin(const kl_stacks *stacks, kl_set set) {
    return stacks->frames + stacks->starts[set];
}

static inline const kl_frame *kl_set_end(const kl_stacks *stacks, kl_set set) {
    return stacks->frames + stacks->starts[set + 1];
}

/* Whether the text may end here; the empty stack sorts first. `set` is not KL_NO_STACKS. */
static inline bool kl_set_is_complete(const kl_stacks *stacks, kl_set set) {
    return !kl_set_begin(stacks, set)->node;
}

#define KL_FOR_EACH_FRAME(frame, stacks, set)                                                      \
    for (const kl_frame *(frame) = kl_set_begin(stacks, set); (frame) < kl_set_end(stacks, set);   \
         (frame)++)

/* A set is made by adding frames in any order, and then closing it. */
void kl_stacks_add(kl_stacks *stacks, kl_frame frame);
void kl_stacks_add_set(kl_stacks *stacks, kl_set set);
kl_set kl_stacks_close(kl_stacks *stacks);

/* The set of one frame. This may come while another set is being made. */
kl_set kl_stacks_single(kl_stacks *stacks, kl_frame frame);

/* Around a recursive call. If entering gives false, the stacks are exhausted: do not leave. */
bool kl_stacks_enter(kl_stacks *stacks);
void kl_stacks_leave(kl_stacks *stacks);

#endif
