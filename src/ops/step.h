/* One step: the rows that a backend runs a plan on. */
#ifndef KEEL_OPS_STEP_H
#define KEEL_OPS_STEP_H

#include "ops/sampling.h"

/* Consecutive rows that continue one sequence. A step has at most one segment for a sequence.
 * Keys before `first_position` were cached by earlier steps, and no other segment of the step
 * reads or writes a page that this one writes. */
typedef struct kl_segment {
    int32_t first_row, row_count, first_position;
    const int32_t *pages; /* position p is slot p % page_size of pages[p / page_size] */
    /* With recurrent layers: the slot that holds the state before first_position, which is not read
     * at position 0, and the slot that gets the state after the last row. They may be the same.
     * Segments may share a source, but none reads or writes another's destination. */
    int32_t state_source, state_destination;
} kl_segment;

/* What to take from one row's logits. The destinations are written by the time the backend's
 * wait returns, and must stay valid until then. Any may be NULL. */
typedef struct kl_readout {
    int32_t row;
    kl_sampling sampling;
    const kl_logit_edit *edits; /* [sampling.edit_count] */
    kl_sample *sample;
    float *logits; /* [vocabulary], raw */
    float *hidden; /* the head's input, before its norm */
    /* The tokens that may be drawn, of which there is at least one; NULL for all. See kl_mask_has.
     * Like `edits`, it is read until the backend's submit returns. */
    const uint32_t *mask;
} kl_readout;

/* In a step's `tokens`, the token that readout `index` of the step before it draws. If that row is
 * not finite, any token of the vocabulary will do. Only for a backend with carried_readouts. */
static inline int32_t kl_carried_token(int32_t index) {
    return -1 - index;
}

typedef struct kl_step {
    int32_t row_count, segment_count, readout_count;
    const int32_t *tokens;      /* [row_count], each below the vocabulary or carried */
    const kl_segment *segments; /* in row order, covering every row */
    /* By ascending row, one a row at most. Only a segment's last row may draw a token. */
    const kl_readout *readouts;
} kl_step;

#endif
