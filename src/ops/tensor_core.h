/* The arithmetic of NVIDIA's tensor cores on BF16 operands, which is all that `ampere` and `hopper`
 * differ in. Whatever else the code says of `hopper` holds for both. */
#ifndef KEEL_OPS_TENSOR_CORE_H
#define KEEL_OPS_TENSOR_CORE_H

#include "ops/plan.h"

enum { KL_LONGEST_STEP = 16 };

typedef struct kl_tensor_core {
    int32_t step;           /* products that are added at once: the longest step, or half of it */
    int32_t kept_bits;      /* below the largest exponent of a step */
    int32_t least_exponent; /* a step never aligns its terms to less */
} kl_tensor_core;

/* For any profile but `portable`. */
const kl_tensor_core *kl_tensor_core_of(kl_numerics numerics);

/* Adds the products a[i] * b[i] to `sum`, a step at a time. The operands must be BF16 values. */
float kl_tensor_core_chain(const kl_tensor_core *core, float sum, const float *a, const float *b,
                           int32_t count);

#endif
