/* The kernels that give each thread one element. Both profiles use them. Blocks have
 * KL_GPU_SIMPLE_THREADS threads; the grid is (rows, columns / threads) unless stated. */
#include "backends/gpu/kernels/common.cuh"

#define KL_COLUMN (KL_BLOCK_Y * KL_GPU_SIMPLE_THREADS + KL_THREAD)

KL_KERNEL(KL_GPU_SIMPLE_THREADS) pack(const kl_pack_arguments p) {
    const int row = KL_BLOCK_X, column = KL_COLUMN;
    if (column >= p.columns) return;
    const size_t from = (size_t)row * p.columns + column;
    const size_t to =
        kl_weight_index(p.first_row + row / 8 * p.row_spacing + row % 8, column, p.padded_columns);
    if (p.value_bytes == 2) {
        ((uint16_t *)p.packed)[to] = ((const uint16_t *)p.source)[from];
    } else {
        ((uint32_t *)p.packed)[to] = ((const uint32_t *)p.source)[from];
    }
}

/* A step's first kernel, which never starts early. */
KL_KERNEL(KL_GPU_SIMPLE_THREADS) embed(const kl_embed_arguments p) {
    kl_let_next_kernel_start();
    const size_t index = kl_weight_index(p.rows[KL_BLOCK_X].token, KL_COLUMN, p.width);
    float value;
    if (p.dtype == KL_F32) {
        value = ((const float *)p.table)[index];
    } else {
        const uint16_t half = ((const uint16_t *)p.table)[index];
        value = p.dtype == KL_BF16 ? kl_from_bf16(half) : kl_native_from_f16(half);
    }
    *kl_element(p.out, KL_BLOCK_X, KL_COLUMN) = value;
}

KL_KERNEL(KL_GPU_SIMPLE_THREADS) stage(const kl_stage_arguments p) {
    kl_let_next_kernel_start();
    const int row = KL_BLOCK_X, column = KL_COLUMN;
    const int source_row = p.readouts ? p.readouts[row].row : row;
    const float gain = p.gain ? p.gain[column] : 1.0F;
    kl_wait_for_previous_kernel();
    const float value = *kl_element(p.in, source_row, column);
    const float squares = kl_warp_group_squares(value);
    if (column % KL_SQUARES_GROUP == 0) {
        p.squares[kl_squares_index(row, column / KL_SQUARES_GROUP, p.width / KL_SQUARES_GROUP)] =
            squares;
    }
    if (p.to_bf16) {
        ((uint16_t *)p.staged)[kl_staged_index(row, column, p.rows)] = kl_to_bf16(value * gain);
    } else {
        ((float *)p.staged)[(size_t)row * p.width + column] = value * gain;
    }
}

/* One warp for each 8 rows. */
KL_KERNEL(32) finish_norm(const kl_finish_norm_arguments p) {
    kl_let_next_kernel_start();
    kl_wait_for_previous_kernel();
    const float inverse_rms = kl_warp_inverse_rms(&p.norm, KL_BLOCK_X * 8);
    if (KL_THREAD % 4 == 0) p.inverse_rms[KL_BLOCK_X * 8 + KL_THREAD / 4] = inverse_rms;
}

KL_KERNEL(KL_GPU_SIMPLE_THREADS) swiglu(const kl_swiglu_arguments p) {
    kl_let_next_kernel_start();
    kl_wait_for_previous_kernel();
    const int row = KL_BLOCK_X, column = KL_COLUMN;
    *kl_element(p.out, row, column) =
        kl_swiglu(*kl_element(p.gate, row, column), *kl_element(p.up, row, column));
}
