/* The packed form of quantized weights, which is as large as the file's. A panel is its blocks in
 * order, and a block is these vectors, with a 32-bit lane for each row of half the panel:
 *
 *   scale units, and min units if the type has them   F16, for the whole panel
 *   scale codes, and then min codes                   one stream of bits: [groups][halves]
 *   for each slice and half, `code_bits` vectors      four streams of bits, one in each byte
 *
 * A slice is KL_INPUT_BLOCK columns, or eight quads. A quad's four codes share a lane. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_QUANTIZED_PANELS_H
#define KEEL_BACKENDS_CPU_KERNELS_QUANTIZED_PANELS_H

#include "backends/cpu/kernels/panels.h"

enum {
    QUAD = 4,
    SLICE = KL_INPUT_BLOCK,
    SLICE_QUADS = SLICE / QUAD,
    SPAN = KL_MAX_BLOCK /* columns whose scales are read together */
};

/* ---- Streams of bits ---- */

/* Fields of `bits` bits, end to end through the cells of consecutive words. */
typedef struct stream {
    int32_t bits;
    int32_t cell; /* 32, or 8 for a stream in each byte */
} stream;

SPECIALIZED uint32_t low_bits(stream fields, int32_t count) {
    return ((1U << count) - 1) * (fields.cell == 8 ? 0x01010101U : 1U);
}

/* The words must start as zeros. */
static inline void put_field(vec_bits *words, stream fields, int32_t index, vec_bits value) {
    const int32_t word = index * fields.bits / fields.cell;
    const int32_t shift = index * fields.bits % fields.cell;
    const int32_t fitting = KL_MIN(fields.bits, fields.cell - shift);
    words[word] |= (value & low_bits(fields, fitting)) << shift;
    if (fitting < fields.bits) words[word + 1] |= (value & ~low_bits(fields, fitting)) >> fitting;
}

SPECIALIZED vec_bits get_field(const vec_bits *words, stream fields, int32_t index) {
    const int32_t word = index * fields.bits / fields.cell;
    const int32_t shift = index * fields.bits % fields.cell;
    const int32_t fitting = KL_MIN(fields.bits, fields.cell - shift);
    const vec_bits value = words[word] >> shift & low_bits(fields, fitting);
    if (fitting == fields.bits) return value;
    return value | (words[word + 1] << fitting &
                    (low_bits(fields, fields.bits) & ~low_bits(fields, fitting)));
}

/* ---- Places in a block, counted in vectors ---- */

SPECIALIZED int32_t unit_vectors(kl_quantization form) {
    return form.has_min ? 2 : 1;
}

SPECIALIZED int32_t scale_vectors(kl_quantization form) {
    return unit_vectors(form) * (form.block / form.group) * 2 * form.scale_bits / 32;
}

SPECIALIZED int32_t block_vectors(kl_quantization form) {
    return unit_vectors(form) + scale_vectors(form) + form.block / SLICE * 2 * form.code_bits;
}

/* Where a slice's codes begin, counted from the start of any block at or before it. */
SPECIALIZED int32_t codes_of_slice(kl_quantization form, int32_t slice) {
    const int32_t slices = form.block / SLICE;
    return slice / slices * block_vectors(form) + unit_vectors(form) + scale_vectors(form) +
           slice % slices * 2 * form.code_bits;
}

/* The vectors from one slice's codes to the next one's, within a span. */
SPECIALIZED int32_t slice_stride(kl_quantization form) {
    return codes_of_slice(form, 1) - codes_of_slice(form, 0);
}

/* The bytes that a panel has, on average, for each run. */
SPECIALIZED int32_t run_bytes(kl_quantization form) {
    return block_vectors(form) * (int32_t)sizeof(vec) * KL_MATMUL_RUN / form.block;
}

