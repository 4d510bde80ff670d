// The matmul for few rows of BF16 weights. A step of a chain takes wgmma 18 to 24 cycles, and
// mma.sync over 30 with its loads. One warpgroup takes up to four strips, a warp for each; the
// warps without one multiply whatever follows in the stage.
#include "backends/gpu/kernels/hopper/box_feed.cuh"
#include "backends/gpu/kernels/hopper/narrow_matmul.cuh"
#include "backends/gpu/kernels/hopper/wgmma.cuh"

// With fewer than 8 rows the inputs' blocks overlap, which spoils only the rows that do not exist.
template <int GROUPS>
DEVICE void multiply_stage(float (&sums)[4 * GROUPS], const kl_matmul_arguments &p,
                           const Ring &ring) {
    const Stage stage(p);
    const uint32_t at = ring.data();
    const int eight_inputs = p.tiling.strips * 256; // bytes of weights
    auto weights = matrix_descriptor(at, eight_inputs, 128);
    auto inputs = matrix_descriptor(at + stage.inputs_offset, stage.group_bytes / 8U, 1024);
    ring.wait_until_filled();
    int left = p.tiling.chunk;
#pragma unroll 1
    do {
        wgmma_begin();
        FOR_UNROLLED (int step = 0; step < KL_GPU_PADDING / 16; step++) {
            const uint32_t offset =
                step / 4 * stage.panel_bytes + step % 4 * (stage.group_bytes / 4U);
            wgmma_from_shared<8 * GROUPS>(sums, weights + step * 2 * (eight_inputs / 16U),
                                          inputs + offset / 16, 1);
        }
        wgmma_end<1>();
        weights = weights + eight_inputs, inputs = inputs + 2 * stage.panel_bytes / 16U;
    } while (left -= KL_GPU_PADDING);
}

template <int GROUPS>
DEVICE void run_tiles(const kl_matmul_arguments &p, int warp) {
    Ring ring(p.tiling.stages, Stage(p).bytes);
    for (Tiles<false> tiles(p); tiles.next();) {
        const int strip = tiles.first_strip + warp;
        const NarrowEpilogue<GROUPS> epilogue(tiles, strip, 0);
        float sums[4 * GROUPS] = {};
        pin(sums);
#pragma unroll 1
        for (int done = 0; done < p.inputs; done += p.tiling.chunk, ring.advance()) {
            multiply_stage<GROUPS>(sums, p, ring);
            wgmma_wait<0>();
            if (KL_LANE == 0) barrier_arrive(ring.drained());
        }
        pin(sums);
        if (warp < p.tiling.strips && strip < tiles.all_strips) epilogue.finish(sums);
        __syncwarp(); // so that ptxas keeps the descriptors in uniform registers
    }
}

#define KERNEL(groups)                                                                             \
    extern "C" __global__ void __maxnreg__(groups < 4 ? 72 : 96)                                   \
        hopper_narrow_direct_##groups(const __grid_constant__ kl_direct_arguments direct) {        \
        const kl_matmul_arguments &p = direct.matmul;                                              \
        narrow_matmul(                                                                             \
            p, 4, 4, [&](int warp) { run_tiles<groups>(p, warp); },                                \
            [&] { feed_boxes<false>(p, [&](int) { return direct.maps; }); });                      \
    }

KL_NARROW_DIRECT_MATMULS(KERNEL)
