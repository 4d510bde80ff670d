/* The reference's arithmetic on quantized weights. */
#ifndef KEEL_OPS_QUANTIZED_H
#define KEEL_OPS_QUANTIZED_H

#include "ops/plan.h"

/* The exact values of `count` weights of a row from `column` on. */
void kl_dequantize(float *out, const kl_tensor *tensor, int32_t row, int32_t column, int32_t count);

/* `portable`: rounds `count` inputs, a multiple of KL_INPUT_BLOCK, to whole levels in place, and
 * gives each block's step. */
void kl_quantize_inputs(float *values, float *steps, int32_t count);

/* `portable`: the product of a row with such inputs. */
float kl_quantized_dot(const kl_tensor *tensor, int32_t row, const float *levels,
                       const float *steps);

/* `hopper`: the BF16 operands that stand for those weights, KL_OPERAND_SHRINK times too small. */
void kl_quantized_operands(float *out, const kl_tensor *tensor, int32_t row, int32_t column,
                           int32_t count);

#endif
