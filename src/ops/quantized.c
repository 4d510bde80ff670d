#include "ops/quantized.h"

#include "base/sizes.h"
#include "ops/scalar.h"

enum { MAX_GROUP = 32 };

typedef struct group {
    float scale, min;
    int32_t levels[MAX_GROUP];
} group;

/* Walks the groups of a row. */
typedef struct reader {
    kl_dtype dtype;
    const kl_quantization *form;
    const uint8_t *row;
    int32_t unpacked; /* the index of `block`, or -1 */
    kl_block block;
} reader;

static void open_row(reader *self, const kl_tensor *tensor, int32_t row) {
    self->dtype = tensor->dtype;
    self->form = kl_dtype_quantization(tensor->dtype);
    self->row = kl_tensor_row(tensor, row);
    self->unpacked = -1;
}

/* The group that holds `column`. */
static group read_group(reader *self, int32_t column) {
    static const uint8_t TABLE[] = KL_LEVEL_TABLE;
    const kl_quantization *form = self->form;
    const kl_block *block = &self->block;
    if (self->unpacked != column / form->block) {
        self->unpacked = column / form->block;
        kl_unpack_block(&self->block, self->dtype,
                        self->row + (size_t)self->unpacked * kl_dtype_size(self->dtype));
    }
    const int32_t index = column % form->block / form->group;
    group result = {.scale = kl_from_f16(block->scale_unit) *
                             (float)(block->scales[index] - form->scale_zero),
                    .min = kl_from_f16(block->min_unit) * (float)block->mins[index]};
    for (int32_t i = 0; i < form->group; i++) {
        const uint8_t code = block->codes[index * form->group + i];
        result.levels[i] = form->has_table ? TABLE[code] : code;
    }
    return result;
}

typedef float weight_rule(const group *weights, int32_t level, const kl_quantization *form);

static inline void expand(float *out, const kl_tensor *tensor, int32_t row, int32_t column,
                          int32_t count, weight_rule *rule) {
    reader source;
    open_row(&source, tensor, row);
    const int32_t size = source.form->group;
    for (int32_t done = 0; done < count;) {
        const group weights = read_group(&source, column + done);
        for (int32_t i = (column + done) % size; i < size && done < count; i++) {
            out[done++] = rule(&weights, weights.levels[i], source.form);
        }
    }
}

static float exact_weight(const group *weights, int32_t level, const kl_quantization *form) {
    return weights->scale * (float)(level - form->level_zero) - weights->min;
}

void kl_dequantize(float *out, const kl_tensor *tensor, int32_t row, int32_t column,
                   int32_t count) {
    expand(out, tensor, row, column, count, exact_weight);
}

/* To nearest, ties to even. A finite `value` must be 0 or lie in the normal range of BF16. */
static float double_to_bf16(double value) {
    if (!isfinite(value)) return (float)value;
    const uint64_t dropped = (UINT64_C(1) << 45) - 1;
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits = (bits + dropped / 2 + (bits >> 45 & 1U)) & ~dropped;
    memcpy(&value, &bits, sizeof value);
    return (float)value;
}

/* One BF16 fused multiply-add. Its terms are multiples of 2^-24 and, where there is a min, below
 * 2^27, so binary64 holds the sum exactly. */
static float operand_weight(const group *weights, int32_t level, const kl_quantization *form) {
    const double scale = kl_from_bf16(kl_to_bf16(weights->scale));
    const double min =
        form->has_min ? kl_from_bf16(kl_to_bf16(weights->min)) : scale * form->level_zero;
    return double_to_bf16(scale * level - min) * (1.0F / KL_OPERAND_SHRINK);
}

void kl_quantized_operands(float *out, const kl_tensor *tensor, int32_t row, int32_t column,
                           int32_t count) {
    expand(out, tensor, row, column, count, operand_weight);
}

void kl_quantize_inputs(float *values, float *steps, int32_t count) {
    for (int32_t start = 0; start < count; start += KL_INPUT_BLOCK) {
        float *block = values + start;
        uint32_t largest = 0;
        for (int32_t i = 0; i < KL_INPUT_BLOCK; i++) {
            largest = KL_MAX(largest, kl_magnitude_bits(block[i]));
        }
        const kl_input_scale scale = kl_input_scale_for(largest);
        steps[start / KL_INPUT_BLOCK] = scale.step;
        for (int32_t i = 0; i < KL_INPUT_BLOCK; i++) {
            block[i] = (float)kl_input_level(block[i], scale);
        }
    }
}

float kl_quantized_dot(const kl_tensor *tensor, int32_t row, const float *levels,
                       const float *steps) {
    reader source;
    open_row(&source, tensor, row);
    const kl_quantization *form = source.form;
    float sum = 0;
    for (int32_t start = 0; start < tensor->columns; start += KL_MATMUL_RUN) {
        const int32_t end = KL_MIN(start + KL_MATMUL_RUN, tensor->columns);
        float chain = 0;
        for (int32_t column = start; column < end; column += form->group) {
            const group weights = read_group(&source, column);
            const float step = steps[column / KL_INPUT_BLOCK];
            int32_t products = 0, inputs = 0;
            for (int32_t i = 0; i < form->group; i++) {
                products += (weights.levels[i] - form->level_zero) * (int32_t)levels[column + i];
                inputs += (int32_t)levels[column + i];
            }
            chain = fmaf((float)products, weights.scale * step, chain);
            if (form->has_min) chain = fmaf(-weights.min, step * (float)inputs, chain);
        }
        sum += chain;
    }
    return sum;
}
