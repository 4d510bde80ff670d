// The direct matmuls whose results go to a buffer or to the next matmul. The last tile of a matrix
// may reach past its strips.
#include "backends/gpu/kernels/hopper/direct_matmul.cuh"

// Finishes a few strips at a time, with the loads for the next few in flight. `s` counts from the
// tile's first strip. ONLY_SWIGLU saves the registers of the other uses.
template <int STRIPS, bool ONLY_SWIGLU>
struct DirectEpilogue : WarpRows {
    static constexpr int PIECE = STRIPS <= 6 ? STRIPS : 2;
    const int first_strip, strips;
    float4 *out[2];
    struct Loads {
        float4 residual[2];
        float2 gain[2];
    } ahead[PIECE];

    DEVICE DirectEpilogue(const WarpRows &rows, int first_strip)
        : WarpRows(rows), first_strip(first_strip),
          strips(min(p.outputs / KL_GPU_STRIP - first_strip, STRIPS)),
          out{pinned(in_blocked(0, first_strip)), pinned(in_blocked(1, first_strip))} {
        if (!ONLY_SWIGLU) load(0);
    }

    DEVICE bool has(int side, int s) const {
        return s < strips && exists[side];
    }

    DEVICE void load(int first) {
        const float *gain = pinned(p.next_gain + (first_strip + first) * KL_GPU_STRIP);
        FOR_UNROLLED (int j = 0; j < 2 * PIECE; j++) {
            const int s = j / 2, i = j % 2;
            ahead[s].residual[i] = p.adds_to_output && has(i, first + s)
                                       ? __ldcg(out[i] + 32 * first + 32 * s)
                                       : float4{-0.0F, -0.0F, -0.0F, -0.0F};
            ahead[s].gain[i] =
                p.next_gain && first + s < strips ? pair_of(gain + 8 * j) : float2{1, 1};
        }
    }

    DEVICE void finish_swiglu(const float *strip, int s) const {
        uint32_t *staged = pinned(in_staged(p.staged) + staged_offset(first_strip + s));
        FOR_UNROLLED (int side = 0; side < 2; side++) {
            const float4 values = blocked(strip, side);
            const uint32_t pair =
                kl_pack_bf16(kl_swiglu(values.x, values.y), kl_swiglu(values.z, values.w));
            store_if(has(side, s), staged + side * SIDE_PAIRS, pair);
        }
    }

    // For a buffer that is not blocked. Two lanes trade pairs, so that each stores four outputs at
    // once.
    DEVICE void store_by_row(const float *strip, int s) const {
        const bool is_odd = KL_LANE % 2;
        const int output = (first_strip + s) * KL_GPU_STRIP + is_odd * 8 + KL_LANE % 4 / 2 * 4;
        FOR_UNROLLED (int side = 0; side < 2; side++) {
            const float *own = strip + 2 * side;
            const float first = kl_swap_floats(is_odd ? own[0] : own[4], 1),
                        second = kl_swap_floats(is_odd ? own[1] : own[5], 1);
            const float4 four = is_odd ? float4{first, second, own[4], own[5]}
                                       : float4{own[0], own[1], first, second};
            if (has(side, s))
                *(float4 *)(p.out.data + (size_t)row(side) * p.out.stride + output) = four;
        }
    }

    DEVICE void store_blocked(float *strip, int s, const float4 *residual) const {
        FOR_UNROLLED (int side = 0; side < 2; side++) {
            strip[2 * side] += residual[side].x, strip[2 * side + 4] += residual[side].y;
            strip[2 * side + 1] += residual[side].z, strip[2 * side + 5] += residual[side].w;
            if (has(side, s)) out[side][32 * s] = blocked(strip, side);
        }
    }

    DEVICE void stage(const float *strip, int s, const float2 *gain) const {
        uint32_t *staged = pinned(in_staged(p.staged) + staged_offset(2 * (first_strip + s)));
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            const int side = i % 2, half = i / 2;
            store_if(has(side, s), staged + side * SIDE_PAIRS + half * 32,
                     kl_pack_bf16(strip[2 * i] * gain[half].x, strip[2 * i + 1] * gain[half].y));
        }
        float sum = sum_either(squares(strip, 0), squares(strip, 1), 1);
        sum += kl_swap_floats(sum, 2);
        float *to = pinned(p.next_squares + kl_squares_index(row(KL_LANE % 2), first_strip,
                                                             p.outputs / KL_GPU_STRIP));
        store_if(KL_LANE % 4 < 1 + exists[1] && s < strips, (uint32_t *)to + 8 * s, kl_bits(sum));
    }

    DEVICE void finish(const float (&sums)[8 * STRIPS]) {
#pragma unroll 1
        for (int first = 0; first < strips; first += PIECE) {
            float piece[8 * PIECE];
            take_piece(piece, sums, first / PIECE, [&](int i) { return inverse_rms[i / 2 % 2]; });
            if (RARELY(p.bias)) {
                FOR_UNROLLED (int i = 0; i < 2 * PIECE; i++)
                    add_bias(piece + 4 * i,
                             pair_of(p.bias + min((first_strip + first) * KL_GPU_STRIP + 8 * i,
                                                  p.outputs - 8)));
            }
            if (ONLY_SWIGLU || !p.out.data) {
                FOR_UNROLLED (int s = 0; s < PIECE; s++) finish_swiglu(piece + 8 * s, first + s);
            } else if (RARELY(!p.out.blocked)) {
                FOR_UNROLLED (int s = 0; s < PIECE; s++) store_by_row(piece + 8 * s, first + s);
            } else {
                Loads own[PIECE];
                FOR_UNROLLED (int s = 0; s < PIECE; s++) own[s] = ahead[s];
                if (PIECE < STRIPS) load(first + PIECE);
                FOR_UNROLLED (int s = 0; s < PIECE; s++)
                    store_blocked(piece + 8 * s, first + s, own[s].residual);
                if (!p.staged) continue;
                FOR_UNROLLED (int s = 0; s < PIECE; s++)
                    stage(piece + 8 * s, first + s, own[s].gain);
            }
        }
    }
};

#define KERNEL(chunk, strips, halves)                                                              \
    extern "C" __global__ void __launch_bounds__(384, 1)                                           \
        hopper_direct_##chunk##_##strips##_##halves(                                               \
            const __grid_constant__ kl_direct_arguments direct) {                                  \
        direct_matmul<chunk, strips, halves>(                                                      \
            direct.matmul, [&](int) { return direct.maps; },                                       \
            [&](const WarpRows &rows, int first) {                                                 \
                return DirectEpilogue<strips, (halves > 1)>(rows, first);                          \
            });                                                                                    \
    }

KL_DIRECT_MATMULS(KERNEL)
