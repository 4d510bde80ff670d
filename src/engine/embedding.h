/* From a row's hidden state to the vector that stands for its text. */
#ifndef KEEL_ENGINE_EMBEDDING_H
#define KEEL_ENGINE_EMBEDDING_H

#include "ops/plan.h"

/* The first `size` values of `hidden` after the head's norm, scaled to a length of 1. Zeros stay
 * zeros. False if any of `hidden` is not finite. */
bool kl_embed(float *embedding, int32_t size, const float *hidden, const kl_op *head);

#endif
