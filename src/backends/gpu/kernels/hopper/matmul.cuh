// What the `hopper` matmuls share. In all, a strip's chains run over the whole of the inputs
// in order, so the tiling cannot change a bit.
#pragma once

#include "backends/gpu/kernels/hopper/feed.cuh"
#include "backends/gpu/kernels/hopper/weights.cuh"

constexpr int PREFETCH_LEAD = 768; // inputs before a tile's end at which its residual is asked for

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
        out = pinned(kl_element(p.out, row, output));
        given_factors = pinned((const float2 *)(p.inverse_rms + row));
        squares = pinned(p.next_squares +
                         kl_squares_index(row + KL_LANE / 4 % 2, strip, p.outputs / KL_GPU_STRIP));
        const int column = strip * (p.out.data ? KL_GPU_STRIP : KL_GPU_STRIP / 2);
        staged = pinned((uint32_t *)(p.staged + kl_staged_index(first_group * 8, column, p.rows)) +
                        KL_LANE);
    }
    static DEVICE int first_row(int group) {
        return group * 8 + KL_LANE % 4 * 2;
    }
    DEVICE float *out_of(int group) const {
        return out + group * 8 * p.out.stride;
    }
    DEVICE float4 load_residual(int group) const {
        if (!p.adds_to_output || group >= groups) return {-0.0F, -0.0F, -0.0F, -0.0F};
        const float2 *rows = (const float2 *)out_of(group);
        const float2 first = __ldcg(rows), second = __ldcg(rows + KL_GPU_STRIP / 2);
        return {first.x, second.x, first.y, second.y};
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
        const uint32_t pair = transpose_matrix(kl_pack_bf16(first, second));
        store_if(stages_row && group < groups, staged + block * min(p.rows, 8) * 4 + group * 256,
                 pair);
    }

    DEVICE void finish_swiglu(const float *sums, float2 inverse_rms, int group) const {
        stage(group, 0, kl_swiglu(product(sums, inverse_rms, 0), product(sums, inverse_rms, 2)),
              kl_swiglu(product(sums, inverse_rms, 1), product(sums, inverse_rms, 3)));
    }
    // For a buffer that is not blocked.
    DEVICE void store_logits(const float *sums, float2 inverse_rms, int group) const {
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            store_if(group < groups, (uint32_t *)out_of(group) + i % 2 * p.out.stride + i / 2 * 8,
                     kl_bits(product(sums, inverse_rms, i)));
        }
    }
    // Leaves the results in `sums`.
    DEVICE void store(float *sums, float4 residual, float2 inverse_rms, int group) const {
        const float addends[4] = {residual.x, residual.y, residual.z, residual.w};
        FOR_UNROLLED (int i = 0; i < 4; i++) sums[i] = addends[i] + product(sums, inverse_rms, i);
        FOR_UNROLLED (int i = 0; i < 2; i++) {
            if (group < groups)
                *(float2 *)(out_of(group) + i * KL_GPU_STRIP) = {sums[i], sums[i + 2]};
        }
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
        store_if(KL_LANE < 8 && group < groups, (uint32_t *)squares + group * (p.outputs / 2U),
                 kl_bits(sum));
    }
};
