/* The delta rule. Grid (segments, value heads * column blocks). A thread keeps one of the
 * KL_STATE_LANES running sums of two columns, and the cells that go into it, in registers.
 *
 * A token must wait for the fold of what its key recalls. So a "turn" updates the cells for one
 * token, recalls for the next, and makes the first one's outputs while that is folded. A segment
 * has one turn more than tokens. */
#pragma once

#include "backends/gpu/kernels/portable/recurrent_rows.cuh"

enum {
    TURNS = 8, /* in shared memory at a time, while the next ones load */
    THREADS = KL_GPU_DELTA_THREADS,
    WARP_TURNS = TURNS / (THREADS / 32), /* that a warp loads */
    WARP_PAIRS = 32 / KL_STATE_LANES,    /* of columns */
    MOST_CELLS = KL_GPU_MAX_HEAD / KL_STATE_LANES
};

/* Neighbouring lanes read the same keys, which halves the time that shared memory takes. */
#define STATE_LANE (KL_LANE / WARP_PAIRS)
#define OWN_PAIR (KL_WARP * WARP_PAIRS + KL_LANE % WARP_PAIRS)

/* Element lane + 8 * cell of a query or key is at [cell / 4][lane].at[cell % 4]. */
typedef struct turn_shared {
    kl_four_floats query[MOST_CELLS / 4][KL_STATE_LANES], key[MOST_CELLS / 4][KL_STATE_LANES];
    kl_two_floats values[KL_GPU_DELTA_COLUMNS / 2];
    kl_two_floats factors; /* the decay and beta */
} turn_shared;

/* The running sums of a turn's outputs, not yet folded. Turns are spaced into different banks. */
typedef struct output_sums {
    kl_two_floats of_thread[THREADS + WARP_PAIRS];
} output_sums;

typedef struct delta_block {
    kl_gpu_segment segment;
    int key_head, value_head, first_column;
} delta_block;

/* One thread's share of a turn, on its way to shared memory. */
typedef struct turn_share {
    float query[KL_HEAD_PARTS], key[KL_HEAD_PARTS];
    float query_factor, key_factor, value, factor;
} turn_share;

/* The last turn has no token to recall for, and so a decay of 1. */
KL_INLINE void load_turn(turn_share *share, const kl_recurrent_arguments *p,
                         const delta_block *block, int turn, int cells) {
    const int count = block->segment.row_count, key_width = p->key_heads * p->key_size;
    const int row = block->segment.first_row + KL_MIN(turn, count - 1);
    const int earlier_row = block->segment.first_row + KL_MIN(KL_MAX(turn, 1), count) - 1;
    const float *mixed = row_in(p->mixed.data, row, p->mixed.stride);
    const float *query = row_in(p->mixed.data, earlier_row, p->mixed.stride) +
                         (block->key_head * p->key_size + KL_LANE);
    const float *key = mixed + (key_width + block->key_head * p->key_size + KL_LANE);
    FOR_UNROLLED (int j = 0; j < cells / 4; j++) {
        share->query[j] = KL_LANE + 32 * j < p->key_size ? query[32 * j] : 0.0F;
        share->key[j] = KL_LANE + 32 * j < p->key_size ? key[32 * j] : 0.0F;
    }
    share->query_factor = factors_of(p, earlier_row)[block->key_head];
    share->key_factor = factors_of(p, row)[p->key_heads + block->key_head];
    share->value = mixed[2 * key_width + block->value_head * p->value_size +
                         KL_MIN(block->first_column + KL_LANE, p->value_size - 1)];
    share->factor =
        turn < count
            ? factors_of(p,
                         row)[2 * p->key_heads + KL_LANE % 2 * p->value_heads + block->value_head]
            : 1.0F;
}

KL_INLINE void load_turns(turn_share *shares, const kl_recurrent_arguments *p,
                          const delta_block *block, int first, int cells) {
    FOR_UNROLLED (int i = 0; i < WARP_TURNS; i++)
        load_turn(&shares[i], p, block, kl_in_each_lane(first) + KL_WARP * WARP_TURNS + i, cells);
}

KL_INLINE void share_turn(turn_shared *turn, const turn_share *share, int cells) {
    const int lane = KL_LANE % KL_STATE_LANES, cell = KL_LANE / KL_STATE_LANES;
    FOR_UNROLLED (int j = 0; j < cells / 4; j++) {
        turn->query[j][lane].at[cell] = share->query[j] * share->query_factor;
        turn->key[j][lane].at[cell] = share->key[j] * share->key_factor;
    }
    turn->values[KL_LANE / 2].at[KL_LANE % 2] = share->value;
    if (KL_LANE < 2) turn->factors.at[KL_LANE] = share->factor;
}

/* cells[cell / 2].at[cell % 2 * 2 + side] belongs to the thread's column `side`. They have decayed,
 * and still lack the key times the deltas. */
typedef struct own_state {
    kl_four_floats cells[MOST_CELLS / 2], key[MOST_CELLS / 4];
    float delta[2];
} own_state;

