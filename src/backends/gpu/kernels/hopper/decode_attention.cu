// `hopper` attention for lone rows, with their norm, rotation and cache write. Grid (head blocks,
// spans). Eight warps score a tile of keys each and then sum 16 dimensions each; a ninth feeds the
// ring. The heads are the columns of every product, so a lane has two of them.
//
// All keys but the row's own come from earlier steps, so they load before the previous kernel has
// ended. With few rows the whole GPU waits for what follows that, so addresses are made before it
// too.
#include "backends/gpu/kernels/hopper/lone_head.cuh"
#include "backends/gpu/kernels/hopper/saved_splits.cuh"

constexpr int HEADS = KL_GPU_BLOCK_HEADS, WARPS = SPLIT_TILES, THREADS = 32 * WARPS;
constexpr int SKEW = 8; // keeps the rows of an ldmatrix in different banks

// 64 dimensions of what ldmatrix reads in place of a tile's slots: the row's own key and value, and
// zeros for later values, which may be NaN. Successive ones lie as far apart as in a tile.
struct alignas(1024) Substitutes {
    uint16_t key[64], value[64], zeros[64];
};

template <int HEAD>
struct Shared {
    Substitutes own[HEAD / 64];
    alignas(16) uint16_t queries[HEADS][HEAD + SKEW], weights[HEADS][KL_SPLIT_KEYS + SKEW];
    alignas(16) float2 tops[HEADS / 2][WARPS + 2];
    FoldPlan folds[HEADS];
};

template <int HEAD>
struct DecodeAttention {
    static constexpr int PARTS = HEAD / 32, BANDS = (HEAD + 127) / 128; // 16 dimensions a warp
    const kl_attention_arguments &p;
    Shared<HEAD> &shared;
    const kl_gpu_span span;
    Ring ring;
    int warp, kv_head, first_head, heads, last_split;

    // A split's results, or several splits' folded, for this lane's dimensions and two heads.
    struct Result {
        float values[BANDS][4] = {}, weight[4] = {}, exponent[2] = {KL_NO_SCORE, KL_NO_SCORE};
    };

    // This lane's rows of ldmatrix: in a stage, and among the substitutes.
    struct Rows {
        uint32_t key, own_key, value, own_value;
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
    }

    // The first wait returns at once, since no stage is released before barrier 1. It is a loop,
    // though, so ptxas cannot move the second up.
    DEVICE void wait_when_prepared() const {
        Ring(p.stages, 0).wait_until_drained();
        kl_wait_for_previous_kernel();
    }

    // ---- The feeding warp ----

    DEVICE void make_own_key() {
        const LoneHead<PARTS> head(p, p.keys, span.row, kv_head, span.position);
        const HeadSource<PARTS> values(p.values, span.row, kv_head, p.head_size, own_element);
        uint16_t *tile = kl_key_tile(&p, span.first_page, kv_head, span.position);
        FOR_UNROLLED (int j = 0; j < PARTS; j++) shared.own[j / 2].zeros[own_element(j % 2)] = 0;
        wait_when_prepared();
        float key[PARTS], value[PARTS];
        values.load(value);
        head.finish(key);
        zero_past_head<PARTS>(value, p.head_size);
        uint16_t narrow_key[PARTS], narrow_value[PARTS];
        kl_round_for_tensor_cores(narrow_key, narrow_value, key, value, PARTS);
        FOR_UNROLLED (int j = 0; j < PARTS; j++) {
            shared.own[j / 2].key[own_element(j % 2)] = narrow_key[j];
            shared.own[j / 2].value[own_element(j % 2)] = narrow_value[j];
        }
        signal_threads(1, THREADS + 32);
        const int slot = span.position % KL_GPU_TILE_KEYS;
        kl_store_in_tile(tile, slot, narrow_key, PARTS, true);
        kl_store_in_tile(tile + KL_GPU_TILE_KEYS * HEAD, slot, narrow_value, PARTS, true);
        if (blockIdx.x == 0) zero_staged_padding(p, span.row, KL_LANE, 32);
    }

