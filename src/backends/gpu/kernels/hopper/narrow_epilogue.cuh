// The end of a matmul for few rows: its norm's factors, which one warp makes, and its results.
#pragma once

#include "backends/gpu/kernels/hopper/matmul.cuh"

struct NormResults {
    float inverse_rms[64];
    uint64_t ready;
};

DEVICE NormResults *norm_results() {
    return (NormResults *)(dynamic_shared + Ring::SPARE_OFFSET);
}

DEVICE void finish_norm(const kl_matmul_arguments &p) {
    Tiles<false> tiles(p);
    if (!tiles.next()) return;
    const int first_row = tiles.first_group * 8;
    kl_wait_for_previous_kernel();
#pragma unroll 1
    for (int done = 0; done < min(p.tiling.groups * 8, p.rows - first_row); done += 8) {
        const float inverse_rms = kl_warp_inverse_rms(&p.norm, first_row + done, KL_NORM_LOADS);
        if (KL_LANE % 4 == 0) norm_results()->inverse_rms[done + KL_LANE / 4] = inverse_rms;
    }
    __syncwarp();
    if (KL_LANE == 0) barrier_arrive(shared_address(&norm_results()->ready));
}

// For one strip and GROUPS groups of a tile's rows, from its `own_group` on. Making one waits for
// the previous kernel, and starts the loads that `finish` needs.
template <int GROUPS>
struct NarrowEpilogue : Epilogue {
    int own_group;
    float4 residual[GROUPS];
    float2 factors[GROUPS];

    DEVICE NarrowEpilogue(const Tiles<false> &tiles, int strip, int own_group)
        : Epilogue(tiles.p, min(strip, tiles.all_strips - 1), tiles.first_group + own_group,
                   tiles.groups - own_group),
          own_group(own_group) {
        kl_wait_for_previous_kernel();
        FOR_UNROLLED (int g = 0; g < GROUPS; g++) {
            residual[g] = load_residual(g);
            factors[g] = load_inverse_rms(g);
        }
    }

    DEVICE void finish(float *sums) const {
        if (p.norm.squares) barrier_wait(shared_address(&norm_results()->ready), 0);
        FOR_UNROLLED (int g = 0; g < GROUPS; g++, sums += 4) {
            const float *own = norm_results()->inverse_rms + first_row(own_group + g);
            const float2 inverse_rms = p.norm.squares ? *(const float2 *)own : factors[g];
            if (p.out.blocked) {
                store(sums, residual[g], inverse_rms, g);
                if (p.staged) stage_results(sums, g);
            } else if (p.out.data) {
                store_logits(sums, inverse_rms, g);
            } else {
                finish_swiglu(sums, inverse_rms, g);
            }
        }
    }
};
