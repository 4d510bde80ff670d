/* The `portable` kernels for quantized weights. Inputs become signed bytes, so the sums within a
 * group are exact however they are made: four bytes at a time for few rows, a tile for many. */
#include "backends/gpu/kernels/portable/matmul.cuh"
#include "backends/gpu/kernels/portable/quantized_weights.cuh"
#include "backends/gpu/kernels/quads.cuh"

/* ---- Inputs and embeddings ---- */

/* Grid (rows, runs / KL_GPU_QUANTIZE_RUNS). A warp takes a run, and eight lanes one of its blocks.
 */
KL_KERNEL(32 * KL_GPU_QUANTIZE_RUNS) quantize_inputs(const kl_quantize_arguments p) {
    kl_let_next_kernel_start();
    kl_wait_for_previous_kernel();
    const int row = KL_BLOCK_X, run = KL_BLOCK_Y * KL_GPU_QUANTIZE_RUNS + KL_WARP;
    if (run >= p.runs) return;
    const kl_four_floats values =
        ((const kl_four_floats *)(p.in + (size_t)row * p.in_stride))[run * 32 + KL_LANE];
    uint32_t largest = 0;
    FOR_UNROLLED (int i = 0; i < 4; i++) largest = KL_MAX(largest, kl_magnitude_bits(values.at[i]));
    FOR_UNROLLED (int mask = 4; mask; mask /= 2) {
        const uint32_t other = kl_swap_lanes(largest, mask);
        largest = KL_MAX(largest, other);
    }
    const kl_input_scale scale = kl_input_scale_for(largest);
    uint32_t levels = 0;
    FOR_UNROLLED (int i = 0; i < 4; i++)
        levels |= (uint32_t)(kl_input_level(values.at[i], scale) & 0xff) << 8 * i;
    uint32_t half_sum = (uint32_t)kl_dot_bytes(levels, KL_EACH_BYTE, 0);
    FOR_UNROLLED (int mask = 2; mask; mask /= 2) half_sum += kl_swap_lanes(half_sum, mask);
    const uint32_t sum = half_sum + kl_swap_lanes(half_sum, 4);

    kl_input_run *out = p.out + (size_t)row * p.runs + run;
    out->levels[KL_LANE] = levels;
    if (KL_LANE % 4 == 0) out->half_sums[KL_LANE / 4] = scale.step * (float)(int32_t)half_sum;
    if (KL_LANE % 8 == 0) {
        out->steps[KL_LANE / 8] = scale.step;
        out->sums[KL_LANE / 8] = scale.step * (float)(int32_t)sum;
    }
    if (!p.norm.squares || run || row % 8) return;
    const float inverse_rms = kl_warp_inverse_rms(&p.norm, row, KL_NORM_LOADS);
    if (KL_LANE % 4 == 0) p.inverse_rms[row + KL_LANE / 4] = inverse_rms;
}

/* A step's first kernel, which never starts early. */
KL_KERNEL(KL_GPU_QUAD_THREADS) embed_quantized(const kl_embed_arguments p) {
    kl_let_next_kernel_start();
    const kl_quad_place own = kl_own_quad(p.row_count, p.width);
    const kl_packed_form form = kl_packed_form_of(p.form, p.width / KL_MATMUL_RUN);
    const int token = kl_embedded_token(&p, own.row), row = token % KL_GPU_STRIP,
              run = own.column / KL_MATMUL_RUN;
    const char *strip = kl_strip_of(p.table.data, &form, token);
    const kl_run_scales scales = kl_read_scales(strip, &form, row, run);
    const kl_weight_group group = kl_group_of(&scales, &form, own.column % KL_MATMUL_RUN / 16);
    const kl_four_words *pieces = (const kl_four_words *)(strip + run * form.tile_bytes) + row;
    kl_four_floats quad;
    FOR_UNROLLED (int i = 0; i < 4; i++) {
        const int column = kl_column_in_quad(own.column, i) % KL_MATMUL_RUN;
        const uint32_t codes = kl_four_codes(pieces, KL_GPU_STRIP, p.form.code_bits, column / 4);
        const uint32_t levels =
            kl_less_zero(p.form.has_table ? kl_look_up_levels(codes) : codes, &p.form);
        const float level = (float)(int8_t)(levels >> column % 4 * 8);
        quad.at[i] = group.scale * level - (p.form.has_min ? group.min : 0.0F);
    }
    kl_store_quad(p.out, own, quad);
}

