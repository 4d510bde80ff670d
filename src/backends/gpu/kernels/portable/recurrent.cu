/* The kernels of a Gated DeltaNet layer. Both profiles use them. */
#include "backends/gpu/kernels/heads.cuh"

#define KL_ROW (KL_BLOCK_X * 8 + KL_WARP)

KL_INLINE int channel_count(const kl_recurrent_arguments *p) {
    return 2 * p->key_heads * p->key_size + p->value_heads * p->value_size;
}

KL_INLINE float *factors_of(const kl_recurrent_arguments *p, int row) {
    return p->factors + (size_t)row * 2 * (p->key_heads + p->value_heads);
}

/* The convolution's input at a row of the segment, or before its first for a negative `offset`. */
KL_INLINE float input_at(const kl_recurrent_arguments *p, kl_gpu_segment segment, int offset,
                         int channel) {
    if (offset >= 0)
        return p->in.data[(size_t)(segment.first_row + offset) * p->in.stride + channel];
    if (segment.source < 0) return 0.0F;
    return p->states[segment.source * p->slot_length +
                     (offset + p->tap_count - 1) * channel_count(p) + channel];
}

/* ---- The convolution, and each head's factors. Grid (rows / 8, heads of all three kinds), with a
 * warp for each row. ---- */

KL_INLINE void convolve(const kl_recurrent_arguments *p, int parts) {
    kl_let_next_kernel_start();
    const int head = KL_BLOCK_Y, value_head = head - 2 * p->key_heads;
    const int size = value_head < 0 ? p->key_size : p->value_size;
    const int first =
        KL_LANE +
        (value_head < 0 ? head * size : 2 * p->key_heads * p->key_size + value_head * size);
    if (KL_ROW >= p->step.row_count || p->step.rows[KL_ROW].role == KL_ROW_PADDING) {
        kl_wait_for_previous_kernel();
        return;
    }
    const kl_gpu_segment segment = p->step.segments[p->step.rows[KL_ROW].segment];
    const int oldest = KL_ROW - segment.first_row - (p->tap_count - 1);
    /* A lone row has everything but its own input from the state, which needs no waiting. */
    if (segment.row_count > 1) kl_wait_for_previous_kernel();
    float sums[KL_HEAD_PARTS] = {0};
    for (int tap = 0; tap < p->tap_count; tap++) {
        float taps[KL_HEAD_PARTS];
        FOR_UNROLLED (int j = 0; j < parts; j++) {
            taps[j] =
                KL_LANE + 32 * j < size ? p->taps[tap * channel_count(p) + first + 32 * j] : 0.0F;
        }
        if (oldest + tap == 0) kl_wait_for_previous_kernel();
        FOR_UNROLLED (int j = 0; j < parts; j++) {
            const float input =
                KL_LANE + 32 * j < size ? input_at(p, segment, oldest + tap, first + 32 * j) : 0.0F;
            sums[j] = fmaf(taps[j], input, sums[j]);
        }
    }
    float *factors = factors_of(p, KL_ROW);
    if (value_head >= 0 && KL_LANE == 0) {
        const float step = *kl_element(p->steps, KL_ROW, value_head) + p->step_biases[value_head];
        const float strength = *kl_element(p->strengths, KL_ROW, value_head);
        factors[head] = kl_decay(step, p->decay_rates[value_head]);
        factors[head + p->value_heads] = kl_sigmoid(strength);
    }
    FOR_UNROLLED (int j = 0; j < parts; j++) {
        sums[j] = kl_silu(sums[j]);
        if (KL_LANE + 32 * j < size)
            p->mixed.data[(size_t)KL_ROW * p->mixed.stride + first + 32 * j] = sums[j];
    }
    if (value_head >= 0) return;
    const float inverse_length = kl_inverse_length(kl_head_squares(sums, parts));
    if (KL_LANE == 0)
        factors[head] = inverse_length * (head < p->key_heads ? p->query_scale : 1.0F);
}

/* ---- The delta rule. Grid (segments, value heads * column blocks). A thread keeps one of the
 * KL_STATE_LANES running sums of two columns, and the cells that go into it, in registers. ---- */

