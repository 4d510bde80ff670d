/* Where an element lies in the layouts of arguments.h, for the kernels and the host alike. */
#ifndef KEEL_KERNELS_INDICES_H
#define KEEL_KERNELS_INDICES_H

#include "backends/gpu/kernels/arguments.h"
#include "base/sizes.h"

KL_INLINE size_t kl_element_index(kl_gpu_buffer buffer, uint32_t row, uint32_t column) {
    if (!buffer.blocked) return (size_t)row * (size_t)buffer.stride + column;
    return (size_t)(row / 8 * 8) * (size_t)buffer.stride +
           (column / 16 * 128 + row % 8 * 16 + column % 8 * 2 + column / 8 % 2);
}

KL_INLINE size_t kl_staged_index(uint32_t row, uint32_t column, uint32_t rows) {
    const uint32_t group_rows = KL_MIN(rows, 8U), all_rows = KL_CEIL_DIV(rows, 8U) * group_rows;
    return (size_t)(column / 64 * all_rows) * 64 +
           ((row / 8 * 8 + column / 8 % 8) * group_rows * 8 + row % 8 * 8 + column % 8);
}

#endif
