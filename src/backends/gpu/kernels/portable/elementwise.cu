/* The kernels that give each thread one element. Both profiles use them. The grid is
 * (rows, columns / threads) unless stated. */
#include "backends/gpu/kernels/common.cuh"

KL_KERNEL(KL_GPU_SIMPLE_THREADS) pack(const kl_pack_arguments p) {
    const int column = KL_COLUMN;
    if (column >= p.columns) return;
    int row = p.first_stored_row + KL_BLOCK_X;
    if (p.paired_head_size) {
        const int within = row % p.paired_head_size;
        row += within / 2 + within % 2 * (p.paired_head_size / 2) - within;
    }
    const size_t from = (size_t)KL_BLOCK_X * p.columns + column;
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
    const size_t index = kl_weight_index(kl_embedded_token(&p, KL_BLOCK_X), KL_COLUMN, p.width);
    float value;
    if (p.table.parts[0].dtype == KL_F32) {
        value = ((const float *)p.table.data)[index];
    } else {
        const uint16_t half = ((const uint16_t *)p.table.data)[index];
        value = p.table.parts[0].dtype == KL_BF16 ? kl_from_bf16(half) : kl_native_from_f16(half);
    }
    *kl_element(p.out, KL_BLOCK_X, KL_COLUMN) = value;
}

KL_KERNEL(KL_GPU_MOST_SIMPLE_THREADS) stage(const kl_stage_arguments p) {
    kl_let_next_kernel_start();
    const int row = KL_BLOCK_X, column = KL_COLUMN;
    const int source_row = p.readouts ? p.readouts[row].row : row;
    const float gain = p.result.gain ? p.result.gain[column] : 1.0F;
    kl_wait_for_previous_kernel();
    kl_store_warp_result(&p.result, row, column, *kl_element(p.in, source_row, column), gain);
}

/* One warp for each 8 rows. */
KL_KERNEL(32) finish_norm(const kl_finish_norm_arguments p) {
    kl_let_next_kernel_start();
    kl_wait_for_previous_kernel();
    const float inverse_rms = kl_warp_inverse_rms(&p.norm, KL_BLOCK_X * 8, KL_NORM_LOADS);
    if (KL_THREAD % 4 == 0) p.inverse_rms[KL_BLOCK_X * 8 + KL_THREAD / 4] = inverse_rms;
}

KL_KERNEL(KL_GPU_MOST_SIMPLE_THREADS) swiglu(const kl_gated_arguments p) {
    kl_let_next_kernel_start();
    kl_wait_for_previous_kernel();
    const int row = KL_BLOCK_X, column = KL_COLUMN;
    const float value =
        kl_swiglu(*kl_element(p.gates, row, column), *kl_element(p.values, row, column));
    kl_store_result(&p.result, row, column, value, 1.0F);
}

KL_KERNEL(KL_GPU_MOST_SIMPLE_THREADS) gate(const kl_gated_arguments p) {
    kl_let_next_kernel_start();
    kl_wait_for_previous_kernel();
    const int row = KL_BLOCK_X, column = KL_COLUMN;
    const float value =
        *kl_element(p.values, row, column) * kl_sigmoid(*kl_element(p.gates, row, column));
    kl_store_result(&p.result, row, column, value, 1.0F);
}

KL_KERNEL(KL_GPU_MOST_SIMPLE_THREADS) split_gate(const kl_split_gate_arguments p) {
    kl_let_next_kernel_start();
    kl_wait_for_previous_kernel();
    const int row = KL_BLOCK_X, column = KL_COLUMN;
    if (column >= p.width) return;
    const int source = column + column / p.head_size * p.head_size;
    const float query = *kl_element(p.in, row, source);
    const float gate = *kl_element(p.in, row, source + p.head_size);
    *kl_element(p.queries, row, column) = query;
    *kl_element(p.gates, row, column) = gate;
}
