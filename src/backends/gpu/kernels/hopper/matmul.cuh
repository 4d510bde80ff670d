// What the two `hopper` matmuls share. In both, one warp runs a strip's chains over the whole of
// the inputs, so the tiling cannot change a bit, and another warp feeds the ring. A stage holds
// a chunk of inputs: each strip's weights for them, then [chunk / 64][group][8][rows][8] inputs.
#pragma once

#include "backends/gpu/kernels/hopper/weights.cuh"

// This block's tiles, in order. Blocks that run together share weights and a band of rows.
struct Tiles {
    const kl_matmul_arguments &p;
    int all_strips, all_groups, across, down, index = blockIdx.x;
    int first_strip, first_group, groups, expert = 0;

    DEVICE explicit Tiles(const kl_matmul_arguments &p)
        : p(p), all_strips(p.outputs / KL_GPU_STRIP), all_groups(KL_CEIL_DIV(p.rows, 8)),
          across(KL_CEIL_DIV(all_strips, p.tiling.strips)),
          down(p.experts.tiles ? p.experts.count : KL_CEIL_DIV(all_groups, p.tiling.groups)) {
        locate();
    }
    DEVICE bool done() const {
        return !groups;
    }
    DEVICE void next() {
        index += gridDim.x;
        locate();
    }
    DEVICE void locate() {
        groups = 0;
        if (index >= across * down) return;
        if (p.experts.tiles) {
            const kl_gpu_expert_tile *tile = p.experts.tiles + index / across;
            first_strip = index % across * p.tiling.strips;
            expert = __ldcg(&tile->expert);
            first_group = __ldcg(&tile->first_group);
            groups = __ldcg(&tile->group_count);
            return;
        }
        const int above = index / (p.tiling.band * across) * p.tiling.band,
                  within = index - above * across;
        const int height = min(p.tiling.band, down - above);
        first_strip = within / height * p.tiling.strips;
        first_group = (above + within % height) * p.tiling.groups;
        groups = min(p.tiling.groups, all_groups - first_group);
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

// A feeding warp's place in its work. A warp issues its copies one after another, too slowly for
// the wide kernel, so WARPS of them may take every WARPS-th strip and panel each. A lane follows
// one strip and one panel.
template <int WARPS>
struct Feed {
    const kl_matmul_arguments &p;
    const Stage stage;
    const int piece, panels;
    Tiles tiles;
    Ring ring;
    const char *weights, *inputs;
    int header_bytes, code_bytes, input_bytes; // this lane's, for one stage
    int all_header_bytes, all_other_bytes;     // the warp's
    int done;

    DEVICE Feed(const kl_matmul_arguments &p, int warp)
        : p(p), stage(p), piece(KL_LANE * WARPS + warp), panels(p.tiling.chunk / 64), tiles(p),
          ring(p.tiling.stages, stage.bytes) {
        start_tile();
    }
    DEVICE void start_tile() {
        if (tiles.done()) return;
        const int strip = tiles.first_strip + piece, index = part_of(p, strip);
        const kl_gpu_part part = p.weights.parts[index];
        const bool has_strip = piece < p.tiling.strips && strip < tiles.all_strips;
        weights = p.weights.data + tiles.expert * p.weights.expert_bytes + part.offset +
                  (size_t)(strip - part.first_strip) * part.strip_bytes;
        header_bytes = has_strip ? p.tiling.header_bytes[index] : 0;
        code_bytes = has_strip ? p.tiling.code_bytes[index] : 0;
        // If the tile has every row, a stage's panels are adjacent and go in one copy.
        const bool whole = tiles.groups == tiles.all_groups && tiles.groups == p.tiling.groups;
        inputs = (const char *)p.in +
                 (size_t)(piece * tiles.all_groups + tiles.first_group) * stage.group_bytes;
        input_bytes =
            tiles.groups * stage.group_bytes * (whole ? (piece ? 0 : panels) : piece < panels);
        all_header_bytes = __reduce_add_sync(~0U, header_bytes);
        all_other_bytes = __reduce_add_sync(~0U, code_bytes + input_bytes);
        done = 0;
    }
    DEVICE bool starts_unit() const {
        return (done & p.tiling.unit - 1) == 0;
    }
    DEVICE int weight_bytes() const {
        return code_bytes + (starts_unit() ? header_bytes : 0);
    }
    DEVICE void load_weights() const {
        const int bytes = weight_bytes();
        ring.begin_fill(all_other_bytes + (starts_unit() ? all_header_bytes : 0));
        if (!bytes) return;
        bulk_copy(ring.data() + piece * p.tiling.strip_bytes, weights, bytes, ring.filled(),
                  cache_policy(p.experts.tiles ? p.tiling.groups <= 4 : tiles.down == 1));
    }
    DEVICE void load_inputs() const {
        if (!input_bytes) return;
        bulk_copy(ring.data() + stage.inputs_offset + piece * stage.panel_bytes,
                  inputs + (size_t)(done / 64 * tiles.all_groups) * stage.group_bytes, input_bytes,
                  ring.filled(), cache_policy(false));
    }
    DEVICE void advance() {
        ring.advance();
        weights += weight_bytes();
        done += p.tiling.chunk;
        if (done == p.inputs) tiles.next(), start_tile();
    }
};

// Fills the ring with weights while earlier kernels still run.
template <int WARPS>
DEVICE void feed_ring(const kl_matmul_arguments &p, int warp) {
    int early = 0;
    for (Feed<WARPS> ahead(p, warp); early < p.tiling.stages && !ahead.tiles.done();
         early++, ahead.advance())
        ahead.load_weights();
    Feed<WARPS> feed(p, warp);
    kl_wait_for_previous_kernel();
    for (; !feed.tiles.done(); early--, feed.advance()) {
        if (early <= 0) feed.load_weights();
        feed.load_inputs();
    }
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
    int groups; // of the tile, from the first on
    bool stages_row;
    float bias[2], gain[2], *out, *squares;
    const float2 *given_factors;
    uint32_t *staged;

    DEVICE Epilogue(const kl_matmul_arguments &p, int strip, int first_group, int groups)
        : p(p), groups(groups), stages_row(KL_LANE / 4 < p.rows) {
        const int output = strip * KL_GPU_STRIP + KL_LANE / 4, row = first_row(first_group);
        FOR_UNROLLED (int i = 0; i < 2; i++) {
            bias[i] = p.bias ? p.bias[output + 8 * i] : -0.0F;
            gain[i] = p.next_gain ? p.next_gain[output + 8 * i] : 1.0F;
        }
        out = kl_element(p.out, row, output);
        given_factors = (const float2 *)(p.inverse_rms + row);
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
    // inverse_rms has room for the rows of a whole tile.
    DEVICE float2 load_inverse_rms(int group) const {
        return p.inverse_rms ? __ldcg(given_factors + 4 * group) : float2{1, 1};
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
