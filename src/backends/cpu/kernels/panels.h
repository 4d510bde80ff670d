/* The packed form of float weights. A column of a panel widens to two vectors, a lane a row. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_PANELS_H
#define KEEL_BACKENDS_CPU_KERNELS_PANELS_H

#include "backends/cpu/kernels/vector.h"

enum { PANEL = 2 * LANES, TRANSPOSED = 8 };

SPECIALIZED size_t column_bytes(kl_dtype dtype) {
    return PANEL * (dtype == KL_F32 ? sizeof(float) : sizeof(uint16_t));
}

/* BF16 rows i and LANES + i share a 32-bit word, so that a shift and a mask widen them. */
static inline int32_t slot_of_row(int32_t row, kl_dtype dtype) {
    return dtype == KL_BF16 ? row % LANES * 2 + row / LANES : row;
}

SPECIALIZED void load_column(vec *low, vec *high, const unsigned char *column, kl_dtype dtype) {
    if (dtype == KL_BF16) {
        const vec_bits words = (vec_bits)v_load(column);
        *low = (vec)(words << 16);
        *high = (vec)(words & 0xffff0000U);
    } else if (dtype == KL_F16) {
        *low = v_load_f16(column);
        *high = v_load_f16(column + LANES * sizeof(uint16_t));
    } else {
        *low = v_load(column);
        *high = v_load(column + LANES * sizeof(float));
    }
}

/* A NULL row is one of zeros. */
SPECIALIZED void pack_one_by_one(unsigned char *panel, const unsigned char *const *rows,
                                 size_t first, size_t end, size_t size) {
    for (size_t column = first; column < end; column++) {
        for (size_t slot = 0; slot < PANEL; slot++) {
            unsigned char *to = panel + (column * PANEL + slot) * size;
            memcpy(to, rows[slot] ? rows[slot] + column * size : (const void *)&(float){0}, size);
        }
    }
}

static inline void pack_float_panel(unsigned char *panel, const kl_tensor *weight,
                                    int32_t first_row) {
    const int32_t row_count = KL_MIN(PANEL, weight->rows - first_row);
    const size_t columns = (size_t)weight->columns, half = sizeof(uint16_t);
    const unsigned char *rows[PANEL] = {0};
    for (int32_t row = 0; row < row_count; row++) {
        rows[slot_of_row(row, weight->dtype)] = kl_tensor_row(weight, first_row + row);
    }
    if (weight->dtype == KL_F32) {
        pack_one_by_one(panel, rows, 0, columns, sizeof(float));
        return;
    }
    size_t done = 0;
    for (; row_count == PANEL && done + TRANSPOSED <= columns; done += TRANSPOSED) {
        for (size_t slot = 0; slot < PANEL; slot += TRANSPOSED) {
            transpose_halves(panel + (done * PANEL + slot) * half, PANEL * half, rows + slot,
                             done * half);
        }
    }
    pack_one_by_one(panel, rows, done, columns, half);
}

static inline void unpack_float_row(float *out, const unsigned char *panel, const kl_tensor *weight,
                                    int32_t row) {
    const kl_dtype dtype = weight->dtype;
    const unsigned char *from = panel + (size_t)slot_of_row(row, dtype) * kl_dtype_size(dtype);
    for (int32_t i = 0; i < weight->columns; i++, from += column_bytes(dtype)) {
        if (dtype == KL_F32) {
            memcpy(&out[i], from, sizeof *out);
        } else {
            uint16_t half;
            memcpy(&half, from, sizeof half);
            out[i] = dtype == KL_BF16 ? kl_from_bf16(half) : kl_from_f16(half);
        }
    }
}

#endif