    // The ring is full before this waits for the previous kernel. Earlier keys are read in halves
    // of tiles.
    DEVICE void feed() {
        const int stages = 2 * span.split_count, early = min(stages, p.stages);
        const uint16_t *keys;
#pragma unroll 1
        for (int stage = 0; stage < stages; stage++) {
            const int split = span.first_split + stage / 2 * span.split_step;
            const int earlier = min(span.position - split * KL_SPLIT_KEYS, KL_SPLIT_KEYS);
            if (stage % 2 == 0) keys = lane_tile(p, span.first_page, kv_head, split, span.position);
            load_split<HEAD>(ring, keys, stage % 2, KL_CEIL_DIV(earlier, 8) * TILE_BYTES<HEAD> / 2,
                             cache_policy(true));
            if (stage + 1 != early) continue;
            if (span.first_split + (span.split_count - 1) * span.split_step == last_split) {
                make_own_key();
            } else {
                signal_threads(1, THREADS + 32);
            }
        }
        end_copies();
    }

    // ---- The others ----

    DEVICE void prepare_query() {
        float query[PARTS] = {};
        if (warp < heads) {
            const LoneHead<PARTS> head(p, p.queries, span.row, first_head + warp, span.position);
            wait_when_prepared();
            head.finish(query);
        }
        FOR_UNROLLED (int j = 0; j < PARTS; j++)
            shared.queries[warp][own_element(j)] = kl_pack_bf16(query[j], 0);
    }

    DEVICE int key_slot() const {
        return warp * KL_GPU_TILE_KEYS + KL_LANE % 16;
    }

    static DEVICE int value_slot() {
        return KL_LANE / 16 * 8 + KL_LANE % 8;
    }

    DEVICE Rows find_rows() const {
        const int key_dimension = KL_LANE / 16 * 8,
                  dimension = warp * 16 % HEAD + KL_LANE / 8 % 2 * 8;
        Rows rows = {warp * TILE_BYTES<HEAD> +
                         2 * kl_swizzled_index(KL_LANE % 16, key_dimension, HEAD),
                     shared_address(&shared.own[0].key[key_dimension]),
                     2 * kl_swizzled_index(value_slot(), dimension, HEAD),
                     shared_address(&shared.own[dimension / 64].value[dimension % 64])};
        pin(rows.key), pin(rows.value), pin(rows.own_value);
        return rows;
    }

    DEVICE void leave_stage() {
        if (2 * span.split_count > p.stages) ring.release();
        ring.advance();
    }

    // `own_slot` is the row's, counted from the split's start. Later slots get any score.
    DEVICE void score_tile(float *scores, const uint4 *queries, const Rows &rows, int own_slot) {
        const uint32_t at = key_slot() == own_slot ? rows.own_key : ring.data() + rows.key;
        ring.wait_until_filled();
        FOR_UNROLLED (int i = 0; i < HEAD / 16; i++)
            mma(scores, load_matrices((at ^ i % 4 * 32) + i / 4 * sizeof(Substitutes)),
                queries[i / 2], i % 2);
        leave_stage();
    }

