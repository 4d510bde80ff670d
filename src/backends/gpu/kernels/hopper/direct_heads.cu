// A direct matmul of queries, keys and values that also does the work of prepare_heads.cu, so that
// they never go through memory in f32. A tile is two query heads, or a key head and its values.
// Lone rows do go to the buffer, from which the decode attention kernel takes them.
#include "backends/gpu/kernels/hopper/direct_matmul.cuh"

constexpr int HEAD = KL_DIRECT_HEAD, HEAD_STRIPS = HEAD / KL_GPU_STRIP, EIGHTHS = HEAD / 8;
constexpr int STRIPS = 2 * HEAD_STRIPS;

struct HeadPair {
    bool are_queries;
    int heads[2]; // counted through the queries, the keys and the values

    DEVICE HeadPair(const kl_attention_arguments &p, int first_strip) {
        const int pair = first_strip / STRIPS;
        are_queries = 2 * pair < p.heads;
        heads[0] = are_queries ? 2 * pair : pair + p.heads / 2;
        heads[1] = heads[0] + (are_queries ? 1 : p.kv_heads);
    }
    DEVICE int strip(int within) const {
        return heads[within / HEAD_STRIPS] * HEAD_STRIPS + within % HEAD_STRIPS;
    }
};

struct HeadsEpilogue : WarpRows {
    static constexpr int VALUES = KL_GPU_TILE_KEYS * HEAD / 2; // pairs from a key to its value
    static constexpr int HALF = 8 * 64 / 2; // and from a line to its second half's
    const kl_attention_arguments &attention;
    const HeadPair pair;
    const kl_gpu_heads &how;
    int positions[2], roles[2];
    uint32_t *to[2]; // each side's first pair, or null

    DEVICE HeadsEpilogue(const WarpRows &rows, const kl_attention_arguments &attention, int strip)
        : WarpRows(rows), attention(attention), pair(attention, strip),
          how(pair.are_queries ? attention.queries : attention.keys) {
        FOR_UNROLLED (int side = 0; side < 2; side++) {
            const kl_gpu_row *own = attention.step.rows + min(row(side), p.rows - 1);
            positions[side] = __ldg(&own->position);
            roles[side] = row(side) < p.rows ? __ldg(&own->role) : KL_ROW_PADDING;
            to[side] = nullptr;
            if (pair.are_queries && exists[side]) {
                to[side] = in_staged(attention.narrow_queries) + side * SIDE_PAIRS +
                           staged_offset(pair.heads[0] * EIGHTHS);
            } else if (roles[side] == KL_ROW_INNER || roles[side] == KL_ROW_LAST) {
                to[side] =
                    (uint32_t *)(kl_key_tile(&attention, __ldg(&own->first_page),
                                             pair.heads[0] - attention.heads, positions[side])) +
                    (line_of(slot(side)) + KL_LANE % 4);
            }
        }
    }
    DEVICE int slot(int side) const {
        return (uint32_t)positions[side] % KL_GPU_TILE_KEYS;
    }

    // In pairs from the start of a tile.
    static DEVICE uint32_t line_of(uint32_t slot) {
        return kl_swizzled_index(slot, slot % 8 * 8, HEAD) / 2;
    }

