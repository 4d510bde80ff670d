/* Deterministic automata over characters. No edge holds a surrogate. */
#ifndef KEEL_TEXT_GRAMMAR_DFA_H
#define KEEL_TEXT_GRAMMAR_DFA_H

#include "text/grammar/compiler.h"

enum { KL_FIRST_SURROGATE = 0xD800, KL_LAST_SURROGATE = 0xDFFF, KL_LAST_CHARACTER = 0x10FFFF };

typedef struct kl_edge {
    int32_t first, last; /* characters */
    int32_t target;
} kl_edge;

typedef struct kl_dfa_state {
    const kl_edge *edges; /* ascending and disjoint */
    int32_t edge_count;
    bool accepts;
} kl_dfa_state;

/* State 0 is the start. A state need not lead to one that accepts. */
typedef struct kl_dfa {
    int32_t count;
    kl_dfa_state states[];
} kl_dfa;

/* The first edge that ends at or after `character`, or the end of the edges. */
const kl_edge *kl_edge_from(const kl_dfa_state *state, int32_t character);

/* The state after `character`, or -1. Lowers `*last` to a character that still goes there. */
int32_t kl_dfa_follow(const kl_dfa_state *state, int32_t character, int32_t *last);

/* The state that `text` leads to from `state`, or -1. */
int32_t kl_dfa_run(const kl_dfa *dfa, int32_t state, kl_span text);
bool kl_dfa_matches(const kl_dfa *dfa, kl_span text);

/* An automaton given by its rules. A state is any bytes, aligned for int32_t. */
typedef struct kl_machine {
    bool (*accepts)(void *context, kl_span state);
    /* Appends the state after `character` to `next`, or nothing if there is none. Gives the last
     * character up to which the same holds. */
    int32_t (*step)(void *context, kl_span state, int32_t character, kl_buffer *next);
    void *context;
    int32_t most_states; /* 0 leaves the limit to the compiler's allowance */
} kl_machine;

/* Tabulates the states that `start` leads to. */
const kl_dfa *kl_dfa_explore(kl_compiler *compiler, const kl_machine *machine, kl_span start);

/* The texts of `kept` that `other` matches, and those that it does not. */
const kl_dfa *kl_dfa_intersect(kl_compiler *compiler, const kl_dfa *kept, const kl_dfa *other);
const kl_dfa *kl_dfa_subtract(kl_compiler *compiler, const kl_dfa *kept, const kl_dfa *other);

/* Matches just these texts, which it sorts. */
const kl_dfa *kl_dfa_of_texts(kl_compiler *compiler, kl_span *texts, size_t count);

/* Orders two kl_span for qsort, by their bytes. */
int kl_compare_spans(const void *first, const void *second);

#endif
