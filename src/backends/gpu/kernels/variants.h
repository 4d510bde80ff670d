/* The `hopper` matmuls that exist. The kernels and the host's choice among them both follow these
 * lists. Every float type needs a narrow kernel with a chunk of 128 for 1 and 2 groups, and a wide
 * one of at least 128 rows; the rest are for speed. A quantized kernel takes every quantized type.
 */
#ifndef KEEL_KERNELS_VARIANTS_H
#define KEEL_KERNELS_VARIANTS_H

/* clang-format off */

/* X(stored type, inputs in a stage, groups of 8 rows that a warp takes) */
#define KL_NARROW_FLOAT_MATMULS(X)                                                                 \
    X(BF16, 128, 1) X(BF16, 128, 2) X(BF16, 256, 1)                                                \
    X(F16, 128, 1) X(F16, 128, 2) X(F16, 256, 1)                                                   \
    X(F32, 128, 1) X(F32, 128, 2)

/* A stage is one of the type's units, so this chunk is only the most. */
#define KL_NARROW_QUANTIZED_MATMULS(X) X(256, 1) X(256, 2) X(256, 4)

/* X(stored type, inputs in a stage, rows of a tile) */
#define KL_HOPPER_WIDE_FLOAT_MATMULS(X)                                                            \
    X(BF16, 128, 32) X(BF16, 128, 48) X(BF16, 128, 64) X(BF16, 128, 96)                            \
    X(BF16, 64, 128) X(BF16, 64, 192) X(BF16, 64, 256)                                             \
    X(F16, 128, 64) X(F16, 64, 128) X(F16, 64, 256)                                                \
    X(F32, 64, 128)

#define KL_MMA_WIDE_FLOAT_MATMULS(X)                                                               \
    X(BF16, 64, 32) X(BF16, 64, 64) X(BF16, 64, 128) X(F16, 64, 64) X(F16, 64, 128) X(F32, 64, 128)

#define KL_HOPPER_WIDE_QUANTIZED_MATMULS(X) X(128, 32) X(128, 64) X(64, 128) X(64, 256)
#define KL_MMA_WIDE_QUANTIZED_MATMULS(X) X(128, 64) X(64, 128)

/* clang-format on */

#endif
