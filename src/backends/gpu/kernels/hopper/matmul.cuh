// What the two `hopper` matmuls share. In both, one warp runs a strip's chains over the whole of
// the inputs, so the tiling cannot change a bit, and another warp feeds the ring. A stage holds
// CHUNK inputs: [strip][CHUNK / 8][16][8] weights, then [CHUNK / 64][group][8][rows][8] inputs.
#pragma once

#include "backends/gpu/kernels/hopper/instructions.cuh"

template <int DTYPE>
constexpr int STEP_BYTES = 16 * KL_GPU_STRIP *(DTYPE == KL_F32 ? 4 : 2); // of a strip

// The BF16 fragment of one step of a strip. This is all that a kernel knows of a stored type.
template <int DTYPE>
DEVICE uint4 load_weight_fragment(uint32_t at) {
    uint32_t pairs[4];
    if constexpr (DTYPE == KL_F32) {
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            float low, high;
            asm volatile("ld.shared.v2.f32 {%0,%1}, [%2];"
                         : "=f"(low), "=f"(high)
                         : "r"(at + i * 256 + KL_LANE * 8)
                         : "memory");
            pairs[i] = pack_bf16(low, high);
        }
    } else {
        const uint4 stored = load_matrices(at + KL_LANE * 16);
        if constexpr (DTYPE == KL_BF16) return stored;
        const uint32_t halves[4] = {stored.x, stored.y, stored.z, stored.w};
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            pairs[i] =
                pack_bf16(kl_native_from_f16(halves[i]), kl_native_from_f16(halves[i] >> 16));
        }
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// This block's tiles, in order. Blocks that run together share weights and a band of rows.
struct Tiles {
    const kl_matmul_tiling &tiling;
    int all_strips, all_groups, across, down, index = blockIdx.x, first_strip, first_group;

    DEVICE explicit Tiles(const kl_matmul_arguments &p)
        : tiling(p.tiling), all_strips(p.outputs / KL_GPU_STRIP),
          all_groups(KL_CEIL_DIV(p.rows, 8)), across(KL_CEIL_DIV(all_strips, tiling.strips)),
          down(KL_CEIL_DIV(all_groups, tiling.groups)) {
        locate();
    }
    DEVICE bool done() const {
        return index >= across * down;
    }
    DEVICE void next() {
        index += gridDim.x;
        if (!done()) locate();
    }
    DEVICE void locate() {
        const int above = index / (tiling.band * across) * tiling.band,
                  within = index - above * across;
        const int height = min(tiling.band, down - above);
        first_strip = within / height * tiling.strips;
        first_group = (above + within % height) * tiling.groups;
    }
};

template <int DTYPE, int CHUNK>
struct Stage {
    static constexpr int STRIP_BYTES = CHUNK / 16 * STEP_BYTES<DTYPE>;
    int group_bytes, inputs_offset, panel_bytes, bytes; // a panel is 64 inputs of every group

    DEVICE explicit Stage(const kl_matmul_arguments &p)
        : group_bytes(min(p.rows, 8) * 128), inputs_offset(p.tiling.strips * STRIP_BYTES),
          panel_bytes(p.tiling.groups * group_bytes),
          bytes(inputs_offset + CHUNK / 64 * panel_bytes) {
    }
};

// A feeding warp's place in its work. A warp issues its copies one after another, too slowly for
// the wide kernel, so WARPS of them may take every WARPS-th strip and panel each.
template <int DTYPE, int CHUNK, int WARPS>
struct Feed {
    const kl_matmul_arguments &p;
    const Stage<DTYPE, CHUNK> stage;
    const int part, piece;
    Tiles tiles;
    Ring ring;
    int chunk = 0;

    DEVICE Feed(const kl_matmul_arguments &p, int part)
        : p(p), stage(p), part(part), piece(KL_LANE * WARPS + part), tiles(p),
          ring(p.tiling.stages, stage.bytes) {
    }
    DEVICE int share_of(int pieces) const {
        return (pieces + WARPS - 1 - part) / WARPS;
    }
    // If the tile has every row, a stage's panels are adjacent and go in one copy.
    DEVICE int input_copies() const {
        return p.tiling.groups == tiles.all_groups ? 1 : CHUNK / 64;
    }
    DEVICE int input_bytes() const {
        const int groups = min(p.tiling.groups, tiles.all_groups - tiles.first_group);
        return groups * stage.group_bytes * (input_copies() == 1 ? CHUNK / 64 : 1);
    }
    DEVICE void load_weights() const {
        const int strips = min(p.tiling.strips, tiles.all_strips - tiles.first_strip);
        ring.begin_fill(share_of(strips) * stage.STRIP_BYTES +
                        share_of(input_copies()) * input_bytes());
        if (piece >= strips) return;
        const size_t index = (size_t)(tiles.first_strip + piece) * (p.inputs / CHUNK) + chunk;
        bulk_copy(ring.data() + piece * stage.STRIP_BYTES,
                  (const char *)p.weights + index * stage.STRIP_BYTES, stage.STRIP_BYTES,
                  ring.filled(), cache_policy(tiles.down == 1));
    }
    DEVICE void load_inputs() const {
        if (piece >= input_copies()) return;
        const size_t group =
            (size_t)(chunk * (CHUNK / 64) + piece) * tiles.all_groups + tiles.first_group;
        bulk_copy(ring.data() + stage.inputs_offset + piece * stage.panel_bytes,
                  (const char *)p.in + group * stage.group_bytes, input_bytes(), ring.filled(),
                  cache_policy(false));
    }
    DEVICE void advance() {
        ring.advance();
        if (++chunk == p.inputs / CHUNK) chunk = 0, tiles.next();
    }
};

