/* The scalar arithmetic that every op is made of. The reference and the GPU kernels compile this
 * same text; docs/numerics.md says it in words. Changing a bit here raises a profile's version. */
#ifndef KEEL_OPS_SCALAR_H
#define KEEL_OPS_SCALAR_H

#if defined(__CUDACC__) || defined(__HIP__)
#include "backends/gpu/kernels/dialect.h"
#else
#include <math.h>
#include <stdint.h>
#include <string.h>
#define KL_INLINE static inline
#endif

enum {
    KL_MATMUL_RUN = 128,       /* `portable`: products in one chain of a matmul */
    KL_SQUARES_GROUP = 16,     /* values in one group of a sum of squares */
    KL_SQUARES_LANES = 32,     /* running sums that the groups are dealt to */
    KL_SPLIT_KEYS = 128,       /* keys in one split of attention */
    KL_WEIGHT_LANES = 16,      /* `portable`: running sums that a split's weights are dealt to */
    KL_INPUT_BLOCK = 32,       /* `portable`: inputs of quantized weights that share a step */
    KL_STATE_LANES = 8,        /* running sums of a product with a recurrent state */
    KL_ROUTER_LANES = 32,      /* running sums that the experts' shares are dealt to */
    KL_MAX_POSITIONS = 1 << 22 /* how far kl_sincos stays accurate */
};

#define KL_LOG2_E 1.44269502F
#define KL_ROUNDER 12582912.0F /* adding 1.5 * 2^23 leaves the nearest integer in the low bits */
#define KL_NO_SCORE (-1e30F)   /* the largest score of no keys */
#define KL_MASS_ONE 0x1p40F    /* the sampler's fixed-point 1 */

/* `hopper` multiplies by quantized weights that are this many times too small, and scales the sum
 * back. A bare code is a subnormal BF16 number, so a GPU makes two weights with a mask and one
 * multiply-add, and this keeps every scale that it needs finite. */
#define KL_OPERAND_SHRINK 0x1p32F

KL_INLINE uint32_t kl_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

KL_INLINE float kl_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Both keep a NaN `value`, which fmaxf and fminf would hide. */
KL_INLINE float kl_at_least(float value, float floor) {
    return value < floor ? floor : value;
}

KL_INLINE float kl_at_most(float value, float ceiling) {
    return value > ceiling ? ceiling : value;
}

/* ---- 16-bit floats ---- */

KL_INLINE float kl_from_bf16(uint16_t half) {
    return kl_from_bits((uint32_t)half << 16);
}

/* To nearest, ties to even. */
KL_INLINE uint16_t kl_to_bf16(float value) {
    const uint32_t bits = kl_bits(value);
    if ((bits & 0x7fffffffU) > 0x7f800000U) return 0x7fff;
    return (uint16_t)((bits + 0x7fffU + (bits >> 16 & 1U)) >> 16);
}

KL_INLINE float kl_from_f16(uint16_t half) {
    const uint32_t sign = (uint32_t)(half & 0x8000U) << 16, rest = half & 0x7fffU;
    if (rest >= 0x7c00U) return kl_from_bits(sign | 0x7f800000U | rest << 13);
    if (rest >= 0x0400U) return kl_from_bits(sign | (rest + (112U << 10)) << 13);
    return kl_from_bits(sign | kl_bits((float)rest * 0x1p-24F));
}

/* To nearest, ties to even; anything beyond the largest finite value, infinity too, becomes it. */
KL_INLINE uint16_t kl_to_f16_saturating(float value) {
    const uint32_t sign = kl_bits(value) >> 16 & 0x8000U, rest = kl_bits(value) & 0x7fffffffU;
    if (rest > 0x7f800000U) return 0x7fff;
    if (rest >= 0x477fe000U) return (uint16_t)(sign | 0x7bffU);
    /* Adding a half rounds a subnormal result to a multiple of 2^-24. */
    if (rest < 0x38800000U) return (uint16_t)(sign | (kl_bits(kl_from_bits(rest) + 0.5F) & 0x7ffU));
    return (uint16_t)(sign | (rest - (112U << 23) + 0xfffU + (rest >> 13 & 1U)) >> 13);
}

/* ---- Powers of two ---- */

/* 2^whole for a whole number up to 127; 0 below -126 and for NaN. */
KL_INLINE float kl_pow2_whole(float whole) {
    return whole >= -126.0F ? kl_from_bits((uint32_t)((int32_t)whole + 127) << 23) : 0.0F;
}

#define KL_EXP2_ROUNDER (KL_ROUNDER + 127.0F) /* the low bits come out as a biased exponent */

/* Coefficients of 2^f on [-1/2, 1/2], highest power first; the constant term is 1. */
#define KL_EXP2_C6 1.5353362e-4F
#define KL_EXP2_C5 1.3398874e-3F
#define KL_EXP2_C4 9.6184374e-3F
#define KL_EXP2_C3 5.5503324e-2F
#define KL_EXP2_C2 0.24022648F
#define KL_EXP2_C1 0.69314718F

