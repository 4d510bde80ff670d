/* How bytes and tokens lead from one set of stacks to the next. Each function gives KL_NO_STACKS if
 * the grammar does not allow what it reads. */
#ifndef KEEL_TEXT_GRAMMAR_READING_H
#define KEEL_TEXT_GRAMMAR_READING_H

#include "text/grammar/stacks.h"

kl_set kl_start_reading(kl_stacks *stacks, const kl_node *root);

kl_set kl_read_new_byte(kl_stacks *stacks, kl_set set, uint8_t byte);

/* `set` is not KL_NO_STACKS. */
static inline kl_set kl_read_byte(kl_stacks *stacks, kl_set set, uint8_t byte) {
    const uint32_t known = stacks->remembered[set % KL_REMEMBERED_SETS][byte];
    return known >> 16 == set ? (kl_set)known : kl_read_new_byte(stacks, set, byte);
}

typedef struct kl_read_token {
    int32_t id;
    kl_span text; /* empty for a control token, which only free text and its own node can read */
    bool ends;    /* it would end the reply, so free text cannot read it either */
} kl_read_token;

kl_set kl_read_whole_token(kl_stacks *stacks, kl_set set, kl_read_token token);

/* A set that allows the same next tokens, of up to `reach` bytes, and is met more often. */
kl_set kl_usual_set(kl_stacks *stacks, kl_set set, size_t reach);

/* As kl_text_rule_plain_room, for any frame on top of a stack. */
uint32_t kl_plain_room(const kl_frame *frame);

#endif
