/* The arithmetic of an NVIDIA Hopper tensor core on BF16 operands. */
#ifndef KEEL_OPS_TENSOR_CORE_H
#define KEEL_OPS_TENSOR_CORE_H

#include <stdint.h>

enum {
    KL_TENSOR_CORE_STEP = 16,
    KL_TENSOR_CORE_KEPT_BITS = 25 /* below the largest exponent of a step */
};

/* Adds the products a[i] * b[i] to `sum`, KL_TENSOR_CORE_STEP at a time. The operands must be
 * BF16 values. A last, short step is filled with zeros. */
float kl_tensor_core_chain(float sum, const float *a, const float *b, int32_t count);

#endif