KL_INLINE void take_turn(own_state *state, output_sums *sums, const turn_shared *turn, int cells) {
    const kl_two_floats factors = turn->factors, values = turn->values[OWN_PAIR];
    float recalled[2] = {0};
    kl_two_floats out = {};
    FOR_UNROLLED (int four = 0; four < cells / 4; four++) {
        const kl_four_floats key = turn->key[four][STATE_LANE];
        FOR_UNROLLED (int i = 0; i < 8; i++) {
            float *cell = &state->cells[2 * four + i / 4].at[i % 4];
            *cell = fmaf(state->key[four].at[i / 2], state->delta[i % 2], *cell);
            recalled[i % 2] = fmaf(*cell, key.at[i / 2], recalled[i % 2]);
        }
        state->key[four] = key;
    }
    FOR_UNROLLED (int four = 0; four < cells / 4; four++) {
        const int mask = 16 >> four;
        FOR_UNROLLED (int side = 0; mask >= WARP_PAIRS && side < 2; side++)
            recalled[side] += kl_swap_floats(recalled[side], mask);
        const kl_four_floats query = turn->query[four][STATE_LANE];
        FOR_UNROLLED (int i = 0; i < 8; i++) {
            float *cell = &state->cells[2 * four + i / 4].at[i % 4];
            out.at[i % 2] = fmaf(*cell, query.at[i / 2], out.at[i % 2]);
            *cell *= factors.at[0];
        }
    }
    FOR_UNROLLED (int side = 0; side < 2; side++)
        state->delta[side] =
            kl_delta(values.at[side], recalled[side], factors.at[0], factors.at[1]);
    sums->of_thread[KL_THREAD] = out;
}

/* A lane folds one turn of its pair of columns. */
KL_INLINE void write_outputs(const kl_recurrent_arguments *p, const delta_block *block,
                             const output_sums *sums, int first) {
    const int turn = KL_LANE / WARP_PAIRS, token = first + turn - 1,
              column = block->first_column + 2 * OWN_PAIR;
    kl_sync_warp();
    if (token < 0 || token >= block->segment.row_count) return;
    kl_two_floats of[KL_STATE_LANES];
    FOR_UNROLLED (int lane = 0; lane < KL_STATE_LANES; lane++)
        of[lane] = sums[turn].of_thread[KL_WARP * 32 + lane * WARP_PAIRS + KL_LANE % WARP_PAIRS];
    float *out = row_in(p->out.data, block->segment.first_row + token, p->out.stride) +
                 (block->value_head * p->value_size + column);
    FOR_UNROLLED (int side = 0; side < 2; side++) {
        FOR_UNROLLED (int half = KL_STATE_LANES / 2; half; half /= 2) {
            FOR_UNROLLED (int lane = 0; lane < half; lane++)
                of[lane].at[side] += of[lane + half].at[side];
        }
        if (column + side < p->value_size) out[side] = of[0].at[side];
    }
}

/* A segment's blocks share the channels. */
KL_INLINE void advance_history(const kl_recurrent_arguments *p, kl_gpu_segment segment,
                               int blocks) {
    const int channels = channel_count(p), past = p->tap_count - 1;
    float *history = p->states + segment.destination * p->slot_length;
    for (int channel = KL_BLOCK_Y * THREADS + KL_THREAD; channel < channels;
         channel += blocks * THREADS) {
        float inputs[KL_GPU_MAX_TAPS - 1];
        FOR_UNROLLED (int i = 0; i < KL_GPU_MAX_TAPS - 1; i++) {
            const float *from =
                i < past ? inputs_at(p, segment, segment.row_count - past + i) : NULL;
            inputs[i] = from ? from[channel] : 0.0F;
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

KL_INLINE void delta_rule(const kl_recurrent_arguments *p, turn_shared (*shared)[TURNS],
                          output_sums *sums, int cells) {
    kl_let_next_kernel_start();
    const int across = KL_CEIL_DIV(p->value_size, KL_GPU_DELTA_COLUMNS), head = KL_BLOCK_Y / across;
    const delta_block block = {p->step.segments[KL_BLOCK_X],
                               p->tiled_heads ? head % p->key_heads
                                              : head / (p->value_heads / p->key_heads),
                               head, KL_BLOCK_Y % across * KL_GPU_DELTA_COLUMNS};
    const kl_gpu_segment segment = block.segment;
    own_state state = {};
    state.delta[0] = state.delta[1] = -0.0F; /* so that the first turn adds -0 */
    if (segment.row_count && segment.source >= 0) {
        FOR_UNROLLED (int i = 0; i < cells / 2; i++)
            state.cells[i] = cells_in(p, segment.source, cells)[i * THREADS];
    }
    kl_wait_for_previous_kernel();
    if (!segment.row_count) return;
    turn_share shares[WARP_TURNS];
    load_turns(shares, p, &block, 0, cells);
    advance_history(p, segment, p->value_heads * across);
    for (int first = 0; first <= segment.row_count; first += TURNS) {
        turn_shared *turns = shared[first / TURNS % 2];
        FOR_UNROLLED (int i = 0; i < WARP_TURNS; i++)
            share_turn(&turns[KL_WARP * WARP_TURNS + i], &shares[i], cells);
        kl_sync_block();
        const int count = KL_MIN(TURNS, segment.row_count + 1 - first);
        if (count == TURNS) load_turns(shares, p, &block, first + TURNS, cells);
        if (count == TURNS && cells < MOST_CELLS) { /* which leaves registers for two turns */
#pragma unroll 2
            for (int t = 0; t < TURNS; t++) take_turn(&state, &sums[t], &turns[t], cells);
        } else {
#pragma unroll 1
            for (int t = 0; t < count; t++) take_turn(&state, &sums[t], &turns[t], cells);
        }
        write_outputs(p, &block, sums, first);
    }
    FOR_UNROLLED (int i = 0; i < cells / 2; i++)
        cells_in(p, segment.destination, cells)[i * THREADS] = state.cells[i];
}
