#include "ops/reference.h"

#include "base/sizes.h"
#include "ops/quantized.h"
#include "ops/tensor_core.h"

/* What a profile does to the operands of a product. */
static float operand(float value, kl_numerics numerics) {
    return numerics != KL_PORTABLE ? kl_from_bf16(kl_to_bf16(value)) : value;
}

static float fma_chain(const float *a, const float *b, int32_t count) {
    float sum = 0;
    for (int32_t i = 0; i < count; i++) sum = fmaf(a[i], b[i], sum);
    return sum;
}

static float chain(const float *a, const float *b, int32_t count, kl_numerics numerics) {
    if (numerics == KL_PORTABLE) return fma_chain(a, b, count);
    return kl_tensor_core_chain(kl_tensor_core_of(numerics), 0, a, b, count);
}

float kl_reference_fold(float *lanes, int32_t count) {
    for (int32_t half = count / 2; half; half /= 2) {
        for (int32_t i = 0; i < half; i++) lanes[i] += lanes[i + half];
    }
    return lanes[0];
}

void kl_reference_widen(float *out, const kl_tensor *tensor, int32_t row, int32_t column,
                        int32_t count) {
    if (kl_dtype_is_quantized(tensor->dtype)) {
        kl_dequantize(out, tensor, row, column, count);
        return;
    }
    const unsigned char *bytes = kl_tensor_row(tensor, row);
    bytes += (size_t)column * kl_dtype_size(tensor->dtype);
    if (tensor->dtype == KL_F32) {
        memcpy(out, bytes, (size_t)count * sizeof *out);
        return;
    }
    const bool is_bf16 = tensor->dtype == KL_BF16;
    for (int32_t i = 0; i < count; i++) {
        uint16_t half;
        memcpy(&half, bytes + (size_t)i * sizeof half, sizeof half);
        out[i] = is_bf16 ? kl_from_bf16(half) : kl_from_f16(half);
    }
}

float kl_reference_sum_of_squares(const float *values, int32_t count) {
    float lanes[KL_SQUARES_LANES] = {0};
    for (int32_t start = 0; start < count; start += KL_SQUARES_GROUP) {
        const int32_t lane = start / KL_SQUARES_GROUP % KL_SQUARES_LANES;
        lanes[lane] += kl_group_squares(values + start, count - start);
    }
    return kl_reference_fold(lanes, KL_SQUARES_LANES);
}

float kl_reference_matmul_input(float *staged, const kl_op *op, const float *in,
                                kl_numerics numerics) {
    const int32_t count = op->weight->columns;
    if (op->in_f32) numerics = KL_PORTABLE;
    for (int32_t i = 0; i < count; i++) {
        staged[i] = operand(op->gain ? in[i] * op->gain[i] : in[i], numerics);
    }
    if (numerics == KL_PORTABLE && kl_dtype_is_quantized(op->weight->dtype)) {
        kl_quantize_inputs(staged, staged + count, count);
    }
    if (!op->gain) return 1;
    return kl_inverse_rms(kl_reference_sum_of_squares(in, count), count, op->epsilon);
}

static float portable_dot(const kl_tensor *weight, int32_t row, const float *staged) {
    if (kl_dtype_is_quantized(weight->dtype)) {
        return kl_quantized_dot(weight, row, staged, staged + weight->columns);
    }
    float sum = 0, run[KL_MATMUL_RUN];
    for (int32_t start = 0; start < weight->columns; start += KL_MATMUL_RUN) {
        const int32_t count = KL_MIN(KL_MATMUL_RUN, weight->columns - start);
        kl_reference_widen(run, weight, row, start, count);
        sum += fma_chain(run, staged + start, count);
    }
    return sum;
}

static float tensor_core_dot(const kl_tensor *weight, int32_t row, const float *staged,
                             kl_numerics numerics) {
    const bool quantized = kl_dtype_is_quantized(weight->dtype);
    float sum = 0, operands[KL_MAX_BLOCK];
    for (int32_t start = 0; start < weight->columns; start += KL_MAX_BLOCK) {
        const int32_t count = KL_MIN(KL_MAX_BLOCK, weight->columns - start);
        if (quantized) {
            kl_quantized_operands(operands, weight, row, start, count);
        } else {
            kl_reference_widen(operands, weight, row, start, count);
            for (int32_t i = 0; i < count; i++) operands[i] = operand(operands[i], numerics);
        }
        sum =
            kl_tensor_core_chain(kl_tensor_core_of(numerics), sum, operands, staged + start, count);
    }
    return quantized ? sum * KL_OPERAND_SHRINK : sum;
}

void kl_reference_matmul(float *out, const kl_op *op, const float *staged, float inverse_rms,
                         int32_t first, int32_t count, kl_numerics numerics) {
    for (int32_t i = first; i < first + count; i++) {
        float value = numerics == KL_PORTABLE || op->in_f32
                          ? portable_dot(op->weight, i, staged)
                          : tensor_core_dot(op->weight, i, staged, numerics);
        if (op->gain) value *= inverse_rms;
        if (op->bias) value += op->bias[i];
        out[i] = op->adds_to_output ? out[i] + value : value;
    }
}

void kl_reference_head_norm(float *head, const kl_op *op, int32_t head_size) {
    const float squares = kl_reference_sum_of_squares(head, head_size);
    const float inverse_rms = kl_inverse_rms(squares, head_size, op->epsilon);
    for (int32_t i = 0; i < head_size; i++) head[i] = head[i] * inverse_rms * op->gain[i];
}

