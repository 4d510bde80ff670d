/* Sums across lanes, in the reference's order. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_SQUARES_H
#define KEEL_BACKENDS_CPU_KERNELS_SQUARES_H

#include "backends/cpu/kernels/vector.h"

/* Adds the upper half of the lanes to the lower half until one is left. */
SPECIALIZED float fold_vectors(vec *lanes, int32_t count) {
    for (int32_t half = count / 2; half; half /= 2) {
        for (int32_t i = 0; i < half; i++) lanes[i] += lanes[i + half];
    }
    return v_sum(lanes[0]);
}

static float sum_of_squares(const float *values, int32_t count) {
    enum { EIGHT_GROUPS = 8 * KL_SQUARES_GROUP };
    float lanes[KL_SQUARES_LANES] = {0};
    for (int32_t start = 0; start < count; start += EIGHT_GROUPS) {
        float sums[8];
        if (count - start >= EIGHT_GROUPS) {
            sum_eight_groups(sums, values + start);
        } else {
            float last[EIGHT_GROUPS] = {0};
            memcpy(last, values + start, (size_t)(count - start) * sizeof *values);
            sum_eight_groups(sums, last);
        }
        float *dealt = lanes + start / KL_SQUARES_GROUP % KL_SQUARES_LANES;
        for (int32_t i = 0; i < 8; i++) dealt[i] += sums[i];
    }
    vec vectors[KL_SQUARES_LANES / LANES];
    memcpy(vectors, lanes, sizeof lanes);
    return fold_vectors(vectors, KL_SQUARES_LANES / LANES);
}

#endif
