// `hopper` attention for segments of several rows. Grid (KV heads * passes * shares, query tiles).
// A warpgroup takes 64 queries, and one more warp feeds the ring, which the queries follow in
// shared memory. Registers hold 128 dimensions of the result, so a wider head takes two passes,
// each in a block of its own.
#include "backends/gpu/kernels/hopper/attention.cuh"
#ifdef KL_MMA_SET
#include "backends/gpu/kernels/hopper/wgmma_by_mma.cuh"
#else
#include "backends/gpu/kernels/hopper/wgmma.cuh"
#endif

// Only Hopper has the shared memory and the registers for two warpgroups in a block.
constexpr int WARPS = IS_HOPPER ? 8 : 4, QUERIES = 16 * WARPS,
              SHARES = KL_GPU_TILE_QUERIES / QUERIES;

DEVICE kl_gpu_query_tile share_of(kl_gpu_query_tile tile) {
    if (SHARES == 1) return tile;
    const int skipped = blockIdx.x % SHARES * QUERIES;
    return {tile.first_row, tile.first_query + skipped, min(tile.query_count - skipped, QUERIES)};
}

template <int HEAD>
struct PrefillAttention {
    static constexpr int WIDTH = HEAD < 128 ? HEAD : 128, PASSES = HEAD / WIDTH;
    static constexpr int SPLIT_BYTES = SPLIT_TILES * TILE_BYTES<HEAD>, GROUP_BYTES = 16 * HEAD;
    const kl_attention_arguments &p;
    const kl_gpu_query_tile tile;
    const kl_gpu_row segment; // its first row
    Ring ring;
    int warp, group, kv_head, first_dimension, last_position;

    // A lane has two queries, 8 apart. Entry i of an array of sums is for query i / 2 % 2.
    int positions[2];
    float values[WIDTH / 2] = {}, weight[2] = {}, exponent[2] = {KL_NO_SCORE, KL_NO_SCORE};
    float sums[KL_SPLIT_KEYS / 2] = {}; // a split's scores, and later its weighted values

    DEVICE explicit PrefillAttention(const kl_attention_arguments &p)
        : p(p), tile(share_of(p.step.query_tiles[blockIdx.y])),
          segment(p.step.rows[tile.first_row]), ring(p.stages, SPLIT_BYTES), warp(uniform_warp()),
          group(p.heads / p.kv_heads), kv_head(blockIdx.x / SHARES / PASSES),
          first_dimension(blockIdx.x / SHARES % PASSES * WIDTH),
          last_position(position_of(tile.query_count - 1)) {
    }

    DEVICE int row_of(int query) const {
        return tile.first_row + (tile.first_query + query) / group;
    }
    DEVICE int head_of(int query) const {
        return kv_head * group + (tile.first_query + query) % group;
    }
    DEVICE int position_of(int query) const {
        return segment.position + (tile.first_query + query) / group;
    }
    DEVICE int own_query(int side) const {
        return warp * 16 + side * 8 + KL_LANE / 4;
    }
    DEVICE int queries_offset() const {
        return KL_GPU_RING_HEADER + p.stages * SPLIT_BYTES;
    }

    DEVICE void feed() {
        kl_wait_for_previous_kernel();
        for (int split = 0; split <= last_position / KL_SPLIT_KEYS; split++) {
            const uint16_t *keys = lane_tile(p, segment.first_page, kv_head, split, last_position);
            load_split<HEAD>(ring, keys, false, SPLIT_TILES, cache_policy(false));
            load_split<HEAD>(ring, keys, true, SPLIT_TILES, cache_policy(false));
        }
        end_copies();
    }

    // Queries past the tile's last repeat it.
    DEVICE void load_queries() {
        const int query = warp * 16 + KL_LANE % 16, source = min(query, tile.query_count - 1);
        const uint4 *from =
            (const uint4 *)(p.narrow_queries +
                            ((size_t)row_of(source) * p.heads + head_of(source)) * HEAD);
        unsigned char *to = dynamic_shared + queries_offset();
        kl_wait_for_previous_kernel();
        uint4 pieces[HEAD / 16];
        FOR_UNROLLED (int i = 0; i < HEAD / 16; i++)
            pieces[i] = __ldcg(from + 2 * i + KL_LANE / 16);
        FOR_UNROLLED (int i = 0; i < HEAD / 16; i++) {
            *(uint4 *)(to + 2 * kl_tile_index(query, 16 * i + KL_LANE / 16 * 8, HEAD)) = pieces[i];
        }
        proxy_fence();
        sync_threads(1 + warp / 4, 128);
    }

    // wgmma reads through the same proxy as the refill writes, so this needs no fence.
    DEVICE void release_stage() {
        if (!IS_HOPPER) __syncwarp();
        if (KL_LANE == 0) barrier_arrive(ring.drained());
        ring.advance();
    }

    DEVICE void score() {
        const uint32_t own_queries = ring.base + queries_offset() + warp / 4 * 8 * GROUP_BYTES;
        const auto queries = matrix_descriptor(own_queries, 128, GROUP_BYTES);
        const auto keys = matrix_descriptor(ring.data(), 128, GROUP_BYTES);
        ring.wait_until_filled();
        wgmma_begin();
        FOR_UNROLLED (int step = 0; step < HEAD / 16; step++) {
            wgmma_from_shared(sums, queries + step * 256 / 16, keys + step * 256 / 16, step);
        }
        wgmma_end<0>();
        pin(sums);
        release_stage();
    }

