/* The matmuls and the attention of tensor cores, on the packed weights and pages of `portable`. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_REPLAY_H
#define KEEL_BACKENDS_CPU_KERNELS_REPLAY_H

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/float_matmul.h"
#include "backends/cpu/kernels/quantized_panels.h"
#include "backends/cpu/kernels/tensor_core.h"

_Static_assert((int)CHAIN_PIECE == KL_MATMUL_RUN && (int)CHAIN_PIECE >= KL_SPLIT_KEYS,
               "a piece of a chain is a staged run, and holds a split");

static void round_operands(float *out, const float *in, int32_t count) {
    for (int32_t i = 0; i < count; i += LANES) {
        v_store_up_to(out + i, round_to_bf16(v_load_up_to(in + i, count - i)), count - i);
    }
}

/* ---- Matmul ---- */

static void stage_operands(const kl_staged_rows *staged, int32_t row, const kl_op *op,
                           const float *in) {
    stage_floats(staged, row, op, in);
    for (int32_t column = 0; column < op->weight->columns; column += KL_MATMUL_RUN) {
        float *run = staged_run(staged, row, column);
        round_operands(run, run, KL_MIN(KL_MATMUL_RUN, op->weight->columns - column));
    }
}

/* a + b, rounded once to BF16. A sum that has been rounded onto a tie moves back off it. */
static inline vec add_to_bf16(vec a, vec b) {
    const vec sum = a + b, b_part = sum - a;
    const vec outward = ((a - (sum - b_part)) + (b - b_part)) * sum;
    const vec_whole is_tie = ((vec_whole)sum & 0xffff) == 0x8000;
    return round_to_bf16((vec)((vec_whole)sum + (is_tie & ((outward < 0.0F) - (outward > 0.0F)))));
}

/* kl_quantized_operands of half a panel. */
static void read_quantized_operands(vec *out, const vec_bits *panel, int32_t half, int32_t first,
                                    int32_t count, kl_quantization form) {
    for (int32_t start = first; start < first + count; start += form.group) {
        const vec_bits *block = panel + start / form.block * block_vectors(form);
        const vec_bits *codes = panel + codes_of_slice(form, start / SLICE);
        const int32_t group = start % form.block / form.group;
        const vec scale = round_to_bf16(read_scale(block, group, half, form));
        const vec minus_min = form.has_min ? round_to_bf16(read_minus_min(block, group, half, form))
                                           : -(scale * (float)form.level_zero);
        for (int32_t column = start; column < start + form.group; column += QUAD) {
            PREFETCH_NEAR(codes + (column % SLICE / QUAD) * 2 + half, run_bytes(form));
            vec_bits levels = read_levels(codes, column % SLICE / QUAD, half, form);
            for (int32_t i = 0; i < QUAD; i++, levels >>= 8) {
                const vec level = __builtin_convertvector((vec_whole)(levels & 0xffU), vec);
                /* Without a min, the sum is exact. */
                const vec weight = form.has_min ? add_to_bf16(scale * level, minus_min)
                                                : round_to_bf16(scale * level + minus_min);
                *out++ = weight * (1.0F / KL_OPERAND_SHRINK);
            }
        }
    }
}

static void read_float_operands(vec *out, const unsigned char *panel, int32_t half, int32_t first,
                                int32_t count, kl_dtype dtype) {
    const size_t step = column_bytes(dtype);
    const unsigned char *column = panel + (size_t)first * step;
    for (int32_t i = 0; i < count; i++, column += step) {
        PREFETCH_FAR(column, CHAIN_PIECE * step);
        vec low, high;
        load_column(&low, &high, column, dtype);
        const vec weight = half ? high : low;
        out[i] = dtype == KL_BF16 ? weight : round_to_bf16(weight);
    }
}

static void read_operands(lane_operands *operands, const void *panel, kl_dtype dtype, int32_t half,
                          int32_t first, int32_t count) {
    if (kl_dtype_is_quantized(dtype)) {
        read_quantized_operands(operands->values, panel, half, first, count,
                                *kl_dtype_quantization(dtype));
    } else {
        read_float_operands(operands->values, panel, half, first, count, dtype);
    }
    find_exponents(operands, count);
}

static void replay_panel(const kl_tensor_core *core, float *totals, const kl_matmul_block *block,
                         const unsigned char *panel) {
    const kl_tensor *weight = block->op->weight;
    lane_operands operands;
    for (int32_t column = 0; column < weight->columns; column += CHAIN_PIECE) {
        const int32_t count = KL_MIN(CHAIN_PIECE, weight->columns - column);
        const bool is_last = column + count == weight->columns;
        const float factor =
            is_last && kl_dtype_is_quantized(weight->dtype) ? KL_OPERAND_SHRINK : 1;
        for (int32_t half = 0; half < 2; half++) {
            read_operands(&operands, panel, weight->dtype, half, column, count);
            for (int32_t row = 0; row < block->row_count; row++) {
                float *sums = totals + row * PANEL + half * LANES;
                const float *inputs = staged_run(block->input, block->first_row + row, column);
                const vec before = column ? v_load(sums) : v_splat(0);
                v_store(sums, replay_chain(core, before, &operands, inputs, count) * factor);
            }
        }
    }
}

static void replay_matmul(const kl_tensor_core *core, const kl_matmul_block *block,
                          kl_matmul_scratch *scratch) {
    const size_t panel_bytes = kl_panel_bytes(block->op->weight, PANEL);
    const int32_t end = block->first_output + block->output_count;
    for (int32_t output = block->first_output; output < end; output += PANEL) {
        replay_panel(core, scratch->totals, block,
                     (const unsigned char *)block->packed + (size_t)(output / PANEL) * panel_bytes);
        finish_tile(block, scratch->totals, output, block->first_row, block->row_count);
    }
}

