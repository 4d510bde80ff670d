/* The kernels of a Gated DeltaNet layer. Both profiles use them. */
#include "backends/gpu/kernels/portable/convolve.cuh"
#include "backends/gpu/kernels/portable/delta_rule.cuh"

/* ---- The norm of each head and its SwiGLU. Grid (heads, rows / 8), with a warp for each row. ----
 */

/* For a result that is either staged in BF16, with no gain, or in a buffer. */
KL_INLINE void store_result(const kl_gpu_result *result, int row, int column, float value) {
    if (result->staged) {
        ((uint16_t *)result->staged)[kl_staged_index(row, column, result->rows)] =
            (uint16_t)kl_pack_bf16(value, 0);
    } else {
        *kl_element(result->out, row, column) = value;
    }
}

KL_INLINE void gated_norm(const kl_gated_norm_arguments *p, int parts) {
    const kl_gpu_result *result = &p->gated.result;
    const int head = KL_BLOCK_X, row = KL_BLOCK_Y * 8 + KL_WARP;
    kl_let_next_kernel_start();
    float gain[KL_HEAD_PARTS], values[KL_HEAD_PARTS], gates[KL_HEAD_PARTS];
    FOR_UNROLLED (int j = 0; j < parts; j++)
        gain[j] = KL_LANE + 32 * j < p->head_size ? p->gain[KL_LANE + 32 * j] : 0.0F;
    kl_wait_for_previous_kernel();
    if (row >= result->rows) return;
    kl_load_head(values, p->gated.values, row, head, p->head_size, parts);
    kl_load_head(gates, p->gated.gates, row, head, p->head_size, parts);
    const float inverse_rms =
        kl_inverse_rms(kl_head_squares(values, parts), p->head_size, p->epsilon);
    FOR_UNROLLED (int j = 0; j < parts; j++) {
        const float value = kl_swiglu(gates[j], values[j] * inverse_rms * gain[j]);
        if (KL_LANE + 32 * j < p->head_size)
            store_result(result, row, head * p->head_size + KL_LANE + 32 * j, value);
    }
    for (int column = p->heads * p->head_size + KL_LANE; !head && column < result->width;
         column += 32)
        store_result(result, row, column, 0.0F);
}

/* The size covers both the keys and the values of a head. */
#define RECURRENT_KERNELS(size)                                                                    \
    KL_KERNEL(KL_GPU_PREPARE_THREADS) convolve_##size(const kl_recurrent_arguments p) {            \
        convolve(&p, size / 32);                                                                   \
    }                                                                                              \
    KL_KERNEL(KL_GPU_DELTA_THREADS) delta_rule_##size(const kl_recurrent_arguments p) {            \
        KL_SHARED turn_shared shared[2][TURNS];                                                    \
        KL_SHARED output_sums sums[TURNS];                                                         \
        delta_rule(&p, shared, sums, size / KL_STATE_LANES);                                       \
    }                                                                                              \
    KL_KERNEL(KL_GPU_PREPARE_THREADS) gated_norm_##size(const kl_gated_norm_arguments p) {         \
        gated_norm(&p, size / 32);                                                                 \
    }

RECURRENT_KERNELS(128)
RECURRENT_KERNELS(256)
