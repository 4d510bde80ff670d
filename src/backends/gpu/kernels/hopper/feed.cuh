// The tiles of a `hopper` matmul, and the warps that feed its ring. A stage holds a chunk of the
// inputs: each strip's weights for them, then [chunk / 64][group][8][rows][8] inputs. CLUSTERS says
// whether the kernel may be launched in clusters, and HALVES whether the inputs may fill only half
// of the last stage.
#pragma once

#include "backends/gpu/kernels/hopper/ring.cuh"

// This block's place in its cluster.
template <bool CLUSTERS>
struct Cluster {
    int across = 1, down = 1, size = 1, x = 0, y = 0;

    DEVICE explicit Cluster(const kl_matmul_tiling &tiling) {
        if (!CLUSTERS || !IS_HOPPER) return;
        across = tiling.cluster_across, down = tiling.cluster_down, size = across * down;
        x = blockIdx.x & across - 1, y = blockIdx.x >> across / 2 & down - 1;
    }
};

// This block's tiles, in order. Blocks that run together share weights and a band of rows.
template <bool CLUSTERS>
struct Tiles {
    const kl_matmul_arguments &p;
    const Cluster<CLUSTERS> cluster;
    int all_strips, all_groups;
    uint32_t index; // of the next cluster of tiles
    int first_strip, first_group, groups, expert = 0;

    DEVICE explicit Tiles(const kl_matmul_arguments &p)
        : p(p), cluster(p.tiling), all_strips((uint32_t)p.outputs / KL_GPU_STRIP),
          all_groups(KL_CEIL_DIV(p.rows, 8U)), index(blockIdx.x >> cluster.size / 2) {
    }
    // Goes to the first tile or to the next one. False if there is none.
    DEVICE bool next() {
        const uint32_t across = p.tiling.across, down = p.tiling.down;
        if (index >= across * down) return false;
        const uint32_t band = p.experts.tiles ? 1 : p.tiling.band;
        const uint32_t above = index / (band * across) * band, within = index - above * across;
        const uint32_t height = min(band, down - above);
        index += gridDim.x >> cluster.size / 2;
        first_strip = (within / height * cluster.across + cluster.x) * p.tiling.strips;
        if (p.experts.tiles) {
            expert = uniform(__ldcg(&p.experts.tiles[above].expert));
            first_group = uniform(__ldcg(&p.experts.tiles[above].first_group));
            groups = uniform(__ldcg(&p.experts.tiles[above].group_count));
            // Two blocks take a half each. Both make the middle group of an odd number.
            if (cluster.down > 1) first_group += cluster.y * (groups / 2), groups -= groups / 2;
        } else {
            first_group = ((above + within % height) * cluster.down + cluster.y) * p.tiling.groups;
            groups = min(p.tiling.groups, all_groups - first_group);
        }
        return groups;
    }
};

DEVICE int part_of(const kl_matmul_arguments &p, int strip) {
    int part = 0;
    FOR_UNROLLED (int i = 1; i < KL_GPU_MAX_PARTS; i++)
        part += i < p.weights.part_count && strip >= p.weights.parts[i].first_strip;
    return part;
}

struct Stage {
    int group_bytes, inputs_offset, panel_bytes, bytes; // a panel is 64 inputs of every group

    DEVICE explicit Stage(const kl_matmul_arguments &p)
        : group_bytes(min(p.rows, 8) * 128), inputs_offset(p.tiling.strips * p.tiling.strip_bytes),
          panel_bytes(p.tiling.groups * group_bytes),
          bytes(inputs_offset + p.tiling.chunk / 64 * panel_bytes) {
    }
};

// Every block of a cluster may write to a stage, so each is told.
DEVICE void release_in_cluster(const kl_matmul_arguments &p, uint32_t drained) {
    const int blocks = Cluster<true>(p.tiling).size;
    if (!IS_HOPPER) __syncwarp();
    if (KL_LANE < blocks) barrier_arrive_in(KL_LANE, drained);
}

// This is lane `own` of the block's `lanes` that do it.
DEVICE void prefetch_for_next_kernel(const kl_matmul_arguments &p, int own, int lanes) {
    kl_wait_for_previous_kernel();
#pragma unroll 1
    for (int i = blockIdx.x + own * gridDim.x; i < p.prefetch.count; i += lanes * gridDim.x) {
        const size_t index =
            p.prefetch.indices ? min((uint32_t)p.prefetch.indices[i], p.prefetch.last_index) : i;
        prefetch_l2(p.prefetch.first + index * p.prefetch.stride, p.prefetch.bytes);
    }
}

