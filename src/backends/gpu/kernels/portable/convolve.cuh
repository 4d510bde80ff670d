/* The convolution, and each head's factors. Grid (heads of all three kinds, rows / 8 /
 * warp_rows). Rows of one segment share their loads. */
#pragma once

#include "backends/gpu/kernels/portable/recurrent_rows.cuh"

enum { MOST_ROWS = KL_GPU_CONVOLVED_ROWS, TAPS_AT_ONCE = 4 };

typedef struct convolved_rows {
    kl_gpu_segment segment;
    int first_row;
    int channel, channels_left; /* this lane's first one, and those of the head from there on */
} convolved_rows;

KL_INLINE void load_channels(float *mine, const float *all, const convolved_rows *own, int parts) {
    FOR_UNROLLED (int j = 0; j < parts; j++)
        mine[j] = all && 32 * j < own->channels_left ? (all + own->channel)[32 * j] : 0.0F;
}

/* A lone row has everything but its own input from the state, which needs no waiting. */
KL_INLINE void add_taps(float (*sums)[KL_HEAD_PARTS], const kl_recurrent_arguments *p,
                        const convolved_rows *own, int first_tap, int rows, int parts) {
    const int count = p->tap_count - first_tap;
    const int oldest = own->first_row - own->segment.first_row + 1 - count;
    float taps[TAPS_AT_ONCE][KL_HEAD_PARTS], inputs[MOST_ROWS + TAPS_AT_ONCE - 1][KL_HEAD_PARTS];
    FOR_UNROLLED (int t = 0; t < TAPS_AT_ONCE; t++)
        load_channels(taps[t], p->taps + (first_tap + KL_MIN(t, count - 1)) * channel_count(p), own,
                      parts);
    FOR_UNROLLED (int i = 0; i < rows + TAPS_AT_ONCE - 1; i++) {
        const int offset = oldest + KL_MIN(i, rows + count - 2);
        if (offset >= 0) kl_wait_for_previous_kernel();
        load_channels(inputs[i], inputs_at(p, own->segment, offset), own, parts);
    }
    FOR_UNROLLED (int t = 0; t < TAPS_AT_ONCE; t++) {
        FOR_UNROLLED (int i = 0; i < rows * parts; i++) {
            float *sum = &sums[i / parts][i % parts];
            if (t < count) *sum = fmaf(taps[t][i % parts], inputs[t + i / parts][i % parts], *sum);
        }
    }
}

/* Lane r makes the factors of row r. */
KL_INLINE void convolve_rows(const kl_recurrent_arguments *p, const convolved_rows *own, int rows,
                             int parts) {
    const int head = KL_BLOCK_X, value_head = head - 2 * p->key_heads;
    const int row = own->first_row + KL_LANE % rows;
    float sums[MOST_ROWS][KL_HEAD_PARTS] = {}, step = 0, strength = 0, squares = 0;
#pragma unroll 1
    for (int tap = 0; tap < p->tap_count; tap += TAPS_AT_ONCE)
        add_taps(sums, p, own, tap, rows, parts);
    if (value_head >= 0) {
        step = *kl_element(p->steps, row, value_head) + p->step_biases[value_head];
        strength = *kl_element(p->strengths, row, value_head);
    }
    FOR_UNROLLED (int r = 0; r < rows; r++) {
        float *out = row_in(p->mixed.data, own->first_row + r, p->mixed.stride) + own->channel;
        FOR_UNROLLED (int j = 0; j < parts; j++) {
            sums[r][j] = kl_silu(sums[r][j]);
            if (32 * j < own->channels_left) out[32 * j] = sums[r][j];
        }
    }
    float *factors = factors_of(p, row);
    if (value_head < 0) {
        FOR_UNROLLED (int r = 0; r < rows; r++) {
            const float of_row = kl_head_squares(sums[r], parts);
            squares = KL_LANE == r ? of_row : squares;
        }
        if (KL_LANE < rows)
            factors[head] =
                kl_inverse_length(squares) * (head < p->key_heads ? p->query_scale : 1.0F);
    } else if (KL_LANE < rows) {
        factors[head] = kl_decay(step, p->decay_rates[value_head]);
        factors[head + p->value_heads] = kl_sigmoid(strength);
    }
}

KL_INLINE void convolve(const kl_recurrent_arguments *p, int parts) {
    kl_let_next_kernel_start();
    const int value_head = KL_BLOCK_X - 2 * p->key_heads,
              size = value_head < 0 ? p->key_size : p->value_size;
    const int first_channel =
        value_head < 0 ? KL_BLOCK_X * size : 2 * p->key_heads * p->key_size + value_head * size;
    const int first = (KL_BLOCK_Y * 8 + KL_WARP) * p->warp_rows,
              end = KL_MIN(first + p->warp_rows, p->step.row_count);
#pragma unroll 1
    for (int row = first; row < end; row++) {
        if (p->step.rows[row].role == KL_ROW_PADDING) continue;
        const convolved_rows own = {p->step.segments[p->step.rows[row].segment], row,
                                    first_channel + KL_LANE, size - KL_LANE};
        if (KL_MIN(end, own.segment.first_row + own.segment.row_count) - row == MOST_ROWS) {
            convolve_rows(p, &own, MOST_ROWS, parts);
            break;
        }
        convolve_rows(p, &own, 1, parts);
    }
    kl_wait_for_previous_kernel();
}
