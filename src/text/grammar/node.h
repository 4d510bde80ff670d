/* A compiled grammar is a graph of nodes. Leaves read bytes or tokens, and the others put leaves
 * together. Every cycle reads something. */
#ifndef KEEL_TEXT_GRAMMAR_NODE_H
#define KEEL_TEXT_GRAMMAR_NODE_H

#include "text/grammar/free_text.h"
#include "text/grammar/text_rule.h"

enum { KL_MAX_SHUFFLED = 32 };

typedef enum kl_node_kind {
    KL_NODE_LITERAL,
    KL_NODE_TOKEN,
    KL_NODE_TEXT,
    KL_NODE_FREE_TEXT,
    KL_NODE_SEQUENCE,
    KL_NODE_CHOICE,
    KL_NODE_REPEAT, /* its first child once and then its second, from `least` to `most` in all */
    /* Its children but the last two, at most once each and in any order. Among them comes the next
     * child any number of times, and between any two the last child. */
    KL_NODE_SHUFFLE
} kl_node_kind;

typedef struct kl_node {
    kl_node_kind kind;
    bool possible; /* some text matches it; see kl_settle_nodes */
    bool may_be_empty;
    bool is_bare_string; /* a schema's string that is written without quotes */
    uint32_t child_count;
    const struct kl_node *const *children;
    union {
        kl_span literal;
        int32_t token;
        kl_text_rule text;
        kl_free_text free_text;
        struct {
            uint32_t least, most;
        };
        uint32_t required; /* a bit for each child that a shuffle must have */
    };
    struct kl_node *previous; /* in the order of their making */
} kl_node;

/* An array of nodes and its length, as two arguments. */
#define KL_NODES(...)                                                                              \
    (const kl_node *[]){__VA_ARGS__}, sizeof((const kl_node *[]){__VA_ARGS__}) / sizeof(kl_node *)

/* These copy their arguments. */
kl_node *kl_literal_node(kl_compiler *compiler, kl_span text);
kl_node *kl_sequence_node(kl_compiler *compiler, const kl_node *const *children, size_t count);
kl_node *kl_choice_node(kl_compiler *compiler, const kl_node *const *children, size_t count);
kl_node *kl_shuffle_node(kl_compiler *compiler, const kl_node *const *children, size_t count,
                         uint32_t required);
kl_node *kl_optional_node(kl_compiler *compiler, const kl_node *child);

/* The added token with this spelling, or else the literal text. */
kl_node *kl_token_node(kl_compiler *compiler, kl_span spelling);

/* From `least` to `most` characters that `dfa` matches. */
kl_node *kl_text_node(kl_compiler *compiler, const kl_dfa *dfa, kl_spelling spelling,
                      uint32_t least, uint32_t most);

/* A text that the pattern matches as a whole. */
kl_node *kl_regex_node(kl_compiler *compiler, kl_span pattern);

/* Free text without markers yet; see kl_free_text_prepare. */
kl_node *kl_free_text_node(kl_compiler *compiler);

/* `item` may not be empty. */
kl_node *kl_repeat_node(kl_compiler *compiler, const kl_node *item, const kl_node *separator,
                        uint32_t least, uint32_t most);

/* Makes a choice without children stand for `body`, which may lead back to it. */
void kl_define_node(kl_compiler *compiler, kl_node *node, const kl_node *body);

/* A node knows when it is made whether it is possible, unless it waits for a definition. This works
 * it out for the nodes after `since`. A matcher enters only possible nodes, so it meets no dead
 * end. */
void kl_settle_nodes(kl_compiler *compiler, const kl_node *since);

/* Appends to a buffer of node pointers, and gives its nodes and their number as two arguments. */
void kl_append_node(kl_compiler *compiler, kl_buffer *list, const kl_node *node);
#define KL_LISTED_NODES(list) (const kl_node *const *)(list).data, (list).length / sizeof(kl_node *)

#endif
