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
 *   slice   the low plane and then the high one. A plane of n bits has n words for each lane:
 *           [word / 4][lane][word % 4]. The four codes of step s and a side are field number
 *           2 * s + side; each word holds 8 / n fields, with one code of each in each byte */
#ifndef KEEL_KERNELS_FRAGMENTS_H
#define KEEL_KERNELS_FRAGMENTS_H

#include "base/dtype.h"

#ifdef __CUDACC__
#define KL_CONSTANT static __host__ __device__ constexpr
#else
#define KL_CONSTANT static inline
#endif

enum { KL_SLICE = 64 };

typedef struct kl_fragment_layout {
    int32_t unit, groups;              /* the inputs and the groups of a unit */
    int32_t low_bits, high_bits;       /* of the two planes */
    int32_t factors;                   /* a scale, and perhaps a min */
    int32_t unit_bytes;                /* of the F16 units, for one lane */
    int32_t codes_offset;              /* of the scale codes in the header */
    int32_t first_piece, second_piece; /* bytes of a lane's string */
    int32_t header_bytes, slice_bytes;
} kl_fragment_layout;

KL_CONSTANT kl_fragment_layout kl_fragment_layout_of(kl_quantization form) {
    const int32_t unit = form.scale_bits ? form.block : 4 * form.group, groups = unit / form.group;
    const int32_t low_bits = form.code_bits == 8 ? 8 : form.code_bits >= 4 ? 4 : 2;
    const int32_t factors = form.has_min ? 2 : 1, unit_bytes = 4 * factors;
    const int32_t codes_offset = (form.scale_bits ? 8 : 32) * unit_bytes;
    const int32_t string = 2 * factors * (groups / 4) * form.scale_bits / 8;
    const int32_t first_piece = string > 4 ? 4 : string > 2 ? 2 : string;
    const kl_fragment_layout layout = {unit,
                                       groups,
                                       low_bits,
                                       form.code_bits - low_bits,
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

/* The byte in a plane of the word that holds a field, and the field's lowest bit in each byte. */
KL_CONSTANT int32_t kl_field_offset(int32_t bits, int32_t lane, int32_t field) {
    const int32_t word = field * bits / 8;
    return 4 * (word / 4 * 128 + lane * (bits < 4 ? bits : 4) + word % 4);
}

KL_CONSTANT int32_t kl_field_shift(int32_t bits, int32_t field) {
    return field * bits % 8;
}

#endif
