// The `hopper` matmul for many rows of BF16 weights, which wgmma reads straight from shared memory.
// Here the rows are wgmma's first operand, so a tile may have any number of strips, and a warp
// holds every output of its rows. One or two warpgroups take 64 rows each, and two warps feed. A
// stage's weights lie as [chunk / 8][strip][16][8].
#pragma once

#include "backends/gpu/kernels/hopper/matmul.cuh"
#include "backends/gpu/kernels/hopper/wgmma.cuh"
#include "backends/gpu/kernels/variants.h"

// A warp's 16 rows of a tile. A lane has the rows lane / 4 of both groups, its two sides, and of
// each eighth, which is 8 outputs, the two from 2 * (lane % 4) on. Its sums lie as
// [eighth][side][2].
struct WarpRows {
    static constexpr int SIDE_PAIRS = 256; // from one side to the other in a staged buffer
    const kl_matmul_arguments &p;
    int first_group;
    bool exists[2];
    float inverse_rms[2];

    DEVICE WarpRows(const Tiles<true> &tiles, int group)
        : p(tiles.p), first_group(tiles.first_group + group), exists{group < tiles.groups,
                                                                     group + 1 < tiles.groups} {
    }
    DEVICE int row(int side) const {
        return (first_group + side) * 8 + KL_LANE / 4;
    }
    DEVICE void load_inverse_rms() {
        FOR_UNROLLED (int side = 0; side < 2; side++)
            inverse_rms[side] =
                exists[side] && p.inverse_rms ? __ldcg(p.inverse_rms + row(side)) : 1;
    }
    static DEVICE void add_bias(float *eighth, float2 bias) {
        FOR_UNROLLED (int i = 0; i < 4; i++) eighth[i] += i % 2 ? bias.y : bias.x;
    }
    static DEVICE float2 pair_of(const float *eight) {
        return __ldg((const float2 *)eight + KL_LANE % 4);
    }

    // One side of a strip's sums, as it lies in a blocked buffer.
    static DEVICE float4 blocked(const float *strip, int side) {
        return {strip[2 * side], strip[2 * side + 4], strip[2 * side + 1], strip[2 * side + 5]};
    }
    DEVICE float4 *in_blocked(int side, int strip) const {
        return (float4 *)(p.out.data + (size_t)(first_group + side) * 8 * p.out.stride) +
               (strip * 32 + KL_LANE);
    }
    // This lane's pair in the first side and the first eighth.
    DEVICE uint32_t *in_staged(uint16_t *staged) const {
        return (uint32_t *)staged + (first_group * SIDE_PAIRS + KL_LANE);
    }
    DEVICE size_t staged_offset(uint32_t eighth) const {
        return (size_t)(eighth / 8) * (KL_CEIL_DIV(p.rows, 8U) * SIDE_PAIRS) + eighth % 8 * 32;
    }

    // This lane's part of kl_group_squares.
    static DEVICE float squares(const float *strip, int side) {
        const float4 values = blocked(strip, side);
        return (values.x * values.x + values.y * values.y) +
               (values.z * values.z + values.w * values.w);
    }
};

// Adds two values over the lanes that differ in `mask`. Those with that bit get the second sum.
DEVICE float sum_either(float first, float second, int mask) {
    const bool keeps_second = KL_LANE & mask;
    return (keeps_second ? second : first) + kl_swap_floats(keeps_second ? first : second, mask);
}

// `locate` gives the map of a tile's weights, and its first strip there. Of two blocks with the
// same strips, each loads half of a stage's inputs for both.
template <class Locate>
DEVICE void feed_boxes(const kl_matmul_arguments &p, Locate locate) {
    const Stage stage(p);
    Ring ring(p.tiling.stages, stage.bytes);
    Tiles<true> tiles(p);
    const auto &cluster = tiles.cluster;
    const uint64_t policy = cache_policy(!p.tiling.keeps_weights);
    while (tiles.next()) {
        int strip = tiles.first_strip;
        const kl_gpu_tensor_map *map = locate(strip);
#pragma unroll 1
        for (int done = 0; done < p.inputs; done += p.tiling.chunk, ring.advance()) {
            ring.begin_fill(stage.inputs_offset);
            copy_box(ring.data() + cluster.y * stage.inputs_offset / 2, map, strip,
                     (done + cluster.y * p.tiling.chunk / 2) / 8, ring.filled(), policy,
                     cluster.down > 1, (1 | 1 << cluster.across) << cluster.x);
        }
    }
    prefetch_for_next_kernel(p, KL_LANE, 32);
}

