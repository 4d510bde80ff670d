/* The `hopper` matmuls that exist. The kernels and the host's choice among them both follow these
 * lists. Every float type needs a narrow kernel with a chunk of 128 for 1 and 2 groups, and a wide
 * one of at least 128 rows; the rest are for speed. */
#ifndef KEEL_KERNELS_VARIANTS_H
#define KEEL_KERNELS_VARIANTS_H

#include "base/dtype.h"

/* clang-format off */

/* A quantized kernel takes any mix of one family's types, and a matmul gets the first family that
 * will do. The last two take whatever can be stacked, but are too long for the GPU to fetch ahead,
 * as docs/gpu.md explains. */
#define KL_FOR_EACH_FAMILY(LIST, X)                                                                \
    LIST(X, Q458) LIST(X, K456) LIST(X, K23X) LIST(X, BLOCK32) LIST(X, BLOCK256)

/* X(stored type, inputs in a stage, groups of 8 rows that a warp takes) */
#define KL_MMA_NARROW_FLOAT_MATMULS(X)                                                             \
    X(BF16, 128, 1) X(BF16, 128, 2) X(BF16, 256, 1)                                                \
    X(F16, 128, 1) X(F16, 128, 2) X(F16, 256, 1)                                                   \
    X(F32, 128, 1) X(F32, 128, 2)

#define KL_HOPPER_NARROW_FLOAT_MATMULS(X) KL_MMA_NARROW_FLOAT_MATMULS(X) X(BF16, 512, 1)

/* A stage is one or two of the type's units. With two, the last stage may have only one. */
#define KL_NARROW_QUANTIZED_MATMULS(X, family) X(family, 256, 1) X(family, 256, 2) X(family, 256, 4)

/* X(stored type, inputs in a stage, rows of a tile) */
#define KL_HOPPER_WIDE_FLOAT_MATMULS(X)                                                            \
    X(BF16, 128, 32) X(BF16, 128, 48) X(BF16, 128, 96) X(BF16, 64, 192) X(BF16, 64, 256)           \
    X(F16, 128, 64) X(F16, 64, 128) X(F16, 64, 256)                                                \
    X(F32, 64, 128)

#define KL_MMA_WIDE_FLOAT_MATMULS(X)                                                               \
    X(BF16, 64, 32) X(BF16, 64, 64) X(BF16, 64, 128) X(F16, 64, 64) X(F16, 64, 128) X(F32, 64, 128)

/* Only in the `hopper` set, for BF16.
 * X(inputs in a stage, strips of a tile, multiples of 64 rows for a warpgroup) */
#define KL_DIRECT_MATMULS(X)                                                                       \
    X(128, 3, 1) X(128, 4, 1) X(128, 6, 1)                                                         \
    X(64, 6, 1) X(64, 8, 1) X(64, 10, 1) X(64, 12, 1) X(64, 16, 1) X(64, 10, 2)

#define KL_HOPPER_WIDE_QUANTIZED_MATMULS(X, family)                                                \
    X(family, 128, 48) X(family, 128, 64) X(family, 128, 96) X(family, 128, 128)                   \
    X(family, 64, 192) X(family, 64, 256)
#define KL_MMA_WIDE_QUANTIZED_MATMULS(X, family) X(family, 128, 64) X(family, 64, 128)

/* clang-format on */

#define KL_BIT_IF_BLOCK_IS_32(name, block, ...) | ((block) == 32) << KL_##name

enum {
    KL_Q458_TYPES = 1 << KL_Q4_0 | 1 << KL_Q5_0 | 1 << KL_Q8_0,
    KL_K456_TYPES = 1 << KL_Q4_K | 1 << KL_Q5_K | 1 << KL_Q6_K,
    KL_K23X_TYPES = 1 << KL_Q2_K | 1 << KL_Q3_K | 1 << KL_IQ4_XS,
    KL_BLOCK32_TYPES = 0 KL_QUANTIZED_TYPES(KL_BIT_IF_BLOCK_IS_32),
    KL_BLOCK256_TYPES = (1 << KL_DTYPE_COUNT) - (1 << KL_FLOAT_TYPE_COUNT) - KL_BLOCK32_TYPES
};

enum { KL_DIRECT_HEAD = 128 }; /* the size of the heads that a direct matmul can prepare */

#endif