/* 2^x for x in [-126, 127], within 2 units in the last place. NaN stays NaN. */
KL_INLINE float kl_exp2(float x) {
    const float rounded = x + KL_EXP2_ROUNDER, f = x - (rounded - KL_EXP2_ROUNDER);
    float p = fmaf(fmaf(fmaf(KL_EXP2_C6, f, KL_EXP2_C5), f, KL_EXP2_C4), f, KL_EXP2_C3);
    p = fmaf(fmaf(fmaf(p, f, KL_EXP2_C2), f, KL_EXP2_C1), f, 1.0F);
    return p * kl_from_bits(kl_bits(rounded) << 23);
}

/* As kl_exp2 but within 1.1e-4, for results that are rounded to BF16 anyway. */
KL_INLINE float kl_exp2_coarse(float x) {
    const float rounded = x + KL_EXP2_ROUNDER, f = x - (rounded - KL_EXP2_ROUNDER);
    const float p = fmaf(fmaf(fmaf(0.05500893F, f, 0.24221097F), f, 0.69328293F), f, 1.0F);
    return p * kl_from_bits(kl_bits(rounded) << 23);
}

/* ---- Parts of ops ---- */

/* 1 + e^-gate, between 1 and about 2^125. */
KL_INLINE float kl_sigmoid_denominator(float gate) {
    return 1.0F + kl_exp2(kl_at_most(kl_at_least(gate * -KL_LOG2_E, -125.0F), 125.0F));
}

/* In that range, one Newton step on an NVIDIA GPU's estimate is the correctly rounded reciprocal,
 * without the branch that a division brings. */
KL_INLINE float kl_sigmoid(float gate) {
    const float denominator = kl_sigmoid_denominator(gate);
#ifdef __CUDA_ARCH__
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(denominator));
    return fmaf(estimate, fmaf(-denominator, estimate, 1.0F), estimate);
#else
    return 1.0F / denominator;
#endif
}

KL_INLINE float kl_silu(float gate) {
    return gate * kl_sigmoid(gate);
}

KL_INLINE float kl_swiglu(float gate, float up) {
    return kl_silu(gate) * up;
}

KL_INLINE float kl_inverse_rms(float sum_of_squares, int32_t count, float epsilon) {
    return 1.0F / sqrtf(sum_of_squares / (float)count + epsilon);
}

/* The sum of one group's squares; values from `count` on are zero. */
KL_INLINE float kl_group_squares(const float *values, int32_t count) {
    float pair[8];
    for (int i = 0; i < 8; i++) {
        const float low = i < count ? values[i] : 0.0F, high = i + 8 < count ? values[i + 8] : 0.0F;
        pair[i] = low * low + high * high;
    }
    return ((pair[0] + pair[1]) + (pair[2] + pair[3])) +
           ((pair[4] + pair[5]) + (pair[6] + pair[7]));
}

typedef struct kl_turn {
    float cosine, sine;
} kl_turn;

/* Within 2e-7 of the true values for angles from 0 to KL_MAX_POSITIONS. */
KL_INLINE kl_turn kl_sincos(float angle) {
    const float rounded = fmaf(angle, 0.63661975F, KL_ROUNDER), quarters = rounded - KL_ROUNDER;
    const float r = fmaf(quarters, 1.7151245e-15F,
                         fmaf(quarters, 4.3711388e-8F, fmaf(quarters, -1.57079637F, angle)));
    const float r2 = r * r;
    float s = fmaf(fmaf(2.7557319e-6F, r2, -1.9841270e-4F), r2, 8.3333338e-3F);
    s = fmaf(fmaf(s, r2, -0.16666667F) * r2, r, r);
    float c = fmaf(fmaf(-2.7557319e-7F, r2, 2.4801588e-5F), r2, -1.3888889e-3F);
    c = fmaf(fmaf(fmaf(c, r2, 4.1666668e-2F), r2, -0.5F), r2, 1.0F);
    const uint32_t quadrant = kl_bits(rounded);
    const float sine = quadrant & 1U ? c : s, cosine = quadrant & 1U ? -s : c;
    const kl_turn turn = {quadrant & 2U ? -cosine : cosine, quadrant & 2U ? -sine : sine};
    return turn;
}

KL_INLINE kl_turn kl_rotary_turn(int32_t position, float frequency, float amplitude) {
    const kl_turn unit = kl_sincos((float)position * frequency);
    const kl_turn turn = {unit.cosine * amplitude, unit.sine * amplitude};
    return turn;
}

/* The two results of turning the pair (a, b). */
KL_INLINE float kl_turned_first(float a, float b, kl_turn turn) {
    return fmaf(a, turn.cosine, -(b * turn.sine));
}

KL_INLINE float kl_turned_second(float a, float b, kl_turn turn) {
    return fmaf(b, turn.cosine, a * turn.sine);
}

/* A whole number, so that bringing two splits to one scale is exact. */
KL_INLINE float kl_split_exponent(float top_score, float scale) {
    return ceilf(top_score * scale);
}

/* The base-2 logarithm of a key's weight. */
KL_INLINE float kl_key_exponent(float score, float scale, float split_exponent) {
    return kl_at_least(fmaf(score, scale, -split_exponent), -64.0F);
}

