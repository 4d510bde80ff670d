/* What sampling takes and gives. These structs hold no pointers and go to a GPU as they are. */
#ifndef KEEL_OPS_SAMPLING_H
#define KEEL_OPS_SAMPLING_H

#include "ops/scalar.h"

enum {
    KL_MAX_TOP_TOKENS = 20,
    KL_MAX_VOCABULARY = 1 << 22, /* keeps a row's total mass within 63 bits */
    KL_DRAW_TOKEN = -1
};

/* One token's bias and history. No token appears twice in a row's list. */
typedef struct kl_logit_edit {
    int32_t token;
    float bias;
    int32_t seen;      /* nonzero if the prompt or the output so far holds the token */
    int32_t generated; /* how often the output so far holds it */
} kl_logit_edit;

typedef struct kl_sampling {
    int32_t token;          /* the token to score, or KL_DRAW_TOKEN to pick one */
    int32_t wants_logprobs; /* nonzero: fill in the sample's total_mass and top */
    int32_t top_count;      /* at most KL_MAX_TOP_TOKENS and the vocabulary; 0 without logprobs */

    /* The rest matters only with KL_DRAW_TOKEN. */
    int32_t edit_count;
    float repetition_penalty, frequency_penalty, presence_penalty;
    float scale;       /* log2(e) / temperature, finite; 0 is greedy */
    int32_t top_k;     /* from 1 to below the vocabulary; 0 is off */
    uint64_t top_p;    /* a fraction of 2^64; UINT64_MAX is off */
    uint64_t min_mass; /* min_p * KL_MASS_ONE, rounded down */
    uint64_t random;   /* uniform over 64 bits */
} kl_sampling;

/* Everything but `token` describes the raw logits. */
typedef struct kl_sample {
    int32_t finite; /* zero if any logit is NaN or infinite; then the rest is unspecified */
    int32_t token;
    float logit, top_logit;          /* of `token`, and the largest; -0 is given as +0 */
    uint64_t total_mass;             /* the sum of kl_token_mass(logit, top_logit, KL_LOG2_E) */
    uint64_t top[KL_MAX_TOP_TOKENS]; /* the highest kl_token_rank values, descending */
} kl_sample;

/* A mask has a bit for each token of the vocabulary, in whole words. */
KL_INLINE int kl_mask_has(const uint32_t *mask, int32_t token) {
    return (int)(mask[token / 32] >> token % 32 & 1);
}

/* Bias first, then the penalties, as vLLM orders them. The result stays finite. */
KL_INLINE float kl_edited_logit(float logit, const kl_logit_edit *edit, const kl_sampling *how) {
    const float largest = 0x1.fffffep127F;
    float value = logit + edit->bias;
    if (edit->seen) {
        value = value > 0.0F ? value / how->repetition_penalty : value * how->repetition_penalty;
    }
    if (edit->generated) {
        value = value - how->frequency_penalty * (float)edit->generated - how->presence_penalty;
    }
    return fminf(fmaxf(value, -largest), largest);
}

#endif
