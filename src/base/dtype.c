/* Where a GGUF file keeps each field of a block. */
#include "base/dtype.h"

#include <assert.h>
#include <string.h>

/* Some bits of each value of an array. The first `span` values take the lowest bits of `span`
 * bytes, the next ones the bits above, and so on until those bytes are full. */
typedef struct plane {
    uint8_t offset, bits, span;
} plane;

typedef struct field {
    plane low, high;
    bool is_signed; /* a byte in two's complement */
} field;

typedef struct stored_type {
    uint32_t gguf_number;
    size_t bytes;
    size_t unit_offset; /* of scale_unit, which min_unit follows */
    field codes;
    field scales;        /* the mins follow them in the same array */
    bool mingled_scales; /* `scales` gives only the offset: see unpack_mingled */
    bool adds_min;       /* min_unit is stored negated */
} stored_type;

static const stored_type STORED[KL_DTYPE_COUNT] = {
    [KL_BF16] = {30, .bytes = 2},
    [KL_F16] = {1, .bytes = 2},
    [KL_F32] = {0, .bytes = 4},
    [KL_Q4_0] = {2, 18, .codes = {.low = {2, 4, 16}}},
    [KL_Q4_1] = {3, 20, .codes = {.low = {4, 4, 16}}, .adds_min = true},
    [KL_Q5_0] = {6, 22, .codes = {.low = {6, 4, 16}, .high = {2, 1, 1}}},
    [KL_Q5_1] = {7, 24, .codes = {.low = {8, 4, 16}, .high = {4, 1, 1}}, .adds_min = true},
    [KL_Q8_0] = {8, 34, .codes = {.low = {2, 8, 32}, .is_signed = true}},
    [KL_Q2_K] = {10, 84, 80, .codes = {.low = {16, 2, 32}}, .scales = {.low = {0, 4, 16}}},
    [KL_Q3_K] = {11, 110, 108, .codes = {.low = {32, 2, 32}, .high = {0, 1, 32}},
                 .scales = {.low = {96, 4, 8}, .high = {104, 2, 4}}},
    [KL_Q4_K] = {12, 144, .codes = {.low = {16, 4, 32}}, .scales.low.offset = 4,
                 .mingled_scales = true},
    [KL_Q5_K] = {13, 176, .codes = {.low = {48, 4, 32}, .high = {16, 1, 32}},
                 .scales.low.offset = 4, .mingled_scales = true},
    [KL_Q6_K] = {14, 210, 208, .codes = {.low = {0, 4, 64}, .high = {128, 2, 32}},
                 .scales = {.low = {192, 8, 16}, .is_signed = true}},
    [KL_IQ4_NL] = {20, 18, .codes = {.low = {2, 4, 16}}},
    [KL_IQ4_XS] = {23, 136, .codes = {.low = {8, 4, 16}},
                   .scales = {.low = {4, 4, 1}, .high = {2, 2, 1}}},
};

#define NAME(name, ...) [KL_##name] = #name,
static const char *const NAMES[KL_DTYPE_COUNT] = {
    [KL_BF16] = "BF16", [KL_F16] = "F16", [KL_F32] = "F32", KL_QUANTIZED_TYPES(NAME)};

#define QUANTIZATION(name, ...) [KL_##name] = {__VA_ARGS__},
static const kl_quantization QUANTIZATIONS[KL_DTYPE_COUNT] = {KL_QUANTIZED_TYPES(QUANTIZATION)};

const char *kl_dtype_name(kl_dtype dtype) {
    return NAMES[dtype];
}

kl_dtype kl_dtype_named(const char *name) {
    kl_dtype dtype = 0;
    while (dtype < KL_DTYPE_COUNT && strcmp(name, NAMES[dtype]) != 0) dtype++;
    return dtype;
}

kl_dtype kl_dtype_from_gguf(uint32_t number) {
    kl_dtype dtype = 0;
    while (dtype < KL_DTYPE_COUNT && STORED[dtype].gguf_number != number) dtype++;
    return dtype;
}

uint32_t kl_dtype_gguf_number(kl_dtype dtype) {
    return STORED[dtype].gguf_number;
}

int32_t kl_dtype_block(kl_dtype dtype) {
    return kl_dtype_is_quantized(dtype) ? QUANTIZATIONS[dtype].block : 1;
}

