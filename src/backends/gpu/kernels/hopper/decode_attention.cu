// `hopper` attention for lone rows, with their norm, rotation and cache write. Grid (head blocks,
// spans). Eight warps score a tile of keys each and then sum 16 dimensions each; a ninth feeds the
// ring. The heads are the columns of every product, so a lane has two of them.
//
// All keys but the row's own come from earlier steps, so they load before the previous kernel has
// ended, and the row's own is patched into shared memory.
#include "backends/gpu/kernels/heads.cuh"
#include "backends/gpu/kernels/hopper/saved_splits.cuh"

constexpr int HEADS = KL_GPU_BLOCK_HEADS, WARPS = SPLIT_TILES, THREADS = 32 * WARPS;
constexpr int SKEW = 8; // keeps the rows of an ldmatrix in different banks

template <int HEAD>
struct Shared {
    alignas(16) uint16_t queries[HEADS][HEAD + SKEW], weights[HEADS][KL_SPLIT_KEYS + SKEW];
    alignas(16) uint16_t own_key[HEAD], own_value[HEAD];
    float2 tops[WARPS][HEADS / 2];
    float scratch[WARPS + 1][HEAD];
};

template <int HEAD>
struct DecodeAttention {
    static constexpr int PARTS = HEAD / 32, BANDS = (HEAD + 127) / 128; // 16 dimensions a warp
    const kl_attention_arguments &p;
    Shared<HEAD> &shared;
    const kl_gpu_span span;
    Ring ring;
    int warp, kv_head, first_head, heads, last_split, own_slot;

    // A split's results, or several splits' folded, for this lane's dimensions and two heads.
    struct Result {
        float values[BANDS][4] = {}, weight[4] = {}, exponent[2] = {KL_NO_SCORE, KL_NO_SCORE};
    };

    DEVICE DecodeAttention(const kl_attention_arguments &p, Shared<HEAD> &shared)
        : p(p), shared(shared), span(p.step.spans[blockIdx.y]),
          ring(p.stages, SPLIT_TILES * TILE_BYTES<HEAD>), warp(uniform_warp()) {
        const int group = p.heads / p.kv_heads, blocks = gridDim.x / p.kv_heads;
        const int skipped = blockIdx.x % blocks * HEADS;
        kv_head = blockIdx.x / blocks;
        first_head = kv_head * group + skipped;
        heads = min(group - skipped, HEADS);
        last_split = span.position / KL_SPLIT_KEYS;
        own_slot = span.position % KL_GPU_TILE_KEYS;
    }

    DEVICE int tiles_in(int split) const {
        return min(span.position / KL_GPU_TILE_KEYS + 1 - split * SPLIT_TILES, SPLIT_TILES);
    }

    DEVICE void cache_own_key() {
        const kl_head_factors factors = kl_load_head_factors(&p, &p.keys, span.position, PARTS);
        uint16_t *tile = kl_key_tile(&p, span.first_page, kv_head, span.position);
        kl_wait_for_previous_kernel();
        float key[PARTS], value[PARTS];
        kl_load_head(key, p.keys.buffer, span.row, kv_head, p.head_size, PARTS);
        kl_load_head(value, p.values, span.row, kv_head, p.head_size, PARTS);
        kl_norm_and_rotate(key, shared.scratch[warp], &p.keys, &factors, p.head_size, PARTS);
        uint16_t narrow_key[PARTS], narrow_value[PARTS];
        kl_round_for_tensor_cores(narrow_key, narrow_value, key, value, PARTS);
        FOR_UNROLLED (int j = 0; j < PARTS; j++) {
            shared.own_key[KL_LANE + 32 * j] = narrow_key[j];
            shared.own_value[KL_LANE + 32 * j] = narrow_value[j];
        }
        kl_store_in_tile(tile, own_slot, narrow_key, PARTS, true);
        kl_store_in_tile(tile + KL_GPU_TILE_KEYS * HEAD, own_slot, narrow_value, PARTS, true);
    }

    // The last tile has earlier keys only up to the row's own slot, and is read in halves.
    DEVICE int unread_bytes(int split) const {
        return split == last_split ? (KL_GPU_TILE_KEYS - own_slot) / 8 * TILE_BYTES<HEAD> / 2 : 0;
    }

    // The ring is full before this waits for the previous kernel.
    DEVICE void feed() {
        const int stages = 2 * span.split_count, early = min(stages, p.stages);
        const uint16_t *keys;
#pragma unroll 1
        for (int stage = 0; stage < stages; stage++) {
            const int split = span.first_split + stage / 2 * span.split_step;
            if (stage % 2 == 0) keys = lane_tile(p, span.first_page, kv_head, split, span.position);
            load_split<HEAD>(ring, keys, stage % 2, tiles_in(split), unread_bytes(split),
                             cache_policy(true));
            if (stage + 1 != early) continue;
            if (span.first_split + (span.split_count - 1) * span.split_step == last_split)
                cache_own_key();
            sync_threads(1, THREADS + 32);
        }
        end_copies();
    }