void kl_reference_rotate(float *head, const kl_rotary *rotary, int32_t position) {
    const int32_t pairs = rotary->width / 2;
    for (int32_t i = 0; i < pairs; i++) {
        const kl_turn turn = kl_rotary_turn(position, rotary->frequencies[i], rotary->amplitude);
        const float a = head[i], b = head[i + pairs];
        head[i] = kl_turned_first(a, b, turn);
        head[i + pairs] = kl_turned_second(a, b, turn);
    }
}

void kl_reference_swiglu(float *out, const float *gate, const float *up, int32_t count) {
    for (int32_t i = 0; i < count; i++) out[i] = kl_swiglu(gate[i], up[i]);
}

void kl_reference_split_gate(float *queries, float *gates, const float *in,
                             const kl_attention_shape *shape) {
    const size_t size = (size_t)shape->head_size;
    for (size_t head = 0; head < (size_t)shape->heads; head++) {
        memcpy(queries + head * size, in + 2 * head * size, size * sizeof *in);
        memcpy(gates + head * size, in + (2 * head + 1) * size, size * sizeof *in);
    }
}

void kl_reference_gate(float *out, const float *in, const float *gate, int32_t count) {
    for (int32_t i = 0; i < count; i++) out[i] = in[i] * kl_sigmoid(gate[i]);
}

uint16_t kl_reference_to_cache(float value, kl_numerics numerics) {
    return numerics != KL_PORTABLE ? kl_to_bf16(value) : kl_to_f16_saturating(value);
}

static float from_cache(uint16_t half, kl_numerics numerics) {
    return numerics != KL_PORTABLE ? kl_from_bf16(half) : kl_from_f16(half);
}

/* The keys of one split that a query sees. */
typedef struct split {
    int32_t count;
    size_t offsets[KL_SPLIT_KEYS]; /* into the cache's keys and values */
    float weights[KL_SPLIT_KEYS];
    float exponent; /* the weights are relative to 2^exponent */
} split;

static void weigh_keys(split *keys, const float *query, const kl_head_cache *cache,
                       const kl_attention_shape *shape, kl_numerics numerics) {
    float scores[KL_SPLIT_KEYS], key[KL_MAX_HEAD_SIZE], top = KL_NO_SCORE;
    for (int32_t j = 0; j < keys->count; j++) {
        for (int32_t d = 0; d < shape->head_size; d++) {
            key[d] = from_cache(cache->keys[keys->offsets[j] + (size_t)d], numerics);
        }
        scores[j] = chain(query, key, shape->head_size, numerics);
        top = scores[j] > top ? scores[j] : top;
    }
    keys->exponent = kl_split_exponent(top, shape->score_scale);
    for (int32_t j = 0; j < keys->count; j++) {
        const float x = kl_key_exponent(scores[j], shape->score_scale, keys->exponent);
        keys->weights[j] =
            numerics != KL_PORTABLE ? operand(kl_exp2_coarse(x), numerics) : kl_exp2(x);
    }
}

static float sum_of_weights(const split *keys, kl_numerics numerics) {
    if (numerics != KL_PORTABLE) {
        float ones[KL_SPLIT_KEYS];
        for (int32_t j = 0; j < KL_SPLIT_KEYS; j++) ones[j] = 1;
        return chain(keys->weights, ones, keys->count, numerics);
    }
    float lanes[KL_WEIGHT_LANES] = {0};
    for (int32_t j = 0; j < keys->count; j++) lanes[j % KL_WEIGHT_LANES] += keys->weights[j];
    return kl_reference_fold(lanes, KL_WEIGHT_LANES);
}

void kl_reference_attend(float *out, const float *query, const kl_head_cache *cache, int32_t length,
                         const kl_attention_shape *shape, kl_numerics numerics) {
    float staged[KL_MAX_HEAD_SIZE], total[KL_MAX_HEAD_SIZE] = {0}, column[KL_SPLIT_KEYS];
    float total_weight = 0, exponent = KL_NO_SCORE;
    for (int32_t d = 0; d < shape->head_size; d++) staged[d] = operand(query[d], numerics);
    for (int32_t start = 0; start < length; start += KL_SPLIT_KEYS) {
        split keys = {.count = KL_MIN(KL_SPLIT_KEYS, length - start)};
        for (int32_t j = 0; j < keys.count; j++) {
            const int32_t page = cache->pages[(start + j) / cache->page_size];
            const int32_t slot = (start + j) % cache->page_size;
            keys.offsets[j] =
                (size_t)page * cache->page_stride + (size_t)slot * (size_t)shape->head_size;
        }
        weigh_keys(&keys, staged, cache, shape, numerics);
        const kl_fold fold = kl_fold_scales(exponent, keys.exponent);
        exponent = fold.exponent;
        total_weight = kl_fold_in(total_weight, sum_of_weights(&keys, numerics), fold);
        for (int32_t d = 0; d < shape->head_size; d++) {
            for (int32_t j = 0; j < keys.count; j++) {
                column[j] = from_cache(cache->values[keys.offsets[j] + (size_t)d], numerics);
            }
            total[d] =
                kl_fold_in(total[d], chain(keys.weights, column, keys.count, numerics), fold);
        }
    }
    for (int32_t d = 0; d < shape->head_size; d++) out[d] = total[d] * (1.0F / total_weight);
}
