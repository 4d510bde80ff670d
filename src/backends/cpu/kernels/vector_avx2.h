/* vector.h for AVX2 with FMA and F16C. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_VECTOR_AVX2_H
#define KEEL_BACKENDS_CPU_KERNELS_VECTOR_AVX2_H

#include "backends/cpu/kernels/vector_x86.h"

typedef float vec __attribute__((vector_size(32)));
typedef uint32_t vec_bits __attribute__((vector_size(sizeof(vec))));

enum { LANES = 8, REGISTERS = 16, TILE_HEIGHT = 6, DOT_IS_SIGNED = false };
#define EACH_HEIGHT(X) X(1) X(2) X(3) X(4) X(5) X(6)

SPECIALIZED __m256i first_lanes(int32_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

SPECIALIZED vec v_splat(float value) {
    return _mm256_set1_ps(value);
}

SPECIALIZED vec v_load(const void *from) {
    return _mm256_loadu_ps(from);
}

SPECIALIZED void v_store(float *to, vec value) {
    _mm256_storeu_ps(to, value);
}

SPECIALIZED vec v_load_some(const float *from, int32_t count) {
    return _mm256_maskload_ps(from, first_lanes(count));
}

SPECIALIZED void v_store_some(float *to, vec value, int32_t count) {
    _mm256_maskstore_ps(to, first_lanes(count), value);
}

SPECIALIZED vec v_load_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

SPECIALIZED void v_store_f16(void *to, vec value) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

SPECIALIZED void v_store_bytes(int8_t *to, vec value) {
    const __m256i whole = _mm256_cvtps_epi32(value);
    const __m128i halves =
        _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    _mm_storel_epi64((__m128i_u *)to, _mm_packs_epi16(halves, halves));
}

SPECIALIZED vec v_fma(vec a, vec b, vec c) {
    return _mm256_fmadd_ps(a, b, c);
}

SPECIALIZED vec v_max(vec a, vec b) {
    return _mm256_max_ps(a, b);
}

SPECIALIZED vec v_min(vec a, vec b) {
    return _mm256_min_ps(a, b);
}

SPECIALIZED vec v_first(vec value, int32_t count, float rest) {
    return _mm256_blendv_ps(v_splat(rest), value, _mm256_castsi256_ps(first_lanes(count)));
}

SPECIALIZED vec v_where_at_least(vec value, float floor) {
    return _mm256_and_ps(value, _mm256_cmp_ps(value, v_splat(floor), _CMP_GE_OQ));
}

SPECIALIZED uint32_t v_lanes_at_least(vec value, float floor) {
    return (uint32_t)_mm256_movemask_ps(_mm256_cmp_ps(value, v_splat(floor), _CMP_GE_OQ));
}

SPECIALIZED float v_sum(vec value) {
    return sum_of_eight(value);
}

SPECIALIZED float v_largest(vec value) {
    return largest_of_eight(value);
}

SPECIALIZED vec_bits v_look_up(const uint8_t *table, vec_bits codes) {
    const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i_u *)table));
    return (vec_bits)_mm256_shuffle_epi8(entries, (__m256i)codes);
}

#define HAS_DOT 0

SPECIALIZED vec_bits v_byte_products(vec_bits levels, vec_bits inputs) {
    return (vec_bits)_mm256_maddubs_epi16((__m256i)levels, (__m256i)inputs);
}

SPECIALIZED vec_bits v_half_products(vec_bits a, vec_bits b) {
    return (vec_bits)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

#endif