enum {
    TOKENS = 8, /* in shared memory at a time, while the next ones load */
    THREADS = KL_GPU_DELTA_THREADS,
    MOST_CELLS = KL_GPU_MAX_HEAD / KL_STATE_LANES,
    MOST_SHARES = KL_GPU_MAX_HEAD / THREADS,
    VALUE_SHARES = TOKENS * KL_GPU_DELTA_COLUMNS / THREADS
};

/* Element lane + 8 * cell of a query or key is at [cell / 4][lane].at[cell % 4]. */
typedef struct token_shared {
    kl_four_floats query[MOST_CELLS / 4][KL_STATE_LANES], key[MOST_CELLS / 4][KL_STATE_LANES];
    float values[KL_GPU_DELTA_COLUMNS];
    kl_four_floats factors; /* the decay and beta */
} token_shared;

/* The running sums of a token's outputs, not yet folded. */
typedef struct output_sums {
    kl_four_floats of[KL_GPU_DELTA_COLUMNS][KL_STATE_LANES / 4];
} output_sums;

typedef struct delta_block {
    kl_gpu_segment segment;
    int key_head, value_head, first_column;
} delta_block;

/* One thread's share of some tokens, on its way to shared memory. */
typedef struct token_shares {
    float query[TOKENS][MOST_SHARES], key[TOKENS][MOST_SHARES];
    float query_factor[TOKENS], key_factor[TOKENS], values[VALUE_SHARES], factor;
} token_shares;

/* Tokens past the last repeat it. */
KL_INLINE void load_tokens(token_shares *shares, const kl_recurrent_arguments *p,
                           const delta_block *block, int first, int cells) {
    const int last_row = block->segment.first_row + block->segment.row_count - 1;
    const int first_row = kl_in_each_lane(block->segment.first_row + first);
    const int key_width = p->key_heads * p->key_size;
    FOR_UNROLLED (int t = 0; t < TOKENS; t++) {
        const int row = KL_MIN(first_row + t, last_row);
        const float *query =
            p->mixed.data + (size_t)row * p->mixed.stride + block->key_head * p->key_size;
        FOR_UNROLLED (int i = 0; i < cells * KL_STATE_LANES / THREADS; i++) {
            const int element = KL_THREAD + i * THREADS;
            shares->query[t][i] = element < p->key_size ? query[element] : 0.0F;
            shares->key[t][i] = element < p->key_size ? query[key_width + element] : 0.0F;
        }
        shares->query_factor[t] = factors_of(p, row)[block->key_head];
        shares->key_factor[t] = factors_of(p, row)[p->key_heads + block->key_head];
    }
    const int column = KL_MIN(block->first_column + KL_LANE, p->value_size - 1);
    FOR_UNROLLED (int i = 0; i < VALUE_SHARES; i++) {
        const int row = KL_MIN(first_row + KL_WARP * VALUE_SHARES + i, last_row);
        shares->values[i] = p->mixed.data[(size_t)row * p->mixed.stride + 2 * key_width +
                                          block->value_head * p->value_size + column];
    }
    shares->factor = factors_of(
        p, KL_MIN(first_row + KL_THREAD / 2 % TOKENS,
                  last_row))[2 * p->key_heads + KL_THREAD % 2 * p->value_heads + block->value_head];
}

KL_INLINE void share_tokens(token_shared *shared, const token_shares *shares, int cells) {
    FOR_UNROLLED (int t = 0; t < TOKENS; t++) {
        FOR_UNROLLED (int i = 0; i < cells * KL_STATE_LANES / THREADS; i++) {
            const int cell = (KL_THREAD + i * THREADS) / KL_STATE_LANES;
            shared[t].query[cell / 4][KL_THREAD % KL_STATE_LANES].at[cell % 4] =
                shares->query[t][i] * shares->query_factor[t];
            shared[t].key[cell / 4][KL_THREAD % KL_STATE_LANES].at[cell % 4] =
                shares->key[t][i] * shares->key_factor[t];
        }
    }
    FOR_UNROLLED (int i = 0; i < VALUE_SHARES; i++)
        shared[KL_WARP * VALUE_SHARES + i].values[KL_LANE] = shares->values[i];
    if (KL_THREAD < 2 * TOKENS) shared[KL_THREAD / 2].factors.at[KL_THREAD % 2] = shares->factor;
}