// A warp issues its copies one after another, too slowly for the wide kernel, so WARPS of them may
// take every WARPS-th strip each. They fill the ring while earlier kernels still run. Of two blocks
// with the same strips, each loads every other one for both.
template <bool CLUSTERS, int WARPS, bool HALVES = false>
DEVICE void feed_weights(const kl_matmul_arguments &p, int warp) {
    const int own = KL_LANE * WARPS + warp, offset = own * p.tiling.strip_bytes;
    Ring ring(p.tiling.stages, Stage(p).bytes);
    Tiles<CLUSTERS> tiles(p);
    const auto &cluster = tiles.cluster;
    const uint64_t policy = cache_policy(!p.tiling.keeps_weights);
    while (tiles.next()) {
        const int strip = tiles.first_strip + own, index = part_of(p, strip);
        const kl_gpu_part &part = p.weights.parts[index];
        const bool exists = own < p.tiling.strips && strip < tiles.all_strips;
        const bool loads = exists && (own & cluster.down - 1) == cluster.y;
        const char *from = p.weights.data + tiles.expert * p.weights.expert_bytes + part.offset +
                           (size_t)(strip - part.first_strip) * part.strip_bytes;
        const int codes = exists ? p.tiling.code_bytes[index] : 0;
        const int whole = exists ? p.tiling.header_bytes[index] + codes : 0;
        const int all_codes = __reduce_add_sync(~0U, codes), all = __reduce_add_sync(~0U, whole);
#pragma unroll 1
        for (int done = 0; done < p.inputs; done += p.tiling.chunk, ring.advance()) {
            const bool starts_unit = (done & p.tiling.unit - 1) == 0;
            const int halved = HALVES && done + p.tiling.chunk > p.inputs,
                      bytes = (starts_unit ? whole : codes) >> halved;
            ring.begin_fill((starts_unit ? all : all_codes) >> halved);
            copy(loads, ring.data() + offset, from, bytes, ring.filled(), policy, cluster.down > 1,
                 (1 | 1 << cluster.across) << cluster.x);
            from += bytes;
        }
    }
    end_copies();
    prefetch_for_next_kernel(p, own, 32 * WARPS);
}

// A lane takes a panel. Of two blocks with the same rows, each loads half of it for both.
template <bool CLUSTERS, bool HALVES = false>
DEVICE void feed_inputs(const kl_matmul_arguments &p) {
    const Stage stage(p);
    const int panels = p.tiling.chunk / 64;
    Ring ring(p.tiling.stages, stage.bytes);
    Tiles<CLUSTERS> tiles(p);
    const auto &cluster = tiles.cluster;
    const uint64_t policy = cache_policy(false);
    const size_t panel_stride = (size_t)tiles.all_groups * stage.group_bytes;
    while (tiles.next()) {
        // If the tile has every row, a stage's panels are adjacent and go in one copy.
        const bool adjacent = tiles.groups == tiles.all_groups && tiles.groups == p.tiling.groups;
        const int all = panels * tiles.groups * stage.group_bytes;
        const int bytes = (adjacent ? all : tiles.groups * stage.group_bytes) >> cluster.across / 2;
        const int offset = stage.inputs_offset + KL_LANE * stage.panel_bytes + cluster.x * bytes;
        const char *from = (const char *)p.in + KL_LANE * panel_stride +
                           (tiles.first_group * stage.group_bytes + cluster.x * bytes);
        kl_wait_for_previous_kernel();
#pragma unroll 1
        for (int done = 0; done < p.inputs; done += p.tiling.chunk, ring.advance()) {
            const int halved = HALVES && done + p.tiling.chunk > p.inputs;
            ring.begin_fill(all >> halved);
            copy(KL_LANE < (adjacent ? 1 : panels >> halved), ring.data() + offset, from,
                 adjacent ? bytes >> halved : bytes, ring.filled(), policy, cluster.across > 1,
                 3 << 2 * cluster.y);
            from += panels * panel_stride;
        }
    }
    end_copies();
    // A block must last until the others have released its stages.
#pragma unroll 1
    for (int i = 0; cluster.size > 1 && i < ring.stages; i++, ring.advance())
        ring.wait_until_drained();
}
