// The `hopper` matmul for many rows of BF16 weights, which wgmma reads straight from shared memory.
// Here the rows are wgmma's first operand, so a tile may have any number of strips, and a warp
// holds every output of its rows. One or two warpgroups take 64 or 128 rows each, two warps feed,
// and one helps to finish the norm.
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

// A stage's weights lie as wgmma reads them: [chunk / 8][strip][16][8].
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
        int strip = tiles.expert * tiles.all_strips + tiles.first_strip;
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

// One warp of each block takes groups of rows until none is left, so none waits for a block that
// has yet to start. Both counters wrap to zero once every block has passed.
DEVICE void share_in_norm(const kl_matmul_arguments &p, uint32_t ready) {
    const uint32_t groups = KL_CEIL_DIV(p.rows, 8U), last = groups + gridDim.x - 1;
    uint32_t *taken = p.norm_counters, *finished = taken + 1;
    kl_wait_for_previous_kernel();
    for (uint32_t group; (group = uniform(KL_LANE ? 0 : atomicInc(taken, last))) < groups;) {
        const float inverse_rms = kl_warp_inverse_rms(&p.norm, group * 8, 3);
        if (KL_LANE % 4 == 0) p.inverse_rms[group * 8 + KL_LANE / 4] = inverse_rms;
        __syncwarp();
        if (KL_LANE == 0) PTX("red.release.gpu.global.add.u32 [%0], 1;", "l"(finished));
    }
    if (KL_LANE) return;
    for (uint32_t count = 0; count < groups;)
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                     : "=r"(count)
                     : "l"(finished)
                     : "memory");
    barrier_arrive(ready);
    atomicInc(finished, last);
}

// A warpgroup has HALVES times 64 rows, from `first_group` on. meanwhile(inputs left) is called
// before each stage.
template <int CHUNK, int STRIPS, int HALVES, class Meanwhile>
DEVICE void run_direct_chains(float (&sums)[HALVES][8 * STRIPS], const kl_matmul_arguments &p,
                              Ring &ring, int first_group, Meanwhile meanwhile) {
    constexpr int EIGHT_INPUTS = STRIPS * 256; // bytes of weights
    const Stage stage(p);
    uint32_t previous = 0;
#pragma unroll 1
    for (int done = 0; done < p.inputs; done += CHUNK, ring.advance()) {
        meanwhile(p.inputs - done);
        const auto weights = matrix_descriptor(ring.data(), EIGHT_INPUTS, 128);
        const auto inputs =
            matrix_descriptor(ring.data() + stage.inputs_offset + first_group * 1024, 128, 1024);
        ring.wait_until_filled();
        wgmma_begin();
        FOR_UNROLLED (int i = 0; i < CHUNK / 16 * HALVES; i++) {
            const int step = i / HALVES, half = i % HALVES;
            const int offset = step / 4 * stage.panel_bytes + half * 8192 + step % 4 * 256;
            wgmma_from_shared<16 * STRIPS>(sums[half], inputs + offset / 16,
                                           weights + step * 2 * EIGHT_INPUTS / 16, 1);
        }
        wgmma_end<1>();
        if (done) release_in_cluster(p, previous);
        previous = ring.drained();
    }
    wgmma_wait<0>();
    FOR_UNROLLED (int half = 0; half < HALVES; half++) pin(sums[half]);
    release_in_cluster(p, previous);
}

template <int CHUNK, int STRIPS, int HALVES, class Begin>
DEVICE void run_direct_tile(const Tiles<true> &tiles, Ring &ring, int warp, uint32_t norm_is_ready,
                            Begin begin) {
    const kl_matmul_arguments &p = tiles.p;
    const int first_group = warp / 4 * 8 * HALVES, own_group = first_group + warp % 4 * 2;
    const WarpRows rows(tiles, own_group);
    const int strips = min(STRIPS, tiles.all_strips - tiles.first_strip);
    const bool prefetches =
        HALVES == 1 && p.adds_to_output && strips > 0 && KL_LANE < rows.exists[0] + rows.exists[1];
    const void *residual = rows.in_blocked(KL_LANE, tiles.first_strip) - KL_LANE;
    // The loads must not queue behind the next kernel's prefetch, nor short chains wait for the
    // norm.
    const int norm_lead = p.inputs > 2 * PREFETCH_LEAD ? PREFETCH_LEAD : CHUNK;
    kl_wait_for_previous_kernel();
    auto upper = begin(rows, tiles.first_strip);
    WarpRows lower(tiles, own_group + 8); // only with two halves
    float sums[HALVES][8 * STRIPS] = {};
    FOR_UNROLLED (int half = 0; half < HALVES; half++) pin(sums[half]);
    run_direct_chains<CHUNK, STRIPS>(sums, p, ring, first_group, [&](int left) {
        if (left == min(p.inputs, PREFETCH_LEAD) && prefetches) prefetch_l2(residual, strips * 512);
        if (left != norm_lead) return;
        if (p.norm_counters) barrier_wait(norm_is_ready, 0);
        upper.load_inverse_rms();
        if (HALVES > 1) lower.load_inverse_rms();
    });
    if (upper.exists[0]) upper.finish(sums[0]);
    if (HALVES > 1 && lower.exists[0]) begin(lower, tiles.first_strip).finish(sums[HALVES - 1]);
}

// begin(rows, first strip) gives each warp what will finish its sums, with the first loads for that
// in flight.
template <int CHUNK, int STRIPS, int HALVES, class Locate, class Begin>
DEVICE void direct_matmul(const kl_matmul_arguments &p, Locate locate, Begin begin) {
    const int warp = uniform_warp(), chain_warps = p.tiling.groups / (2 * HALVES);
    const int blocks = Cluster<true>(p.tiling).size;
    Ring ring(p.tiling.stages, Stage(p).bytes);
    const uint32_t norm_is_ready = ring.base + Ring::SPARE_OFFSET;
    ring.init(2, chain_warps * blocks);
    if (KL_THREAD == 0) barrier_init(norm_is_ready, 1);
    sync_cluster();
    kl_let_next_kernel_start();
    if (warp >= 8) {
        give_up_registers();
        if (warp == 8) feed_boxes(p, locate);
        if (warp == 9) feed_inputs<true>(p);
        if (warp == 10 && p.norm_counters) share_in_norm(p, norm_is_ready);
    } else {
        take_registers();
        if (warp >= chain_warps) return;
        for (Tiles<true> tiles(p); tiles.next();)
            run_direct_tile<CHUNK, STRIPS, HALVES>(tiles, ring, warp, norm_is_ready, begin);
    }
}