KL_INLINE float fold_lanes(float sum) {
    FOR_UNROLLED (int mask = KL_STATE_LANES / 2; mask; mask /= 2) sum += kl_swap_floats(sum, mask);
    return sum;
}

/* state[cell / 2].at[cell % 2 * 2 + side] belongs to the thread's column `side`. */
KL_INLINE void update(kl_four_floats *state, output_sums *sums, const token_shared *token,
                      int cells) {
    const int lane = KL_THREAD % KL_STATE_LANES, column = KL_THREAD / KL_STATE_LANES * 2;
    const float decay = token->factors.at[0], beta = token->factors.at[1];
    kl_four_floats key[MOST_CELLS / 4];
    float recalled[2] = {0}, delta[2], out[2] = {0};
    FOR_UNROLLED (int i = 0; i < cells / 4; i++) key[i] = token->key[i][lane];
    FOR_UNROLLED (int i = 0; i < 2 * cells; i++) {
        recalled[i % 2] = fmaf(state[i / 4].at[i % 4], key[i / 8].at[i / 2 % 4], recalled[i % 2]);
        state[i / 4].at[i % 4] *= decay;
    }
    FOR_UNROLLED (int side = 0; side < 2; side++)
        delta[side] =
            kl_delta(token->values[column + side], fold_lanes(recalled[side]), decay, beta);
    FOR_UNROLLED (int first = 0; first < 2 * cells; first += 8) {
        const kl_four_floats query = token->query[first / 8][lane];
        FOR_UNROLLED (int i = first; i < first + 8; i++) {
            float *cell = &state[i / 4].at[i % 4];
            *cell = fmaf(key[i / 8].at[i / 2 % 4], delta[i % 2], *cell);
            out[i % 2] = fmaf(*cell, query.at[i / 2 % 4], out[i % 2]);
        }
    }
    FOR_UNROLLED (int side = 0; side < 2; side++)
        sums->of[column + side][lane / 4].at[lane % 4] = out[side];
}

/* Folding here keeps it out of the chain from token to token. A warp has its own 8 columns. */
KL_INLINE void write_outputs(const kl_recurrent_arguments *p, const delta_block *block,
                             const output_sums *sums, int first, int count) {
    const int own = KL_WARP * 8 + KL_LANE % 8, column = block->first_column + own;
    kl_sync_warp();
    for (int t = KL_LANE / 8; t < count && column < p->value_size; t += 4) {
        const kl_four_floats low = sums[t].of[own][0], high = sums[t].of[own][1];
        const size_t row = (size_t)block->segment.first_row + first + t;
        p->out.data[row * p->out.stride + block->value_head * p->value_size + column] =
            ((low.at[0] + high.at[0]) + (low.at[2] + high.at[2])) +
            ((low.at[1] + high.at[1]) + (low.at[3] + high.at[3]));
    }
}

/* A segment's blocks share the channels.
 */
KL_INLINE void advance_history(const kl_recurrent_arguments *p, kl_gpu_segment segment,
                               int blocks) {
    const int channels = channel_count(p), past = p->tap_count - 1;
    float *history = p->states + segment.destination * p->slot_length;
    for (int channel = KL_BLOCK_Y * THREADS + KL_THREAD; channel < channels;
         channel += blocks * THREADS) {
        float inputs[KL_GPU_MAX_TAPS - 1];
        FOR_UNROLLED (int i = 0; i < KL_GPU_MAX_TAPS - 1; i++) {
            if (i < past) inputs[i] = input_at(p, segment, segment.row_count - past + i, channel);
        }
        FOR_UNROLLED (int i = 0; i < KL_GPU_MAX_TAPS - 1; i++) {
            if (i < past) history[i * channels + channel] = inputs[i];
        }
    }
}

KL_INLINE kl_four_floats *cells_in(const kl_recurrent_arguments *p, int slot, int cells) {
    return (kl_four_floats *)(p->states + slot * p->slot_length + p->history_length) +
           KL_BLOCK_Y * (cells / 2) * THREADS + KL_THREAD;
}