    DEVICE void prepare_query() {
        const kl_head_factors factors = kl_load_head_factors(&p, &p.queries, span.position, PARTS);
        kl_wait_for_previous_kernel();
        float query[PARTS] = {};
        if (warp < heads) {
            kl_load_head(query, p.queries.buffer, span.row, first_head + warp, p.head_size, PARTS);
            kl_norm_and_rotate(query, shared.scratch[warp], &p.queries, &factors, p.head_size,
                               PARTS);
        }
        FOR_UNROLLED (int j = 0; j < PARTS; j++)
            shared.queries[warp][KL_LANE + 32 * j] = kl_to_bf16(query[j]);
    }

    // Eight dimensions of one slot of the last tile in the current stage.
    DEVICE uint4 *in_last_tile(int slot, int eighth) const {
        const int tile = ring.offset() + (tiles_in(last_split) - 1) * TILE_BYTES<HEAD>;
        return (uint4 *)(dynamic_shared + tile + 2 * kl_swizzled_index(slot, 8 * eighth, HEAD));
    }

    DEVICE void leave_stage() {
        if (2 * span.split_count > p.stages) ring.release();
        ring.advance();
    }

    DEVICE void score_tile(float *scores, const uint4 *queries, int split) {
        ring.wait_until_filled();
        if (warp < tiles_in(split)) {
            if (split == last_split && warp == tiles_in(split) - 1 && KL_LANE < HEAD / 8) {
                *in_last_tile(own_slot, KL_LANE) = ((const uint4 *)shared.own_key)[KL_LANE];
            }
            __syncwarp();
            const uint32_t tile = ring.data() + warp * TILE_BYTES<HEAD>;
            FOR_UNROLLED (int first = 0; first < HEAD / 16; first += 4) {
                uint4 keys[4];
                FOR_UNROLLED (int i = 0; i < 4; i++)
                    keys[i] = load_matrices(
                        tile +
                        2 * kl_swizzled_index(KL_LANE % 16, 16 * i + KL_LANE / 16 * 8, HEAD) +
                        first * 256);
                FOR_UNROLLED (int i = 0; i < 4; i++)
                    mma(scores, keys[i], queries[(first + i) / 2], i % 2);
            }
        }
        leave_stage();
    }

