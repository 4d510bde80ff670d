/* The types that weights are stored in. Each is described here once: the reference, the packers and
 * the kernels of every device work from these figures and from kl_unpack_block. */
#ifndef KEEL_BASE_DTYPE_H
#define KEEL_BASE_DTYPE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A quantized row is cut into blocks, and a block into groups that share a scale and a minimum:
 *
 *     weight = scale * (level - level_zero) - min
 *     level  = the code, or KL_LEVEL_TABLE[code] if the type has a table
 *     scale  = scale_unit * (scale code - scale_zero), or scale_unit alone if scale_bits is 0
 *     min    = min_unit * min code, or min_unit alone if scale_bits is 0; 0 without has_min
 *
 * The two units are F16 values of the block. Every product above is exact in f32.
 *
 * X(name, block, group, code_bits, level_zero, has_table, scale_bits, scale_zero, has_min) */
#define KL_QUANTIZED_TYPES(X)                                                                      \
    X(Q4_0, 32, 32, 4, 8, false, 0, 0, false)                                                      \
    X(Q4_1, 32, 32, 4, 0, false, 0, 0, true)                                                       \
    X(Q5_0, 32, 32, 5, 16, false, 0, 0, false)                                                     \
    X(Q5_1, 32, 32, 5, 0, false, 0, 0, true)                                                       \
    X(Q8_0, 32, 32, 8, 128, false, 0, 0, false)                                                    \
    X(Q2_K, 256, 16, 2, 0, false, 4, 0, true)                                                      \
    X(Q3_K, 256, 16, 3, 4, false, 6, 32, false)                                                    \
    X(Q4_K, 256, 32, 4, 0, false, 6, 0, true)                                                      \
    X(Q5_K, 256, 32, 5, 0, false, 6, 0, true)                                                      \
    X(Q6_K, 256, 16, 6, 32, false, 8, 128, false)                                                  \
    X(IQ4_NL, 32, 32, 4, 128, true, 0, 0, false)                                                   \
    X(IQ4_XS, 256, 32, 4, 128, true, 6, 32, false)

#define KL_LEVEL_TABLE                                                                             \
    { 1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241 }

/* A model's digest holds these values, so a new type goes at the end. */
typedef enum kl_dtype {
    KL_BF16,
    KL_F16,
    KL_F32,
#define KL_ENUMERATOR(name, ...) KL_##name,
    KL_QUANTIZED_TYPES(KL_ENUMERATOR) KL_DTYPE_COUNT
#undef KL_ENUMERATOR
} kl_dtype;

enum { KL_FLOAT_TYPE_COUNT = KL_F32 + 1, KL_MAX_BLOCK = 256, KL_MAX_GROUPS = 16 };

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the order is that of the table */
typedef struct kl_quantization {
    int32_t block, group, code_bits, level_zero;
    bool has_table;
    int32_t scale_bits, scale_zero; /* a min code has as many bits as a scale code */
    bool has_min;
} kl_quantization;

/* One block with every field in a whole byte. Codes are unsigned. */
typedef struct kl_block {
    uint16_t scale_unit, min_unit; /* F16 */
    uint8_t scales[KL_MAX_GROUPS], mins[KL_MAX_GROUPS];
    uint8_t codes[KL_MAX_BLOCK];
} kl_block;

static inline bool kl_dtype_is_quantized(kl_dtype dtype) {
    return dtype > KL_F32;
}

const char *kl_dtype_name(kl_dtype dtype);

/* KL_DTYPE_COUNT if Keel has no type of that name, or of that number in a GGUF file. */
kl_dtype kl_dtype_named(const char *name);
kl_dtype kl_dtype_from_gguf(uint32_t number);
uint32_t kl_dtype_gguf_number(kl_dtype dtype);

/* The weights in a block, which is 1 for a float type, and the bytes that store them. */
int32_t kl_dtype_block(kl_dtype dtype);
size_t kl_dtype_size(kl_dtype dtype);

/* The bytes of `count` weights, which must be whole blocks. */
size_t kl_dtype_bytes(kl_dtype dtype, size_t count);

/* These two are for quantized types only. Fields that a type lacks come out as a scale code of 1,
 * a min code of 1 and a min_unit of 0, so that the formulas above hold without their exceptions. */
const kl_quantization *kl_dtype_quantization(kl_dtype dtype);
void kl_unpack_block(kl_block *block, kl_dtype dtype, const void *stored);

/* Stores the units that kl_unpack_block will give. A type without mins ignores the second. */
void kl_set_block_units(void *stored, kl_dtype dtype, uint16_t scale_unit, uint16_t min_unit);

#endif
