/* The parts of vector.h that AVX2 and AVX-512 share. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_VECTOR_X86_H
#define KEEL_BACKENDS_CPU_KERNELS_VECTOR_X86_H

#include <immintrin.h>

#define VECTOR_REGISTER "v"

SPECIALIZED float sum_of_eight(__m256 lanes) {
    const __m128 four = _mm256_castps256_ps128(lanes) + _mm256_extractf128_ps(lanes, 1);
    const __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

SPECIALIZED float largest_of_eight(__m256 lanes) {
    const __m128 four = _mm_max_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps(lanes, 1));
    const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return two[0] > two[1] ? two[0] : two[1];
}

SPECIALIZED void sum_eight_groups(float *sums, const float *values) {
    __m256 pairs[8];
    UNROLL
    for (int i = 0; i < 8; i++) {
        const __m256 low = _mm256_loadu_ps(values + i * KL_SQUARES_GROUP);
        const __m256 high = _mm256_loadu_ps(values + i * KL_SQUARES_GROUP + 8);
        pairs[i] = low * low + high * high;
    }
    /* Each has the sums of four groups' first four pairs, and then of their last four. */
    const __m256 first =
        _mm256_hadd_ps(_mm256_hadd_ps(pairs[0], pairs[1]), _mm256_hadd_ps(pairs[2], pairs[3]));
    const __m256 second =
        _mm256_hadd_ps(_mm256_hadd_ps(pairs[4], pairs[5]), _mm256_hadd_ps(pairs[6], pairs[7]));
    _mm256_storeu_ps(sums, _mm256_permute2f128_ps(first, second, 0x20) +
                               _mm256_permute2f128_ps(first, second, 0x31));
}

/* Reads eight halves at `offset` bytes into each row. Three perfect shuffles transpose them. */
SPECIALIZED void transpose_halves(unsigned char *out, size_t out_stride,
                                  const unsigned char *const *rows, size_t offset) {
    __m128i lines[4][8];
    UNROLL
    for (int i = 0; i < 8; i++)
        lines[0][i] = _mm_loadu_si128((const __m128i_u *)(rows[i] + offset));
    UNROLL
    for (int pass = 0; pass < 3; pass++) {
        UNROLL
        for (int i = 0; i < 4; i++) {
            lines[pass + 1][2 * i] = _mm_unpacklo_epi16(lines[pass][i], lines[pass][i + 4]);
            lines[pass + 1][2 * i + 1] = _mm_unpackhi_epi16(lines[pass][i], lines[pass][i + 4]);
        }
    }
    UNROLL
    for (size_t i = 0; i < 8; i++)
        _mm_storeu_si128((__m128i_u *)(out + i * out_stride), lines[3][i]);
}

#endif
