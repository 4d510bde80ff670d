/* The kernels that treat each element alike. Both profiles use them. */
#include "backends/gpu/kernels/quads.cuh"

/* Grid (rows, columns / threads). */
KL_KERNEL(KL_GPU_PACK_THREADS) pack(const kl_pack_arguments p) {
    const int column = KL_BLOCK_Y * KL_GPU_PACK_THREADS + KL_THREAD;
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

KL_INLINE float weight_at(const kl_gpu_weights *table, size_t index) {
    if (table->parts[0].dtype == KL_F32) return ((const float *)table->data)[index];
    const uint16_t half = ((const uint16_t *)table->data)[index];
    return table->parts[0].dtype == KL_BF16 ? kl_from_bf16(half) : kl_native_from_f16(half);
}

/* A step's first kernel, which never starts early. */
KL_KERNEL(KL_GPU_QUAD_THREADS) embed(const kl_embed_arguments p) {
    kl_let_next_kernel_start();
    const kl_quad_place own = kl_own_quad(p.row_count, p.width);
    const int token = kl_embedded_token(&p, own.row);
    kl_four_floats quad;
    FOR_UNROLLED (int i = 0; i < 4; i++)
        quad.at[i] =
            weight_at(&p.table, kl_weight_index(token, kl_column_in_quad(own.column, i), p.width));
    kl_store_quad(p.out, own, quad);
}

KL_KERNEL(KL_GPU_QUAD_THREADS) stage(const kl_stage_arguments p) {
    kl_let_next_kernel_start();
    const kl_quad_place own = kl_own_quad(p.result.rows, p.result.width);
    const int source_row = p.readouts ? p.readouts[own.row].row : own.row;
    const kl_four_floats gain = kl_load_gain(&p.result, own.column);
    kl_wait_for_previous_kernel();
    kl_store_quad_result(&p.result, own, kl_load_quad(p.in, source_row, own.column), gain);
}

/* One warp for each 8 rows. */
KL_KERNEL(32) finish_norm(const kl_finish_norm_arguments p) {
    kl_let_next_kernel_start();
    kl_wait_for_previous_kernel();
    const float inverse_rms = kl_warp_inverse_rms(&p.norm, KL_BLOCK_X * 8, KL_NORM_LOADS);
    if (KL_THREAD % 4 == 0) p.inverse_rms[KL_BLOCK_X * 8 + KL_THREAD / 4] = inverse_rms;
}

KL_INLINE void apply_gates(const kl_gated_arguments *p, int is_swiglu) {
    kl_let_next_kernel_start();
    const kl_quad_place own = kl_own_quad(p->result.rows, p->result.width);
    const kl_four_floats gain = kl_load_gain(&p->result, own.column);
    kl_wait_for_previous_kernel();
    const kl_four_floats gates = kl_load_quad(p->gates, own.row, own.column);
    kl_four_floats quad = kl_load_quad(p->values, own.row, own.column);
    FOR_UNROLLED (int i = 0; i < 4; i++)
        quad.at[i] =
            is_swiglu ? kl_swiglu(gates.at[i], quad.at[i]) : quad.at[i] * kl_sigmoid(gates.at[i]);
    kl_store_quad_result(&p->result, own, quad, gain);
}

KL_KERNEL(KL_GPU_QUAD_THREADS) swiglu(const kl_gated_arguments p) {
    apply_gates(&p, 1);
}

KL_KERNEL(KL_GPU_QUAD_THREADS) gate(const kl_gated_arguments p) {
    apply_gates(&p, 0);
}

KL_KERNEL(KL_GPU_QUAD_THREADS) split_gate(const kl_split_gate_arguments p) {
    kl_let_next_kernel_start();
    const kl_quad_place own = kl_own_quad(p.rows, p.width);
    kl_four_floats queries = {}, gates = {};
    kl_wait_for_previous_kernel();
    FOR_UNROLLED (int i = 0; i < 4; i++) {
        const uint32_t column = kl_column_in_quad(own.column, i), size = p.head_size;
        if (column >= (uint32_t)p.width) continue;
        queries.at[i] = *kl_element(p.in, own.row, column + column / size * size);
        gates.at[i] = *kl_element(p.in, own.row, column + column / size * size + size);
    }
    kl_store_quad(p.queries, own, queries);
    kl_store_quad(p.gates, own, gates);
}
