/* Reads quantized weights in the layout of matmul_arguments.h. The type is a run-time argument that
 * all threads share, so one kernel serves every type and its branches never diverge. */
#pragma once

#include "backends/gpu/kernels/common.cuh"
#include "backends/gpu/kernels/portable/matmul_arguments.h"

enum {
    KL_RUN_WORDS = KL_MATMUL_RUN / 4,
    KL_RUN_HALVES = 2 * KL_GPU_RUN_BLOCKS, /* of 16 inputs, which are the smallest groups */
    KL_EACH_BYTE = 0x01010101
};

/* The scales of one run of one row, as they are stored. */
typedef struct kl_run_scales {
    uint64_t scales, mins;
    uint16_t scale_unit, min_unit;
} kl_run_scales;

typedef struct kl_weight_group {
    float scale, min; /* the min means nothing for a type without one */
} kl_weight_group;

/* One run of one row. */
typedef struct kl_weight_run {
    uint32_t levels[KL_RUN_WORDS];         /* signed bytes, less the type's zero */
    kl_weight_group groups[KL_RUN_HALVES]; /* that each half block belongs to */
} kl_weight_run;

/* Codes 4 * index to 4 * index + 3, a byte for each. A row's pieces lie `spacing` apart. */
KL_INLINE uint32_t kl_four_codes(const kl_four_words *pieces, int spacing, int bits, int index) {
    const int low = kl_low_plane(bits), high = bits - low;
    const int word = index * low / 8, high_word = 4 * low + index * high / 8;
    const uint32_t codes = pieces[word / 4 * spacing].at[word % 4] >> index * low % 8 &
                           ((1U << low) - 1) * KL_EACH_BYTE;
    if (!high) return codes;
    const uint32_t more = pieces[high_word / 4 * spacing].at[high_word % 4] >> index * high % 8;
    return codes | (more & ((1U << high) - 1) * KL_EACH_BYTE) << low;
}

/* `bits` is a constant where this is inlined. */
KL_INLINE void kl_read_codes(uint32_t *codes, const kl_four_words *stored, int bits) {
    kl_four_words pieces[8];
    FOR_UNROLLED (int i = 0; i < bits; i++) pieces[i] = stored[i * KL_GPU_STRIP];
    FOR_UNROLLED (int i = 0; i < KL_RUN_WORDS; i++) codes[i] = kl_four_codes(pieces, 1, bits, i);
}

KL_INLINE uint32_t kl_look_up_levels(uint32_t codes) {
    const uint8_t bytes[] = KL_LEVEL_TABLE;
    uint32_t table[4];
    memcpy(table, bytes, sizeof table);
    const uint32_t places = codes & 7 * KL_EACH_BYTE;
    return kl_pick_bytes(kl_pick_bytes(table[0], table[1], places),
                         kl_pick_bytes(table[2], table[3], places),
                         (codes >> 1 & 4 * KL_EACH_BYTE) | 0x03020100U);
}

/* A row's fields, which two aligned words always hold. */
KL_INLINE uint64_t kl_read_fields(const char *fields, int row, int bytes) {
    const uint32_t *words = (const uint32_t *)fields + row * bytes / 4;
    return ((uint64_t)words[1] << 32 | words[0]) >> row * bytes % 4 * 8;
}

KL_INLINE const char *kl_strip_of(const char *weights, const kl_packed_form *form, int output) {
    return weights + (size_t)(output / KL_GPU_STRIP) * form->strip_bytes;
}

KL_INLINE kl_run_scales kl_read_scales(const char *strip, const kl_packed_form *form, int row,
                                       int run) {
    const kl_quantization *type = &form->type;
    const char *fields =
        strip + run * form->tile_bytes + type->code_bits * KL_GPU_STRIP * sizeof(kl_four_words);
    const int to_mins = type->has_min * KL_GPU_STRIP;
    kl_run_scales scales = {
        kl_read_fields(fields, row, form->field_bytes),
        kl_read_fields(fields + to_mins * form->field_bytes, row, form->field_bytes), 0, 0};
    if (type->scale_bits) {
        const int block = run / KL_GPU_BLOCK_RUNS;
        const uint16_t *units =
            (const uint16_t *)(strip + form->units_offset) + block * (KL_GPU_STRIP + to_mins);
        scales.scale_unit = units[row];
        scales.min_unit = units[to_mins + row];
    }
    return scales;
}

KL_INLINE kl_weight_group kl_group_of(const kl_run_scales *run, const kl_packed_form *form,
                                      int half) {
    const int shift = (form->type.group < KL_INPUT_BLOCK ? half : half / 2) * form->field_bits;
    const uint32_t mask = (1U << form->field_bits) - 1;
    const int32_t scale = (int32_t)(run->scales >> shift & mask),
                  min = (int32_t)(run->mins >> shift & mask);
    const kl_weight_group coded = {kl_native_from_f16(run->scale_unit) *
                                       (float)(scale - form->type.scale_zero),
                                   kl_native_from_f16(run->min_unit) * (float)min};
    const kl_weight_group direct = {kl_native_from_f16((uint16_t)scale),
                                    kl_native_from_f16((uint16_t)min)};
    return form->type.scale_bits ? coded : direct;
}

/* Four codes as signed bytes. Around 128 no byte borrows from its neighbour. */
KL_INLINE uint32_t kl_less_zero(uint32_t levels, const kl_quantization *type) {
    return (levels + (uint32_t)(128 - type->level_zero) * KL_EACH_BYTE) ^ 128U * KL_EACH_BYTE;
}

KL_INLINE void kl_read_run(kl_weight_run *out, const char *weights, const kl_packed_form *form,
                           int output, int run) {
    const kl_quantization *type = &form->type;
    const char *strip = kl_strip_of(weights, form, output);
    const kl_run_scales scales = kl_read_scales(strip, form, output % KL_GPU_STRIP, run);
    const kl_four_words *codes =
        (const kl_four_words *)(strip + run * form->tile_bytes) + output % KL_GPU_STRIP;
    switch (type->code_bits) {
    case 2: kl_read_codes(out->levels, codes, 2); break;
    case 3: kl_read_codes(out->levels, codes, 3); break;
    case 4: kl_read_codes(out->levels, codes, 4); break;
    case 5: kl_read_codes(out->levels, codes, 5); break;
    case 6: kl_read_codes(out->levels, codes, 6); break;
    default: kl_read_codes(out->levels, codes, 8); break;
    }
    if (type->has_table) {
        FOR_UNROLLED (int i = 0; i < KL_RUN_WORDS; i++)
            out->levels[i] = kl_look_up_levels(out->levels[i]);
    }
    FOR_UNROLLED (int i = 0; i < KL_RUN_WORDS; i++)
        out->levels[i] = kl_less_zero(out->levels[i], type);
    FOR_UNROLLED (int half = 0; half < KL_RUN_HALVES; half++)
        out->groups[half] = kl_group_of(&scales, form, half);
}
