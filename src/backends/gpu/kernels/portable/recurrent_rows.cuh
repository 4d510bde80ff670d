/* Where the convolution and the delta rule find a row's values. */
#pragma once

#include "backends/gpu/kernels/heads.cuh"

KL_INLINE int channel_count(const kl_recurrent_arguments *p) {
    return 2 * p->key_heads * p->key_size + p->value_heads * p->value_size;
}

KL_INLINE float *row_in(float *data, uint32_t row, uint32_t stride) {
    return data + (size_t)row * stride;
}

KL_INLINE float *factors_of(const kl_recurrent_arguments *p, int row) {
    return row_in(p->factors, row, 2 * (p->key_heads + p->value_heads));
}

/* The convolution's inputs at a row of the segment, or before its first for a negative `offset`.
 * NULL stands for zeros. */
KL_INLINE const float *inputs_at(const kl_recurrent_arguments *p, kl_gpu_segment segment,
                                 int offset) {
    if (offset >= 0) return row_in(p->in.data, segment.first_row + offset, p->in.stride);
    if (segment.source < 0) return NULL;
    return p->states + segment.source * p->slot_length +
           (offset + p->tap_count - 1) * channel_count(p);
}
