/* How `hopper` lays out a strip of a quantized type. It has the file's bits, each where the lane
 * that multiplies it will load it: lane l has rows l / 4 and l / 4 + 8 (its two "sides") and, of
 * each step of 16 inputs, those numbered 2 * (l % 4) plus 0, 8, 1 and 9.
 *
 * A strip is a series of units, and a unit is a header and then slices of 64 inputs.
 *
 *   header  the F16 units: [row % 8][side][scale, min], or for a type whose every group has its
 *           own, [lane][side][scale, min] for group lane % 4;
 *           then each lane's string of scale codes, [side][scales, mins][group / 4] for the groups
 *           that are lane % 4 modulo 4, cut into two pieces: [lane][first], [lane][second]
 *   slice   for codes of n bits, n words for each lane, in runs that one load takes:
 *           [lane][first_words], [lane][the others]
 *
 * The four codes of step s and a side are field number 2 * s + side. They lie one to a byte, in
 * cells of 2, 4 or 8 bits, and the fields fill the words in order. Where a code is smaller than its
 * cell, the words past the n-th are cut into pieces, which take up the others' spare bits. */
#ifndef KEEL_KERNELS_FRAGMENTS_H
#define KEEL_KERNELS_FRAGMENTS_H

#include "base/dtype.h"
#include "base/sizes.h"

#ifdef __CUDACC__
#define KL_CONSTANT static __host__ __device__ constexpr
#else
#define KL_CONSTANT static inline
#endif

enum { KL_SLICE = 64 };

typedef struct kl_fragment_layout {
    int32_t unit, groups; /* the inputs and the groups of a unit */
    int32_t code_bits, cell_bits, first_words;
    int32_t factors;                   /* a scale, and perhaps a min */
    int32_t unit_bytes;                /* of the F16 units, for one lane */
    int32_t codes_offset;              /* of the scale codes in the header */
    int32_t first_piece, second_piece; /* bytes of a lane's string */
    int32_t header_bytes, slice_bytes;
} kl_fragment_layout;

KL_CONSTANT kl_fragment_layout kl_fragment_layout_of(kl_quantization form) {
    const int32_t unit = form.scale_bits ? form.block : 4 * form.group, groups = unit / form.group;
    const int32_t cell_bits = form.code_bits > 4 ? 8 : form.code_bits > 2 ? 4 : 2;
    const int32_t factors = form.has_min ? 2 : 1, unit_bytes = 4 * factors;
    const int32_t codes_offset = (form.scale_bits ? 8 : 32) * unit_bytes;
    const int32_t string = 2 * factors * (groups / 4) * form.scale_bits / 8;
    const int32_t first_piece = string > 4 ? 4 : string > 2 ? 2 : string;
    const kl_fragment_layout layout = {unit,
                                       groups,
                                       form.code_bits,
                                       cell_bits,
                                       form.code_bits >= 4 ? 4 : 2,
                                       factors,
                                       unit_bytes,
                                       codes_offset,
                                       first_piece,
                                       string - first_piece,
                                       codes_offset + 32 * string,
                                       2 * KL_SLICE * form.code_bits};
    return layout;
}

/* The byte in a header of a side's F16 unit; `factor` is 0 for the scale's and 1 for the min's. */
KL_CONSTANT int32_t kl_unit_offset(kl_fragment_layout layout, int32_t lane, int32_t side,
                                   int32_t factor) {
    return (layout.first_piece ? lane / 4 : lane) * layout.unit_bytes +
           2 * (side * layout.factors + factor);
}

/* Which code of its lane's string a group's scale or min is. */
KL_CONSTANT int32_t kl_string_index(kl_fragment_layout layout, int32_t side, int32_t factor,
                                    int32_t group) {
    return (side * layout.factors + factor) * (layout.groups / 4) + group / 4;
}

/* The byte in a header of a byte of a lane's string. */
KL_CONSTANT int32_t kl_string_offset(kl_fragment_layout layout, int32_t lane, int32_t byte) {
    if (byte < layout.first_piece) return layout.codes_offset + lane * layout.first_piece + byte;
    return layout.codes_offset + 31 * layout.first_piece + lane * layout.second_piece + byte;
}

/* The byte in a slice of one of a lane's stored words. */
KL_CONSTANT int32_t kl_word_offset(kl_fragment_layout layout, int32_t lane, int32_t word) {
    const int32_t first = layout.first_words;
    return 4 * (word < first ? lane * first + word
                             : 31 * first + lane * (layout.code_bits - first) + word);
}

/* The word that holds a field, and the field's lowest bit in each byte. */
KL_CONSTANT int32_t kl_field_word(kl_fragment_layout layout, int32_t field) {
    return field * layout.cell_bits / 8;
}

KL_CONSTANT int32_t kl_field_shift(kl_fragment_layout layout, int32_t field) {
    return field * layout.cell_bits % 8;
}

/* Some bits of each cell of a stored word. */
typedef struct kl_code_piece {
    int32_t word, shift, bits;
} kl_code_piece;

enum { KL_MOST_CODE_PIECES = 3 };

/* Where a word's codes are stored, from bit `done` of each on. */
KL_CONSTANT kl_code_piece kl_piece_of(kl_fragment_layout layout, int32_t word, int32_t done) {
    const int32_t bits = layout.code_bits, spare = layout.cell_bits - bits;
    kl_code_piece piece = {word, done, bits - done};
    if (word < bits) return piece;
    const int32_t at = (word - bits) * bits + done;
    piece.word = at / spare;
    piece.shift = bits + at % spare;
    piece.bits = KL_MIN(piece.bits, spare - at % spare);
    return piece;
}

/* The byte of a field that has a lane's first or second input among the first or last eight. */
KL_CONSTANT int32_t kl_code_byte(bool has_table, int32_t second, int32_t last) {
    return has_table ? 2 * last + second : 2 * second + last;
}

/* A table's codes are stored with their two top bits exchanged, for the sake of look_up in
 * weights.cuh. This goes either way, for a code in each byte. */
KL_CONSTANT uint32_t kl_exchanged_codes(uint32_t codes) {
    return (codes & 0x03030303) | (codes & 0x04040404) << 1 | (codes & 0x08080808) >> 1;
}

#endif
