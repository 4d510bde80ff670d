// The `hopper` matmul for few rows, on mma.sync. A block has a warp for each strip and GROUPS
// groups of rows, then the feeding warp, then one that finishes the norm. Without experts the grid
// is a multiple of the row tiles, so a block keeps its rows, of which it has 64 at most.
#pragma once

#include "backends/gpu/kernels/hopper/matmul.cuh"
#include "backends/gpu/kernels/variants.h"

struct NormResults {
    float inverse_rms[64];
    uint64_t ready;
};

DEVICE void finish_norm(const kl_matmul_arguments &p, NormResults *results, int first_row) {
#pragma unroll 1
    for (int done = 0; done < min(p.tiling.groups * 8, p.rows - first_row); done += 8) {
        const float inverse_rms = kl_warp_inverse_rms(&p.norm, first_row + done);
        if (KL_LANE % 4 == 0) results->inverse_rms[done + KL_LANE / 4] = inverse_rms;
    }
    __syncwarp();
    if (KL_LANE == 0) barrier_arrive(shared_address(&results->ready));
}

// A stage is one unit. The next one's header is decoded beside this one's products, since nothing
// else would hide the wait for it. `weights` and `inputs` are offsets in a stage: of the strip, and
// of this lane's ldmatrix row in the first panel.
template <class Weights, int GROUPS>
DEVICE void run_chains(float (&sums)[GROUPS][4], const kl_matmul_arguments &p, Ring &ring,
                       int weights, int inputs) {
    constexpr bool LOOKS_AHEAD = Weights::HEADER_BYTES > 0;
    const Stage stage(p);
    const int codes = weights + Weights::HEADER_BYTES;
    if (LOOKS_AHEAD) ring.wait_until_filled();
    auto header = Weights::load_header(ring.data() + weights);
    auto slice = Weights::load_slice(ring.data() + codes);
#pragma unroll 1
    for (int left = p.inputs - Weights::UNIT; left >= 0; left -= Weights::UNIT) {
        Ring next = ring;
        if (left) next.advance();
        (LOOKS_AHEAD ? next : ring).wait_until_filled();
        const auto next_header = Weights::load_header(next.data() + weights);
        FOR_UNROLLED (int first = 0; first < Weights::UNIT / 16; first += 4) {
            const int following = (first + 4) * 16 % Weights::UNIT / KL_SLICE;
            const auto next_slice = Weights::load_slice((following ? ring : next).data() + codes +
                                                        following * Weights::SLICE_BYTES);
            FOR_UNROLLED (int step = first; step < first + 4; step += 2) {
                const uint32_t at = ring.data() + inputs + step / 4 * stage.panel_bytes +
                                    step / 2 % 2 * (stage.group_bytes / 2);
                uint4 a[2], b[GROUPS];
                FOR_UNROLLED (int g = 0; g < GROUPS; g++)
                    b[g] = load_matrices(at + g * stage.group_bytes);
                FOR_UNROLLED (int half = 0; half < 2; half++)
                    a[half] = Weights::fragment(header, slice, step + half);
                FOR_UNROLLED (int half = 0; half < 2; half++) {
                    FOR_UNROLLED (int g = 0; g < GROUPS; g++) mma(sums[g], a[half], b[g], half);
                }
            }
            slice = next_slice;
        }
        header = next_header;
        ring.release();
        ring.advance();
    }
}

template <class Types, int CHUNK, int GROUPS>
DEVICE void run_tiles(const kl_matmul_arguments &p, const NormResults *norm, int warp) {
    const Stage stage(p);
    Ring ring(p.tiling.stages, stage.bytes);
    const int own_strip = warp % p.tiling.strips, own_group = warp / p.tiling.strips * GROUPS;
    const int group_rows = min(p.rows, 8), lane_row = min(KL_LANE % 8, group_rows - 1);
    const int inputs = stage.inputs_offset + own_group * stage.group_bytes +
                       (KL_LANE / 8 * group_rows + lane_row) * 16;
    Tiles tiles(p);
    kl_wait_for_previous_kernel();
    for (; !tiles.done(); tiles.next()) {
        const int strip = tiles.first_strip + own_strip, group = tiles.first_group + own_group;
        const Epilogue epilogue(p, min(strip, tiles.all_strips - 1), group,
                                tiles.groups - own_group);
        float sums[GROUPS][4] = {};
        float4 residual[GROUPS];
        float2 given_factors[GROUPS];
        FOR_UNROLLED (int g = 0; g < GROUPS; g++) {
            residual[g] = epilogue.load_residual(g);
            given_factors[g] = epilogue.load_inverse_rms(g);
        }
        Types::template with<CHUNK>(p.weights.parts[part_of(p, strip)].dtype, [&](auto weights) {
            run_chains<decltype(weights)>(sums, p, ring, own_strip * p.tiling.strip_bytes, inputs);
        });
        if (strip >= tiles.all_strips) continue;
        if (p.norm.squares) barrier_wait(shared_address(&norm->ready), 0);
        FOR_UNROLLED (int g = 0; g < GROUPS; g++) {
            const float *factors = norm->inverse_rms + Epilogue::first_row(own_group + g);
            const float2 inverse_rms = p.norm.squares ? *(const float2 *)factors : given_factors[g];
            FOR_UNROLLED (int i = 0; Types::SHRUNK && i < 4; i++) sums[g][i] *= KL_OPERAND_SHRINK;
            if (p.out.blocked) {
                epilogue.store(sums[g], residual[g], inverse_rms, g);
                if (p.staged) epilogue.stage_results(sums[g], g);
            } else if (p.out.data) {
                epilogue.store_logits(sums[g], inverse_rms, g);
            } else {
                epilogue.finish_swiglu(sums[g], inverse_rms, g);
            }
        }
    }
}

template <class Types, int CHUNK, int GROUPS>
DEVICE void narrow_matmul(const kl_matmul_arguments &p) {
    NormResults *norm = (NormResults *)(dynamic_shared + Ring::SPARE_OFFSET);
    const int warp = uniform_warp(), chain_warps = p.tiling.strips * (p.tiling.groups / GROUPS);
    Ring(p.tiling.stages, 0).init(1, chain_warps);
    if (KL_THREAD == 0) barrier_init(shared_address(&norm->ready), 1);
    __syncthreads();
    kl_let_next_kernel_start();
    if (warp < chain_warps) {
        run_tiles<Types, CHUNK, GROUPS>(p, norm, warp);
    } else if (warp == chain_warps) {
        feed_ring<1>(p, 0);
    } else if (p.norm.squares) {
        const int first_row = Tiles(p).first_group * 8;
        kl_wait_for_previous_kernel();
        finish_norm(p, norm, first_row);
    }
}

#define NARROW_KERNEL(type, Types, chunk, groups)                                                  \
    extern "C" __global__ void __maxnreg__((groups == 2 ? 96 : 80) + (Types::SHRUNK ? 24 : 0))     \
        hopper_narrow_##type##_##chunk##_##groups(const __grid_constant__ kl_matmul_arguments p) { \
        narrow_matmul<Types, chunk, groups>(p);                                                    \
    }
