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

// The next fragments are made while earlier products are in flight. `residual` is the group of the
// strip that this lane prefetches, or null.
template <class Weights, int CHUNK, int ROWS>
DEVICE void run_chains(float (&sums)[ROWS / 2], const kl_matmul_arguments &p, Ring &ring, int warp,
                       const float *residual) {
    constexpr int STEPS = CHUNK / 16, BATCH = Weights::HEADER_BYTES ? 1 : STEPS / 2;
    constexpr int PENDING = BATCH == 1 ? 2 : 1;
    const Stage stage(p);
    uint32_t previous = 0;
    pin(sums);
#pragma unroll 1
    for (int done = 0; done < p.inputs; done += Weights::UNIT) {
        if (done == max(p.inputs - PREFETCH_LEAD, 0) && residual)
            prefetch_l2(residual, 8 * KL_GPU_STRIP * 4);
        Header header;
        FOR_UNROLLED (int first = 0; first < Weights::UNIT / 16; first += STEPS) {
            ring.wait_until_filled();
            const uint32_t strip = ring.data() + warp * p.tiling.strip_bytes;
            const auto inputs = matrix_descriptor(ring.data() + stage.inputs_offset, 128, 1024);
            if (!first) header = Weights::load_header(strip);
            typename Weights::Slice slices[STEPS / 4];
            FOR_UNROLLED (int i = 0; i < STEPS / 4; i++) {
                slices[i] = Weights::load_slice(strip + (first ? 0 : Weights::HEADER_BYTES) +
                                                i * Weights::SLICE_BYTES);
            }
            FOR_UNROLLED (int batch = 0; batch < STEPS / BATCH; batch++) {
                uint4 a[BATCH];
                FOR_UNROLLED (int i = 0, step = batch * BATCH; i < BATCH; i++, step++)
                    a[i] = Weights::fragment(header, slices[step / 4], first + step), pin(a[i]);
                wgmma_begin();
                FOR_UNROLLED (int i = 0, step = batch * BATCH; i < BATCH; i++, step++)
                    wgmma<ROWS>(sums, a[i], inputs + (step / 4 * ROWS * 128 + step % 4 * 256) / 16,
                                1);
                wgmma_end<PENDING>();
                // The products that used the previous stage's loads are done, so those loads are
                // too.
                if (batch == PENDING - 1 && (first || done)) release_in_cluster(p, previous);
            }
            previous = ring.drained();
            ring.advance();
        }
        // Otherwise ptxas keeps registers for every type's fragments at once, and runs out.
        if (Weights::HEADER_BYTES && ROWS > 128) wgmma_wait<0>();
    }
    wgmma_wait<0>();
    pin(sums);
    release_in_cluster(p, previous);
}

// Calls finish(sums, loads, first group) for PIECE groups at a time, with the loads
// for the next ones in flight.
template <int PIECE, bool HAS_RESIDUAL, int COUNT, class Finish>
DEVICE void for_each_piece(const Epilogue &epilogue, const float (&sums)[COUNT], float growth,
                           Finish finish) {
    struct {
        float4 residual[PIECE];
        float2 inverse_rms[PIECE];
    } ahead;
    auto load = [&](int first) {
        FOR_UNROLLED (int g = 0; g < PIECE; g++) {
            if (HAS_RESIDUAL) ahead.residual[g] = epilogue.load_residual(first + g);
            ahead.inverse_rms[g] = epilogue.load_inverse_rms(first + g);
        }
    };
    load(0);
#pragma unroll 1
    for (int first = 0; first < min(epilogue.groups, COUNT / 4); first += PIECE) {
        float piece[4 * PIECE];
        take_piece(piece, sums, first / PIECE, [&](int) { return growth; });
        const auto own = ahead;
        if (first + PIECE < COUNT / 4) load(first + PIECE);
        finish(piece, own, first);
    }
}

template <int COUNT>
DEVICE void finish_strip(const Epilogue &epilogue, const float (&sums)[COUNT], float growth) {
    constexpr int GROUPS = COUNT / 4, FEW = GROUPS % 4 ? GROUPS : 4;
    constexpr int MANY = GROUPS % 8 == 0 ? 8 : GROUPS % 6 == 0 ? 6 : FEW;
    const kl_matmul_arguments &p = epilogue.p;
    if (!p.out.data) {
        return for_each_piece<MANY, false>(
            epilogue, sums, growth, [&](float *piece, const auto &loads, int first) {
                FOR_UNROLLED (int g = 0; g < MANY; g++)
                    epilogue.finish_swiglu(piece + 4 * g, loads.inverse_rms[g], first + g);
            });
    }
    for_each_piece<FEW, true>(
        epilogue, sums, growth, [&](float *piece, const auto &loads, int first) {
            if (!p.out.blocked) {
                FOR_UNROLLED (int g = 0; g < FEW; g++)
                    epilogue.store_logits(piece + 4 * g, loads.inverse_rms[g], first + g);
                return;
            }
            FOR_UNROLLED (int g = 0; g < FEW; g++)
                epilogue.store(piece + 4 * g, loads.residual[g], loads.inverse_rms[g], first + g);
            if (!p.staged) return;
            FOR_UNROLLED (int g = 0; g < FEW; g++) epilogue.stage_results(piece + 4 * g, first + g);
        });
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
        for (Tiles<true> tiles(p); tiles.next();) {
            float sums[ROWS / 2] = {};
            const int strip = tiles.first_strip + warp, group = tiles.first_group + KL_LANE;
            const float *residual = p.adds_to_output && KL_LANE < tiles.groups
                                        ? kl_element(p.out, group * 8, strip * KL_GPU_STRIP)
                                        : nullptr;
            kl_wait_for_previous_kernel();
            Types::template with<CHUNK>(p.weights.parts[part_of(p, strip)].dtype, [&](auto type) {
                run_chains<decltype(type), CHUNK, ROWS>(sums, p, ring, warp, residual);
            });
            finish_strip(Epilogue(p, strip, tiles.first_group, tiles.groups), sums,
                         Types::SHRUNK ? KL_OPERAND_SHRINK : 1);
        }
    }
}

#define WIDE_KERNEL(type, Types, chunk, rows)                                                      \
    extern "C" __global__ void __launch_bounds__(384, 1)                                           \
        IN_SET(wide_##type##_##chunk##_##rows)(const __grid_constant__ kl_matmul_arguments p) {    \
        wide_matmul<Types, chunk, rows>(p);                                                        \
    }