KL_INLINE const kl_input_run *inputs_of(const kl_matmul *p, const kl_block_rows *rows, int index) {
    return (const kl_input_run *)p->in + kl_input_offset(p, rows, index);
}

KL_INLINE int32_t dot_half(const uint32_t *a, const uint32_t *b, int32_t sum) {
    FOR_UNROLLED (int i = 0; i < 4; i++) sum = kl_dot_bytes(a[i], b[i], sum);
    return sum;
}

/* ---- Thin ---- */

KL_INLINE float chain_groups(const kl_input_run *in, const kl_weight_run *weights,
                             const kl_quantization *type) {
    const int halved = type->group < KL_INPUT_BLOCK;
    float chain = 0;
    int32_t products = 0;
    FOR_UNROLLED (int half = 0; half < KL_RUN_HALVES; half++) {
        products = dot_half(weights->levels + 4 * half, in->levels + 4 * half, products);
        if (half % 2 == 0 && !halved) continue;
        chain = fmaf((float)products, weights->groups[half].scale * in->steps[half / 2], chain);
        const float sum = halved ? in->half_sums[half] : in->sums[half / 2];
        if (type->has_min) chain = fmaf(-weights->groups[half].min, sum, chain);
        products = 0;
    }
    return chain;
}

KL_INLINE void chain_run(const kl_matmul *p, kl_thin_shared *shared, const kl_block_rows *rows,
                         int run) {
    kl_weight_run weights;
    kl_read_run(&weights, rows->weights, &p->form, KL_BLOCK_X * KL_GPU_STRIP + KL_THIN_OUTPUT, run);
#pragma unroll 1
    for (int row = 0; row < rows->count; row++) {
        const kl_input_run in = inputs_of(p, rows, row)[run];
        shared->chains[KL_THIN_SLOT][row][KL_THIN_OUTPUT] =
            chain_groups(&in, &weights, &p->form.type);
    }
}

KL_KERNEL(KL_GPU_MATMUL_THREADS) quantized_thin(const kl_matmul p) {
    KL_SHARED kl_thin_shared shared;
    const kl_block_rows rows = kl_start_matmul(&p, KL_GPU_THIN_ROWS);
    for (int first = 0; rows.count && first < p.runs; first += p.runs_at_once) {
        if (first + KL_THIN_SLOT < p.runs) chain_run(&p, &shared, &rows, first + KL_THIN_SLOT);
        kl_add_chains(&p, &shared, &rows, first);
    }
}

/* ---- Broad: a warp takes a strip, which it keeps in registers, and tiles of 16 rows ---- */

enum {
    TILES = KL_GPU_BROAD_ROWS / 16,
    SPACED_ROWS = KL_GPU_BROAD_ROWS + 4 /* so that a run's pieces go to different banks */
};

#define OWN_OUTPUT (KL_WARP * KL_GPU_STRIP + KL_LANE % 16)
#define OWN_ROWS                                                                                   \
    (KL_LANE / 16 * 8) /* the first of the 8 rows of a tile that this lane sums for                \
                        */

#ifndef KL_HAS_TILE_PRODUCTS
/* `tile` is 16 rows of 16 signed bytes, and `own` 16 more, the same in lanes l and l + 16. Adds the
 * products of those with each of this lane's rows to `sums`. The whole warp must take part. */
KL_INLINE void kl_add_tile_products(int32_t *sums, const uint32_t *tile, const uint32_t *own) {
    FOR_UNROLLED (int i = 0; i < 8; i++) {
        const kl_four_words row = ((const kl_four_words *)tile)[OWN_ROWS + i];
        sums[i] = dot_half(own, row.at, sums[i]);
    }
}
#endif

/* One run of the block's rows. `factors` are what follows the levels in a kl_input_run. */
typedef struct staged_run {
    kl_four_words levels[KL_RUN_HALVES][SPACED_ROWS];
    kl_four_floats factors[16][SPACED_ROWS / 4];
} staged_run;

enum { STEPS = 0, SUMS = KL_GPU_RUN_BLOCKS, HALF_SUMS = 2 * KL_GPU_RUN_BLOCKS };

