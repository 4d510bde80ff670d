// Feeds a ring with BF16 weights as wgmma reads them: a stage's lie as [chunk / 8][strip][16][8].
#pragma once

#include "backends/gpu/kernels/hopper/feed.cuh"

// `locate` gives the map of a tile's weights, and its first strip there. Of two blocks with the
// same strips, each loads half of a stage's inputs for both.
template <bool CLUSTERS, class Locate>
DEVICE void feed_boxes(const kl_matmul_arguments &p, Locate locate) {
    const Stage stage(p);
    Ring ring(p.tiling.stages, stage.bytes);
    Tiles<CLUSTERS> tiles(p);
    const auto &cluster = tiles.cluster;
    const uint64_t policy = cache_policy(!p.tiling.keeps_weights);
    while (tiles.next()) {
        int strip = tiles.first_strip;
        const kl_gpu_tensor_map *map = locate(strip);
        strip += tiles.expert * tiles.all_strips;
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