size_t kl_dtype_size(kl_dtype dtype) {
    return STORED[dtype].bytes;
}

size_t kl_dtype_bytes(kl_dtype dtype, size_t count) {
    const size_t block = (size_t)kl_dtype_block(dtype);
    assert(count % block == 0);
    return count / block * STORED[dtype].bytes;
}

const kl_quantization *kl_dtype_quantization(kl_dtype dtype) {
    assert(kl_dtype_is_quantized(dtype));
    return &QUANTIZATIONS[dtype];
}

/* Inlined into each type's case, where the description is constant and the loops vectorize. */
#define SPECIALIZED static inline __attribute__((always_inline))

SPECIALIZED void merge_plane(uint8_t *restrict values, int32_t count,
                             const uint8_t *restrict stored, plane part, int32_t place) {
    const uint8_t *bytes = stored + part.offset;
    for (const uint8_t *end = values + count; values < end; bytes += part.span) {
        for (int32_t shift = 0; shift < 8; shift += part.bits, values += part.span) {
            for (int32_t i = 0; i < part.span; i++) {
                values[i] |= (uint8_t)((bytes[i] >> shift & ((1 << part.bits) - 1)) << place);
            }
        }
    }
}

SPECIALIZED void unpack_field(uint8_t *values, int32_t count, const uint8_t *stored, field where) {
    memset(values, 0, (size_t)count);
    merge_plane(values, count, stored, where.low, 0);
    if (where.high.bits) merge_plane(values, count, stored, where.high, where.low.bits);
    for (int32_t i = 0; where.is_signed && i < count; i++) values[i] ^= 0x80U;
}

/* Eight scales and eight mins of 6 bits in 12 bytes. The first four of each have a byte, whose top
 * bits belong to one of the last four. */
static void unpack_mingled(uint8_t *values, const uint8_t *bytes) {
    for (int32_t i = 0; i < 4; i++) {
        const uint32_t scale = bytes[i], min = bytes[i + 4], last = bytes[i + 8];
        values[i] = scale & 63U;
        values[i + 4] = (uint8_t)((last & 15U) | (scale >> 6U) << 4U);
        values[i + 8] = min & 63U;
        values[i + 12] = (uint8_t)(last >> 4U | (min >> 6U) << 4U);
    }
}

SPECIALIZED void unpack(kl_block *block, kl_dtype dtype, const uint8_t *stored) {
    const stored_type *type = &STORED[dtype];
    const kl_quantization *form = &QUANTIZATIONS[dtype];
    const int32_t groups = form->block / form->group;
    uint16_t units[2] = {0};
    memcpy(units, stored + type->unit_offset, form->has_min ? sizeof units : sizeof *units);
    block->scale_unit = units[0];
    block->min_unit = type->adds_min ? units[1] ^ 0x8000U : units[1];

    uint8_t scales[2 * KL_MAX_GROUPS];
    memset(scales, 1, sizeof scales);
    if (type->mingled_scales) {
        unpack_mingled(scales, stored + type->scales.low.offset);
    } else if (form->scale_bits) {
        unpack_field(scales, form->has_min ? 2 * groups : groups, stored, type->scales);
    }
    memcpy(block->scales, scales, (size_t)groups);
    memcpy(block->mins, scales + groups, (size_t)groups);
    unpack_field(block->codes, form->block, stored, type->codes);
}

void kl_unpack_block(kl_block *block, kl_dtype dtype, const void *stored) {
    switch (dtype) {
#define CASE(name, ...)                                                                            \
    case KL_##name: unpack(block, KL_##name, stored); break;
        KL_QUANTIZED_TYPES(CASE)
    default: assert(kl_dtype_is_quantized(dtype));
    }
}

void kl_set_block_units(void *stored, kl_dtype dtype, uint16_t scale_unit, uint16_t min_unit) {
    const stored_type *type = &STORED[dtype];
    const uint16_t units[2] = {scale_unit, type->adds_min ? min_unit ^ 0x8000U : min_unit};
    memcpy((uint8_t *)stored + type->unit_offset, units,
           QUANTIZATIONS[dtype].has_min ? sizeof units : sizeof *units);
}
