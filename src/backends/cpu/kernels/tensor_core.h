/* kl_tensor_core_chain for a vector of chains that share one operand. A step in the middle of the
 * range of floats is exact in 32-bit arithmetic. Any other goes to the reference, lane by lane. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_TENSOR_CORE_H
#define KEEL_BACKENDS_CPU_KERNELS_TENSOR_CORE_H

#include "backends/cpu/kernels/vector.h"
#include "ops/tensor_core.h"

enum { STEP = KL_LONGEST_STEP, CHAIN_PIECE = 128 };

/* Exponents are kept as floats. A product with a zero never has the largest, and one with an
 * infinity or NaN is out of range whatever the other factor is. */
enum { EXPONENT_OF_ZERO = -1000, EXPONENT_OF_NAN = 2000, WIDEST_EXPONENT = 100 };

/* The operands that differ from lane to lane, for a piece of a chain. */
typedef struct lane_operands {
    vec values[CHAIN_PIECE], exponents[CHAIN_PIECE];
} lane_operands;

static inline vec choose(vec_whole condition, vec if_true, vec if_false) {
    return (vec)((condition & (vec_whole)if_true) | (~condition & (vec_whole)if_false));
}

static inline vec magnitude_of(vec value) {
    return (vec)((vec_bits)value & 0x7fffffffU);
}

/* kl_to_bf16 and back. */
static inline vec round_to_bf16(vec value) {
    const vec_bits bits = (vec_bits)value;
    const vec_bits rounded = (bits + 0x7fffU + (bits >> 16 & 1U)) & 0xffff0000U;
    return choose(magnitude_of(value) <= INFINITY, (vec)rounded, v_splat(kl_from_bf16(0x7fff)));
}

static inline vec exponent_of(vec value) {
    const vec magnitude = magnitude_of(value);
    const vec field = __builtin_convertvector((vec_whole)magnitude >> 23, vec);
    const vec finite =
        choose(magnitude == 0.0F, v_splat(EXPONENT_OF_ZERO), v_at_least(field, 1) - 127.0F);
    return choose(magnitude < INFINITY, finite, v_splat(EXPONENT_OF_NAN));
}

/* Call this once the first `count` values are in place. It fills up the last step with zeros. */
static void find_exponents(lane_operands *operands, int32_t count) {
    for (int32_t i = count; i % STEP; i++) operands->values[i] = v_splat(0);
    for (int32_t i = 0; i < KL_ROUND_UP(count, STEP); i++) {
        operands->exponents[i] = exponent_of(operands->values[i]);
    }
}

static vec step_by_reference(const kl_tensor_core *core, vec sums, const vec *values,
                             const float *shared, int32_t count) {
    for (int32_t lane = 0; lane < LANES; lane++) {
        float own[STEP];
        for (int32_t i = 0; i < count; i++) own[i] = values[i][lane];
        sums[lane] = kl_tensor_core_chain(core, sums[lane], own, shared, count);
    }
    return sums;
}

/* 2^exponent for a whole number from -126 to 127. */
static inline vec power_of_two(vec exponent) {
    return (vec)((vec_bits)(exponent + KL_EXP2_ROUNDER) << 23);
}

/* Toward zero, for magnitudes below 2^31 - 2^7. */
static inline vec truncate_to_float(vec_whole whole) {
    const vec nearest = __builtin_convertvector(whole, vec);
    const vec_whole excess = __builtin_convertvector(nearest, vec_whole) - whole;
    return (vec)((vec_whole)nearest + ((excess != 0) & ((excess ^ whole) >= 0)));
}

/* One step over `count` operands from `first` on, and as many of `shared`. `step` is the
 * core's, as a constant. */
SPECIALIZED vec replay_step(const kl_tensor_core *core, int32_t step, vec sums,
                            const lane_operands *operands, int32_t first, const float *shared,
                            int32_t count) {
    float factors[STEP], exponents[STEP];
    for (int32_t i = 0; i < step; i += LANES) {
        const vec factor = i < count ? v_load_up_to(shared + i, count - i) : v_splat(0);
        v_store(factors + i, factor);
        v_store(exponents + i, exponent_of(factor));
    }
    const vec *values = operands->values + first;
    vec top = v_splat(EXPONENT_OF_ZERO);
    UNROLL
    for (int32_t i = 0; i < step; i++)
        top = v_max(operands->exponents[first + i] + exponents[i], top);
    top = v_max(exponent_of(sums), top);
    top = choose(top < EXPONENT_OF_ZERO / 2.0F, v_splat(0), top); /* every term is zero */
    if (v_lanes_at_least(magnitude_of(top), WIDEST_EXPONENT)) {
        return step_by_reference(core, sums, values, shared, count);
    }
    /* A product that underflows is less than a unit anyway. */
    const vec to_units = power_of_two((float)core->kept_bits - top);
    vec_whole units = {0};
    UNROLL
    for (int32_t i = 0; i < step; i++) {
        units += __builtin_convertvector(values[i] * factors[i] * to_units, vec_whole);
    }
    /* Adding the sum might overflow. */
    if (v_lanes_at_least(magnitude_of(__builtin_convertvector(units, vec)), 0x1.8p30F)) {
        return step_by_reference(core, sums, values, shared, count);
    }
    units += __builtin_convertvector(sums * to_units, vec_whole);
    return truncate_to_float(units) * power_of_two(top - (float)core->kept_bits);
}

/* Carries the chains on through the first `count` operands. Those after them may hold anything. */
static vec replay_chain(const kl_tensor_core *core, vec sums, const lane_operands *operands,
                        const float *shared, int32_t count) {
    for (int32_t i = 0; i < count; i += core->step) {
        const int32_t length = KL_MIN(core->step, count - i);
        sums = core->step == STEP
                   ? replay_step(core, STEP, sums, operands, i, shared + i, length)
                   : replay_step(core, STEP / 2, sums, operands, i, shared + i, length);
    }
    return sums;
}

#endif