    DEVICE void weigh_keys(Result &result, const float *scores, int own_slot) {
        const int key = warp * KL_GPU_TILE_KEYS + KL_LANE / 4, pair = KL_LANE % 4;
        float top[2] = {KL_NO_SCORE, KL_NO_SCORE}, weights[4];
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            if (key + i / 2 * 8 <= own_slot) top[i % 2] = fmaxf(top[i % 2], scores[i]);
        }
        FOR_UNROLLED (int mask = 4; mask < 32; mask *= 2) {
            FOR_UNROLLED (int i = 0; i < 2; i++)
                top[i] = fmaxf(top[i], kl_swap_floats(top[i], mask));
        }
        shared.tops[pair][warp] = {top[0], top[1]};
        sync_threads(2, THREADS);
        FOR_UNROLLED (int other = 0; other < WARPS; other += 2) {
            const float4 two = *(const float4 *)&shared.tops[pair][other];
            top[0] = fmaxf(top[0], fmaxf(two.x, two.z));
            top[1] = fmaxf(top[1], fmaxf(two.y, two.w));
        }
        FOR_UNROLLED (int i = 0; i < 2; i++)
            result.exponent[i] = kl_split_exponent(top[i], p.score_scale);
        FOR_UNROLLED (int i = 0; i < 4; i++)
            weights[i] = key_weight(scores[i], p.score_scale, result.exponent[i % 2]);
        pin(weights); // or else each gets a branch
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            shared.weights[2 * pair + i % 2][key + i / 2 * 8] =
                kl_pack_bf16(key + i / 2 * 8 <= own_slot ? weights[i] : 0.0F, 0);
        }
    }

    DEVICE void sum_values(Result &result, const Rows &rows, int own_slot) {
        uint4 weights[SPLIT_TILES / 2], values[SPLIT_TILES];
        ring.wait_until_filled();
        FOR_UNROLLED (int band = 0; band < BANDS; band++) {
            FOR_UNROLLED (int i = 0; i < SPLIT_TILES; i++) {
                const int before_own = own_slot - value_slot() - i * KL_GPU_TILE_KEYS;
                const uint32_t substitute =
                    rows.own_value + (before_own ? sizeof(Substitutes::value) : 0);
                const uint32_t at =
                    before_own > 0 ? ring.data() + rows.value + i * TILE_BYTES<HEAD> : substitute;
                values[i] = load_transposed_matrices(at + band * 2 * sizeof(Substitutes));
            }
            if (band == 0) {
                sync_threads(2, THREADS);
                FOR_UNROLLED (int i = 0; i < SPLIT_TILES / 2; i++)
                    weights[i] = load_matrices(
                        shared_address(&shared.weights[KL_LANE % 8][i * 32 + KL_LANE / 8 * 8]));
            }
            FOR_UNROLLED (int i = 0; i < SPLIT_TILES; i++) {
                mma(result.values[band], values[i], weights[i / 2], i % 2);
                if (band == 0)
                    mma(result.weight, {BF16_ONES, BF16_ONES, BF16_ONES, BF16_ONES}, weights[i / 2],
                        i % 2);
            }
        }
        leave_stage();
    }

    // `first` is this lane's first word of the row's split 0.
    DEVICE void save(const Result &result, uint32_t *first, int split) const {
        FOR_UNROLLED (int side = 0; side < 2; side++) {
            const bool wanted = KL_LANE % 4 * 2 + side < heads && warp * 16 < HEAD;
            uint32_t *own = first + (uint32_t)(side * (last_split + 1) + split) * SAVED_WORDS<HEAD>;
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

    DEVICE void write_whole_row(const Result &total) const {
        const float inverse[2] = {1.0F / total.weight[0], 1.0F / total.weight[1]};
        FOR_UNROLLED (int i = 0; i < 4 * BANDS; i++) {
            const int head = KL_LANE % 4 * 2 + i % 2;
            const int dimension = i / 4 * 128 + warp * 16 + i / 2 % 2 * 8 + KL_LANE / 4;
            if (head < heads && dimension < p.head_size)
                write_output(p, span.row, (first_head + head) * p.head_size + dimension,
                             total.values[i / 4][i % 4] * inverse[i % 2]);
        }
    }

    DEVICE void attend() {
        const Rows rows = find_rows();
        uint32_t *saved = pinned(saved_splits<HEAD>(p, span, first_head + KL_LANE % 4 * 2) +
                                 (warp * 16 + KL_LANE / 4));
        prepare_query();
        sync_threads(1, THREADS + 32);
        uint4 queries[PARTS];
        FOR_UNROLLED (int i = 0; i < PARTS; i++) {
            queries[i] = load_matrices(
                shared_address(&shared.queries[KL_LANE % 8][i * 32 + KL_LANE / 8 * 8]));
        }
        Result total;
        int split = span.first_split;
#pragma unroll 1
        do {
            const int own_slot = span.position - split * KL_SPLIT_KEYS;
            Result part;
            float scores[4] = {};
            score_tile(scores, queries, rows, own_slot);
            weigh_keys(part, scores, own_slot);
            sum_values(part, rows, own_slot);
            if (span.split_step == 1) {
                fold_into(total, part);
            } else {
                save(part, saved, split);
            }
        } while ((split += span.split_step) <= last_split);
        if (span.split_step == 1) write_whole_row(total);
    }

    DEVICE void run() {
        kl_let_next_kernel_start();
        if (!span.split_step) return; // span 0 always has work, and waits
        ring.init(1, WARPS);
        __syncthreads();
        if (warp == WARPS) return feed();
        if (span.folds && warp < heads)
            shared.folds[warp].template make<HEAD>(p, span, first_head + warp);
        if (span.split_count) attend();
        if (!span.folds) return;
        sync_threads(2, THREADS); // so that the first look finds this block's own splits
        if (warp >= heads) return;
        kl_wait_for_previous_kernel();
        SplitFolder<HEAD>().run(p, shared.folds[warp]);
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
