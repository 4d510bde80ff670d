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
    int warp;
    uint32_t group;
    int kv_head, first_dimension, last_position;

    // A lane has two queries, 8 apart. Entry i of an array of sums is for query i / 2 % 2.
    int positions[2];
    float values[WIDTH / 2] = {}, weight[2] = {}, exponent[2] = {KL_NO_SCORE, KL_NO_SCORE};

    DEVICE explicit PrefillAttention(const kl_attention_arguments &p)
        : p(p), tile(share_of(p.step.query_tiles[blockIdx.y])),
          segment(p.step.rows[tile.first_row]), ring(p.stages, SPLIT_BYTES), warp(uniform_warp()),
          group((uint32_t)p.heads / p.kv_heads), kv_head(blockIdx.x / SHARES / PASSES),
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
#pragma unroll 1
        for (int split = 0; split <= last_position / KL_SPLIT_KEYS; split++) {
            const uint16_t *keys = lane_tile(p, segment.first_page, kv_head, split, last_position);
            load_split<HEAD>(ring, keys, false, SPLIT_TILES * TILE_BYTES<HEAD>,
                             cache_policy(false));
            load_split<HEAD>(ring, keys, true, SPLIT_TILES * TILE_BYTES<HEAD>, cache_policy(false));
        }
        end_copies();
    }

    // Queries past the tile's last repeat it.
    DEVICE void load_queries() {
        const int query = warp * 16 + KL_LANE % 16, source = min(query, tile.query_count - 1);
        const int rows = p.step.row_count, first = head_of(source) * HEAD + KL_LANE / 16 * 8;
        const uint4 *from = pinned(
            (const uint4 *)(p.narrow_queries + kl_staged_index(row_of(source), first, rows)));
        const size_t panel = kl_staged_index(0, 64, rows) / 8;
        unsigned char *to = dynamic_shared + queries_offset();
        kl_wait_for_previous_kernel();
        uint4 pieces[HEAD / 16];
        FOR_UNROLLED (int i = 0; i < HEAD / 16; i++)
            pieces[i] = __ldcg(from + i / 4 * panel + i % 4 * 2 * min(rows, 8));
        FOR_UNROLLED (int i = 0; i < HEAD / 16; i++) {
            *(uint4 *)(to + 2 * kl_swizzled_index(query, 16 * i + KL_LANE / 16 * 8, HEAD)) =
                pieces[i];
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

    DEVICE void score(float (&sums)[KL_SPLIT_KEYS / 2]) {
        const uint32_t own_queries = ring.base + queries_offset() + warp / 4 * 8 * GROUP_BYTES;
        const auto queries = swizzled_descriptor(own_queries, GROUP_BYTES);
        const auto keys = swizzled_descriptor(ring.data(), GROUP_BYTES);
        ring.wait_until_filled();
        wgmma_begin();
        FOR_UNROLLED (int step = 0; step < HEAD / 16; step++) {
            const int eighths = kl_swizzled_index(0, 16 * step, HEAD) / 8;
            wgmma_from_shared<KL_SPLIT_KEYS>(sums, queries + eighths, keys + eighths, step);
        }
        wgmma_end<0>();
        pin(sums);
        release_stage();
    }

    // A split that a query cannot see has no weight and the lowest exponent, so it folds to
    // nothing.
    DEVICE void weigh(uint32_t *weights, kl_fold *folds, float (&sums)[KL_SPLIT_KEYS / 2],
                      int split, bool is_masked) {
        const int first_key = split * KL_SPLIT_KEYS + KL_LANE % 4 * 2;
        const int reach[2] = {positions[0] - first_key, positions[1] - first_key};
        auto hidden = [&](int i) { return i / 4 * 8 + i % 2 > reach[i / 2 % 2]; };
        if (is_masked) {
            FOR_UNROLLED (int i = 0; i < KL_SPLIT_KEYS / 2; i++) {
                if (hidden(i)) sums[i] = KL_NO_SCORE;
            }
            pin(sums);
        }
        float tops[2][4], top[2];
        FOR_UNROLLED (int i = 0; i < KL_SPLIT_KEYS / 2; i++) {
            float &own = tops[i / 2 % 2][i / 4 % 4];
            own = fmaxf(i < 16 && i % 2 == 0 ? KL_NO_SCORE : own, sums[i]);
        }
        FOR_UNROLLED (int side = 0; side < 2; side++) {
            top[side] =
                fmaxf(fmaxf(tops[side][0], tops[side][1]), fmaxf(tops[side][2], tops[side][3]));
            FOR_UNROLLED (int mask = 1; mask < 4; mask *= 2)
                top[side] = fmaxf(top[side], kl_swap_floats(top[side], mask));
            top[side] = kl_split_exponent(top[side], p.score_scale);
            folds[side] = kl_fold_scales(exponent[side], top[side]);
            exponent[side] = folds[side].exponent;
        }
        FOR_UNROLLED (int i = 0; i < KL_SPLIT_KEYS / 4; i++) {
            weights[i] = kl_pack_bf16(key_weight(sums[2 * i], p.score_scale, top[i % 2]),
                                      key_weight(sums[2 * i + 1], p.score_scale, top[i % 2]));
        }
        if (!is_masked) return;
        FOR_UNROLLED (int i = 0; i < KL_SPLIT_KEYS / 4; i++) {
            const int visible = reach[i % 2] + 1 - i / 2 * 8;
            weights[i] &= ~__funnelshift_lc(0, ~0U, 16 * max(visible, 0));
            asm volatile("" : "+r"(weights[i]));
        }
    }

    DEVICE void sum_values(const uint32_t *weights, const kl_fold *folds) {
        const auto ones = matrix_descriptor(ring.base + Ring::SPARE_OFFSET, 128, 128);
        const auto tiles = swizzled_descriptor(ring.data() + first_dimension * 16, GROUP_BYTES);
        float weight_sums[4] = {}, weighted[WIDTH / 2];
        ring.wait_until_filled();
        pin(weight_sums);
        wgmma_begin();
        FOR_UNROLLED (int i = 0; i < SPLIT_TILES; i++) {
            const uint4 fragment = {weights[4 * i], weights[4 * i + 1], weights[4 * i + 2],
                                    weights[4 * i + 3]};
            wgmma<WIDTH, 1>(weighted, fragment, tiles + i * TILE_BYTES<HEAD> / 16, i);
            wgmma<8>(weight_sums, fragment, ones, i);
        }
        wgmma_end<0>();
        pin(weighted), pin(weight_sums);
        release_stage();
        FOR_UNROLLED (int i = 0; i < WIDTH / 2; i++)
            values[i] = kl_fold_in(values[i], weighted[i], folds[i / 2 % 2]);
        FOR_UNROLLED (int side = 0; side < 2; side++)
            weight[side] = kl_fold_in(weight[side], weight_sums[2 * side], folds[side]);
    }

    // Where a head is whole panels of a staged buffer, the addresses are a constant apart.
    DEVICE void stage_whole_heads() const {
        const size_t panel = kl_staged_index(0, 64, p.step.row_count) / 2;
        FOR_UNROLLED (int side = 0; side < 2; side++) {
            const int query = own_query(side), column = head_of(query) * HEAD + first_dimension;
            uint32_t *to =
                (uint32_t *)(p.staged + kl_staged_index(row_of(query), column, p.step.row_count)) +
                KL_LANE % 4;
            const float inverse = 1.0F / weight[side];
            FOR_UNROLLED (int i = 0; i < WIDTH / 8; i++) {
                store_if(query < tile.query_count, to + i / 8 * panel + i % 8 * 32,
                         kl_pack_bf16(values[4 * i + 2 * side] * inverse,
                                      values[4 * i + 2 * side + 1] * inverse));
            }
        }
    }

    DEVICE void write_results() const {
        if (p.staged_width == p.heads * HEAD && p.head_size == HEAD && p.step.row_count >= 8)
            return stage_whole_heads();
        const float inverse[2] = {1.0F / weight[0], 1.0F / weight[1]};
        const int rows[2] = {row_of(own_query(0)), row_of(own_query(1))};
        const int heads[2] = {head_of(own_query(0)), head_of(own_query(1))};
#pragma unroll 1
        for (int i = 0; i < WIDTH / 16; i++) {
            float piece[8];
            take_piece(piece, values, i, [&](int j) { return inverse[j / 2 % 2]; });
            FOR_UNROLLED (int j = 0; j < 4; j++) {
                const int side = j % 2,
                          dimension = first_dimension + i * 16 + j / 2 * 8 + KL_LANE % 4 * 2;
                if (own_query(side) >= tile.query_count || dimension >= p.head_size) continue;
                write_outputs(p, rows[side], heads[side] * p.head_size + dimension, piece[2 * j],
                              piece[2 * j + 1]);
            }
        }
        FOR_UNROLLED (int side = 0; side < 2; side++) {
            if (own_query(side) < tile.query_count && heads[side] == 0 && first_dimension == 0)
                zero_staged_padding(p, rows[side], KL_LANE % 4, 4);
        }
    }

    DEVICE void attend() {
        FOR_UNROLLED (int side = 0; side < 2; side++)
            positions[side] = min(position_of(own_query(side)), last_position);
        const int unmasked_splits = (position_of(0) + 1) / KL_SPLIT_KEYS;
        load_queries();
#pragma unroll 1
        for (int split = 0; split <= last_position / KL_SPLIT_KEYS; split++) {
            float sums[KL_SPLIT_KEYS / 2];
            score(sums);
            // The warpgroups take turns, so that one weighs while the other multiplies.
            if (WARPS > 4 && (split || warp >= 4)) sync_threads(3 + warp / 4, 256);
            pin(sums);
            uint32_t weights[KL_SPLIT_KEYS / 4];
            kl_fold folds[2];
            weigh(weights, folds, sums, split, split >= unmasked_splits);
            if (WARPS > 4 && (split < last_position / KL_SPLIT_KEYS || warp < 4))
                signal_threads(4 - warp / 4, 256);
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