/* Folding a split into a total: total = fmaf(part, part_scale, total * total_scale). */
typedef struct kl_fold {
    float exponent, total_scale, part_scale;
} kl_fold;

KL_INLINE kl_fold kl_fold_scales(float total_exponent, float part_exponent) {
    const float top = fmaxf(total_exponent, part_exponent);
    const kl_fold fold = {top, kl_pow2_whole(total_exponent - top),
                          kl_pow2_whole(part_exponent - top)};
    return fold;
}

KL_INLINE float kl_fold_in(float total, float part, kl_fold fold) {
    return fmaf(part, fold.part_scale, total * fold.total_scale);
}

/* ---- Inputs of quantized weights in `portable` ---- */

/* Orders magnitudes as unsigned integers, with NaN above them all. */
KL_INLINE uint32_t kl_magnitude_bits(float value) {
    return kl_bits(value) & 0x7fffffffU;
}

/* An input is about level * step. A block whose `inverse` is 0 has only levels of 0. */
typedef struct kl_input_scale {
    float step, inverse;
} kl_input_scale;

/* From a block's largest kl_magnitude_bits. One that is not finite makes the step NaN. */
KL_INLINE kl_input_scale kl_input_scale_for(uint32_t largest_bits) {
    const float largest = kl_from_bits(largest_bits);
    const int finite = largest_bits < 0x7f800000U;
    const kl_input_scale scale = {finite ? largest / 127.0F : kl_from_bits(0x7fc00000U),
                                  finite && largest >= 0x1p-120F ? 127.0F / largest : 0.0F};
    return scale;
}

/* To nearest, ties to even: from -127 to 127. */
KL_INLINE int32_t kl_input_level(float value, kl_input_scale scale) {
    return scale.inverse == 0.0F ? 0 : (int32_t)((value * scale.inverse + KL_ROUNDER) - KL_ROUNDER);
}

/* ---- Gated DeltaNet and experts ---- */

/* e^x for x up to 0, and about 2^-125 from there down. */
KL_INLINE float kl_exp_negative(float x) {
    return kl_exp2(kl_at_least(x * KL_LOG2_E, -125.0F));
}

/* log(1 + e^x), from the series of log(1 + e) = 2 atanh(e / (2 + e)). */
KL_INLINE float kl_softplus(float x) {
    const float e = kl_exp_negative(-kl_from_bits(kl_magnitude_bits(x)));
    const float s = e / (2.0F + e), w = s * s;
    float p = fmaf(fmaf(fmaf(0.15384616F, w, 0.18181819F), w, 0.22222222F), w, 0.28571430F);
    p = fmaf(fmaf(fmaf(p, w, 0.4F), w, 0.66666669F), w, 2.0F);
    return fmaf(p, s, kl_at_least(x, 0.0F));
}

/* What is left of a state after one token. A `rate` above 0 counts as 0. The floor, about 2^-63,
 * keeps a decayed state out of the subnormal numbers, which are slow on CPUs. */
KL_INLINE float kl_decay(float step, float rate) {
    return kl_exp_negative(kl_at_least(kl_at_most(rate * kl_softplus(step), 0.0F), -44.0F));
}

KL_INLINE float kl_inverse_length(float sum_of_squares) {
    return 1.0F / sqrtf(sum_of_squares + 1e-6F);
}

/* What the key adds to a column of the state, which gave `recalled` for it before decaying. */
KL_INLINE float kl_delta(float value, float recalled, float decay, float beta) {
    return fmaf(-decay, recalled, value) * beta;
}

KL_INLINE float kl_router_share(float logit, float top) {
    return kl_exp_negative(logit - top);
}

/* ---- Sampling ---- */

/* 2^((logit - top) * scale) in units of 2^-40, rounded down. Sums of these have no order. */
KL_INLINE uint64_t kl_token_mass(float logit, float top, float scale) {
    return (uint64_t)(kl_exp2(fmaxf((logit - top) * scale, -64.0F)) * KL_MASS_ONE);
}

/* Sorts tokens by descending logit and then by ascending id, as unsigned integers descend. */
KL_INLINE uint64_t kl_token_rank(float logit, int32_t token) {
    const uint32_t bits = kl_bits(logit + 0.0F); /* -0 ranks as +0 */
    return (uint64_t)(bits >> 31 ? ~bits : bits | 0x80000000U) << 32 | (uint32_t) ~(uint32_t)token;
}

KL_INLINE int32_t kl_rank_token(uint64_t rank) {
    return (int32_t) ~(uint32_t)rank;
}

KL_INLINE float kl_rank_logit(uint64_t rank) {
    const uint32_t ordered = (uint32_t)(rank >> 32);
    return kl_from_bits(ordered >> 31 ? ordered & 0x7fffffffU : ~ordered);
}

/* floor(total * fraction / 2^64) */
KL_INLINE uint64_t kl_share_of(uint64_t total, uint64_t fraction) {
    __extension__ typedef unsigned __int128 wide;
    return (uint64_t)((wide)total * fraction >> 64);
}

#endif
