/* The few steps that every normalizer and pre-tokenizer comes down to. */
#ifndef KEEL_TEXT_TOKENIZER_STEPS_H
#define KEEL_TEXT_TOKENIZER_STEPS_H

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/piece.h"

enum { KL_MAX_STEPS = 16 };

typedef struct kl_short_text {
    char data[32];
    size_t length;
} kl_short_text;

typedef enum kl_step_kind {
    KL_STEP_NFC,
    KL_STEP_REPLACE,     /* every `from` becomes `to` */
    KL_STEP_PREPEND,     /* `to` goes in front */
    KL_STEP_SPELL_BYTES, /* each byte becomes its character in a byte-level vocabulary */
    KL_STEP_SPLIT        /* the only step that gives several pieces, and none of a normalizer's */
} kl_step_kind;

/* What becomes of the matches of a split. */
typedef enum kl_split_behavior {
    KL_SPLIT_ISOLATED,
    KL_SPLIT_REMOVED,
    KL_SPLIT_MERGED_WITH_PREVIOUS,
    KL_SPLIT_MERGED_WITH_NEXT,
    KL_SPLIT_CONTIGUOUS
} kl_split_behavior;

typedef struct kl_step {
    kl_step_kind kind;
    kl_short_text from, to;
    bool unless_present, only_at_start; /* when to prepend */
    kl_pattern *pattern;
    kl_split_behavior behavior;
    bool invert; /* the gaps count as the matches */
} kl_step;

/* Zero-initialize it. */
typedef struct kl_steps {
    kl_step steps[KL_MAX_STEPS];
    size_t count;
} kl_steps;

/* Takes over the step's pattern, even on failure. */
keel_status kl_steps_add(kl_steps *steps, kl_step step, keel_error *error);
void kl_steps_free(kl_steps *steps);

/* The memory of one thread that runs steps. Zero-initialize it. */
typedef struct kl_steps_scratch {
    kl_piece_writer writers[KL_MAX_STEPS];
    kl_search searches[KL_MAX_STEPS];
} kl_steps_scratch;

void kl_steps_scratch_free(kl_steps_scratch *scratch);

/* Takes a piece that is not empty and lives until the call returns. */
typedef keel_status kl_piece_consumer(void *context, kl_piece piece, keel_error *error);

/* Runs `piece` through the steps, and hands what comes out to `consume`, in order. */
keel_status kl_steps_run(const kl_steps *steps, kl_piece piece, kl_steps_scratch *scratch,
                         kl_piece_consumer *consume, void *context, keel_error *error);

/* Appends what the steps make of `text` to `out`. */
keel_status kl_steps_apply(const kl_steps *steps, kl_span text, kl_buffer *out, keel_error *error);

#endif
