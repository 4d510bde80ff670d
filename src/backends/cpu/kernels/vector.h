/* Vectors of floats for the instruction set that the file is compiled for. The kernels use C's
 * operators on them, and for the rest these, which each set's header defines:
 *
 *   LANES, REGISTERS            floats in a vector, and vector registers
 *   TILE_HEIGHT, EACH_HEIGHT    the rows of a tile two vectors wide, and a list from 1 to that
 *   VECTOR_REGISTER             how an asm statement asks for one
 *   v_splat, v_load, v_store    pointers need no alignment
 *   v_load_some, v_store_some   touch only the first `count` floats; the other lanes load as zero
 *   v_load_f16, v_store_f16     IEEE conversions, to nearest
 *   v_store_bytes               whole numbers from -128 to 127, as LANES bytes
 *   v_fma                       a * b + c, rounded once
 *   v_max, v_min                a > b ? a : b and a < b ? a : b, so a NaN on either side gives b
 *   v_first                     `value` in the first `count` lanes, and `rest` in the others
 *   v_where_at_least            `value` where it reaches `floor`, else zero
 *   v_lanes_at_least            a bit for each lane that reaches `floor`
 *   v_sum, v_largest            over the lanes, the upper half onto the lower until one is left
 *   sum_eight_groups            kl_group_squares of eight whole groups
 *   transpose_halves            an 8 by 8 matrix of 16-bit values
 *   v_look_up                   each byte's entry in a table of 16
 *   v_dot                       with HAS_DOT: adds to each lane the four products of its bytes. The
 *                               inputs are signed, and the levels too with DOT_IS_SIGNED
 *   v_byte_products             without: sums of two products, of unsigned and signed bytes
 *   v_half_products             without: sums of two products of signed 16-bit values */
#ifndef KEEL_BACKENDS_CPU_KERNELS_VECTOR_H
#define KEEL_BACKENDS_CPU_KERNELS_VECTOR_H

#include "backends/cpu/kernels.h"
#include "base/sizes.h"

/* Functions with these marks become one copy for each set of constant arguments, whose loops unroll
 * and whose arrays live in registers. A build that is not for speed keeps one copy. */
#if defined(__OPTIMIZE__) && !defined(__OPTIMIZE_SIZE__)
#define SPECIALIZED static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#else
#define SPECIALIZED static inline
#define UNROLL
#endif

#if defined(__aarch64__)
#include "backends/cpu/kernels/vector_neon.h"
#elif defined(__AVX512F__)
#include "backends/cpu/kernels/vector_avx512.h"
#else
#include "backends/cpu/kernels/vector_avx2.h"
#endif

typedef uint16_t vec_halves __attribute__((vector_size(sizeof(vec))));
typedef int32_t vec_whole __attribute__((vector_size(sizeof(vec))));

/* A prefetch never faults, so `base + offset` may lie outside any object. */
#define PREFETCH_NEAR(base, offset) __builtin_prefetch((const char *)(base) + (offset), 0, 3)
#define PREFETCH_FAR(base, offset) __builtin_prefetch((const char *)(base) + (offset), 0, 2)

/* For the ends of arrays: `count` is positive, and may be more than LANES. */
SPECIALIZED vec v_load_up_to(const float *from, int32_t count) {
    return count >= LANES ? v_load(from) : v_load_some(from, count);
}

SPECIALIZED void v_store_up_to(float *to, vec value, int32_t count) {
    if (count >= LANES) {
        v_store(to, value);
    } else {
        v_store_some(to, value, count);
    }
}

/* The next three are their namesakes in ops/scalar.h. */
SPECIALIZED vec v_at_least(vec value, float floor) {
    return v_max(v_splat(floor), value);
}

SPECIALIZED vec v_at_most(vec value, float ceiling) {
    return v_min(v_splat(ceiling), value);
}

SPECIALIZED vec v_exp2(vec x) {
    const vec rounded = x + KL_EXP2_ROUNDER, f = x - (rounded - KL_EXP2_ROUNDER);
    vec p = v_fma(v_splat(KL_EXP2_C6), f, v_splat(KL_EXP2_C5));
    p = v_fma(v_fma(p, f, v_splat(KL_EXP2_C4)), f, v_splat(KL_EXP2_C3));
    p = v_fma(v_fma(p, f, v_splat(KL_EXP2_C2)), f, v_splat(KL_EXP2_C1));
    return v_fma(p, f, v_splat(1.0F)) * (vec)((vec_bits)rounded << 23);
}

/* The height of the next tile when `left` rows are to be cut into equal tiles. */
static inline int32_t next_tile_height(int32_t left) {
    return KL_CEIL_DIV(left, KL_CEIL_DIV(left, TILE_HEIGHT));
}

#endif
