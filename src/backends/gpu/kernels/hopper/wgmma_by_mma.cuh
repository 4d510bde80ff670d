// The functions of wgmma.cuh for the `mma` set. Each warp loads the operands itself, and its
// products are done when the call returns.
#pragma once

#include "backends/gpu/kernels/hopper/instructions.cuh"

struct Descriptor {
    uint32_t at, sum_step, row_step;

    DEVICE Descriptor operator+(int count) const {
        return {at + 16 * count, sum_step, row_step};
    }
};

DEVICE Descriptor matrix_descriptor(uint32_t at, uint32_t sum_step, uint32_t row_step) {
    return {at, sum_step, row_step};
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
    const uint32_t at = b.at + KL_LANE / 8 % 2 * b.sum_step + (N > 8) * KL_LANE / 16 * b.row_step +
                        KL_LANE % 8 * 16;
    FOR_UNROLLED (int i = 0; !keep && i < N / 2; i++) sums[i] = 0;
    FOR_UNROLLED (int group = 0; group < N / 8; group += 2) {
        const uint32_t pair = at + group * b.row_step;
        const uint4 two_groups = TRANSPOSED ? load_transposed_matrices(pair) : load_matrices(pair);
        mma(sums + 4 * group, a, two_groups, 0);
        if (N > 8) mma(sums + 4 * group + 4, a, two_groups, 1);
    }
}

template <int N>
DEVICE void wgmma_from_shared(float *sums, Descriptor a, Descriptor b, int keep) {
    const int group = KL_WARP % 4 * 2 + KL_LANE / 8 % 2;
    const uint32_t at = a.at + group * a.row_step + KL_LANE / 16 * a.sum_step + KL_LANE % 8 * 16;
    wgmma<N>(sums, load_matrices(at), b, keep);
}

DEVICE void give_up_registers() {
}

DEVICE void take_registers() {
}
