// The functions of wgmma.cuh for the `mma` set. Each warp loads the operands itself, and its
// products are done when the call returns.
#pragma once

#include "backends/gpu/kernels/hopper/instructions.cuh"

struct Descriptor {
    uint32_t at, sum_step, row_step;
    bool is_swizzled;

    DEVICE Descriptor operator+(int count) const {
        return {at + 16 * count, sum_step, row_step, is_swizzled};
    }
    // This lane's line of an 8 x 8 block: of a group of 8 rows, and the first or the second half of
    // the step.
    template <bool TRANSPOSED = false>
    DEVICE uint32_t line(uint32_t group, uint32_t half) const {
        const uint32_t within = KL_LANE % 8;
        if (!is_swizzled) return at + group * row_step + half * sum_step + within * 16;
        const uint32_t block = TRANSPOSED ? half * row_step + group / 8 * 1024 + group % 8 * 16
                                          : group * row_step + half * 16;
        return (at + block + within * 128) ^ within * 16;
    }
};

DEVICE Descriptor matrix_descriptor(uint32_t at, uint32_t sum_step, uint32_t row_step) {
    return {at, sum_step, row_step, false};
}

DEVICE Descriptor swizzled_descriptor(uint32_t at, uint32_t group_bytes) {
    return {at, 0, group_bytes, true};
}

DEVICE void wgmma_begin() {
}

template <int PENDING>
DEVICE void wgmma_wait() {
}

template <int PENDING>
DEVICE void wgmma_end() {
}

template <int N, int TRANSPOSED = 0>
DEVICE void wgmma(float *sums, uint4 a, Descriptor b, int keep) {
    FOR_UNROLLED (int i = 0; !keep && i < N / 2; i++) sums[i] = 0;
    FOR_UNROLLED (int group = 0; group < N / 8; group += 2) {
        const uint32_t pair = b.line<TRANSPOSED>(group + (N > 8) * KL_LANE / 16, KL_LANE / 8 % 2);
        const uint4 two_groups = TRANSPOSED ? load_transposed_matrices(pair) : load_matrices(pair);
        mma(sums + 4 * group, a, two_groups, 0);
        if (N > 8) mma(sums + 4 * group + 4, a, two_groups, 1);
    }
}

template <int N>
DEVICE void wgmma_from_shared(float *sums, Descriptor a, Descriptor b, int keep) {
    const int group = KL_WARP % 4 * 2 + KL_LANE / 8 % 2;
    wgmma<N>(sums, load_matrices(a.line(group, KL_LANE / 16)), b, keep);
}

DEVICE void give_up_registers() {
}

DEVICE void take_registers() {
}