// Fills the ring with weights while earlier kernels still run.
template <int DTYPE, int CHUNK, int WARPS>
DEVICE void feed_ring(const kl_matmul_arguments &p, int part) {
    Feed<DTYPE, CHUNK, WARPS> feed(p, part), late = feed;
    int early = 0;
    for (; early < p.tiling.stages && !feed.tiles.done(); early++, feed.advance())
        feed.load_weights();
    kl_wait_for_previous_kernel();
    for (; early; early--, late.advance()) late.load_inputs();
    for (; !feed.tiles.done(); feed.advance()) feed.load_weights(), feed.load_inputs();
    for (int i = blockIdx.x + feed.piece * gridDim.x; i < p.prefetch.count;
         i += 32 * WARPS * gridDim.x) {
        prefetch_l2(p.prefetch.first + (size_t)i * p.prefetch.stride, p.prefetch.bytes);
    }
}

// kl_swiglu without the branch that a division brings. For a normal number whose reciprocal is
// normal, one Newton step on the hardware's estimate is the correctly rounded reciprocal.
DEVICE float swiglu(float gate, float up) {
    const float denominator = kl_sigmoid_denominator(gate);
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(denominator));
    return gate * fmaf(estimate, fmaf(-denominator, estimate, 1.0F), estimate) * up;
}

// Turns a strip's sums into results, a group of 8 rows at a time; `group` counts from the first
// one. A lane holds two outputs, 8 apart, of two neighbouring rows. Buffers have room for whole
// groups, and the rows that fill the last one affect no others. Adding -0 and multiplying by 1
// change nothing.
struct Epilogue {
    const kl_matmul_arguments &p;
    int groups; // that exist, from the first on
    bool stages_row;
    float bias[2], gain[2], *out, *squares;
    uint32_t *staged;

    DEVICE Epilogue(const kl_matmul_arguments &p, int strip, int first_group)
        : p(p), groups(KL_CEIL_DIV(p.rows, 8) - first_group), stages_row(KL_LANE / 4 < p.rows) {
        const int output = strip * KL_GPU_STRIP + KL_LANE / 4, row = first_row(first_group);
        FOR_UNROLLED (int i = 0; i < 2; i++) {
            bias[i] = p.bias ? p.bias[output + 8 * i] : -0.0F;
            gain[i] = p.next_gain ? p.next_gain[output + 8 * i] : 1.0F;
        }
        out = kl_element(p.out, row, output);
        squares = p.next_squares +
                  kl_squares_index(row + KL_LANE / 4 % 2, strip, p.outputs / KL_GPU_STRIP);
        const int column = strip * (p.out.data ? KL_GPU_STRIP : KL_GPU_STRIP / 2);
        staged =
            (uint32_t *)(p.staged + kl_staged_index(first_group * 8, column, p.rows)) + KL_LANE;
    }
    static DEVICE int first_row(int group) {
        return group * 8 + KL_LANE % 4 * 2;
    }
    DEVICE float *out_of(int group) const {
        return out + group * 8 * p.out.stride;
    }
    DEVICE float4 load_residual(int group) const {
        const float4 nothing = {-0.0F, -0.0F, -0.0F, -0.0F};
        return p.adds_to_output && group < groups ? __ldcg((const float4 *)out_of(group)) : nothing;
    }
    DEVICE float product(const float *sums, float2 inverse_rms, int i) const {
        return sums[i] * (i % 2 ? inverse_rms.y : inverse_rms.x) + bias[i / 2];
    }
    // `first` and `second` are this lane's two rows of one 8 x 8 block of the strip.
    DEVICE void stage(int group, int block, float first, float second) const {
        const uint32_t pair = transpose_matrix(pack_bf16(first, second));
        if (stages_row && group < groups) (staged + block * min(p.rows, 8) * 4)[group * 256] = pair;
    }

    DEVICE void finish_swiglu(const float *sums, float2 inverse_rms, int group) const {
        stage(group, 0, swiglu(product(sums, inverse_rms, 0), product(sums, inverse_rms, 2)),
              swiglu(product(sums, inverse_rms, 1), product(sums, inverse_rms, 3)));
    }
    // For a buffer that is not blocked.
    DEVICE void store_logits(const float *sums, float2 inverse_rms, int group) const {
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            if (group < groups)
                out_of(group)[i % 2 * p.out.stride + i / 2 * 8] = product(sums, inverse_rms, i);
        }
    }
    // Leaves the results in `sums`.
    DEVICE void store(float *sums, float4 residual, float2 inverse_rms, int group) const {
        const float addends[4] = {residual.x, residual.y, residual.z, residual.w};
        FOR_UNROLLED (int i = 0; i < 4; i++) sums[i] = addends[i] + product(sums, inverse_rms, i);
        if (group < groups) *(float4 *)out_of(group) = {sums[0], sums[1], sums[2], sums[3]};
    }
    DEVICE void stage_results(const float *results, int group) const {
        FOR_UNROLLED (int i = 0; i < 2; i++)
            stage(group, i, results[2 * i] * gain[i], results[2 * i + 1] * gain[i]);
        // kl_group_squares of both rows at once: after the first swap a lane keeps only one.
        const bool keeps_second = KL_LANE / 4 % 2;
        const float first = results[0] * results[0] + results[2] * results[2];
        const float second = results[1] * results[1] + results[3] * results[3];
        float sum =
            (keeps_second ? second : first) + kl_swap_floats(keeps_second ? first : second, 4);
        sum += kl_swap_floats(sum, 8);
        sum += kl_swap_floats(sum, 16);
        if (KL_LANE < 8 && group < groups) squares[group * 8 * (p.outputs / KL_GPU_STRIP)] = sum;
    }
};
