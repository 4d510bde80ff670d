/* A copy of a plan with every weight widened to F32, which any backend can run. */
#ifndef KEEL_BACKENDS_EXPANSION_H
#define KEEL_BACKENDS_EXPANSION_H

#include "base/memory.h"
#include "ops/plan.h"

typedef struct kl_expansion {
    kl_plan plan;     /* each weight's `source` is the original; the rest is the original's too */
    kl_arena arena;   /* holds the ops and the weights */
    bool dequantizes; /* some weight was quantized */
} kl_expansion;

/* `plan` must outlive the expansion. Free `*expanded` even if this fails. */
keel_status kl_expand(kl_expansion **expanded, const kl_plan *plan, keel_error *error);

/* Takes NULL too. */
void kl_expansion_free(kl_expansion *expansion);

#endif