    // A split that a query cannot see has no weight and the lowest exponent, so it folds to
    // nothing.
    template <bool MASKED>
    DEVICE void weigh(uint32_t *weights, kl_fold *folds, int split) {
        const int first_key = split * KL_SPLIT_KEYS + KL_LANE % 4 * 2;
        const int reach[2] = {positions[0] - first_key, positions[1] - first_key};
        auto hidden = [&](int i) { return MASKED && i / 4 * 8 + i % 2 > reach[i / 2 % 2]; };
        float top[2] = {KL_NO_SCORE, KL_NO_SCORE};
        FOR_UNROLLED (int i = 0; i < KL_SPLIT_KEYS / 2; i++) {
            if (!hidden(i)) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], sums[i]);
        }
        FOR_UNROLLED (int side = 0; side < 2; side++) {
            FOR_UNROLLED (int mask = 1; mask < 4; mask *= 2)
                top[side] = fmaxf(top[side], kl_swap_floats(top[side], mask));
            top[side] = kl_split_exponent(top[side], p.score_scale);
            folds[side] = kl_fold_scales(exponent[side], top[side]);
            exponent[side] = folds[side].exponent;
        }
        auto weight_of = [&](int i) {
            const float unmasked = key_weight(sums[i], p.score_scale, top[i / 2 % 2]);
            return hidden(i) ? 0.0F : unmasked;
        };
        FOR_UNROLLED (int i = 0; i < KL_SPLIT_KEYS / 4; i++)
            weights[i] = pack_bf16(weight_of(2 * i), weight_of(2 * i + 1));
    }

    DEVICE void sum_values(const uint32_t *weights, const kl_fold *folds) {
        const auto ones = matrix_descriptor(ring.base + Ring::SPARE_OFFSET, 128, 128);
        const auto tiles = matrix_descriptor(ring.data() + first_dimension * 16, GROUP_BYTES, 128);
        float weight_sums[4] = {};
        ring.wait_until_filled();
        pin(weight_sums);
        wgmma_begin();
        FOR_UNROLLED (int i = 0; i < SPLIT_TILES; i++) {
            const uint4 fragment = {weights[4 * i], weights[4 * i + 1], weights[4 * i + 2],
                                    weights[4 * i + 3]};
            wgmma<WIDTH, 1>(sums, fragment, tiles + i * TILE_BYTES<HEAD> / 16, i);
            wgmma<8>(weight_sums, fragment, ones, i);
        }
        wgmma_end<0>();
        pin(sums), pin(weight_sums);
        release_stage();
        FOR_UNROLLED (int i = 0; i < WIDTH / 2; i++)
            values[i] = kl_fold_in(values[i], sums[i], folds[i / 2 % 2]);
        FOR_UNROLLED (int side = 0; side < 2; side++)
            weight[side] = kl_fold_in(weight[side], weight_sums[2 * side], folds[side]);
    }

    DEVICE void write_results() const {
        FOR_UNROLLED (int side = 0; side < 2; side++) {
            const int query = own_query(side), row = row_of(query), head = head_of(query);
            if (query >= tile.query_count) continue;
            const float inverse = 1.0F / weight[side];
            FOR_UNROLLED (int i = 0; i < WIDTH / 8; i++) {
                const int dimension = first_dimension + i * 8 + KL_LANE % 4 * 2;
                if (dimension >= p.head_size) continue;
                write_outputs(p, row, head * p.head_size + dimension,
                              values[4 * i + 2 * side] * inverse,
                              values[4 * i + 2 * side + 1] * inverse);
            }
            if (head == 0 && first_dimension == 0) zero_staged_padding(p, row, KL_LANE % 4, 4);
        }
    }

    DEVICE void attend() {
        FOR_UNROLLED (int side = 0; side < 2; side++)
            positions[side] = min(position_of(own_query(side)), last_position);
        const int unmasked_splits = (position_of(0) + 1) / KL_SPLIT_KEYS;
        load_queries();
        for (int split = 0; split <= last_position / KL_SPLIT_KEYS; split++) {
            // The second warpgroup starts late, so that one weighs while the other multiplies.
            if (WARPS > 4 && split == 0 && warp >= 4) sync_threads(3, 256);
            score();
            if (WARPS > 4 && split == 0 && warp < 4) signal_threads(3, 256);
            uint32_t weights[KL_SPLIT_KEYS / 4];
            kl_fold folds[2];
            if (split < unmasked_splits) {
                weigh<false>(weights, folds, split);
            } else {
                weigh<true>(weights, folds, split);
            }
            sum_values(weights, folds);
        }
        write_results();
    }

    DEVICE void run() {
        if (SHARES > 1 && tile.query_count <= 0) return;
        ring.init(1, WARPS);
        if (KL_THREAD < 64)
            ((uint32_t *)(dynamic_shared + Ring::SPARE_OFFSET))[KL_THREAD] = BF16_ONES;
        proxy_fence();
        __syncthreads();
        kl_let_next_kernel_start();
        if (warp >= WARPS) {
            give_up_registers();
            if (warp == WARPS) feed();
        } else {
            take_registers();
            attend();
        }
    }
};

#define PREFILL_KERNEL(head)                                                                       \
    extern "C" __global__ void __launch_bounds__(IS_HOPPER ? 384 : 160, 1)                         \
        IN_SET(prefill_attention_##head)(const __grid_constant__ kl_attention_arguments p) {       \
        PrefillAttention<head>(p).run();                                                           \
    }

PREFILL_KERNEL(64)
PREFILL_KERNEL(128)
PREFILL_KERNEL(256)