// `residual` is what this lane asks into L2, or null.
template <int CHUNK, int STRIPS>
DEVICE void run_direct_chains(float (&sums)[8 * STRIPS], const kl_matmul_arguments &p, Ring &ring,
                              int first_group, const void *residual, int bytes) {
    constexpr int EIGHT_INPUTS = STRIPS * 256; // bytes of weights
    const Stage stage(p);
    uint32_t previous = 0;
#pragma unroll 1
    for (int done = 0; done < p.inputs; done += CHUNK, ring.advance()) {
        if (done == max(p.inputs - PREFETCH_LEAD, 0) && residual) prefetch_l2(residual, bytes);
        const auto weights = matrix_descriptor(ring.data(), EIGHT_INPUTS, 128);
        const auto inputs =
            matrix_descriptor(ring.data() + stage.inputs_offset + first_group * 1024, 128, 1024);
        ring.wait_until_filled();
        wgmma_begin();
        FOR_UNROLLED (int step = 0; step < CHUNK / 16; step++) {
            const int offset = step / 4 * stage.panel_bytes + step % 4 * 256;
            wgmma_from_shared<16 * STRIPS>(sums, inputs + offset / 16,
                                           weights + step * 2 * EIGHT_INPUTS / 16, step || done);
        }
        wgmma_end<1>();
        if (done) release_in_cluster(p, previous);
        previous = ring.drained();
    }
    wgmma_wait<0>();
    pin(sums);
    release_in_cluster(p, previous);
}

// begin(rows, first strip) gives each warp what will finish its sums, with the first loads for that
// in flight.
template <int CHUNK, int STRIPS, class Locate, class Begin>
DEVICE void direct_matmul(const kl_matmul_arguments &p, Locate locate, Begin begin) {
    constexpr bool MOVES_REGISTERS = STRIPS > KL_DIRECT_LIGHT_STRIPS;
    const int warp = uniform_warp(), chain_warps = p.tiling.groups / 2;
    const int first_feeder = MOVES_REGISTERS ? 8 : chain_warps;
    const int blocks = Cluster<true>(p.tiling).size;
    Ring ring(p.tiling.stages, Stage(p).bytes);
    ring.init(2, chain_warps * blocks);
    sync_cluster();
    kl_let_next_kernel_start();
    if (warp >= first_feeder) {
        if (MOVES_REGISTERS) give_up_registers();
        if (warp == first_feeder) feed_boxes(p, locate);
        if (warp == first_feeder + 1) feed_inputs<true>(p);
    } else {
        if (MOVES_REGISTERS) take_registers();
        if (warp >= chain_warps) return;
        for (Tiles<true> tiles(p); tiles.next();) {
            WarpRows rows(tiles, 2 * warp);
            const int strips = min(STRIPS, tiles.all_strips - tiles.first_strip);
            const bool prefetches =
                p.adds_to_output && strips > 0 && KL_LANE < rows.exists[0] + rows.exists[1];
            const void *residual = rows.in_blocked(KL_LANE, tiles.first_strip) - KL_LANE;
            kl_wait_for_previous_kernel();
            rows.load_inverse_rms();
            auto epilogue = begin(rows, tiles.first_strip);
            float sums[8 * STRIPS];
            run_direct_chains<CHUNK, STRIPS>(sums, p, ring, warp / 4 * 8,
                                             prefetches ? residual : nullptr, strips * 512);
            if (rows.exists[0]) epilogue.finish(sums);
        }
    }
    if (blocks > 1) sync_cluster(); // the others may still signal this block's barriers
}
