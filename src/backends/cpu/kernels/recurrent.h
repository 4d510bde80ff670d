/* The convolution and the delta rule. Each lane is one channel, or one column of a state.
 *
 * A state's matrix is cut into strips of LANES columns, the last perhaps narrower, each of them
 * [key_size][its width]. A strip stays in the first-level cache while several rows go over it. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_RECURRENT_H
#define KEEL_BACKENDS_CPU_KERNELS_RECURRENT_H

#include "backends/cpu/kernels/rows.h"

static void convolve(float *out, const float *const *inputs, const float *taps,
                     const kl_recurrent_shape *shape, int32_t count) {
    const size_t channels = (size_t)kl_recurrent_channels(shape), tap_count = (size_t)shape->taps;
    for (int32_t i = 0; i < count; i += LANES) {
        vec sum = v_splat(0);
        for (size_t tap = 0; tap < tap_count; tap++) {
            sum = v_fma(v_load_up_to(taps + tap * channels + i, count - i),
                        v_load_up_to(inputs[tap] + i, count - i), sum);
        }
        v_store_up_to(out + i, sum * v_sigmoid(sum), count - i);
    }
}

/* One pass over a strip. It applies a row's update, and multiplies the result by that row's query
 * and by the next row's key, which saves that row a pass of its own. */
typedef struct strip_pass {
    const float *from;
    float *to;
    const float *key, *query, *next_key;
    int32_t key_size;
    vec decay, delta;
    vec by_query[KL_STATE_LANES], by_key[KL_STATE_LANES];
} strip_pass;

/* How many of each product's running sums fit in the registers. */
enum { SUMS_AT_ONCE = KL_MIN(REGISTERS / 4, KL_STATE_LANES) };

SPECIALIZED vec fold_sums(const vec *sums) {
    _Static_assert(KL_STATE_LANES == 8, "this is the fold of eight");
    return ((sums[0] + sums[4]) + (sums[2] + sums[6])) +
           ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

SPECIALIZED void clear_state_sums(vec *sums) {
    UNROLL
    for (int32_t lane = 0; lane < KL_STATE_LANES; lane++) sums[lane] = v_splat(0);
}

/* With `whole`, the width is LANES and the keys' size a multiple of KL_STATE_LANES. */
SPECIALIZED vec recall(const float *strip, const float *key, int32_t key_size, int32_t width,
                       bool whole) {
    vec sums[KL_STATE_LANES];
    clear_state_sums(sums);
    for (int32_t start = 0; start < key_size; start += KL_STATE_LANES) {
        UNROLL
        for (int32_t lane = 0; lane < KL_STATE_LANES; lane++) {
            const ptrdiff_t i = (ptrdiff_t)start + lane;
            if (!whole && i >= key_size) continue;
            sums[lane] = v_fma(v_load_up_to(strip + i * width, width), v_splat(key[i]), sums[lane]);
        }
    }
    return fold_sums(sums);
}

/* The last row of a block has no next key, and fetches the next strip in its place. */
SPECIALIZED void update_strip(strip_pass *pass, int32_t width, bool whole, bool is_last) {
    const int32_t size = pass->key_size;
    clear_state_sums(pass->by_query);
    clear_state_sums(pass->by_key);
    UNROLL
    for (int32_t first = 0; first < KL_STATE_LANES; first += SUMS_AT_ONCE) {
        for (int32_t start = 0; start < size; start += KL_STATE_LANES) {
            UNROLL
            for (int32_t lane = first; lane < first + SUMS_AT_ONCE; lane++) {
                const ptrdiff_t i = (ptrdiff_t)start + lane;
                if (!whole && i >= size) continue;
                const vec kept = v_load_up_to(pass->from + i * width, width) * pass->decay;
                const vec cell = v_fma(v_splat(pass->key[i]), pass->delta, kept);
                v_store_up_to(pass->to + i * width, cell, width);
                pass->by_query[lane] = v_fma(cell, v_splat(pass->query[i]), pass->by_query[lane]);
                if (is_last) {
                    PREFETCH_NEAR(pass->from, (size_t)((size + i) * width) * sizeof(float));
                } else {
                    pass->by_key[lane] =
                        v_fma(cell, v_splat(pass->next_key[i]), pass->by_key[lane]);
                }
            }
        }
    }
}

SPECIALIZED void run_strip(const kl_delta_block *block, const kl_delta_scratch *rows,
                           int32_t column, int32_t width, bool whole) {
    const kl_recurrent_shape *shape = block->shape;
    const int32_t size = shape->key_size;
    const float *values = block->mixed + 2 * shape->key_heads * size;
    values += block->head * shape->value_size + column;
    float *out = block->out + block->head * shape->value_size + column;
    strip_pass pass = {.from = block->state_from + column * size,
                       .to = block->state_to + column * size,
                       .key_size = size};
    vec recalled = recall(pass.from, rows->keys, size, width, whole);
    for (int32_t row = 0; row < block->row_count; row++) {
        const vec value = v_load_up_to(values + (size_t)row * block->mixed_stride, width);
        pass.decay = v_splat(rows->decays[row]);
        pass.delta = v_fma(-pass.decay, recalled, value) * rows->strengths[row];
        pass.key = rows->keys + row * size;
        pass.next_key = pass.key + size;
        pass.query = rows->queries + row * size;
        if (row + 1 < block->row_count) {
            update_strip(&pass, width, whole, false);
        } else {
            update_strip(&pass, width, whole, true);
        }
        v_store_up_to(out + (size_t)row * block->out_stride, fold_sums(pass.by_query), width);
        recalled = fold_sums(pass.by_key);
        pass.from = pass.to;
    }
}

static void normalize(float *out, const float *head, int32_t size, float scale) {
    const float factor = kl_inverse_length(sum_of_squares(head, size)) * scale;
    for (int32_t i = 0; i < size; i += LANES) {
        v_store_up_to(out + i, v_load_up_to(head + i, size - i) * factor, size - i);
    }
}

static void prepare_rows(kl_delta_scratch *rows, const kl_delta_block *block) {
    const kl_recurrent_shape *shape = block->shape;
    const int32_t size = shape->key_size, head = block->head;
    const float *query = block->mixed + kl_recurrent_key_head(shape, head) * size;
    for (int32_t row = 0; row < block->row_count; row++, query += block->mixed_stride) {
        normalize(rows->queries + row * size, query, size, shape->query_scale);
        normalize(rows->keys + row * size, query + shape->key_heads * size, size, 1.0F);
        const size_t at = (size_t)row * block->head_stride + (size_t)head;
        rows->decays[row] =
            kl_decay(block->steps[at] + block->op->bias[head], block->op->decay_rates[head]);
        rows->strengths[row] = kl_sigmoid(block->strengths[at]);
    }
}

static void delta_rule(const kl_delta_block *block, kl_delta_scratch *scratch) {
    prepare_rows(scratch, block);
    const int32_t end = block->first_column + block->column_count;
    for (int32_t column = block->first_column; column < end; column += LANES) {
        if (end - column >= LANES && block->shape->key_size % KL_STATE_LANES == 0) {
            run_strip(block, scratch, column, LANES, true);
        } else {
            run_strip(block, scratch, column, KL_MIN(LANES, end - column), false);
        }
    }
}

#endif