#define CHECK_TYPE(name, block, group, code_bits, level_zero, has_table, scale_bits, ...)          \
    _Static_assert(((block) == SLICE || (block) == SPAN) &&                                        \
                       (block) / (group) * (scale_bits) % 16 == 0,                                 \
                   #name " does not fit the packed form");
KL_QUANTIZED_TYPES(CHECK_TYPE)
#undef CHECK_TYPE

/* ---- Packing ---- */

/* The four bytes at `first` in one block, and at the same place in each of the next ones. */
SPECIALIZED vec_bits across_blocks(const uint8_t *first) {
    uint32_t lanes[LANES];
    UNROLL
    for (int32_t lane = 0; lane < LANES; lane++, first += sizeof(kl_block)) {
        memcpy(&lanes[lane], first, sizeof *lanes);
    }
    return (vec_bits)v_load(lanes);
}

/* Packs one block of each row of half a panel. */
static void pack_half(vec_bits *out, const kl_block *blocks, int32_t half, kl_quantization form) {
    for (int32_t lane = 0; lane < LANES; lane++) {
        uint16_t *unit = (uint16_t *)out + half * LANES + lane;
        memcpy(unit, &blocks[lane].scale_unit, sizeof *unit);
        if (form.has_min) memcpy(unit + PANEL, &blocks[lane].min_unit, sizeof *unit);
    }
    const int32_t groups = form.scale_bits ? form.block / form.group : 0;
    for (int32_t i = 0; i < groups * unit_vectors(form); i++) {
        const uint8_t *code = i < groups ? &blocks->scales[i] : &blocks->mins[i - groups];
        put_field(out + unit_vectors(form), (stream){form.scale_bits, 32}, 2 * i + half,
                  across_blocks(code) & 0xffU);
    }
    vec_bits *codes = out + codes_of_slice(form, 0) + half * form.code_bits;
    for (int32_t column = 0; column < form.block; column += SLICE, codes += 2 * form.code_bits) {
        for (int32_t quad = 0; quad < SLICE_QUADS; quad++) {
            put_field(codes, (stream){form.code_bits, 8}, quad,
                      across_blocks(&blocks->codes[column + quad * QUAD]));
        }
    }
}

/* A last panel is filled up with copies of the last row. */
static inline void pack_quantized_panel(void *panel, const kl_tensor *weight, int32_t first_row) {
    const kl_quantization form = *kl_dtype_quantization(weight->dtype);
    const size_t size = kl_dtype_size(weight->dtype), row_bytes = kl_tensor_row_bytes(weight);
    const unsigned char *rows[PANEL];
    for (int32_t i = 0; i < PANEL; i++) {
        rows[i] = kl_tensor_row(weight, KL_MIN(first_row + i, weight->rows - 1));
    }
    vec_bits *out = memset(panel, 0, PANEL * row_bytes);
    for (size_t offset = 0; offset < row_bytes; offset += size, out += block_vectors(form)) {
        kl_block blocks[PANEL];
        for (int32_t i = 0; i < PANEL; i++)
            kl_unpack_block(&blocks[i], weight->dtype, rows[i] + offset);
        pack_half(out, blocks, 0, form);
        pack_half(out, blocks + LANES, 1, form);
    }
}

/* ---- Reading ---- */

SPECIALIZED vec scale_code(const vec_bits *block, int32_t index, kl_quantization form) {
    const vec_bits code =
        get_field(block + unit_vectors(form), (stream){form.scale_bits, 32}, index);
    return __builtin_convertvector((vec_whole)code, vec);
}

SPECIALIZED vec read_scale(const vec_bits *block, int32_t group, int32_t half,
                           kl_quantization form) {
    const vec unit = v_load_f16((const uint16_t *)block + half * LANES);
    if (!form.scale_bits) return unit;
    return unit * (scale_code(block, 2 * group + half, form) - (float)form.scale_zero);
}

SPECIALIZED vec read_minus_min(const vec_bits *block, int32_t group, int32_t half,
                               kl_quantization form) {
    if (!form.has_min) return v_splat(-0.0F);
    const vec unit = -v_load_f16((const uint16_t *)(block + 1) + half * LANES);
    if (!form.scale_bits) return unit;
    return unit * scale_code(block, 2 * (form.block / form.group + group) + half, form);
}

/* The levels of one quad of a slice, for one half of the panel. */
SPECIALIZED vec_bits read_levels(const vec_bits *codes, int32_t quad, int32_t half,
                                 kl_quantization form) {
    static const uint8_t TABLE[] = KL_LEVEL_TABLE;
    const vec_bits four =
        get_field(codes + half * form.code_bits, (stream){form.code_bits, 8}, quad);
    return form.has_table ? v_look_up(TABLE, four) : four;
}

static inline void unpack_quantized_row(float *out, const vec_bits *panel, const kl_tensor *weight,
                                        int32_t row) {
    const kl_quantization form = *kl_dtype_quantization(weight->dtype);
    const int32_t half = row / LANES, lane = row % LANES;
    for (const float *end = out + weight->columns; out < end; panel += block_vectors(form)) {
        for (int32_t column = 0; column < form.block; column += QUAD) {
            const float scale = read_scale(panel, column / form.group, half, form)[lane];
            const float minus_min = read_minus_min(panel, column / form.group, half, form)[lane];
            uint32_t levels = read_levels(panel + codes_of_slice(form, column / SLICE),
                                          column % SLICE / QUAD, half, form)[lane];
            for (int32_t i = 0; i < QUAD; i++, levels >>= 8) {
                *out++ = scale * (float)((int32_t)(levels & 0xffU) - form.level_zero) + minus_min;
            }
        }
    }
}

#endif
