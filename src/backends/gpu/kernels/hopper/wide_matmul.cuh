// The `hopper` matmul for many rows, on wgmma. A tile is 4 or 8 strips by ROWS rows. A block has
// two warpgroups that run chains, the second only for 8 strips, and one that feeds.
// Weights pass through registers, which is where a stored type becomes BF16.
#pragma once

#include "backends/gpu/kernels/hopper/matmul.cuh"
#include "backends/gpu/kernels/variants.h"
#ifdef KL_MMA_SET
#include "backends/gpu/kernels/hopper/wgmma_by_mma.cuh"
#else
#include "backends/gpu/kernels/hopper/wgmma.cuh"
#endif

constexpr int PREFETCH_LEAD = 768; // inputs before a tile's end at which its residual is asked for

// Gives the header for the 128 inputs from `done` on, as if they started a unit, and the bytes that
// come before their codes in the stage.
template <class Weights>
DEVICE int advance_header(Header &header, uint32_t at, int done) {
    constexpr int USED = Weights::OWN_GROUPS * KL_GPU_PADDING / Weights::UNIT;
    if (done % Weights::UNIT == 0) {
        header = Weights::load_header(at);
        return Weights::HEADER_BYTES;
    }
    FOR_UNROLLED (int i = 0; i < 2 * (Weights::OWN_GROUPS - USED); i++)
        header.factors[i % 2][i / 2] = header.factors[i % 2][i / 2 + USED];
    return 0;
}

// Every block of a cluster may write to a stage, so each is told.
DEVICE void release(const kl_matmul_arguments &p, uint32_t drained) {
    const int blocks = Cluster<true>(p.tiling).size;
    if (!IS_HOPPER) __syncwarp();
    if (KL_LANE < blocks) barrier_arrive_in(KL_LANE, drained);
}

// Half a stage's fragments load while the other half's products are in flight. Only the loads are
// compiled for each type. `residual` is the group of the strip that this lane prefetches, or null.
template <class Types, int CHUNK, int ROWS>
DEVICE void run_chains(float (&sums)[ROWS / 2], const kl_matmul_arguments &p, Ring &ring, int warp,
                       int dtype, const float *residual) {
    constexpr int STEPS = CHUNK / 32, ROUND = Types::SHRUNK ? KL_GPU_PADDING : CHUNK;
    const Stage stage(p);
    uint32_t previous = 0;
    Header header = {};
    pin(sums);
#pragma unroll 1
    for (int done = 0; done < p.inputs; done += ROUND) {
        if (done == max(p.inputs - PREFETCH_LEAD, 0) && residual)
            prefetch_l2(residual, 8 * KL_GPU_STRIP * 4);
        FOR_UNROLLED (int first = 0; first < ROUND / 16; first += 2 * STEPS) {
            ring.wait_until_filled();
            uint32_t codes = ring.data() + warp * p.tiling.strip_bytes;
            const auto inputs = matrix_descriptor(ring.data() + stage.inputs_offset, 128, 1024);
            FOR_UNROLLED (int half = 0; half < 2; half++) {
                uint4 a[STEPS];
                Types::template with<CHUNK>(dtype, [&](auto type) {
                    using Weights = decltype(type);
                    if (!first && !half) codes += advance_header<Weights>(header, codes, done);
                    const auto slice =
                        Weights::load_slice(codes + half * STEPS / 4 * Weights::SLICE_BYTES);
                    FOR_UNROLLED (int i = 0; i < STEPS; i++)
                        a[i] = Weights::fragment(header, slice, first + half * STEPS + i);
                });
                wgmma_begin();
                FOR_UNROLLED (int i = 0, step = half * STEPS; i < STEPS; i++, step++)
                    wgmma<ROWS>(sums, a[i], inputs + (step / 4 * ROWS * 128 + step % 4 * 256) / 16,
                                1);
                wgmma_end<1>();
                // The products that used the previous stage's loads are done, so those loads are
                // too.
                if (half == 0 && (first || done)) release(p, previous);
            }
            previous = ring.drained();
            ring.advance();
        }
    }
    wgmma_wait<0>();
    pin(sums);
    release(p, previous);
}

