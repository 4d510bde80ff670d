/* What all matrix products share: the norm of their input, and the last steps on their totals. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_TOTALS_H
#define KEEL_BACKENDS_CPU_KERNELS_TOTALS_H

#include "backends/cpu/kernels/panels.h"
#include "backends/cpu/kernels/squares.h"

static void stage_norm(const kl_staged_rows *staged, int32_t row, const kl_op *op,
                       const float *in) {
    if (!op->gain) return;
    const int32_t count = op->weight->columns;
    staged->inverse_rms[row] = kl_inverse_rms(sum_of_squares(in, count), count, op->epsilon);
}

static inline float *row_of_results(const kl_matmul_block *block, int32_t row) {
    return block->scattered_out ? block->scattered_out[row]
                                : block->out + (size_t)row * block->out_stride;
}

/* Asks for what finish_tile will store to. Each row lies in lines of its own, which have mostly
 * left the caches. */
static inline void fetch_results(const kl_matmul_block *block, int32_t first_output,
                                 int32_t first_row, int32_t height) {
    for (int32_t row = first_row; row < first_row + height; row++) {
        for (size_t at = 0; at < sizeof(float[PANEL]); at += KL_CACHE_LINE)
            PREFETCH_FAR(row_of_results(block, row) + first_output, at);
    }
}

/* Applies the norm's factor, the bias and the residual to one panel's totals of some rows. */
static void finish_tile(const kl_matmul_block *block, const float *totals, int32_t first_output,
                        int32_t first_row, int32_t height) {
    const kl_op *op = block->op;
    const int32_t end = KL_MIN(first_output + PANEL, block->first_output + block->output_count);
    for (int32_t row = first_row; row < first_row + height; row++, totals += PANEL) {
        float *out = row_of_results(block, row);
        for (int32_t i = first_output; i < end; i += LANES) {
            vec value = v_load(totals + i - first_output);
            if (op->gain) value *= block->input->inverse_rms[row];
            if (op->bias) value += v_load_up_to(op->bias + i, end - i);
            if (op->adds_to_output) value = v_load_up_to(out + i, end - i) + value;
            v_store_up_to(out + i, value, end - i);
        }
    }
}

#endif