/* ---- Attention ---- */

static void replay_to_cache(uint16_t *out, size_t out_stride, const float *in, int32_t count) {
    for (int32_t i = 0; i < count; i++) out[(size_t)i * out_stride] = kl_to_bf16(in[i]);
}

/* The first `count` of the BF16 values at `from`, and zeros. It may read a whole vector's worth. */
static inline vec load_bf16(const uint16_t *from, int32_t count) {
    typedef uint16_t narrow __attribute__((vector_size(sizeof(vec) / 2)));
    narrow halves;
    memcpy(&halves, from, sizeof halves);
    return v_first((vec)(__builtin_convertvector(halves, vec_bits) << 16), count, 0);
}

/* A few queries against one split. */
typedef struct replayed_tile {
    float scores[TILE_HEIGHT][SCORES_STRIDE]; /* and then the weights */
    float queries[TILE_HEIGHT][KL_MAX_HEAD_SIZE];
    int32_t counts[TILE_HEIGHT], height;
} replayed_tile;

static void replay_scores(const kl_tensor_core *core, replayed_tile *work, const split *keys) {
    const int32_t key_count = work->counts[work->height - 1];
    lane_operands operands;
    for (const key_piece *piece = keys->pieces; piece->first < key_count; piece++) {
        const int32_t lanes = KL_MIN(piece[1].first, key_count) - piece->first;
        for (int32_t first = 0; first < keys->head_size; first += CHAIN_PIECE) {
            const int32_t count = KL_MIN(CHAIN_PIECE, keys->head_size - first);
            for (int32_t d = 0; d < count; d++) {
                operands.values[d] =
                    load_bf16(piece->keys + (size_t)(first + d) * keys->page_size, lanes);
            }
            find_exponents(&operands, count);
            for (int32_t q = 0; q < work->height; q++) {
                float *scores = work->scores[q] + piece->first;
                const vec before = first ? v_load(scores) : v_splat(0);
                v_store(scores,
                        replay_chain(core, before, &operands, work->queries[q] + first, count));
            }
        }
    }
}

static void replay_weights(const kl_tensor_core *core, kl_weighted_sum *part, float *scores,
                           int32_t count, float scale) {
    float top = KL_NO_SCORE, ones[KL_SPLIT_KEYS];
    for (int32_t j = 0; j < count; j++) top = scores[j] > top ? scores[j] : top;
    part->exponent = kl_split_exponent(top, scale);
    for (int32_t j = 0; j < count; j++) {
        scores[j] = kl_exp2_coarse(kl_key_exponent(scores[j], scale, part->exponent));
        ones[j] = 1;
    }
    round_operands(scores, scores, count);
    part->weight = kl_tensor_core_chain(core, 0, scores, ones, count);
}

static void replay_values(const kl_tensor_core *core, kl_weighted_sum *parts,
                          const replayed_tile *work, const split *keys) {
    const int32_t key_count = work->counts[work->height - 1];
    lane_operands operands;
    for (int32_t d = 0; d < keys->head_size; d += LANES) {
        for (int32_t j = 0; j < key_count; j++) {
            operands.values[j] = load_bf16(keys->values[j] + d, keys->head_size - d);
        }
        find_exponents(&operands, key_count);
        for (int32_t q = 0; q < work->height; q++) {
            v_store(parts[q].values + d,
                    replay_chain(core, v_splat(0), &operands, work->scores[q], work->counts[q]));
        }
    }
}

static void replay_split(const kl_tensor_core *core, kl_weighted_sum *parts,
                         const kl_query *queries, int32_t query_count, const kl_head_cache *cache,
                         int32_t start, const kl_attention_shape *shape) {
    split keys;
    replayed_tile work;
    locate_split(&keys, cache, start, queries[query_count - 1].length, shape->head_size);
    for (int32_t first = 0; first < query_count; first += work.height) {
        work.height = next_tile_height(query_count - first);
        for (int32_t q = 0; q < work.height; q++) {
            work.counts[q] = KL_MIN(KL_SPLIT_KEYS, queries[first + q].length - start);
            round_operands(work.queries[q], queries[first + q].values, shape->head_size);
        }
        replay_scores(core, &work, &keys);
        for (int32_t q = 0; q < work.height; q++) {
            replay_weights(core, &parts[first + q], work.scores[q], work.counts[q],
                           shape->score_scale);
        }
        replay_values(core, parts + first, &work, &keys);
    }
}

/* ---- The profiles ---- */

static void hopper_matmul(const kl_matmul_block *block, kl_matmul_scratch *scratch) {
    replay_matmul(kl_tensor_core_of(KL_HOPPER), block, scratch);
}

static void ampere_matmul(const kl_matmul_block *block, kl_matmul_scratch *scratch) {
    replay_matmul(kl_tensor_core_of(KL_AMPERE), block, scratch);
}

static void hopper_split(kl_weighted_sum *parts, const kl_query *queries, int32_t query_count,
                         const kl_head_cache *cache, int32_t start,
                         const kl_attention_shape *shape) {
    replay_split(kl_tensor_core_of(KL_HOPPER), parts, queries, query_count, cache, start, shape);
}

static void ampere_split(kl_weighted_sum *parts, const kl_query *queries, int32_t query_count,
                         const kl_head_cache *cache, int32_t start,
                         const kl_attention_shape *shape) {
    replay_split(kl_tensor_core_of(KL_AMPERE), parts, queries, query_count, cache, start, shape);
}

#endif