// Loads for several groups go out together, ahead of the stores that they might alias.
template <int GROUPS>
DEVICE void finish_strip(float *sums, const kl_matmul_arguments &p, int strip,
                         const Tiles<true> &tiles) {
    constexpr int BATCH = GROUPS % 8 == 0 ? 8 : GROUPS % 6 == 0 ? 6 : 4;
    const Epilogue epilogue(p, strip, tiles.first_group, tiles.groups);
    auto for_each_group = [&](auto finish) {
        float2 inverse_rms[BATCH];
        FOR_UNROLLED (int g = 0; g < BATCH; g++) inverse_rms[g] = epilogue.load_inverse_rms(g);
        FOR_UNROLLED (int g = 0; g < GROUPS; g++) {
            finish(g, inverse_rms[g % BATCH]);
            if (g + BATCH < GROUPS) inverse_rms[g % BATCH] = epilogue.load_inverse_rms(g + BATCH);
        }
    };
    if (!p.out.data) {
        return for_each_group(
            [&](int g, float2 factor) { epilogue.finish_swiglu(sums + 4 * g, factor, g); });
    }
    if (!p.out.blocked) {
        return for_each_group(
            [&](int g, float2 factor) { epilogue.store_logits(sums + 4 * g, factor, g); });
    }
    FOR_UNROLLED (int first = 0; first < GROUPS; first += BATCH) {
        float4 residual[BATCH];
        float2 inverse_rms[BATCH];
        FOR_UNROLLED (int g = 0; g < BATCH; g++) {
            residual[g] = epilogue.load_residual(first + g);
            inverse_rms[g] = epilogue.load_inverse_rms(first + g);
        }
        FOR_UNROLLED (int g = 0; g < BATCH; g++) {
            epilogue.store(sums + 4 * (first + g), residual[g], inverse_rms[g], first + g);
        }
    }
    if (!p.staged) return;
    FOR_UNROLLED (int g = 0; g < GROUPS; g++) epilogue.stage_results(sums + 4 * g, g);
}

template <class Types, int CHUNK, int ROWS>
DEVICE void wide_matmul(const kl_matmul_arguments &p) {
    const int warp = uniform_warp();
    Ring ring(p.tiling.stages, Stage(p).bytes);
    const int blocks = Cluster<true>(p.tiling).size;
    ring.init(4, p.tiling.strips * blocks);
    sync_cluster();
    kl_let_next_kernel_start();
    if (warp >= 8) {
        give_up_registers();
        if (warp < 11) {
            feed_weights<true, 3>(p, warp - 8);
        } else {
            feed_inputs<true>(p);
        }
    } else {
        take_registers();
        if (warp >= p.tiling.strips) return;
        kl_wait_for_previous_kernel();
        for (Tiles<true> tiles(p); !tiles.done(); tiles.next()) {
            float sums[ROWS / 2] = {};
            const int strip = tiles.first_strip + warp, group = tiles.first_group + KL_LANE;
            const float *residual = p.adds_to_output && KL_LANE < tiles.groups
                                        ? kl_element(p.out, group * 8, strip * KL_GPU_STRIP)
                                        : nullptr;
            run_chains<Types, CHUNK, ROWS>(sums, p, ring, warp,
                                           p.weights.parts[part_of(p, strip)].dtype, residual);
            FOR_UNROLLED (int i = 0; Types::SHRUNK && i < ROWS / 2; i++)
                sums[i] *= KL_OPERAND_SHRINK;
            finish_strip<ROWS / 8>(sums, p, strip, tiles);
        }
    }
    if (blocks > 1) sync_cluster(); // the others may still signal this block's barriers
}

#define WIDE_KERNEL(type, Types, chunk, rows)                                                      \
    extern "C" __global__ void __launch_bounds__(384, 1)                                           \
        IN_SET(wide_##type##_##chunk##_##rows)(const __grid_constant__ kl_matmul_arguments p) {    \
        wide_matmul<Types, chunk, rows>(p);                                                        \
    }