KL_INLINE void delta_rule(const kl_recurrent_arguments *p, token_shared (*shared)[TOKENS],
                          output_sums *sums, int cells) {
    kl_let_next_kernel_start();
    const int across = KL_CEIL_DIV(p->value_size, KL_GPU_DELTA_COLUMNS), head = KL_BLOCK_Y / across;
    const delta_block block = {p->step.segments[KL_BLOCK_X],
                               p->tiled_heads ? head % p->key_heads
                                              : head / (p->value_heads / p->key_heads),
                               head, KL_BLOCK_Y % across * KL_GPU_DELTA_COLUMNS};
    const kl_gpu_segment segment = block.segment;
    kl_four_floats state[MOST_CELLS / 2] = {};
    if (segment.row_count && segment.source >= 0) {
        FOR_UNROLLED (int i = 0; i < cells / 2; i++)
            state[i] = cells_in(p, segment.source, cells)[i * THREADS];
    }
    kl_wait_for_previous_kernel();
    if (!segment.row_count) return;
    token_shares shares;
    load_tokens(&shares, p, &block, 0, cells);
    advance_history(p, segment, p->value_heads * across);
    for (int first = 0; first < segment.row_count; first += TOKENS) {
        token_shared *tokens = shared[first / TOKENS % 2];
        share_tokens(tokens, &shares, cells);
        kl_sync_block();
        if (first + TOKENS < segment.row_count)
            load_tokens(&shares, p, &block, first + TOKENS, cells);
        const int count = KL_MIN(TOKENS, segment.row_count - first);
        for (int t = 0; t < count; t++) update(state, &sums[t], &tokens[t], cells);
        write_outputs(p, &block, sums, first, count);
    }
    FOR_UNROLLED (int i = 0; i < cells / 2; i++)
        cells_in(p, segment.destination, cells)[i * THREADS] = state[i];
}

/* ---- The norm of each head and its SwiGLU. Grid (rows / 8, heads), with a warp for each row. ----
 */

KL_INLINE void gated_norm(const kl_gated_norm_arguments *p, int parts) {
    const kl_gpu_result *result = &p->gated.result;
    kl_let_next_kernel_start();
    float gain[KL_HEAD_PARTS], values[KL_HEAD_PARTS], gates[KL_HEAD_PARTS];
    FOR_UNROLLED (int j = 0; j < parts; j++)
        gain[j] = KL_LANE + 32 * j < p->head_size ? p->gain[KL_LANE + 32 * j] : 0.0F;
    kl_wait_for_previous_kernel();
    if (KL_ROW >= result->rows) return;
    kl_load_head(values, p->gated.values, KL_ROW, KL_BLOCK_Y, p->head_size, parts);
    kl_load_head(gates, p->gated.gates, KL_ROW, KL_BLOCK_Y, p->head_size, parts);
    const float inverse_rms =
        kl_inverse_rms(kl_head_squares(values, parts), p->head_size, p->epsilon);
    FOR_UNROLLED (int j = 0; j < parts; j++) {
        const float value = kl_swiglu(gates[j], values[j] * inverse_rms * gain[j]);
        if (KL_LANE + 32 * j < p->head_size)
            kl_store_result(result, KL_ROW, KL_BLOCK_Y * p->head_size + KL_LANE + 32 * j, value,
                            1.0F);
    }
    for (int column = p->heads * p->head_size + KL_LANE; !KL_BLOCK_Y && column < result->width;
         column += 32) {
        kl_store_result(result, KL_ROW, column, 0.0F, 1.0F);
    }
}

/* The size covers both the keys and the values of a head. */
#define RECURRENT_KERNELS(size)                                                                    \
    KL_KERNEL(KL_GPU_PREPARE_THREADS) convolve_##size(const kl_recurrent_arguments p) {            \
        convolve(&p, size / 32);                                                                   \
    }                                                                                              \
    KL_KERNEL(KL_GPU_DELTA_THREADS) delta_rule_##size(const kl_recurrent_arguments p) {            \
        KL_SHARED token_shared shared[2][TOKENS];                                                  \
        KL_SHARED output_sums sums[TOKENS];                                                        \
        delta_rule(&p, shared, sums, size / KL_STATE_LANES);                                       \
    }                                                                                              \
    KL_KERNEL(KL_GPU_PREPARE_THREADS) gated_norm_##size(const kl_gated_norm_arguments p) {         \
        gated_norm(&p, size / 32);                                                                 \
    }

RECURRENT_KERNELS(128)
RECURRENT_KERNELS(256)