    DEVICE void store_lone_rows(const float *sums) const {
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            const int side = i % 2, first = i / 2 * HEAD_STRIPS;
            float4 *head = pinned(in_blocked(side, pair.strip(first)));
            FOR_UNROLLED (int s = 0; s < HEAD_STRIPS; s++) {
                if (roles[side] == KL_ROW_ALONE)
                    head[32 * s] = blocked(sums + 8 * (first + s), side);
            }
        }
    }

    // In kl_head_squares' order. A lane gets the sum of side lane % 2.
    static DEVICE float head_squares(const float *head) {
        float sums[HEAD_STRIPS / 2];
        FOR_UNROLLED (int j = 0; j < HEAD_STRIPS / 2; j++) {
            const float *first = head + 16 * j, *second = first + 8;
            sums[j] = sum_either(sum_either(squares(first, 0), squares(first, 1), 1),
                                 sum_either(squares(second, 0), squares(second, 1), 1), 2);
        }
        const float half = (sums[0] + sums[2]) + (sums[1] + sums[3]);
        return half + kl_swap_floats(half, 2);
    }

    // Gives factors[head][side], each of which one lane of four works out.
    DEVICE void norm_factors(float (&factors)[2][2], const float *sums) const {
        float own = 1;
        if (how.gain) {
            const float first = head_squares(sums), second = head_squares(sums + 4 * EIGHTHS);
            own = kl_inverse_rms(KL_LANE & 2 ? second : first, HEAD, how.epsilon);
            if (KL_LANE & 2 && !pair.are_queries) own = 1;
        }
        FOR_UNROLLED (int i = 0; i < 4; i++) factors[i / 2][i % 2] = read_from_quad_of(own, i);
    }
    static DEVICE float read_from_quad_of(float value, int lane) {
        return kl_from_bits(read_from_quad(kl_bits(value), lane));
    }

    // What an eighth and its partner in the second half of a head are multiplied and turned by.
    struct Turning {
        float2 gain[2], frequency;
    };
    DEVICE Turning load_turning(int eighth) const {
        Turning turning = {{{1, 1}, {1, 1}}, pair_of(attention.frequencies + 8 * eighth)};
        FOR_UNROLLED (int half = 0; how.gain && half < 2; half++)
            turning.gain[half] = pair_of(how.gain + 8 * eighth + half * HEAD / 2);
        return turning;
    }

    // A piece is [head][half][side][2].
    DEVICE void turn(float *piece, const Turning &turning) const {
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            auto own = [&](float2 both) { return i % 2 ? both.y : both.x; };
            const kl_turn turn =
                kl_rotary_turn(positions[i / 2], own(turning.frequency), attention.amplitude);
            FOR_UNROLLED (int head = 0; head < 2; head++) {
                float &first = piece[8 * head + i], &second = piece[8 * head + 4 + i];
                const float a = first * own(turning.gain[0]), b = second * own(turning.gain[1]);
                if (head && !pair.are_queries) continue;
                first = kl_turned_first(a, b, turn), second = kl_turned_second(a, b, turn);
            }
        }
    }

    // Gives [side][half][head]. A key and its value follow the rules of kl_round_for_tensor_cores.
    DEVICE void round(uint32_t *pairs, const float *piece) const {
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            const uint32_t first = kl_pack_bf16(piece[2 * i], piece[2 * i + 1]);
            const uint32_t second = kl_pack_bf16(piece[8 + 2 * i], piece[8 + 2 * i + 1]);
            const uint32_t spoiled =
                pair.are_queries ? 0 : __vcmpeq2(second & 0x7f807f80, 0x7f807f80);
            pairs[i % 2 * 4 + i / 2 * 2] = select_bits(spoiled, 0x7fff7fff, first);
            pairs[i % 2 * 4 + i / 2 * 2 + 1] = second & ~spoiled;
        }
    }

    // Of two eighths, an even lane stores four values of the first and an odd lane four of the
    // second, so that a key's sectors are written whole.
    DEVICE void store(const uint32_t *earlier, const uint32_t *later, int first_eighth) const {
        const size_t half_step = pair.are_queries ? staged_offset(EIGHTHS / 2) : HALF;
        const size_t head_step = pair.are_queries ? 2 * half_step : VALUES;
        const bool is_odd = KL_LANE % 2;
        FOR_UNROLLED (int i = 0; i < 8; i++) {
            const int side = i / 4, eighth = first_eighth + is_odd;
            const uint32_t other = kl_swap_lanes(is_odd ? earlier[i] : later[i], 1);
            const int offset = pair.are_queries ? 32 * eighth : 4 * (eighth ^ slot(side) % 8);
            uint32_t *at = to[side] + (offset - is_odd) + i / 2 % 2 * half_step + i % 2 * head_step;
            if (to[side]) *(uint2 *)at = {is_odd ? other : earlier[i], is_odd ? later[i] : other};
        }
    }

    // As cache_key_and_value does for the slots after a segment's last.
    DEVICE void clear_later_values(int side) const {
        if (pair.are_queries || roles[side] != KL_ROW_LAST) return;
        uint32_t *values = to[side] + VALUES - line_of(slot(side));
#pragma unroll 1
        for (int rest = slot(side) + 1; rest < KL_GPU_TILE_KEYS; rest++) {
            FOR_UNROLLED (int i = 0; i < EIGHTHS; i++)
                values[line_of(rest) + i / 8 * HALF + i % 8 * 4] = 0;
        }
    }

    DEVICE void finish(float (&sums)[8 * STRIPS]) const {
        Turning ahead = load_turning(0);
        FOR_UNROLLED (int i = 0; i < 8 * STRIPS; i++) sums[i] *= inverse_rms[i / 2 % 2];
        if (RARELY(p.bias)) {
            FOR_UNROLLED (int i = 0; i < 2 * EIGHTHS; i++)
                add_bias(sums + 4 * i, pair_of(pinned(p.bias + pair.heads[i / EIGHTHS] * HEAD) +
                                               i % EIGHTHS * 8));
        }
        if (__any_sync(~0U, roles[0] == KL_ROW_ALONE || roles[1] == KL_ROW_ALONE))
            store_lone_rows(sums);
        float factors[2][2], by_piece[8 * STRIPS];
        norm_factors(factors, sums);
        FOR_UNROLLED (int i = 0; i < 8 * STRIPS; i++)
            by_piece[i] = sums[i / 4 % 4 * 2 * EIGHTHS + i / 16 * 4 + i % 4];
        uint32_t earlier[8] = {};
#pragma unroll 1
        for (int eighth = 0; eighth < EIGHTHS / 2; eighth++) {
            float piece[16];
            take_piece(piece, by_piece, eighth, [&](int i) { return factors[i / 8][i / 2 % 2]; });
            const Turning turning = ahead;
            ahead = load_turning((eighth + 1) % (EIGHTHS / 2));
            turn(piece, turning);
            uint32_t later[8];
            round(later, piece);
            if (eighth % 2) store(earlier, later, eighth - 1);
            FOR_UNROLLED (int i = 0; i < 8; i++) earlier[i] = later[i];
        }
        FOR_UNROLLED (int side = 0; side < 2; side++) clear_later_values(side);
        __syncwarp();
    }
};

extern "C" __global__ void __launch_bounds__(384, 1)
    hopper_direct_heads(const __grid_constant__ kl_direct_arguments direct) {
    auto locate = [&](int &strip) {
        const HeadPair pair(direct.attention, strip);
        strip = pair.strip(0);
        return direct.maps + !pair.are_queries;
    };
    direct_matmul<64, STRIPS, 1>(direct.matmul, locate, [&](const WarpRows &rows, int first) {
        return HeadsEpilogue(rows, direct.attention, first);
    });
}