typedef union broad_shared {
    staged_run runs[2];
    kl_broad_results results;
} broad_shared;

/* Four threads move a row's run, each three pieces of it. */
KL_INLINE void load_share(kl_four_words *share, const kl_input_run *run) {
    FOR_UNROLLED (int i = 0; i < 3; i++)
        share[i] = ((const kl_four_words *)run)[4 * i + KL_THREAD % 4];
}

KL_INLINE void store_share(staged_run *staged, const kl_four_words *share) {
    const int row = KL_THREAD / 4, piece = KL_THREAD % 4;
    FOR_UNROLLED (int i = 0; i < 2; i++) staged->levels[4 * i + piece][row] = share[i];
    FOR_UNROLLED (int i = 0; i < 4; i++)
        staged->factors[4 * piece + i][row / 4].at[row % 4] = kl_from_bits(share[2].at[i]);
}

KL_INLINE void add_tile(float *totals, const staged_run *in, int tile, const kl_weight_run *weights,
                        const kl_quantization *type) {
    const int halved = type->group < KL_INPUT_BLOCK, own = (16 * tile + OWN_ROWS) / 4;
    float chains[8] = {0};
    int32_t products[8] = {0};
    FOR_UNROLLED (int half = 0; half < KL_RUN_HALVES; half++) {
        kl_add_tile_products(products, in->levels[half][16 * tile].at, weights->levels + 4 * half);
        if (half % 2 == 0 && !halved) continue;
        const kl_four_floats *from = &in->factors[STEPS + half / 2][own],
                             steps[2] = {from[0], from[1]};
        FOR_UNROLLED (int i = 0; i < 8; i++) {
            chains[i] = fmaf((float)products[i],
                             weights->groups[half].scale * steps[i / 4].at[i % 4], chains[i]);
            products[i] = 0;
        }
        if (!type->has_min) continue;
        from = &in->factors[halved ? HALF_SUMS + half : SUMS + half / 2][own];
        const kl_four_floats sums[2] = {from[0], from[1]};
        FOR_UNROLLED (int i = 0; i < 8; i++)
            chains[i] = fmaf(-weights->groups[half].min, sums[i / 4].at[i % 4], chains[i]);
    }
    FOR_UNROLLED (int i = 0; i < 8; i++) totals[i] += chains[i];
}

/* Registers cannot be indexed, so each tile's totals come to the front in turn. */
KL_INLINE void rotate_totals(float (*totals)[8]) {
    FOR_UNROLLED (int i = 0; i < 8; i++) {
        const float front = totals[0][i];
        FOR_UNROLLED (int tile = 1; tile < TILES; tile++) totals[tile - 1][i] = totals[tile][i];
        totals[TILES - 1][i] = front;
    }
}

KL_KERNEL(KL_GPU_MATMUL_THREADS) quantized_broad(const kl_matmul p) {
    KL_SHARED broad_shared shared;
    const kl_block_rows rows = kl_start_matmul(&p, KL_GPU_BROAD_ROWS);
    if (!rows.count) return;
    const kl_input_run *in = inputs_of(&p, &rows, KL_THREAD / 4);
    float totals[TILES][8] = {};
#pragma unroll 1
    for (int run = 0; run < p.runs; run++) {
        kl_four_words share[3];
        load_share(share, &in[run]);
        kl_weight_run weights;
        kl_read_run(&weights, rows.weights, &p.form, KL_BLOCK_X * KL_GPU_PADDING + OWN_OUTPUT, run);
        store_share(&shared.runs[run % 2], share);
        kl_sync_block();
#pragma unroll 1
        for (int tile = 0; tile < TILES; tile++) {
            if (16 * tile < rows.count)
                add_tile(totals[0], &shared.runs[run % 2], tile, &weights, &p.form.type);
            rotate_totals(totals);
        }
    }
    FOR_UNROLLED (int tile = 0; tile < TILES; tile += 2) {
        kl_sync_block();
        FOR_UNROLLED (int i = 0; i < 16; i++)
            shared.results.at[i / 8 * 16 + OWN_ROWS + i % 8][OWN_OUTPUT] =
                totals[tile + i / 8][i % 8];
        kl_write_results(&p, &shared.results, &rows, 16 * tile);
    }
}