    DEVICE void weigh_keys(Result &result, const float *scores, int split) {
        const int key = warp * KL_GPU_TILE_KEYS + KL_LANE / 4, pair = KL_LANE % 4;
        const int visible = span.position + 1 - split * KL_SPLIT_KEYS;
        float top[2] = {KL_NO_SCORE, KL_NO_SCORE};
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            if (key + i / 2 * 8 < visible) top[i % 2] = fmaxf(top[i % 2], scores[i]);
        }
        FOR_UNROLLED (int mask = 4; mask < 32; mask *= 2) {
            FOR_UNROLLED (int i = 0; i < 2; i++)
                top[i] = fmaxf(top[i], kl_swap_floats(top[i], mask));
        }
        if (KL_LANE < 4) shared.tops[warp][pair] = {top[0], top[1]};
        sync_threads(2, THREADS);
        FOR_UNROLLED (int other = 0; other < WARPS; other++) {
            top[0] = fmaxf(top[0], shared.tops[other][pair].x);
            top[1] = fmaxf(top[1], shared.tops[other][pair].y);
        }
        FOR_UNROLLED (int i = 0; i < 2; i++)
            result.exponent[i] = kl_split_exponent(top[i], p.score_scale);
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            const float weight = key_weight(scores[i], p.score_scale, result.exponent[i % 2]);
            shared.weights[2 * pair + i % 2][key + i / 2 * 8] =
                key + i / 2 * 8 < visible ? pack_bf16(weight, 0) : 0;
        }
    }

    DEVICE void sum_values(Result &result, int split) {
        ring.wait_until_filled();
        // The slots after the row's own may hold NaN, which a zero weight would not hide.
#pragma unroll 1
        for (int i = KL_THREAD; split == last_split && i < KL_GPU_TILE_KEYS * HEAD / 8;
             i += THREADS) {
            const int slot = i % KL_GPU_TILE_KEYS, eighth = i / KL_GPU_TILE_KEYS;
            if (slot < own_slot) continue;
            *in_last_tile(slot, eighth) =
                slot == own_slot ? ((const uint4 *)shared.own_value)[eighth] : uint4{};
        }
        sync_threads(2, THREADS);
        const int tiles = tiles_in(split);
        uint4 weights[SPLIT_TILES / 2], values[SPLIT_TILES];
        FOR_UNROLLED (int i = 0; i < SPLIT_TILES / 2; i++) {
            weights[i] = load_matrices(
                shared_address(&shared.weights[KL_LANE % 8][i * 32 + KL_LANE / 8 * 8]));
        }
        FOR_UNROLLED (int band = 0; band < BANDS; band++) {
            if (warp * 16 >= HEAD) break;
            const uint32_t at =
                ring.data() + 2 * kl_swizzled_index(KL_LANE / 16 * 8 + KL_LANE % 8,
                                                    band * 128 + warp * 16 + KL_LANE / 8 % 2 * 8,
                                                    HEAD);
            FOR_UNROLLED (int i = 0; i < SPLIT_TILES; i++) {
                values[i] = load_transposed_matrices(at + min(i, tiles - 1) * TILE_BYTES<HEAD>);
            }
            FOR_UNROLLED (int i = 0; i < SPLIT_TILES; i++) {
                if (i >= tiles) break;
                mma(result.values[band], values[i], weights[i / 2], i % 2);
                if (band == 0)
                    mma(result.weight, {BF16_ONES, BF16_ONES, BF16_ONES, BF16_ONES}, weights[i / 2],
                        i % 2);
            }
        }
        leave_stage();
    }

    // Calls visit(head, dimension, value, which of the lane's two heads) for each of its values.
    template <class Visit>
    DEVICE void for_each_value(const Result &result, Visit visit) const {
        FOR_UNROLLED (int i = 0; i < 4 * BANDS; i++) {
            const int head = KL_LANE % 4 * 2 + i % 2;
            const int dimension = i / 4 * 128 + warp * 16 + i / 2 % 2 * 8 + KL_LANE / 4;
            if (head < heads && dimension < p.head_size)
                visit(first_head + head, dimension, result.values[i / 4][i % 4], i % 2);
        }
    }

    DEVICE void save(const Result &result, int split) const {
        const int head = KL_LANE % 4 * 2;
        FOR_UNROLLED (int side = 0; side < 2; side++) {
            const bool wanted = head + side < heads && warp * 16 < HEAD;
            uint32_t *own = pinned(saved_split<HEAD>(p, span, first_head + head + side, split) +
                                   warp * 16 + KL_LANE / 4);
            FOR_UNROLLED (int i = side; i < 4 * BANDS; i += 2)
                save_if(wanted, own + i / 4 * 128 + i / 2 % 2 * 8, result.values[i / 4][i % 4]);
            save_if(wanted && KL_THREAD < 4, own + HEAD, result.exponent[side]);
            save_if(wanted && KL_THREAD < 4, own + HEAD + 1, result.weight[side]);
        }
    }

    static DEVICE void fold_into(Result &total, const Result &part) {
        FOR_UNROLLED (int side = 0; side < 2; side++) {
            const kl_fold fold = kl_fold_scales(total.exponent[side], part.exponent[side]);
            total.exponent[side] = fold.exponent;
            total.weight[side] = kl_fold_in(total.weight[side], part.weight[side], fold);
            FOR_UNROLLED (int i = side; i < 4 * BANDS; i += 2) {
                total.values[i / 4][i % 4] =
                    kl_fold_in(total.values[i / 4][i % 4], part.values[i / 4][i % 4], fold);
            }
        }
    }

    DEVICE void attend() {
        prepare_query();
        sync_threads(1, THREADS + 32);
        uint4 queries[PARTS];
        FOR_UNROLLED (int i = 0; i < PARTS; i++) {
            queries[i] = load_matrices(
                shared_address(&shared.queries[KL_LANE % 8][i * 32 + KL_LANE / 8 * 8]));
        }
        if (blockIdx.x == 0 && span.first_split == 0)
            zero_staged_padding(p, span.row, KL_THREAD, THREADS);
        Result total;
#pragma unroll 1
        for (int split = span.first_split; split <= last_split; split += span.split_step) {
            Result part;
            float scores[4] = {};
            score_tile(scores, queries, split);
            weigh_keys(part, scores, split);
            sum_values(part, split);
            if (span.split_step == 1) {
                fold_into(total, part);
            } else {
                save(part, split);
            }
        }
        if (span.split_step > 1) return;
        const float inverse[2] = {1.0F / total.weight[0], 1.0F / total.weight[1]};
        for_each_value(total, [&](int head, int dimension, float value, int side) {
            write_output(p, span.row, head * p.head_size + dimension, value * inverse[side]);
        });
    }

    DEVICE void run() {
        kl_let_next_kernel_start();
        if (!span.split_step) return; // span 0 always has work, and waits
        ring.init(1, WARPS);
        __syncthreads();
        if (warp == WARPS) return feed();
        if (span.split_count) attend();
        const kl_gpu_span &again = p.step.spans[blockIdx.y]; // which saves keeping it in registers
        if (!again.folds) return;
        sync_threads(2, THREADS); // so that the first look finds this block's own splits
        if (warp >= heads) return;
        kl_wait_for_previous_kernel();
        SplitFolder<HEAD>().run(p, again, first_head + warp);
    }
};

#define DECODE_KERNEL(head)                                                                        \
    extern "C" __global__ void __launch_bounds__(THREADS + 32, head > 128 ? 1 : 2)                 \
        IN_SET(decode_attention_##head)(const __grid_constant__ kl_attention_arguments p) {        \
        __shared__ Shared<head> shared;                                                            \
        DecodeAttention<head>(p, shared).run();                                                    \
    }

DECODE_KERNEL(64)
DECODE_KERNEL(128)
DECODE_KERNEL(256)
