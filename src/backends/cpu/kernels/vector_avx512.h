/* vector.h for AVX-512 F, VL and BW, with or without VNNI. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_VECTOR_AVX512_H
#define KEEL_BACKENDS_CPU_KERNELS_VECTOR_AVX512_H

#include "backends/cpu/kernels/vector_x86.h"

typedef float vec __attribute__((vector_size(64)));
typedef uint32_t vec_bits __attribute__((vector_size(sizeof(vec))));

enum { LANES = 16, REGISTERS = 32, TILE_HEIGHT = 12, DOT_IS_SIGNED = false };
#define EACH_HEIGHT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12)

SPECIALIZED __mmask16 first_lanes(int32_t count) {
    return (__mmask16)((1U << KL_MAX(0, KL_MIN(count, LANES))) - 1);
}

SPECIALIZED __m256 upper_half(vec value) {
    return _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(value), 1));
}

SPECIALIZED vec v_splat(float value) {
    return _mm512_set1_ps(value);
}

SPECIALIZED vec v_load(const void *from) {
    return _mm512_loadu_ps(from);
}

SPECIALIZED void v_store(float *to, vec value) {
    _mm512_storeu_ps(to, value);
}

SPECIALIZED vec v_load_some(const float *from, int32_t count) {
    return _mm512_maskz_loadu_ps(first_lanes(count), from);
}

SPECIALIZED void v_store_some(float *to, vec value, int32_t count) {
    _mm512_mask_storeu_ps(to, first_lanes(count), value);
}

SPECIALIZED vec v_load_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

SPECIALIZED void v_store_f16(void *to, vec value) {
    _mm256_storeu_si256(
        to, _mm512_maskz_cvtps_ph(first_lanes(LANES), value, _MM_FROUND_TO_NEAREST_INT));
}

SPECIALIZED void v_store_bytes(int8_t *to, vec value) {
    _mm_storeu_si128((__m128i_u *)to, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(value)));
}

SPECIALIZED vec v_fma(vec a, vec b, vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

SPECIALIZED vec v_max(vec a, vec b) {
    return _mm512_max_ps(a, b);
}

SPECIALIZED vec v_min(vec a, vec b) {
    return _mm512_min_ps(a, b);
}

SPECIALIZED vec v_first(vec value, int32_t count, float rest) {
    return _mm512_mask_blend_ps(first_lanes(count), v_splat(rest), value);
}

SPECIALIZED uint32_t v_lanes_at_least(vec value, float floor) {
    return _mm512_cmp_ps_mask(value, v_splat(floor), _CMP_GE_OQ);
}

SPECIALIZED vec v_where_at_least(vec value, float floor) {
    return _mm512_maskz_mov_ps((__mmask16)v_lanes_at_least(value, floor), value);
}

SPECIALIZED float v_sum(vec value) {
    return sum_of_eight(_mm512_castps512_ps256(value) + upper_half(value));
}

SPECIALIZED float v_largest(vec value) {
    return largest_of_eight(_mm256_max_ps(_mm512_castps512_ps256(value), upper_half(value)));
}

SPECIALIZED vec_bits v_look_up(const uint8_t *table, vec_bits codes) {
    const __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i_u *)table));
    return (vec_bits)_mm512_shuffle_epi8(entries, (__m512i)codes);
}

#if defined(__AVX512VNNI__)
#define HAS_DOT 1

SPECIALIZED vec_bits v_dot(vec_bits sum, vec_bits levels, vec_bits inputs) {
    return (vec_bits)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)levels, (__m512i)inputs);
}
#else
#define HAS_DOT 0

SPECIALIZED vec_bits v_byte_products(vec_bits levels, vec_bits inputs) {
    return (vec_bits)_mm512_maddubs_epi16((__m512i)levels, (__m512i)inputs);
}

SPECIALIZED vec_bits v_half_products(vec_bits a, vec_bits b) {
    return (vec_bits)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
#endif

#endif
