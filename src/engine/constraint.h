/* Holds one choice to its request's grammar. */
#ifndef KEEL_ENGINE_CONSTRAINT_H
#define KEEL_ENGINE_CONSTRAINT_H

#include "engine/request_options.h"

typedef struct kl_constraint {
    keel_matcher *matcher; /* NULL if the request has no grammar */
    const uint32_t *mask;  /* the tokens that may come next; NULL for all */
    bool has_end_tokens;
} kl_constraint;

/* Also makes the first mask. Call kl_constraint_free even if this fails. */
keel_status kl_constraint_init(kl_constraint *constraint, const kl_request_setting *setting,
                               const keel_request_options *options, keel_error *error);
void kl_constraint_free(kl_constraint *constraint);

/* Whether there is a grammar, and it allows no more text. */
static inline bool kl_constraint_is_finished(const kl_constraint *constraint) {
    return constraint->matcher && keel_matcher_is_finished(constraint->matcher);
}

/* Whether not even a token that ends the choice can follow. */
static inline bool kl_constraint_is_exhausted(const kl_constraint *constraint) {
    return !constraint->has_end_tokens && kl_constraint_is_finished(constraint);
}

#endif
