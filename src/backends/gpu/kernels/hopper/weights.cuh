// Turns a strip's stored weights into BF16 fragments, in registers. This is all that a matmul knows
// of a type: after load_header for a unit and load_slice for 64 of its inputs, `fragment` gives
// each of those four steps. Steps count from the start of the unit, and must be constants.
#pragma once

#include "backends/gpu/kernels/hopper/fragments.h"
#include "backends/gpu/kernels/hopper/instructions.cuh"
#include "backends/gpu/kernels/variants.h"

// [side][i]: the scale and the offset of group lane % 4 + 4 * i of a unit, in BF16.
struct Header {
    uint32_t factors[2][KL_MAX_GROUPS / 4];
};

template <int DTYPE, int CHUNK>
struct FloatWeights {
    static constexpr int UNIT = CHUNK, HEADER_BYTES = 0, OWN_GROUPS = 0;
    static constexpr int SLICE_BYTES = KL_SLICE * KL_GPU_STRIP * (DTYPE == KL_F32 ? 4 : 2);
    using Slice = uint32_t;

    static DEVICE Header load_header(uint32_t) {
        return {};
    }
    static DEVICE Slice load_slice(uint32_t at) {
        return at;
    }
    static DEVICE uint4 fragment(const Header &, Slice slice, int step) {
        const uint32_t at = slice + step % 4 * (SLICE_BYTES / 4);
        uint32_t pairs[4];
        if constexpr (DTYPE == KL_F32) {
            FOR_UNROLLED (int i = 0; i < 4; i++) {
                uint32_t two[2];
                load_shared<8>(two, at + i * 256 + KL_LANE * 8);
                pairs[i] = kl_pack_bf16(kl_from_bits(two[0]), kl_from_bits(two[1]));
            }
        } else {
            const uint4 stored = load_matrices(at + KL_LANE * 16);
            if constexpr (DTYPE == KL_BF16) return stored;
            const uint32_t halves[4] = {stored.x, stored.y, stored.z, stored.w};
            FOR_UNROLLED (int i = 0; i < 4; i++) {
                pairs[i] = kl_pack_bf16(kl_native_from_f16(halves[i]),
                                        kl_native_from_f16(halves[i] >> 16));
            }
        }
        return {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
};

// A level in the low byte of a BF16 number stands for level * 2^-133, so two weights cost a mask
// and one multiply-add by a scale 2^133 times too large. They come out KL_OPERAND_SHRINK times too
// small, which keeps that scale finite.
template <int BLOCK, int GROUP, int CODE_BITS, int LEVEL_ZERO, bool HAS_TABLE, int SCALE_BITS,
          int SCALE_ZERO, bool HAS_MIN>
struct QuantizedWeights {
    static DEVICE constexpr kl_fragment_layout layout() {
        return kl_fragment_layout_of(
            {BLOCK, GROUP, CODE_BITS, LEVEL_ZERO, HAS_TABLE, SCALE_BITS, SCALE_ZERO, HAS_MIN});
    }
    static constexpr int UNIT = layout().unit, HEADER_BYTES = layout().header_bytes;
    static constexpr int SLICE_BYTES = layout().slice_bytes, OWN_GROUPS = layout().groups / 4;
    static constexpr int CELL = layout().cell_bits, FIRST_WORDS = layout().first_words;
    // Both sides' codes are masked where they lie, and the second one's scale makes up for it.
    static constexpr int SIDE_SHIFT = HAS_TABLE ? 0 : CELL % 8;
    static_assert(HAS_MIN ? !LEVEL_ZERO : !(LEVEL_ZERO & (LEVEL_ZERO - 1)), "the offset is exact");
    static_assert(!HAS_TABLE || CODE_BITS == 4, "a table has 16 levels");

    struct Slice {
        uint32_t words[CODE_BITS];
    };

    static DEVICE Header load_header(uint32_t at) {
        constexpr kl_fragment_layout LAYOUT = layout();
        uint32_t units[2], first = 0, second = 0;
        load_shared<LAYOUT.unit_bytes>(units, at + kl_unit_offset(LAYOUT, KL_LANE, 0, 0));
        if constexpr (SCALE_BITS != 0) {
            load_shared<LAYOUT.first_piece>(&first, at + kl_string_offset(LAYOUT, KL_LANE, 0));
            load_shared<LAYOUT.second_piece>(
                &second, at + kl_string_offset(LAYOUT, KL_LANE, LAYOUT.first_piece));
        }
        const uint64_t string = first | (uint64_t)second << 8 * LAYOUT.first_piece;
        auto factor = [&](int side, int which, int group, float shift) {
            const int half = side * LAYOUT.factors + which;
            const float unit = kl_native_from_f16(units[half / 2] >> half % 2 * 16) * shift;
            const int bit = kl_string_index(LAYOUT, side, which, group) * SCALE_BITS;
            const int code = (int)(string >> bit) & (1 << SCALE_BITS) - 1;
            return SCALE_BITS ? unit * (float)(code - (which ? 0 : SCALE_ZERO)) : unit;
        };
        Header header = {};
        FOR_UNROLLED (int i = 0; i < 2 * OWN_GROUPS; i++) {
            const int side = i / OWN_GROUPS, group = i % OWN_GROUPS * 4;
            const float growth = 0x1p101F / (float)(1 << side * SIDE_SHIFT);
            const float shrinking = (HAS_MIN ? -1.0F : -(float)LEVEL_ZERO) / KL_OPERAND_SHRINK;
            header.factors[side][i % OWN_GROUPS] = kl_pack_bf16(
                factor(side, 0, group, growth), factor(side, HAS_MIN, group, shrinking));
        }
        return header;
    }
    static_assert(KL_OPERAND_SHRINK == 0x1p32F, "2^101 is 2^133 over it");

    static DEVICE Slice load_slice(uint32_t at) {
        Slice slice;
        load_shared<4 * FIRST_WORDS>(slice.words, at + kl_word_offset(layout(), KL_LANE, 0));
        load_shared<4 * (CODE_BITS - FIRST_WORDS)>(
            slice.words + FIRST_WORDS, at + kl_word_offset(layout(), KL_LANE, FIRST_WORDS));
        return slice;
    }

    // Above each code, its cell may have any bits.
    static DEVICE uint32_t whole_word(const Slice &slice, int word) {
        uint32_t whole = 0;
        FOR_UNROLLED (int i = 0, done = 0; i < KL_MOST_CODE_PIECES && done < CODE_BITS; i++) {
            const kl_code_piece piece = kl_piece_of(layout(), word, done);
            const uint32_t moved = slice.words[piece.word] >> piece.shift - done;
            whole = done ? select_bits(~0U / ((1U << CELL) - 1) * ((1U << done) - 1), whole, moved)
                         : moved;
            done += piece.bits;
        }
        return whole;
    }

    // The levels of the four codes in the first or last half of a word. A permute reaches half of
    // the table. For a code in the other half it gives 0 or 255, by the top bit of the entry 8
    // away. The second half's entries are inverted where the first gives 255, so their own top bits
    // are all 0, and an exclusive or of both permutes leaves the level.
    static DEVICE uint32_t look_up(uint32_t codes, int last) {
        constexpr uint8_t LEVELS[] = KL_LEVEL_TABLE;
        static_assert(LEVELS[7] < 128 && LEVELS[8] >= 128,
                      "stored codes 8 apart agree in that bit");
        uint32_t words[4] = {};
        FOR_UNROLLED (int i = 0; i < 16; i++) {
            const uint32_t level = LEVELS[kl_exchanged_codes(i)];
            words[i / 4] |= (i >= 8 && level >= 128 ? 255 - level : level) << i % 4 * 8;
        }
        // This adds zero. If it knew that, ptxas would load the constants again for each permute.
        words[0] += threadIdx.y, words[2] += threadIdx.y;
        return permute_bytes(words[0], words[1], codes >> 16 * last) ^
               permute_bytes(words[2], words[3], (codes ^ 0x88888888) >> 16 * last);
    }

    // A side's two levels among the first (0) or the last (1) eight inputs of a step.
    static DEVICE uint32_t levels(const Slice &slice, int step, int side, int last) {
        const int field = step % 4 * 2 + side, kept = side * SIDE_SHIFT;
        const uint32_t word = whole_word(slice, kl_field_word(layout(), field));
        if constexpr (HAS_TABLE) return every_other_byte(look_up(word, last), side);
        if constexpr (CODE_BITS == 8) return every_other_byte(word, last);
        return word >> (8 * last + kl_field_shift(layout(), field) - kept) &
               0x00010001U * ((1U << CODE_BITS) - 1) << kept;
    }

    static DEVICE uint4 fragment(const Header &header, const Slice &slice, int step) {
        const int group = step * 16 / GROUP;
        uint32_t pairs[4];
        FOR_UNROLLED (int side = 0; side < 2; side++) {
            const uint32_t factors = read_from_quad(header.factors[side][group / 4], group % 4);
            FOR_UNROLLED (int last = 0; last < 2; last++)
                pairs[2 * last + side] = scale_and_offset(levels(slice, step, side, last), factors);
        }
        return {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
};

// The two kinds of kernel. `with` calls run(Weights()) for a strip's type.
template <int DTYPE>
struct OneFloatType {
    static constexpr bool SHRUNK = false, HAS_SHORT_UNITS = false;
    template <int CHUNK, class Run>
    static DEVICE void with(int, Run run) {
        run(FloatWeights<DTYPE, CHUNK>());
    }
};

// TYPES has a bit for each type that a strip may have.
template <uint32_t TYPES>
struct QuantizedTypes {
    static constexpr bool SHRUNK = true, HAS_SHORT_UNITS = TYPES & KL_BLOCK32_TYPES;
    template <int CHUNK, class Run>
    static DEVICE void with(int dtype, Run run) {
        switch (dtype) {
#define QUANTIZED_CASE(name, ...)                                                                  \
    case KL_##name:                                                                                \
        if constexpr (TYPES >> KL_##name & 1) return run(QuantizedWeights<__VA_ARGS__>());         \
        __builtin_unreachable();
            KL_QUANTIZED_TYPES(QUANTIZED_CASE)
        default: __builtin_unreachable();
        }
    }
};
